"""Ops that read shapes, and ops that make a tensor from a shape or a few values."""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.dimensions import product
from finalizer.graph.ir import Node
from finalizer.graph.ops.axis_maps import Axes, inserted, unchanged
from finalizer.graph.ops.elementwise import PER_ELEMENT
from finalizer.graph.ops.known import Dims, Site
from finalizer.graph.ops.layout import LONGEST_SHAPE
from finalizer.graph.ops.records import (
    PLAIN,
    Encodes,
    Kind,
    Op,
    Sized,
    all_inputs,
    always,
    define,
    inputs,
    never,
    no_work,
)


def _literal_sizes(at: Site) -> Dims:
    value = at.node.attr("value")
    is_short = all(dim.size <= LONGEST_SHAPE for dim in value.tensor_shape.dim)
    is_integer = at.node.attr("dtype") in (tf.int32, tf.int64)
    return tf.make_ndarray(value).reshape(-1).tolist() if is_short and is_integer else None


def _tile(at: Site) -> Axes:
    axes = zip(unchanged(at), at.dims(), at.sizes_or_unknown(1, at.rank()), strict=True)
    return [same if times == 1 else times and product([dim, times]) for same, dim, times in axes]


def _range(at: Site) -> Axes | None:
    return [*at.sizes(1)] if (at.sizes(0), at.sizes(2)) == ((0,), (1,)) else None


def _parsed(at: Site) -> Axes | None:
    dense, shapes = at.output - 3 * at.node.attr("num_sparse"), at.node.attr("dense_shapes")
    return [*at.dims(), *[None] * len(shapes[dense].dim)] if 0 <= dense < len(shapes) else None


def _inputs_and_result(request: Sized, node: Node) -> int:
    return all_inputs(request, node) + request.bytes(node.tensor)  # Writing is all that they do.


define("Const", can_fail=never, sizes=_literal_sizes)
define("ParseExampleV2", axes=_parsed)

_READER = Op(Kind.SHAPE_READER, reads_values=False, flops=no_work, bytes_read=no_work)
define("Shape ShapeN", _READER, can_fail=never, sizes=lambda at: at.dims(at.output))
define("Size", _READER, can_fail=never, sizes=lambda at: [product(at.dims())])
define("Rank VariableShape", _READER, can_fail=never)

_REPEATER = Op(Kind.REPEATER, keeps_finite=always, bytes_read=_inputs_and_result)
_SPREADS = _REPEATER.but(Kind.KEEPS_CHANNELS)
_MOVABLE = PLAIN.but(Kind.REPEATER, bytes_read=_inputs_and_result)
define("ZerosLike OnesLike", _MOVABLE, PER_ELEMENT.kind, axes=unchanged, reads_values=False)
define("Tile", _MOVABLE, axes=_tile, hands_on=inputs(1))
define(
    "OneHot",
    _MOVABLE.but(encodes=Encodes(0, 1)),
    axes=lambda at: inserted(unchanged(at), at.node.attr("axis"), None),
)
define("Fill", _REPEATER, axes=lambda at: [*at.sizes(0)], hands_on=inputs(1, 2))
define("BroadcastTo", _SPREADS, axes=lambda at: [*at.sizes(1)], hands_on=inputs(1))
define("Range", _REPEATER, axes=_range)
define("Diag MatrixDiag MatrixDiagV2 MatrixDiagV3", _REPEATER)
