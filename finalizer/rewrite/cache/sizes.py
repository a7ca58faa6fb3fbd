"""The sizes of the fixed tensors, found before any large one is computed."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from finalizer.base.units import size_text
from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shape, Shapes
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES, is_stored
from finalizer.rewrite.cache.evaluate import evaluate_lazily
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import Array

_WORKING_BYTES = 1 << 30  # A step on the way to a smaller result may be this large in any case.
_ROUNDS = 12
_SIZELESS = (tf.resource, tf.variant)
# Their shapes depend on values, yet are bounded by their inputs' sizes: they are safe to try.
_BOUNDED = (
    *("Where", "Unique", "ListDiff", "DynamicPartition", "LookupTable", "StringSplit"),
    *("NonMaxSuppression", "SparseReshape", "SparseAdd", "SparseSlice", "SparseConcat"),
    *("SparseFillEmptyRows", "SparseSegment", "Segment", "RaggedGather", "TensorListStack"),
)


@dataclass
class Sizes:
    """`refused` says why a node must not be computed; `unreachable` adds all that follows it."""

    shapes: Shapes
    refused: dict[str, str]
    unreachable: set[str]


def size_fixed_nodes(workspace: Workspace) -> Sizes:
    """Where a shape depends on values, computes just enough to learn it, and infers again."""
    model, graph = workspace.model, workspace.graph
    order = [node for node in graph.order() if node.name in workspace.fixed]
    measured: dict[str, list[Shape]] = {
        node.name: [model.variables[node.inputs[0].node].shape]
        for node in order
        if node.op == "ReadVariableOp" and node.inputs[0].node in model.variables
    }
    values: dict[Tensor, Array] = {}
    sizes, unknown = _check_sizes(workspace, order, workspace.shapes)
    for _ in range(_ROUNDS if unknown else 0):
        shapes = Shapes(graph, model.versions, workspace.fixed, measured, values)
        sizes, unknown = _check_sizes(workspace, order, shapes)
        integers = {
            tensor
            for node in unknown
            for tensor in node.inputs
            if graph.dtype(tensor) in (tf.int32, tf.int64)
            and graph[tensor].op != "Const"
            and shapes.bytes(tensor) <= SMALL_BYTES
        }
        trials = [node for node in unknown if _is_safe_to_try(workspace, node)]
        outputs = {node.name: graph.outputs(node) for node in trials}
        wanted = (integers - values.keys()).union(*outputs.values())
        if not wanted:
            break
        found = dict(evaluate_lazily(model, sorted(wanted), shapes))
        values |= {tensor: found[tensor] for tensor in integers - values.keys()}
        measured |= {
            name: [found[each].shape for each in tensors] for name, tensors in outputs.items()
        }
    return sizes


def _is_safe_to_try(workspace: Workspace, node: Node) -> bool:
    is_wanted = node.op.startswith(_BOUNDED) or node.origin in workspace.selection.forced
    has_sizes = all(dtype not in _SIZELESS for dtype in workspace.graph.dtypes(node))
    return (is_wanted or node.op in ops.BRANCHES) and has_sizes


def _check_sizes(
    workspace: Workspace, order: list[Node], shapes: Shapes
) -> tuple[Sizes, list[Node]]:
    graph, sizes, unknown = workspace.graph, Sizes(shapes, {}, set()), []
    limit = max(_WORKING_BYTES, workspace.budget + workspace.weight_bytes)
    forced = graph.ancestors(n.name for n in order if n.origin in workspace.selection.forced)
    for node in order:
        if any(tensor.node in sizes.unreachable for tensor in node.inputs):
            sizes.unreachable.add(node.name)
            continue
        if is_stored(node):
            continue
        outputs = [each for each in graph.outputs(node) if graph.dtype(each) not in _SIZELESS]
        if any(shapes.full(tensor) is None for tensor in outputs):
            unknown.append(node)
            sizes.refused[node.name] = "its shape depends on values; use --force to cache it"
        elif (size := sum(map(shapes.bytes, outputs))) > limit and node.name not in forced:
            sizes.refused[node.name] = (
                f"it takes {size_text(size)}, over the size budget of {size_text(workspace.budget)}"
            )
        if node.name in sizes.refused:
            sizes.unreachable.add(node.name)
    return sizes, unknown
