"""Casts values to an input's dtype, where nothing is lost but a float's surplus digits."""

from __future__ import annotations

import contextlib
import re
import reprlib
import warnings
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_DEPTH = 32
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?|nan|inf|infinity)", re.I | re.ASCII)
_NUMERAL_CHARACTERS = re.compile(r"[0-9.eE+-]*")
_TRUTH = {"true": True, "false": False}


class Misfit(Exception):
    """Values do not suit one signature. They may suit another."""

    def __init__(self, message: str, *, row: int | None = None, names_fit: bool = True) -> None:
        super().__init__(message)
        self.row, self.names_fit = row, names_fit


def cast(name: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`value` as an array of `dtype`, where `object` means bytes. Raises Misfit."""
    array = _as_array(name, value)
    if array.ndim > MAX_DEPTH:
        raise Misfit(f"input {name!r} {TOO_DEEP}")
    if dtype.kind == "O":
        return _each(name, array, _as_bytes)
    if array.dtype.kind in "OSU":
        numbers = _all_at_once(array.ravel().tolist(), dtype)
        array = _each(name, array, _as_number) if numbers is None else numbers.reshape(array.shape)
    return _cast_numbers(name, array, dtype)


def _all_at_once(items: list[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Plain numbers or numerals as int64 or float64. None if any needs a closer look."""
    kinds, is_exact = set(map(type, items)), dtype.kind in "iub"
    text = "".join(items) if kinds == {str} else ""
    is_plain = kinds <= {int, float} or (text and _NUMERAL_CHARACTERS.fullmatch(text))
    if not is_plain or dtype.kind == "c":
        return None
    if is_exact and float not in kinds:
        with contextlib.suppress(ValueError, OverflowError):
            return np.fromiter(map(int, items), np.int64, len(items))
    try:
        values = np.fromiter(map(float, items), float, len(items))
    except (ValueError, OverflowError):
        return None
    if is_exact:  # float64 holds any numeral of 15 digits.
        is_long = text and (max(map(len, items)) > 15 or "e" in text.lower())
        return None if is_long or not (abs(values) < 2**53).all() else values
    with np.errstate(all="ignore"):
        is_rounded = (values.astype(dtype).astype(float) != values) | (abs(values) >= 2**53)
    doubtful = np.flatnonzero(is_rounded & (values == np.rint(values)))
    is_safe = not np.isinf(values).any() and not any(_is_whole(items[i]) for i in doubtful)
    return values if is_safe else None


def _is_whole(item: int | float | Decimal | str) -> bool:
    """Whether it is written without a fraction. It may be an id, so it is never rounded."""
    return not isinstance(item, float) and Decimal(item).as_tuple().exponent == 0


def _as_array(name: str, value: Any) -> NDArray[Any]:
    if hasattr(value, "numpy") and hasattr(value, "device"):
        value = value.numpy()
    if not isinstance(value, list | tuple | bytes | str):
        return np.asarray(value)
    depth, inner = 0, value
    while isinstance(inner, list | tuple) and inner:
        if (depth := depth + 1) > MAX_DEPTH:
            raise Misfit(f"input {name!r} {TOO_DEEP}")
        inner = inner[0]
    try:
        # Objects, since NumPy would drop trailing NULs, and round large integers beside floats.
        return np.array(value, dtype=object)
    except ValueError:
        raise Misfit(f"the rows of input {name!r} differ in length") from None


def _each(name: str, array: NDArray[Any], convert: Callable[[Any], Any]) -> NDArray[Any]:
    converted = np.empty(array.size, dtype=object)
    for index, item in enumerate(array.ravel().tolist()):
        try:
            converted[index] = convert(item)
        except ValueError as error:
            if isinstance(item, list | tuple | np.ndarray):
                rows = [np.shape(np.array(row, dtype=object)) for row in array.tolist()]
                odd = next((n for n, shape in enumerate(rows) if shape != rows[0]), None)
                raise Misfit(f"the rows of input {name!r} differ in length", row=odd) from None
            raise _misfit(name, array, index, str(error)) from None
    return converted.reshape(array.shape)


def _misfit(name: str, array: NDArray[Any], index: int, problem: str) -> Misfit:
    item = array.ravel()[index : index + 1].tolist()[0]
    show = str if isinstance(item, Decimal) else reprlib.repr if isinstance(item, dict) else repr
    shown = "null" if item is None else show(item)
    row = index // (array.size // len(array)) if array.ndim else None
    return Misfit(f"input {name!r} has {shown[:60]}, which {problem}", row=row)


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()  # A lone surrogate raises a ValueError.
    if isinstance(item, bytes):
        return bytes(item)
    if hasattr(item, "SerializeToString"):
        return item.SerializeToString()
    raise ValueError("is not a string")


def _as_number(item: Any) -> Any:
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, bool | int | float | complex | Decimal):
        return item
    text = item.strip().replace("\N{MINUS SIGN}", "-") if isinstance(item, str) else ""
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if not _NUMBER.fullmatch(text):
        raise ValueError("is not a number")
    return Decimal(text)  # Exact, so that a 64-bit id keeps its last digit.


def _cast_numbers(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "mM" or array.dtype.names or array.dtype.name.startswith("void"):
        raise Misfit(f"input {name!r} has dtype {array.dtype}, but needs {dtype}")
    is_exact = dtype.kind in "iub"
    if array.dtype == object:
        convert = _exact_converter(dtype) if is_exact else _float_converter(dtype)
        array = _each(name, array, convert)
        array = array.astype(dtype if is_exact else complex if dtype.kind == "c" else float)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = array.astype(dtype)
        if is_exact or array.dtype.kind in "iu":
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array.real < 0))
            lost |= ~np.isfinite(result)
        else:
            lost = np.isfinite(array) & ~np.isfinite(result)
            lost |= (array.imag != 0) & (dtype.kind != "c")
    if lost.any():
        raise _misfit(name, array, int(np.argmax(lost)), f"{dtype} cannot hold")
    return np.asarray(result)


def _exact_converter(dtype: np.dtype[Any]) -> Callable[[Any], int]:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def convert(item: Any) -> int:
        if isinstance(item, complex) or item != item or not low <= item <= high or item % 1:
            raise ValueError(f"{dtype} cannot hold")
        return int(item)

    return convert


def _float_converter(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    def convert(item: Any) -> Any:
        if isinstance(item, float) or (isinstance(item, complex) and dtype.kind == "c"):
            return item
        is_finite = not isinstance(item, Decimal) or item.is_finite()
        if isinstance(item, complex) or (is_finite and abs(item) > np.finfo(float).max.item()):
            raise ValueError(f"{dtype} cannot hold")
        if _is_whole(item) and abs(item) > 256:
            with np.errstate(all="ignore"):
                if np.array(float(item)).astype(dtype).astype(complex).real.item() != item:
                    raise ValueError(f"{dtype} cannot hold")
        return float(item)

    return convert
