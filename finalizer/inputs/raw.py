"""What every reader produces, before it is cast to a signature."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from finalizer.base.errors import InputError

MAX_BYTES = 256 << 20
MAX_TEXT_BYTES = 64 << 20
MAX_REQUESTS = 100_000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 250_000
MAX_STRINGS = 10_000_000
FORMATS = "Use .npz, .npy, JSON, JSON Lines, CSV or TFRecord."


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
