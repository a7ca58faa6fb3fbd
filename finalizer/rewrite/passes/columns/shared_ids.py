"""Computes each feature's ids once, and drops the per-feature steps that change nothing.

    select(ids < 0, ids + n, ids)  =  ids     for a hash, a bucket or a vocabulary
    reshape(x, [shape(x)[0], n])   =  x, or squeeze(x)

The wide and the deep side of a model each hash or look up the same feature. The server merges
some of those repeats by itself, but never a vocabulary look-up.
"""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.ir import Node
from finalizer.rewrite import cleanup
from finalizer.rewrite.analysis.id_ranges import SELECTS, IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.columns.dense_values import skipped_nodes
from finalizer.rewrite.passes.columns.vocabularies import share_equal_tables

JOINED = "joined"  # The role of a node that puts features side by side.
_TAKE_IDS = ("Gather", "SparseSegment", "OneHot")


def merge_repeated_ids(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    nodes = list(workspace.live_nodes())
    if any(node.op.startswith("Inplace") for node in nodes):
        return  # Such an op needs an input that nothing else reads.
    readers = (node for node in nodes if node.op.startswith(_TAKE_IDS))
    ids = [t.node for node in readers for t in node.inputs if graph.dtype(t).is_integer]
    needed = graph.ancestors(ids, workspace.fixed)
    mergeable = [
        node
        for node in nodes
        if (node.name in needed or node.role == JOINED) and _is_mergeable(editor, node)
    ]
    names = {node.name for node in mergeable}
    if names and editor.accepts(mergeable[0]) and cleanup.merge_repeats(graph, names):
        editor.record(mergeable[0], None)


def _is_mergeable(editor: Editor, node: Node) -> bool:
    if node.controls or node.op in ops.COPIES:
        return False
    if node.op == "LookupTableFindV2":
        return editor.workspace.is_fixed(node.inputs[0])
    graph = editor.graph
    # Two reads of a reference variable may see different values.
    dtypes = (graph.dtypes(graph[each])[each.output] for each in node.inputs)
    return ops.is_pure(node.op) and all(dtype == dtype.base_dtype for dtype in dtypes)


def _drop_decided_choice(editor: Editor, ranges: IdRanges, node: Node) -> None:
    graph, shapes = editor.graph, editor.workspace.shapes
    if not graph.dtype(node.tensor).is_integer:
        return
    if (holds := ranges.of(node.inputs[0]).value) is None:
        return
    results = {node.tensor: node.inputs[1 if holds else 2]}
    skipped, dims = skipped_nodes(graph, results), shapes.dims(node.tensor)
    live = [each for each in skipped if not editor.workspace.is_fixed(each.tensor)]
    # Anything else might fail, and so decide that the request does.
    cannot_fail = all(each.op in ops.ELEMENTWISE - {"FloorDiv", "FloorMod", "Pow"} for each in live)
    others = {each for step in live for each in step.inputs if graph[each] not in live}
    chosen = results[node.tensor]
    has_its_shape = (dims and dims == shapes.dims(chosen)) or all(
        each == chosen or shapes.rank(each) == 0 for each in others
    )
    if has_its_shape and cannot_fail and editor.accepts(node):
        editor.replace(node, results, None, skipped)


def _drop_flattening(editor: Editor, node: Node) -> None:
    shapes, x = editor.workspace.shapes, node.inputs[0]
    dims = shapes.dims(x) or ()
    if len(dims) < 2 or set(dims[1:-1]) - {1} or not isinstance(dims[-1], int):
        return
    is_flattened = shapes.sizes_in(node.inputs[1]) in ((dims[0], dims[-1]), (-1, dims[-1]))
    # A server checks no shape, and this reshape is why a vector passes for a column of numbers.
    is_input = x.node in editor.graph.fed
    if is_input and editor.workspace.is_fixed(node.inputs[1]):
        return
    if is_flattened and dims[-1] and editor.accepts(node):
        build = editor.build(node)
        if is_input:
            x = build.reshape(x, [-1, dims[-1]], "flat")
        elif ones := list(range(1, len(dims) - 1)):
            x = build.op("Squeeze", [x], "flat", squeeze_dims=ones)
        editor.replace(node, x, None)


def _run(editor: Editor) -> None:
    workspace, ranges = editor.workspace, IdRanges(editor.workspace)
    for node in workspace.live_nodes(SELECTS | {"Reshape"}):
        if node.op == "Reshape":
            _drop_flattening(editor, node)
        else:
            _drop_decided_choice(editor, ranges, node)
    share_equal_tables(editor)
    merge_repeated_ids(editor)


PASS = Pass("shared ids", Numerics.EXACT, _run, Stage.COLUMNS + 40, repeats=True)
