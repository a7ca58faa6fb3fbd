"""Ops that read a part of a tensor, by ids or by bounds, and ops that count ids."""

from __future__ import annotations

import math

from finalizer.graph.dimensions import strided
from finalizer.graph.ir import Node
from finalizer.graph.ops.axis_maps import Axes, along, unchanged
from finalizer.graph.ops.known import WHOLE, Dims, Site, is_constant, needed, slice_indices
from finalizer.graph.ops.records import (
    MOVER,
    Encodes,
    Kind,
    Op,
    Sized,
    always,
    define,
    inputs,
    never,
    no_work,
)


def _gather(at: Site) -> Axes | None:
    if not at.rank():  # A variable's handle, unless the caller gives it the variable's dims.
        return None
    table, ids, batch = unchanged(at), along(at.rank(1), 1), at.node.attr("batch_dims") or 0
    batch += len(ids) if batch < 0 else 0
    axis = at.axis(2, len(table)) if at.node.op == "GatherV2" else batch
    return [*along(batch, 0, 1), *table[batch:axis], *ids[batch:], *table[axis + 1 :]]


def _gathered_sizes(at: Site) -> Dims:
    sizes = at.sizes()
    return [sizes[pick] if 0 <= pick < len(sizes) else None for pick in at.integers(1)]


def _slice(at: Site) -> Axes:
    axes, bounds = unchanged(at), (at.sizes_or_unknown(each, at.rank()) for each in (1, 2))
    for axis, (dim, begin, size) in enumerate(zip(at.dims(), *bounds, strict=True)):
        if size != -1:
            axes[axis] = size
        elif begin != 0:
            axes[axis] = strided(dim, -begin) if isinstance(begin, int) else None
    return axes


def _slice_sizes(at: Site) -> Dims:
    begin, size = at.integers(1), at.integers(2)
    return at.sizes()[begin[0] :][: None if size[0] < 0 else size[0]] if begin and size else None


def _strided_slice(at: Site) -> Axes:
    axes, result = iter(unchanged(at)), Axes()
    for index in needed(slice_indices(at.known, at.node, at.rank())):
        axis = 1 if index is None else next(axes)
        if index is None or index in WHOLE:
            result.append(axis)
        elif isinstance(index, slice):
            result.append(None)
    return result


def _strided_slice_sizes(at: Site) -> Dims:
    sizes, indices = at.sizes(), needed(slice_indices(at.known, at.node, 1))
    index = next(each for each in indices if each is not None)
    if isinstance(index, slice):
        return sizes[index] if is_constant(index) else None
    return [sizes[index]] if isinstance(index, int) and -len(sizes) <= index < len(sizes) else None


def _segments(at: Site) -> Axes:
    return [*at.sizes_or_unknown(3, 1), *unchanged(at)[1:]]


def _bincount(at: Site) -> Axes:
    return [*unchanged(at)[:-1], *at.sizes_or_unknown(1, 1)]


def _picked_elements(request: Sized, node: Node) -> int:
    return request.elements(node.inputs[1]) * math.prod(request.shape(node.tensor)[1:])


def _picked_bytes(request: Sized, node: Node) -> int:
    return _picked_elements(request, node) * node.attr("T").size


_READS_A_PART = Op(flops=no_work, bytes_read=lambda request, node: request.bytes(node.tensor))
_SLICE = MOVER.but(flops=no_work, bytes_read=_READS_A_PART.bytes_read)
_GATHER = _SLICE.but(can_fail=always, is_movable=never)
define("Slice", _SLICE, Kind.SLICE, axes=_slice, sizes=_slice_sizes)
define("StridedSlice", _SLICE, Kind.SLICE, axes=_strided_slice, sizes=_strided_slice_sizes)
define(
    "GatherV2",
    _GATHER.but(Kind.GATHER, axes=_gather, sizes=_gathered_sizes),
    is_movable=lambda node: not node.attr("batch_dims"),
)
define("Gather", _GATHER, Kind.GATHER, axes=_gather)
define("GatherNd", _GATHER, Kind.ND_GATHER)
define("ResourceGather", _READS_A_PART, Kind.GATHER, axes=_gather, hands_on=inputs(1))
define("ResourceGatherNd", _READS_A_PART, Kind.ND_GATHER, hands_on=inputs(1))
define("RaggedGather TensorListGather TensorArrayGatherV3", _READS_A_PART)

_SEGMENTS = Op(Kind.SEGMENT_GATHER, flops=_picked_elements, bytes_read=_picked_bytes)
for _name in ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"):
    define(_name, _SEGMENTS)
    define(f"{_name}WithNumSegments", _SEGMENTS, axes=_segments, keeps_finite=always)

define("Bincount", encodes=Encodes(0, 1))
define("DenseBincount", encodes=Encodes(0, 1), axes=_bincount, keeps_finite=always)
define("RaggedBincount", encodes=Encodes(1, 2))
define("SparseBincount", encodes=Encodes(1, 3))
for _name in ("Sum", "Prod", "Min", "Max"):
    define(f"UnsortedSegment{_name}", encodes=Encodes(1, 2, axis=0))
