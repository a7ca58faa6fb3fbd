"""Has an id that is out of range fail on a GPU too, where a rewrite moved its gather.

A GPU's gather gives zeros for it. Work that was after the gather made something else of those.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.analysis.weights_only import is_stored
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
    """Before the gather: beside it, the check would cost a second thread."""
    for node, size in gathers.items():
        build, dtype = Builder(graph, node), graph.dtype(node.inputs[1])
        dtype = dtype if dtype == tf.int32 else tf.int64
        if size is None:
            shape = build.op("Shape", node.inputs[:1], "sizes", out_type=dtype)
            limit = build.gather(shape, _axis(graph, node))
        else:
            limit = build.constant(min(size, dtype.max), dtype)
        ids = build.reshape(build.cast(node.inputs[1], dtype), [-1], "ids")
        low, high = (build.op(kind, [ids, 0], "ids") for kind in ("Min", "Max"))
        fits = build.both(build.at_least(low, 0), build.less(high, limit), "in_range")
        if not is_stored(graph[node.inputs[0]]):  # No gather checks its ids in an empty tensor.
            is_empty = build.equal(build.op("Size", node.inputs[:1], "size"), 0, "is_empty")
            fits = build.op("LogicalOr", [fits, is_empty], "in_range")
        text = f"An id at {node.label} is out of range. The smallest, the largest and the size:"
        said = [build.constant(text.encode(), tf.string), low, high, limit]
        check = build.op("Assert", [fits, *said], "check")
        graph.connect(node, controls=[*node.controls, check.node])


def _axis(graph: Graph, node: Node) -> int:
    axes = map(graph.constant_value, node.inputs[2:])
    return next((int(axis) for axis in axes if axis is not None), 0)
