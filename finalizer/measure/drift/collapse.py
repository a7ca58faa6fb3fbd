"""Tells that an output has stopped depending on the request, which a mean over rows can hide."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from finalizer.check.compare.arrays import is_inexact, widened
from finalizer.measure.drift.measures import typical_size
from finalizer.runtime.session import Array

_SHARE_LEFT = 0.01  # Of the reference's variation.
_MASK_SIZE = 1e3  # Times the usual size: -1e9 for a filtered item varies in a dead model too.
_ROUNDING_STEPS = 8


def has_collapsed(old: Sequence[Array], new: Sequence[Array], *, least_rows: int = 1) -> bool:
    """For answers in rows. Labels must have varied in `least_rows` for their end to count."""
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
