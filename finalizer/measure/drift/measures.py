"""Each measure of change, as one number for each row of an answer, and the test for a collapse.

Both answers have the shape [rows, positions, width]. NaN stands for a row that shows nothing.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from finalizer.check.compare.arrays import is_inexact, widened
from finalizer.runtime.session import Array

BEST_OF_SCORES = 10  # The k of an overlap between two rows of scores.
WORST = {"drift": math.inf, "cosine": -1.0, "agreement": 0.0, "overlap": 0.0}
_SAMPLE = 1 << 16
_SHARE_LEFT = 0.01  # Of the reference's variation.
_MASK_SIZE = 1e3  # Times the usual size: -1e9 for a filtered item varies in a dead model too.
_ROUNDING_STEPS = 8


def typical_size(answers: Sequence[Array]) -> float:
    """The upper quartile of the distinct sizes, so that neither masks nor zeros set the scale."""
    draws = np.random.default_rng(0)
    samples = [draws.choice(a.ravel(), _SAMPLE) if a.size > _SAMPLE else a.ravel() for a in answers]
    sizes = np.unique(np.abs(widened(np.concatenate(samples))))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.75, method="lower")) if sizes.size else 1.0


def drift(old: Array, new: Array, typical: float) -> Array:
    """The mean change of a value, relative to its own size or to `typical` if that is larger.

    Zeros in both do not count: in a sparse output they would hide any change of the rest.
    """
    changes = _changes(old, new) / np.fmax(_finite(np.abs(widened(old))), typical)
    return _mean(np.where((old == 0) & (new == 0), np.nan, changes))


def moved_mass(old: Array, new: Array) -> Array:
    """The share of probability that went to other classes: the total variation distance."""
    return _mean(_changes(old, new)) * old.shape[-1] / 2


def cosine(old: Array, new: Array) -> Array:
    first, second = _finite(widened(old)), _finite(widened(new))
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    products = (first * second.conj()).real.sum(axis=-1)
    cosines = np.clip(products / np.where(lengths > 0, lengths, 1), -1, 1)
    cosines[(first == second).all(axis=-1)] = 1  # Exactly, which the division does not give.
    return _mean(np.where(first.any(axis=-1) | second.any(axis=-1), cosines, np.nan))


def agreement(old: Array, new: Array) -> Array:
    return _mean(np.asarray(old == new, float))


def overlap(old: Array, new: Array) -> Array:
    """The share of ids in both lists, in any order. Padding is no id."""

    def shared(first: Array, second: Array) -> float:
        one, other = set(ids_in(first)), set(ids_in(second))
        return len(one & other) / max(len(one), len(other)) if one or other else math.nan

    lists = (each.reshape(-1, old.shape[-1]) for each in (old, new))
    return _mean(np.reshape(list(map(shared, *lists)), old.shape[:2]))


def ids_in(row: Array) -> list[object]:
    return [item for item in row.tolist() if item not in (-1, b"")]


def best_class(scores: Array) -> Array:
    """The argmax, or for a single probability, whether it reaches one half."""
    return scores >= 0.5 if scores.shape[-1] == 1 else best_ids(scores, 1)


def best_ids(scores: Array, count: int = BEST_OF_SCORES) -> Array:
    descending = -widened(scores).real
    if count == 1:
        return descending.argmin(axis=-1)[..., None]
    return np.argpartition(descending, count - 1, axis=-1)[..., :count]


def has_new_non_finite(old: Array, new: Array) -> bool:
    """Whether the model gives NaN or infinity where the reference does not."""
    if not is_inexact(new):
        return False
    if old.shape != new.shape:
        return bool(np.isfinite(old).all() and not np.isfinite(new).all())
    return bool((np.isfinite(old) & ~np.isfinite(new) | ~np.isnan(old) & np.isnan(new)).any())


def _changes(old: Array, new: Array) -> Array:
    """NaN where both hold the same NaN or infinity, and infinite where only one does."""
    first, second = widened(old), widened(new)
    are_finite = np.isfinite(first) & np.isfinite(second)
    are_same = (first == second) | (np.isnan(first) & np.isnan(second))
    finite_changes = np.abs(_finite(second) - _finite(first))
    return np.where(are_finite, finite_changes, np.where(are_same, np.nan, np.inf))


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _mean(values: Array) -> Array:
    """Of each row, over the values that are not NaN."""
    rows = values.reshape(len(values), -1)
    counts = (~np.isnan(rows)).sum(axis=1)
    return np.nansum(rows, axis=1) / np.where(counts, counts, np.nan)


def has_collapsed(old: Sequence[Array], new: Sequence[Array], *, least_rows: int = 1) -> bool:
    """Whether an output has stopped depending on the request, which a mean over rows can hide.

    For answers in rows. Labels must have varied in `least_rows` for their end to count.
    """
    pairs = [(a, b) for a, b in zip(old, new, strict=True) if a.shape == b.shape and a.size]
    if not pairs:
        return False
    olds, news = [a for a, _ in pairs], [b for _, b in pairs]
    if is_inexact(olds[0]):
        return _have_numbers_collapsed(olds, news)
    counts = zip(map(_unusual_rows, _views(olds)), map(_unusual_rows, _views(news)), strict=True)
    return any(was >= least_rows and now <= _SHARE_LEFT * was for was, now in counts)


def _have_numbers_collapsed(old: Sequence[Array], new: Sequence[Array]) -> bool:
    limit, dtype = _MASK_SIZE * max(typical_size(old), 1), old[0].dtype
    counted = [np.abs(widened(each)) < limit for each in old]
    olds, news = (
        [
            np.where(c & np.isfinite(a), widened(a), np.nan)
            for a, c in zip(side, counted, strict=True)
        ]
        for side in (old, new)
    )
    step = 2.0 ** -(7 if dtype.name == "bfloat16" else np.finfo(dtype).nmant)
    size = sum(np.nansum(np.abs(each)) for each in olds)
    rounding = min(_ROUNDING_STEPS * step, _SHARE_LEFT) * size
    spreads = zip(map(_spread, _views(olds)), map(_spread, _views(news)), strict=True)
    return any(was > rounding and now <= _SHARE_LEFT * was for was, now in spreads)


def _views(answers: Sequence[Array]) -> Iterator[list[Array]]:
    """Tables whose rows should differ: whole rows, and for want of those, vectors or values."""
    for width in (lambda a: a[0].size, lambda a: a.shape[-1], lambda a: 1):
        tables = defaultdict(list)
        for answer in answers:
            tables[width(answer)].append(answer.reshape(-1, width(answer)))
        yield [np.concatenate(each) for each in tables.values()]


def _spread(tables: list[Array]) -> float:
    """The summed distance of the values from their columns' means, without NaN."""
    total = 0.0
    for table in tables:
        means = np.nansum(table, axis=0) / np.maximum((table == table).sum(axis=0), 1)
        total += float(np.nansum(np.abs(table - means)))
    return total


def _unusual_rows(tables: list[Array]) -> int:
    """How many differ from the commonest."""
    return sum(len(each) - max(Counter(map(tuple, each.tolist())).values()) for each in tables)
