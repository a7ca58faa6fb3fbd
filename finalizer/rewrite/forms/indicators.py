"""Recognises a one-hot, multi-hot or count encoding of ids, in any of its spellings."""

from __future__ import annotations

from dataclasses import dataclass, replace

import tensorflow as tf

from finalizer.graph.dimensions import Dim, product
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import WHOLE, integers_in, slice_indices
from finalizer.graph.patterns import Match, match, op
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.workspace import Workspace

_FLATTENED = op("Reshape", op("OneHot", ..., name="one_hot"), "sizes")
_HOLD_COUNTS = (tf.float32, tf.float64, tf.int32, tf.int64)


@dataclass(frozen=True)
class Indicator:
    """Each row says how often each of `depth` classes is among its `count` ids.

    A row that is wider than `depth` has a block for each id. With `is_set`, an id that comes again
    counts once. `nodes` compute the encoding.
    """

    ids: Tensor
    depth: int
    count: Dim
    nodes: tuple[Node, ...]
    is_set: bool = False
    refuses_negatives: bool = False
    needs_an_id: bool = False  # The greatest of no values is not zero.


def find_indicator(workspace: Workspace, tensor: Tensor) -> Indicator | str | None:
    """The encoding, or why this one cannot be looked up, or None if the tensor is none."""
    width = (workspace.shapes.dims(tensor) or (None,))[-1]
    source, views = behind_reshapes(workspace, tensor)
    if flattened := _flattened_one_hot(workspace, source):
        source, views = flattened["one_hot"], [*views, flattened.nodes[0]]
    node = workspace.graph[source]
    depth = (workspace.shapes.dims(source) or (None,))[-1]
    if not workspace.is_replaceable(node) or not isinstance(width, int) or not width:
        return None
    found: Indicator | str | None = None
    if node.op == "Cast" and node.attr("DstT") in _HOLD_COUNTS and depth == width:
        found = find_indicator(workspace, node.inputs[0])
    elif node.op == "OneHot" and isinstance(depth, int) and depth and width % depth == 0:
        found = _one_hot(workspace, node, depth, width // depth)
    elif node.op in ("Sum", "Max") and depth == width:
        found = _reduced(workspace, node, width)
    elif node.op == "DenseBincount" and depth == width:
        found = _counted(workspace, node, width)
    if isinstance(found, Indicator):
        return replace(found, nodes=(*views, node, *found.nodes))
    return found


def _flattened_one_hot(workspace: Workspace, tensor: Tensor) -> Match | None:
    """Its sizes need not be known to fit, since the ids are then reshaped alike."""
    found = match(workspace.graph, _FLATTENED, tensor)
    sizes = found and integers_in(workspace.shapes, found["sizes"])
    is_flat = sizes and len(sizes) == 2 and workspace.is_replaceable(workspace.graph[tensor])
    return found if is_flat else None


def behind_reshapes(workspace: Workspace, tensor: Tensor) -> tuple[Tensor, list[Node]]:
    """The tensor that this one is a reshape of in every request, and the nodes in between."""
    graph, shapes, nodes = workspace.graph, workspace.shapes, []
    while _only_reshapes(shapes, node := graph[tensor]):
        before, after = shapes.dims(node.inputs[0]), shapes.dims(tensor)
        if before is None or after is None or product(before) != product(after):
            break
        if not workspace.is_replaceable(node):
            break
        tensor = node.inputs[0]
        nodes.append(node)
    return tensor, nodes


def _only_reshapes(shapes: Shapes, node: Node) -> bool:
    if node.op == "StridedSlice" and (rank := shapes.rank(node.inputs[0])) is not None:
        indices = slice_indices(shapes, node, rank)
        return indices is not None and all(each is None or each in WHOLE for each in indices)
    return node.op in ("Reshape", "Squeeze", "ExpandDims", "EnsureShape")


def _one_hot(workspace: Workspace, node: Node, depth: int, count: int) -> Indicator | str:
    if node.attr("axis") not in (-1, workspace.shapes.rank(node.inputs[0])):
        return "the classes are not along the last axis"
    if [workspace.graph.constant_value(each) for each in node.inputs[2:]] != [1, 0]:
        return "the encoding has other values than 1 and 0"
    return Indicator(node.inputs[0], depth, count, ())


def _reduced(workspace: Workspace, node: Node, depth: int) -> Indicator | str | None:
    dims = workspace.shapes.dims(node.inputs[0]) or ()
    is_over_ids = integers_in(workspace.shapes, node.inputs[1]) in ([-2], [len(dims) - 2])
    if len(dims) < 2 or not is_over_ids or node.attr("T") not in _HOLD_COUNTS:
        return None
    inner = find_indicator(workspace, node.inputs[0])
    if not isinstance(inner, Indicator):
        return inner
    if inner.count != 1 or inner.depth != depth or dims[-2] == 0:
        return None
    return replace(inner, count=dims[-2], is_set=node.op == "Max", needs_an_id=node.op == "Max")


def _counted(workspace: Workspace, node: Node, depth: int) -> Indicator | str | None:
    ids, _, weights = node.inputs
    if len(dims := workspace.shapes.dims(ids) or ()) != 2 or dims[1] == 0:
        return None
    if workspace.shapes.dims(weights) != (0,):
        return "the ids have weights"
    return Indicator(ids, depth, dims[1], (), node.attr("binary_output"), refuses_negatives=True)
