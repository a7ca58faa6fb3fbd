"""A form of the index that the ordinary check can prove, though the index changes the answers.

It searches the index, and then answers with the exact result if what it found was sound: distinct
items, best first, each with the source's score. Otherwise it answers NaN and -1, and so fails.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Tensor
from finalizer.rewrite.passes.index.probing import picked, top, unpacked
from finalizer.rewrite.passes.rule import Attempt

_TOLERANCE = 1e-4  # Of the query's largest score. The int8 scores are some ten times further off.
_MASK_SIZE = 1e3  # Times its best score: a masked item's must not set the scale.


def audited(at: Attempt, count: int, found: Tensor, exact: Tensor) -> Tensor:
    """`found` and `exact` are the packed results of the index and of the source's top-k."""
    build, k = at.build, at.build.cast(at.node.inputs[1], tf.int32)
    by_row = build.op("Pack", [-1, k])
    values, ids = (build.op("Reshape", [each, by_row]) for each in unpacked(build, found))
    scores = build.reshape(at.node.inputs[0], [-1, count])
    wanted, sizes = picked(build, scores, ids), build.op("Abs", [scores])
    limit = build.mul(build.add(build.op("Abs", [_peak(build, scores)]), 1), _MASK_SIZE)
    scale = _peak(build, build.where(build.less(sizes, limit), sizes, 0))
    error = build.op("Abs", [build.sub(values, wanted)])
    is_near = build.at_least(build.mul(scale, _TOLERANCE), error)
    tests = [
        build.op("LogicalOr", [is_near, build.equal(values, wanted)]),
        build.at_least(*_neighbours(build, values)),
        build.op("Greater", _neighbours(build, top(build, ids, k)[0])),
        build.equal(*(build.op("Shape", [each]) for each in (found, exact))),
    ]
    flat = build.concat([build.reshape(each, [-1]) for each in tests], 0)
    return build.where(build.op("All", [flat, 0], "is_sound"), exact, -1)


def _peak(build: Builder, rows: Tensor) -> Tensor:
    return build.op("Max", [rows, 1], keep_dims=True)


def _neighbours(build: Builder, rows: Tensor) -> list[Tensor]:
    return [build.index(rows, [slice(None), each]) for each in (slice(None, -1), slice(1, None))]
