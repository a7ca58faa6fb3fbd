"""Ops that only rearrange values: views, transposes, joins, splits and padding."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from finalizer.graph.dimensions import Dim, product, quotient, strided
from finalizer.graph.ops.axis_maps import Axes, along, inserted, replaced, unchanged
from finalizer.graph.ops.elementwise import PER_ELEMENT
from finalizer.graph.ops.known import Dims, Site, needed
from finalizer.graph.ops.records import MOVER, Change, Kind, define, inputs, never, no_work

LONGEST_SHAPE = 16


def _reshape(at: Site) -> Axes:
    return [*reshaped_dims(at.known.dims(at.node.inputs[0]), at.sizes(1))]


def reshaped_dims(before: Sequence[Dim] | None, wanted: Sequence[Dim | None]) -> list[Dim | None]:
    given = [size for size in wanted if size is not None and size != -1]
    is_implied = before is not None and len(given) == len(wanted) - 1
    rest = quotient(product(before or ()), product(given)) if is_implied else None
    return [rest if size in (None, -1) else size for size in wanted]


def _expand_dims(at: Site) -> Axes:
    return inserted(unchanged(at), at.axis(1, at.rank() + 1), 1)


def _squeeze(at: Site) -> Axes:
    gone = needed(at.node.attr("squeeze_dims") or None)
    return [each for i, each in enumerate(unchanged(at)) if not {i, i - at.rank()} & {*gone}]


def _transpose(at: Site) -> Axes | None:
    axes, order = unchanged(at), at.integers(1)
    return [axes[axis] for axis in order] if len(order) == len(axes) else None


def _pack(at: Site) -> Axes:
    return inserted(along(at.rank(), *range(len(at.node.inputs))), at.node.attr("axis"), None)


def _concat(at: Site) -> Axes:
    axes = along(at.rank(), *range(len(at.node.inputs) - 1))
    return replaced(axes, at.axis(-1, at.rank()), None)


def _joined_sizes(at: Site) -> Dims:
    if at.node.attr("T") not in (tf.int32, tf.int64):
        return None
    sizes = list[Dim | None]()
    for part in range(at.node.attr("N")):
        length = (1,) if at.node.op == "Pack" else at.dims(part)
        if not length or not isinstance(length[0], int) or length[0] > LONGEST_SHAPE:
            return None
        sizes += at.sizes_or_unknown(part, length[0])
    return sizes


def _unpack(at: Site) -> Axes:
    return replaced(unchanged(at), at.node.attr("axis") % needed(at.rank() or None))


def _split(at: Site) -> Axes:
    axis, count = at.axis(0, at.rank(1)), at.node.attr("num_split")
    return replaced(along(at.rank(1), 1), axis, quotient(at.dims(1)[axis], count))


def _split_by_sizes(at: Site) -> Axes:
    size = at.sizes_or_unknown(1, at.node.attr("num_split"))[at.output]
    return replaced(unchanged(at), at.axis(2, at.rank()), None if size == -1 else size)


def _pad(at: Site) -> Axes:
    amounts = needed(at.known.graph.constant_value(at.node.inputs[1]))
    axes = zip(unchanged(at), at.dims(), amounts, strict=False)
    return [strided(dim, int(pair.sum())) if pair.any() else same for same, dim, pair in axes]


_FREE = MOVER.but(flops=no_work, bytes_read=no_work)
_VIEW = _FREE.but(Kind.VIEW, sizes=Site.sizes)
_COPY = _VIEW.but(Kind.COPY | PER_ELEMENT.kind, axes=unchanged)
define("Identity", _COPY, Kind.ELEMENTWISE)
define("StopGradient PreventGradient", _COPY)
define(
    "IdentityN",
    _FREE.but(Kind.VIEW | Kind.RELAY, is_movable=never, keeps_finite=never),
    axes=lambda at: along(at.rank(at.output), at.output),
    hands_on=lambda _, output: slice(output, output + 1),
)
define("EnsureShape", _FREE, Kind.RELAY | Kind.KEEPS_CHANNELS, axes=unchanged, is_movable=never)
define("Reshape", _VIEW, Kind.KEEPS_CHANNELS, axes=_reshape, is_movable=never)
define("ExpandDims", _VIEW, axes=_expand_dims)
define("Squeeze", _VIEW, axes=_squeeze)
define("Transpose", MOVER, axes=_transpose)
define("ReverseV2 Roll", MOVER)

define("Pack", MOVER, axes=_pack, sizes=_joined_sizes, hands_on=inputs(None))
define("ConcatV2", MOVER, axes=_concat, sizes=_joined_sizes, hands_on=inputs(-1))
define("Unpack", MOVER, Kind.SPLIT, axes=_unpack, sizes=lambda at: at.sizes()[at.output :][:1])
define("Split", MOVER, Kind.SPLIT, axes=_split, hands_on=inputs(1, 2))
define("SplitV", MOVER, Kind.SPLIT, axes=_split_by_sizes)
define("Pad", MOVER, Kind.KEEPS_CHANNELS, axes=_pad, change=Change.PADDED)
define("PadV2", MOVER, Kind.KEEPS_CHANNELS, axes=_pad, hands_on=inputs(0, 3, 2))

define("DynamicPartition", hands_on=inputs(1))
define(
    "DynamicStitch ParallelDynamicStitch",
    hands_on=lambda node, _: slice(node.attr("N"), None),
    change=Change.PADDED,
)
define("SparseToDense", hands_on=inputs(2, 4))
define("SparseReorder SparseSlice", hands_on=inputs(1, 2, to=1))
define("SparseFillEmptyRows", hands_on=inputs(1, 4, 2, to=1))
define("RaggedTensorToTensor", hands_on=inputs(1, 3))
define("RaggedTensorToSparse", hands_on=inputs(-1, None, to=1))
