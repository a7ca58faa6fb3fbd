"""Tests, for each request, of whether a rewrite that wins only at some sizes wins at this one.

Each gives None where it wins at every size.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Tensor
from finalizer.rewrite.passes.rates.draft import Draft

# To fetch a kernel's row takes as long as a matmul needs for this many, in a large batch.
ROWS_PER_LOOKUP = 64
_READING_THE_KERNEL = 16  # A matmul takes as long for that as for this many rows of a batch.


def lookups_pay(draft: Draft, rows: Dim, count: Dim, classes: int, near: Tensor) -> Tensor | None:
    """Whether `count` look-ups for each of `rows` beat a matmul with all the kernel's `classes`."""
    if isinstance(count, int) and count * ROWS_PER_LOOKUP <= classes:
        return None
    build = draft.build
    batch, ids = (build.cast(draft.size(dim, near), tf.float32, "size") for dim in (rows, count))
    share = classes / ROWS_PER_LOOKUP
    beyond = build.op("Sub", [ids, build.constant(share, tf.float32)], "size")
    limit = build.constant(share * _READING_THE_KERNEL, tf.float32)
    return build.op("LessEqual", [build.op("Mul", [batch, beyond], "size"), limit], "is_few")


def is_fewer(draft: Draft, few: Dim, many: Dim, times: int, near: Tensor) -> Tensor | None:
    """Whether `few` goes that many times into `many`. Known sizes are left to the cost model."""
    if few == 1 or (isinstance(few, int) and isinstance(many, int)):
        return None
    build = draft.build
    part = build.op("FloorDiv", [draft.size(many, near), build.integers(times)], "size")
    return build.op("LessEqual", [draft.size(few, near), part], "is_few")
