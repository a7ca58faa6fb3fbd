"""The tests of guards for rewrites that are faster only at some sizes.

Each gives None where the rewrite is faster at every size.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Tensor
from finalizer.rewrite.guards import Predicate
from finalizer.rewrite.passes.rates.draft import Draft
from finalizer.rewrite.passes.side_requests import at_least, exactly

# To fetch a kernel's row takes as long as a matmul needs for this many, in a large batch.
_ROWS_PER_LOOKUP = 64
_READING_THE_KERNEL = 16  # A matmul takes as long for that as for this many rows of a batch.
_POSITIONS_PER_ID = 2  # With fewer, the gathers cost what they save.
_MANY = 64  # More than a small request has. To shrink a table instead would put ids out of range.


def lookups_pay(
    draft: Draft, rows: Dim, count: Dim, classes: int, near: Tensor
) -> Predicate | None:
    """Whether `count` look-ups for each of `rows` beat a matmul with all the kernel's `classes`."""
    if isinstance(count, int) and count * _ROWS_PER_LOOKUP <= classes:
        return None
    build, workspace = draft.build, draft.workspace
    batch, ids = (build.cast(draft.size(dim, near), tf.float32, "size") for dim in (rows, count))
    share = classes / _ROWS_PER_LOOKUP
    limit = share * _READING_THE_KERNEL
    beyond = build.mul(batch, build.sub(ids, share, "size"), "size")
    test = build.op("LessEqual", [beyond, build.constant(limit, tf.float32)], "is_few")
    if isinstance(count, int):
        return Predicate(
            test,
            exactly(workspace, rows, 1),
            at_least(workspace, rows, int(limit / (count - share)) + 1),
        )
    many = at_least(workspace, count, int(share + limit) + 1)
    return Predicate(test, exactly(workspace, rows, 1) + exactly(workspace, count, 1), many)


def reads_few(draft: Draft, ids: Dim, positions: Dim, near: Tensor) -> Predicate | None:
    """Whether a gather leaves enough of its positions unread."""
    if not (test := _is_fewer(draft, ids, positions, _POSITIONS_PER_ID, near)):
        return None
    workspace = draft.workspace
    enough = at_least(workspace, positions, _POSITIONS_PER_ID * _known(ids, 1))
    too_many = at_least(workspace, ids, _known(positions, _MANY) // _POSITIONS_PER_ID + 1)
    return Predicate(test, exactly(workspace, ids, 1) + enough, too_many)


def repeats_rows(draft: Draft, ids: Dim, rows: Dim, near: Tensor) -> Predicate | None:
    """Whether a gather picks at least as many rows as a request brings."""
    if not (test := _is_fewer(draft, rows, ids, 1, near)):
        return None
    workspace = draft.workspace
    too_few = exactly(workspace, ids, 1) + at_least(workspace, rows, _known(ids, 1) + 1)
    return Predicate(test, at_least(workspace, ids, _known(rows, _MANY)), too_few)


def _is_fewer(draft: Draft, few: Dim, many: Dim, times: int, near: Tensor) -> Tensor | None:
    """Whether `few` goes that many times into `many`. Known sizes are left to the cost model."""
    if few == 1 or (isinstance(few, int) and isinstance(many, int)):
        return None
    part = draft.build.floor_div(draft.size(many, near), times, "size")
    return draft.build.op("LessEqual", [draft.size(few, near), part], "is_few")


def _known(dim: Dim, otherwise: int) -> int:
    return dim if isinstance(dim, int) else otherwise
