"""What every reader produces, and how it is given to the signatures that it fits."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from finalizer.base.casting import Misfit, cast
from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.runtime.session import Array, Arrays

MAX_BYTES = 256 << 20
MAX_TEXT_BYTES = 64 << 20
MAX_REQUESTS = 100_000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 250_000
MAX_STRINGS = 10_000_000
BATCH_ROWS = 256  # In each request that is made of records or of a table's rows.
FORMATS = "Use .npz, .npy, JSON, JSON Lines, CSV, Parquet or TFRecord."
_LISTED_NAMES = 10


@dataclass(frozen=True)
class Slot:
    """One input of a signature."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    has_default: bool = False


Target = dict[str, Slot]
"""The inputs of one signature."""


@dataclass(frozen=True)
class RawRequest:
    """`values`: a dict by input name, the only input's value, or what makes them for a target."""

    where: str
    values: dict[str, Any] | Callable[[Target], dict[str, Any]] | Any
    signature: str | None = None
    row_name: Callable[[int], str] | None = None  # Where a row of the batch came from.


def refuse_larger(where: str, size: int, limit: int, fix: str = "Give fewer requests.") -> None:
    if size > limit:
        raise InputError(f"{where} holds more than the limit of {limit >> 20} MiB. {fix}")


def refuse_more(where: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{where} holds more than the limit of {limit:,} {what}. Give fewer.")


def warn_of_unused(where: str, names: Sequence[str]) -> None:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    if names:
        listed = ", ".join(names[:_LISTED_NAMES]) + more
        log.warning("%s: no input is named %s, so that column is ignored.", where, listed)


def fit_requests(
    requests: Sequence[RawRequest], targets: Mapping[str, Target]
) -> dict[str, list[Arrays]]:
    if not targets:
        raise InputError("The model has no signature, so it takes no inputs. Export it with one.")
    fitted: dict[str, list[Arrays]] = {}
    for raw in requests:
        if raw.signature is not None and raw.signature not in targets:
            raise InputError(
                f"{raw.where}: there is no signature {raw.signature!r}. "
                f"Name one of: {', '.join(targets)}."
            )
        names = list(targets) if raw.signature is None else [raw.signature]
        misfits = {}
        for name in names:
            try:
                request = _fit(raw, targets[name])
            except Misfit as misfit:
                misfits[name] = misfit
            else:
                fitted.setdefault(name, []).append(request)
        if len(misfits) == len(names):
            raise InputError(_explained(raw, misfits))
    return fitted


def _explained(raw: RawRequest, misfits: Mapping[str, Misfit]) -> str:
    """Speaks of the signature that was most likely meant."""
    name = min(misfits, key=lambda each: (not misfits[each].names_fit, each != "serving_default"))
    misfit, where = misfits[name], raw.where
    if misfit.row is not None:
        where += f", {raw.row_name(misfit.row) if raw.row_name else f'row {misfit.row + 1}'}"
    return f"{where}: {misfit} (signature {name!r}). Correct the inputs."


def _fit(raw: RawRequest, target: Target) -> Arrays:
    values = raw.values(target) if callable(raw.values) else raw.values
    required = [key for key, slot in target.items() if not slot.has_default]
    if not isinstance(values, Mapping):
        sole = required or list(target)
        if len(sole) != 1:
            raise Misfit(f"the values name no input, and {_listed(target)}", names_fit=False)
        values = {sole[0]: values}
    named: dict[str, Any] = {}
    for given, value in values.items():
        if (key := matching_name(str(given), target)) is None:
            raise Misfit(f"there is no input {given!r}; {_listed(target)}", names_fit=False)
        if key in named:
            raise Misfit(f"input {key!r} is given twice")
        named[key] = value
    if missing := [key for key in required if key not in named]:
        raise Misfit(f"input {missing[0]!r} is missing; {_listed(target)}", names_fit=False)
    return {key: _fit_value(key, named[key], slot) for key, slot in target.items() if key in named}


def _fit_value(name: str, value: Any, slot: Slot) -> Array:
    array, declared = cast(name, value, slot.dtype), slot.shape
    if declared is not None and (
        array.ndim != len(declared)
        or any(size not in (None, got) for size, got in zip(declared, array.shape, strict=True))
    ):
        problem = f"input {name!r} has shape {list(array.shape)}, but needs {list(declared)}"
        is_one_row = array.ndim == len(declared) - 1 and all(
            size in (None, got) for size, got in zip(declared[1:], array.shape, strict=True)
        )
        raise Misfit(f"{problem}, so batch it" if is_one_row else problem)
    return array


def _listed(target: Target) -> str:
    return f"the inputs are {', '.join(target)}" if target else "it takes no input"


def matching_name(given: str, names: Iterable[str]) -> str | None:
    """The name itself, or the only one that differs just in case, spaces or dashes."""
    if given in (names := list(names)):
        return given
    matches = [name for name in names if _plain(name) == _plain(given)]
    return matches[0] if len(matches) == 1 else None


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
