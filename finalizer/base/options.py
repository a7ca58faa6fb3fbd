"""Options that are declared once, as the fields of an `Options` class.

A function gets its keywords and their documentation from `takes`, and a command its flags from
`cli.flags`. Any other source of values, such as a file, can go through `Options.of`.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import textwrap
from collections.abc import Callable, Hashable, Mapping
from dataclasses import MISSING, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, TypeVar

from finalizer.base.arguments import Accepted
from finalizer.base.errors import InputError

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Only type checkers read it, and Python 3.10 lacks it.

    def dataclass_transform(**_):
        return lambda kind: kind


Keywords = ParamSpec("Keywords")
Value = TypeVar("Value")
Owner = TypeVar("Owner")
Kind = TypeVar("Kind", bound="Options")
_REQUIRED: Any = MISSING
_BOOL = Accepted("True or False", lambda flag: isinstance(flag, Hashable) and flag in (True, False))


@dataclass(frozen=True)
class Option:
    """All that is known of one option.

    Attributes:
        help: What it does. Another option's name in backticks becomes its flag in `--help`.
        in_python, in_command: What `help()` and `--help` add, such as the form of the value.
        flag: By default the name with dashes. With None, the command line lacks the option.
            Without dashes, such as "MODEL", it is a positional argument.
        switches: Flags that take no value, in place of `flag`: `{flag: (value, help)}`.
        repeats: Whether the flag may be given many times.
        parse: From the flag's text, or list of texts, and the flag itself, to the value.
        accepts: The values that are valid. None is valid too where it is the default.
        convert: From the value and the option's name, to what is stored.
        name, type, default, kw_only: Those of the field.
    """

    help: str
    in_python: str = ""
    in_command: str = ""
    flag: str | None = ""
    metavar: str | None = None
    switches: Mapping[str, tuple[Any, str]] = field(default_factory=dict)
    repeats: bool = False
    parse: Callable[[Any, str], Any] | None = None
    accepts: Accepted | None = None
    convert: Callable[[Any, str], Any] | None = None
    name: str = ""
    type: str = ""
    default: Any = inspect.Parameter.empty
    kw_only: bool = True

    def __str__(self) -> str:
        """For a message, which may reach the user of either the command or the function."""
        return f"{self.flag} ({self.name}=)" if self.flag and not self.switches else self.name

    def require(self, accepted: Accepted, value: object) -> None:
        if not (value is self.default is None or accepted.test(value)):
            raise InputError(f"{self} takes {accepted.wording}, not {value!r}.")


def option(
    help: str = "", *, default: Value = _REQUIRED, kw_only: bool = True, **details: Any
) -> Value:
    """A field with the attributes of `Option`. One that is declared again keeps those not given."""
    metadata = {"option": {"help": help, **details} if help else details}
    return field(default=default, kw_only=kw_only, metadata=metadata)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(option,))
class Options:
    """A subclass is a frozen dataclass, validated when made. It has the options of all its bases.

    Positional fields come in the order of their first declaration, from the last base on.
    """

    OPTIONS: ClassVar[Mapping[str, Option]] = {}
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        cls.OPTIONS = _declared(cls)

    def __post_init__(self) -> None:
        """A subclass adds the checks that involve several options."""
        for name, each in self.OPTIONS.items():
            if accepted := each.accepts or (_BOOL if each.type == "bool" else None):
                each.require(accepted, getattr(self, name))
            if each.convert:
                object.__setattr__(self, name, each.convert(getattr(self, name), name))

    @classmethod
    def of(cls: type[Kind], values: Mapping[str, Any]) -> Kind:
        """From values by keyword. Refuses a keyword that is not an option."""
        _refuse_unknown(cls, values)
        return cls(**values)

    def to(self, kind: type[Kind], **others: Any) -> Kind:
        """The options that `kind` shares with these, and `others`."""
        shared = kind.OPTIONS.keys() & self.OPTIONS
        return kind(**{name: getattr(self, name) for name in shared} | others)

    def given(self, group: type[Options]) -> dict[str, Any]:
        """Those of `group` that are not at their defaults."""
        values = ((each, getattr(self, name)) for name, each in group.OPTIONS.items())
        return {each.name: value for each, value in values if value is not each.default}


def _declared(kind: type[Options]) -> dict[str, Option]:
    """In the order for a reader: the positional ones, those of each base, then its own."""
    found: dict[str, Option] = {}
    for base in (each for each in kind.__bases__ if issubclass(each, Options)):
        found |= {name: each for name, each in base.OPTIONS.items() if name not in found}
    for each in dataclasses.fields(kind):
        if "option" in each.metadata and each.name in inspect.get_annotations(kind):
            details = vars(found[each.name]) if each.name in found else {}
            details = {"flag": f"--{each.name.replace('_', '-')}", **details}
            text = each.type if isinstance(each.type, str) else inspect.formatannotation(each.type)
            details |= {"name": each.name, "type": text, "kw_only": each.kw_only}
            details["default"] = Option.default if each.default is MISSING else each.default
            found[each.name] = Option(**details | each.metadata["option"])
    positional = [each.name for each in dataclasses.fields(kind) if not each.kw_only]
    return {name: found[name] for name in (*positional, *found)}


def takes(
    kind: Callable[Keywords, Kind],
) -> Callable[[Callable[[Kind], Value]], Callable[Keywords, Value]]:
    """Turns a function of one `kind` into a function of its fields, and documents them."""
    return functools.partial(_taking, kind)


def init_takes(
    kind: Callable[Keywords, Kind],
) -> Callable[[Callable[[Owner, Kind], None]], Callable[Concatenate[Owner, Keywords], None]]:
    """`takes`, for an `__init__`."""
    return functools.partial(_taking, kind)


def _taking(kind: Any, function: Callable[..., Value]) -> Callable[..., Value]:
    inner = inspect.signature(function)
    leading = list(inner.parameters.values())[:-1]
    signature = inner.replace(parameters=[*leading, *map(_parameter, kind.OPTIONS.values())])

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Value:
        _refuse_unknown(kind, keywords)
        try:
            values = signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"{function.__qualname__}(): {error}") from None
        return function(*[values.pop(each.name) for each in leading], kind.of(values))

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__doc__ = _with_arguments(inspect.cleandoc(function.__doc__ or ""), kind)
    return call


def _parameter(each: Option) -> inspect.Parameter:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(
        each.name, kinds[each.kw_only], default=each.default, annotation=each.type
    )


def _with_arguments(docstring: str, kind: type[Options]) -> str:
    entries = (f"{name}: {each.help} {each.in_python}" for name, each in kind.OPTIONS.items())
    wrapper = textwrap.TextWrapper(92, initial_indent=" " * 4, subsequent_indent=" " * 8)
    summary, returns, rest = docstring.partition("\n\nReturns:")
    return "\n".join([summary, "", "Args:", *map(wrapper.fill, entries)]) + returns + rest


def _refuse_unknown(kind: type[Options], values: Mapping[str, Any]) -> None:
    known = list(kind.OPTIONS)
    for name in values:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
            raise InputError(f"Unknown option {name!r}. {hint}The options are {', '.join(known)}.")
