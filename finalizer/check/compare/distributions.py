"""Whether two series of answers to one request can come from the same distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from finalizer.check.compare.arrays import Scale, widened
from finalizer.runtime.session import Array

_FALSE_ALARMS = 1e-7  # For each output.
_ELEMENTS = 256
_FAR = 1e150  # Stands for what is not finite, so that it can be ranked.


def distribution_difference(
    expected: Sequence[Array], actual: Sequence[Array], scale: Scale, tolerance: float
) -> str | None:
    """Says how they differ, by Mann-Whitney tests of each element's value and spread.

    Those assume nothing of the distribution. Values within the tolerance count as equal.
    """
    if len({value.shape for value in (*expected, *actual)}) != 1 or not expected[0].size:
        return None
    shape, count = expected[0].shape, len(expected)
    chosen = np.random.default_rng(0).permutation(expected[0].size)[:_ELEMENTS]
    values = np.stack([value.ravel()[chosen] for value in (*expected, *actual)])
    if values.dtype == object:
        numbers = np.unique(values, return_inverse=True)[1].reshape(values.shape).astype(float)
        slack = np.zeros(len(chosen))
    else:
        numbers = np.nan_to_num(widened(values).real, nan=2 * _FAR, posinf=_FAR, neginf=-_FAR)
        sizes = np.nan_to_num([scale.of(value).ravel()[chosen] for value in expected], posinf=0)
        slack = tolerance * sizes.max(axis=0)
    # A rank sum's tails are no heavier than a normal's. Two tests, of two sides each.
    limit = math.sqrt(2 * math.log(4 * len(chosen) / _FALSE_ALARMS))
    deviation = math.sqrt(count * len(actual) * (len(values) + 1) / 3)
    spreads = np.abs(numbers - np.median(numbers, axis=0))
    for what, measure in (("typical value", numbers), ("spread", spreads)):
        gaps = measure[count:, None] - measure[None, :count]
        scores = np.abs((np.sign(gaps) * (np.abs(gaps) > slack)).sum(axis=(0, 1))) / deviation
        if scores.max() > limit:
            place = [int(each) for each in np.unravel_index(chosen[scores.argmax()], shape)]
            return (
                f"This random output has another distribution than the reference's: over {count} "
                f"repeats of one request, the {what} of element {place} differs."
            )
    return None
