"""Makes a command's flags from declared options, and reads their values back."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

from finalizer.base.errors import InputError
from finalizer.base.options import Option, Options
from finalizer.cli.options_file.reading import FileOptions

Command = Callable[..., None]
_KEYWORD, _REQUIRED = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty


def with_flags(*kinds: type[Options]) -> Callable[[Command], Command]:
    """For a function of a context, then of any Typer parameters of its own.

    `--help` lists those after the flags of the first kind. It reads the others with `given`.
    Every command also gets the flags that choose an options file.
    """
    kinds = (*kinds, FileOptions)

    def decorate(function: Command) -> Command:
        _, *own = inspect.signature(function, eval_str=True).parameters.values()
        options = {name: each for kind in kinds for name, each in kind.OPTIONS.items()}
        first, *others = (
            [made for each in kind.OPTIONS.values() for made in _parameters(each, options)]
            for kind in kinds
        )

        @functools.wraps(function)
        def run(context: typer.Context, **values: Any) -> None:
            function(context, **{each.name: values[each.name] for each in own})

        parameters = [
            inspect.Parameter("context", _KEYWORD, annotation=typer.Context),
            *first,
            *(each.replace(kind=_KEYWORD) for each in own),
            *(each for group in others for each in group),
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def given(context: typer.Context, kind: type[Options]) -> dict[str, Any]:
    """By keyword, the options of `kind` that are required or that the command line set."""
    values: dict[str, Any] = {}
    for name, each in kind.OPTIONS.items():
        if each.switches:
            chosen = [flag for flag in each.switches if context.params[_name_of(flag)]]
            if len(chosen) > 1:
                raise InputError(f"{' and '.join(chosen)} contradict each other. Drop one.")
            if chosen:
                values[name] = each.switches[chosen[0]][0]
        elif each.flag and (each.default is _REQUIRED or _is_set(context, name)):
            value = context.params[name]
            values[name] = each.parse(value, each.flag) if each.parse else value
    return values


def _is_set(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _parameters(each: Option, options: Mapping[str, Option]) -> Iterator[inspect.Parameter]:
    def worded(text: str) -> str:
        return re.sub(r"`(\w+)`", lambda name: options[name[1]].flag or name[1], text)

    for flag, (_, text) in each.switches.items():
        switch = Annotated[bool, typer.Option(flag, help=worded(text))]
        yield inspect.Parameter(_name_of(flag), _KEYWORD, default=False, annotation=switch)
    if each.switches or not each.flag:
        return
    text = worded(" ".join(filter(None, (each.help, each.in_command))))
    text += " Repeatable." if each.repeats else ""
    if each.flag.startswith("-"):
        info = typer.Option(each.flag, metavar=each.metavar, help=text)
    else:
        info = typer.Argument(help=text)
    # Where Python takes None for "none", the command line takes nothing.
    is_omitted = each.repeats or (each.default is _REQUIRED and each.type.endswith("| None"))
    default, annotation = None if is_omitted else each.default, Annotated[_text_type(each), info]
    yield inspect.Parameter(each.name, _KEYWORD, default=default, annotation=annotation)


def _text_type(each: Option) -> Any:
    """What the option parser makes of the flag's text."""
    if each.repeats:
        return list[str]
    types = {} if each.parse else {"bool": bool, "int": int, "float": float}
    return types.get(each.type.removesuffix(" | None"), str)


def _name_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
