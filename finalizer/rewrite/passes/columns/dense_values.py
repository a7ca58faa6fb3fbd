"""Repeats the work on a SparseTensor's values on the dense tensor that they were picked from."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.records import RECORDS, Kind, never
from finalizer.graph.patterns import match, op
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.passes.base import Editor

# Elementwise, and they fail on no value, so they may also run on the missing ones.
TOTAL_OPS = ops.SELECTS | {
    name
    for name, record in RECORDS.items()
    if Kind.IN_PLACE | Kind.BROADCASTING in record.kind
    and record.is_exact
    and record.can_fail is never
}
_MOST_OPS = 64


def on_dense(
    editor: Editor,
    ranges: IdRanges,
    build: Builder,
    values: Tensor,
    source_of: Callable[[Tensor], Tensor | None],
) -> Tensor | None:
    """None unless `values` follow, each on its own, from tensors that `source_of` knows."""
    graph, shapes = editor.graph, editor.workspace.shapes
    done: dict[Tensor, Tensor | None] = {}

    def visit(tensor: Tensor) -> Tensor | None:
        if tensor not in done and len(done) < _MOST_OPS:
            done[tensor] = None
            done[tensor] = tensor if shapes.rank(tensor) == 0 else source_of(tensor) or redo(tensor)
        return done.get(tensor)

    def redo(tensor: Tensor) -> Tensor | None:
        node = graph[tensor]
        if (only := ranges.of(tensor).value) is not None:
            return build.constant(only, graph.dtype(tensor))
        if found := match(graph, op("Fill", op("Shape", "like"), "value"), tensor):
            return visit(found["like"]) and found["value"]
        if not _is_total(graph, node) or not editor.workspace.is_replaceable(node):
            return None
        inputs = [each for each in map(visit, node.inputs) if each]
        if len(inputs) < len(node.inputs):
            return None
        if node.op in ops.ADDS and ranges.of(inputs[1]).value == 0:
            return inputs[0]
        if node.op in ops.SELECTS:  # Only the newer op takes scalars as branches.
            return build.op("SelectV2", inputs, "ids")
        return build.copy(node, inputs)

    dense = visit(values)
    return dense if dense and shapes.rank(dense) else None


def picked_by(editor: Editor, indices: Tensor) -> Callable[[Tensor], Tensor | None]:
    """The `source_of` for `indices = Where(mask)`: it finds x in `gather_nd(x, indices)`."""
    graph, shapes = editor.graph, editor.workspace.shapes
    wanted = shapes.dims(graph[indices].inputs[0])

    def source_of(values: Tensor) -> Tensor | None:
        found = match(graph, op("GatherNd", "dense", "indices"), values)
        if found and found["indices"] == indices and shapes.dims(found["dense"]) == wanted:
            return found["dense"]
        return None

    return source_of


def skipped_nodes(graph: Graph, results: Mapping[Tensor, Tensor]) -> list[Node]:
    """The nodes whose values the old tensors need, and that the new ones do not wait for."""
    kept = graph.ancestors(new.node for new in results.values())
    starts = [graph[old] for old in results]
    return list(walk(starts, lambda node: (graph[t] for t in node.inputs if t.node not in kept)))


def _is_total(graph: Graph, node: Node) -> bool:
    if node.op == "LookupTableFindV2":  # A mutable table may refuse the empty key.
        return graph[node.inputs[0]].op in ops.STATIC_TABLES
    return node.op in TOTAL_OPS
