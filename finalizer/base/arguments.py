"""Checks of arguments that several layers take."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from finalizer.base.errors import InputError

Names = str | Iterable[str] | None


class Accepted(NamedTuple):
    """The valid values of an option. `wording` completes "It takes ..."."""

    wording: str
    test: Callable[[Any], bool]


def one_of(*values: str) -> Accepted:
    return Accepted(" or ".join(values), lambda value: value in values)


def whole_number(lowest: int, highest: float = math.inf) -> Accepted:
    def test(value: Any) -> bool:
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return is_whole and lowest <= value <= highest

    bounds = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest:,}"
    return Accepted(f"a whole number {bounds}", test)


def above_zero(highest: float = math.inf) -> Accepted:
    return Accepted(
        "a number above 0" + ("" if highest == math.inf else f", up to {highest:,}"),
        lambda value: isinstance(value, numbers.Real) and 0 < float(value) <= highest,
    )


def as_names(names: Names, option: str) -> tuple[str, ...]:
    """One name, or any number of them. A tuple, since a generator could be read only once."""
    if names is None:
        return ()
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in found):
        raise InputError(f"{option} is {names!r}. Pass a name, or a list of names.")
    return found


def takes_arguments(function: object, count: int) -> bool:
    """Whether it can be called with that many, so far as Python can tell without calling it."""
    if not callable(function):
        return False
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True
