"""Has an id that is out of range fail on a GPU too, where a rewrite moved its gather.

A GPU's gather gives zeros for it. Work that was after the gather made something else of those.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.rewrite.passes.columns.id_ranges import IdRanges
from finalizer.rewrite.tags import MOVED_GATHER
from finalizer.rewrite.workspace import Workspace


def gathers_to_check(workspace: Workspace) -> dict[Node, int | None]:
    """Each with the size that it gathers from, if that is known."""
    graph, ranges, found = workspace.graph, IdRanges(workspace), dict[Node, int | None]()
    for node in graph.order():
        if MOVED_GATHER in node.tags and not workspace.is_fixed(node.tensor):
            shape = workspace.shapes.partial(node.inputs[0])
            size = shape[_axis(graph, node)] if shape else None
            if size is None or not ranges.of(node.inputs[1]).fits(size):
                found[node] = size
    return found


def add_id_checks(graph: Graph, gathers: dict[Node, int | None]) -> None:
    for node, size in gathers.items():
        build, ids, uses = Builder(graph, node), node.inputs[1], graph.uses(node.tensor)
        dtype = tf.int32 if graph.dtype(ids) == tf.int32 else tf.int64
        if size is None:
            shape = build.op("Shape", node.inputs[:1], "sizes", out_type=dtype)
            limit = build.op("GatherV2", [shape, *map(build.integers, (_axis(graph, node), 0))])
        else:
            limit = build.constant(min(size, dtype.max), dtype)
        text = build.constant(f"An id at {node.label} is out of range.".encode(), tf.string)
        check = build.op(
            "Assert", [_are_below(build, build.cast(ids, dtype), limit), text], "check"
        )
        graph.connect(graph[check], controls=[node.name])  # A CPU's gather has the better message.
        checked = build.op("Identity", [node.tensor], "checked")
        graph.connect(graph[checked], controls=[check.node])
        for user, _ in uses:
            graph.connect(user, [checked if each == node.tensor else each for each in user.inputs])


def _are_below(build: Builder, ids: Tensor, limit: Tensor) -> Tensor:
    flat, zero = build.reshape(ids, [-1], "ids"), build.op("ZerosLike", [limit], "zero")
    low, high = (build.op(kind, [flat, build.integers(0)], "ids") for kind in ("Min", "Max"))
    tests = build.op("GreaterEqual", [low, zero], "ids"), build.op("Less", [high, limit], "ids")
    return build.op("LogicalAnd", tests, "in_range")


def _axis(graph: Graph, node: Node) -> int:
    axes = map(graph.constant_value, node.inputs[2:])
    return next((int(axis) for axis in axes if axis is not None), 0)
