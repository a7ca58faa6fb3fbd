"""Compares one output with the reference's.

An element's error counts relative to its own size, or to the output's typical size if that is
larger. So an output of 1e-9 cannot pass trivially, an element near zero is not held to digits that
rounding has taken, and a logit masked with -1e9 does not excuse its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from finalizer.runtime.session import Array

_SAMPLE = 8192
_ENOUGH_VALUES = 32
_PIECE = 1 << 16
_NARROW, _ENOUGH_ROWS, _SLACK = 16, 8, 30


@dataclass
class Difference:
    absolute: float = 0.0
    relative: float = 0.0
    where: str = ""  # Describes the element with the largest relative error.


def is_inexact(array: Array) -> bool:
    return array.dtype.kind in "fc" or "float" in array.dtype.name  # bfloat16 has its own kind.


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def has_evidence(array: Array) -> bool:
    """An answer that is empty, or all NaN and infinity, would match that of almost any model."""
    return bool(np.isfinite(array).any()) if is_inexact(array) else array.size > 0


def are_identical(one: Array, other: Array) -> bool:
    return one.shape == other.shape and bool(
        np.all((one == other) | ((one != one) & (other != other)))
    )


class Scale:
    """The scale of one output, learnt in one pass over the reference's answers."""

    def __init__(self, answers: Iterable[Array]) -> None:
        samples, columns = [np.zeros(0)], _ColumnRanges()
        for answer in answers:
            if answer.dtype != object:
                samples.append(_sample(answer))
                columns.add(answer)
        self._pooled = _typical(np.concatenate(samples))
        self._columns = columns.scales(self._pooled)

    def keep_columns_above(self, floor: Array) -> None:
        """For a column that is small because it holds only rounding errors."""
        if self._columns is not None and floor.shape[-1:] == self._columns.shape and floor.size:
            highest = np.fmax.reduce(floor.reshape(-1, len(self._columns)))
            self._columns = np.fmax(self._columns, highest)

    def of(self, expected: Array) -> Array:
        return np.maximum(np.abs(widened(expected)), self._least(expected))

    def _least(self, expected: Array) -> Array:
        """The scale of an element that is itself smaller: one number, or one for each column."""
        sample, typical = _sample(expected), np.asarray(self._pooled)
        if len(np.unique(sample)) >= _ENOUGH_VALUES:
            typical = np.asarray(_typical(sample))
        if self._columns is not None and expected.shape[-1:] == self._columns.shape:
            typical = np.minimum(typical, self._columns)
        # Runtimes differ in whether they flush denormal numbers to zero.
        floor = {"float16": 6e-5, "float64": 1e-292, "complex128": 1e-292}
        return np.maximum(typical, floor.get(expected.dtype.name, 1e-31))

    def difference(self, expected: Array, actual: Array) -> Difference:
        if expected.shape != actual.shape:
            where = f"shape {list(actual.shape)}, expected {list(expected.shape)}"
            return Difference(math.inf, math.inf, where)
        if np.array_equal(expected, actual):
            return Difference()
        least = np.ones(()) if expected.dtype.kind in "Ob" else self._least(expected)
        # In pieces of whole rows, so that the temporary arrays stay in the processor's cache.
        wanted, got = (each.reshape(-1, least.size) for each in (expected, actual))
        rows, found, worst = max(1, _PIECE // least.size), Difference(), 0
        for start in range(0, len(wanted), rows):
            piece = slice(start, start + rows)
            absolute, relative = _errors(wanted[piece], got[piece], least)
            found.absolute = max(found.absolute, float(absolute.max()))
            if relative.max() > found.relative:
                found.relative = float(relative.max())
                worst = start * least.size + int(relative.argmax())
        index = np.unravel_index(worst, expected.shape)
        place = f" at {[int(position) for position in index]}" if index else ""
        found.where = f"{_short(actual[index])}{place}, expected {_short(expected[index])}"
        return found


class _ColumnRanges:
    """The range of each column, which is a position on the last axis, over many answers.

    Columns may hold unlike quantities, so one that is always small has its own scale.
    """

    def __init__(self) -> None:
        self._rows = 0
        self._low = self._high = np.zeros(0)
        self._has_zero = np.zeros(0, bool)
        self._has_columns = True

    def add(self, answer: Array) -> None:
        width = answer.shape[-1] if answer.ndim > 1 else 0
        self._has_columns &= width > 1 and len(self._low) in (0, width)
        if not self._has_columns or not answer.size:
            return
        rows = (np.abs(answer) if answer.dtype.kind == "c" else answer).reshape(-1, width)
        if not self._rows:
            self._low, self._high = np.full(width, math.inf), np.full(width, -math.inf)
            self._has_zero = np.zeros(width, bool)
        with np.errstate(invalid="ignore"):
            self._low = np.minimum(self._low, rows.min(axis=0).astype(float))
            self._high = np.maximum(self._high, rows.max(axis=0).astype(float))
        self._has_zero |= (rows == 0).any(axis=0)
        self._rows += len(rows)

    def scales(self, typical: float) -> Array | None:
        """An upper bound on each column's scale. `typical` is the whole output's."""
        if not self._has_columns or self._rows < _ENOUGH_ROWS:
            return None
        size = np.maximum(np.abs(self._low), np.abs(self._high))
        # A unit that is mostly off is small by cancellation, and known to fewer digits.
        is_steady = np.isfinite(size) & ~self._has_zero
        if len(size) > _NARROW and is_steady.any():
            # Among many columns that vary little, one lies near zero by chance.
            with np.errstate(all="ignore"):
                spread = self._high - self._low
                size = np.maximum(size, typical * spread / np.quantile(spread[is_steady], 0.75))
        return np.where(is_steady & np.isfinite(size), _SLACK * size, math.inf)


def _errors(expected: Array, actual: Array, least: Array) -> tuple[Array, Array]:
    """Each element's absolute and relative error."""
    if expected.dtype.kind in "Ob":
        errors = np.where(expected != actual, math.inf, 0.0)
        return errors, errors
    with np.errstate(all="ignore"):
        if expected.dtype == actual.dtype == np.float32:  # The usual case needs no wider type.
            absolute = np.abs(actual - expected)
            relative = absolute / np.maximum(np.abs(expected), least.astype(np.float32))
            if np.isfinite(relative.max()):
                return absolute, relative
        wanted, got = widened(expected), widened(actual)
        absolute = np.abs(got - wanted)
        if not is_inexact(expected):
            absolute = np.maximum(absolute, 1.0)  # Large integers can round to one float.
        relative = absolute / np.maximum(np.abs(wanted), least)
    agree = (expected == actual) | (np.isnan(wanted) & np.isnan(got))
    finite = np.isfinite(wanted) & np.isfinite(got)
    absolute, relative = (
        np.where(agree, 0.0, np.where(finite, error, math.inf)) for error in (absolute, relative)
    )
    return absolute, relative


def _sample(array: Array) -> Array:
    """Some of the finite, non-zero values; magnitudes where they are complex."""
    values = array.ravel()
    if values.size > _SAMPLE:
        chosen = np.random.default_rng(0).integers(values.size, size=_SAMPLE)
        peak = np.argmax(values) if array.dtype.kind == "f" else 0
        values = values[np.append(chosen, peak)]
    values = np.abs(widened(values)) if array.dtype.kind == "c" else widened(values)
    return values[np.isfinite(values) & (values != 0)]


def _typical(values: Array) -> float:
    if not values.size:
        return 0.0
    if values.min() > 0 and values.max() <= 1:
        return float(values.max())  # Probabilities: most are tiny, and known to fewer digits.
    return float(np.quantile(np.unique(np.abs(values)), 0.75, method="lower"))


def _short(value: object) -> str:
    return repr(value[:40]) if isinstance(value, bytes) else str(value)
