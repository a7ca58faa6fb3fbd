"""Computes each feature's ids once, and drops the per-feature steps that change nothing.

    select(ids < 0, ids + n, ids)  =  ids     for a hash, a bucket or a vocabulary
    reshape(x, [shape(x)[0], n])   =  x, or squeeze(x)

The wide and the deep side of a model each hash or look up the same feature. The server merges
some of those repeats by itself, but never a vocabulary look-up.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import Match, op
from finalizer.rewrite import cleanup
from finalizer.rewrite.analysis.id_ranges import IdRanges, filler_of
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.columns.dense_values import skipped_nodes
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule, require, rule
from finalizer.runtime.meta_graph import assets_of

JOINED = "joined"  # The role of a node that puts features side by side.
_DEEPEST = 8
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
    # Two reads of a reference variable may see different values.
    return ops.is_pure(node.op) and not any(map(editor.graph.is_reference, node.inputs))


@rule(op(ops.SELECTS, "test", "then", "else"))
def _drop_decided_select(at: Attempt, found: Match) -> Replacement:
    graph, shapes, old = at.graph, at.shapes, at.node.tensor
    require(graph.dtype(old).is_integer)
    holds = at.editor.once(IdRanges).of(found["test"]).value
    require(holds is not None)
    chosen, dims = found["then" if holds else "else"], shapes.dims(old)
    skipped = skipped_nodes(graph, {old: chosen})
    live = [each for each in skipped if not at.workspace.is_fixed(each.tensor)]
    # Anything else might fail, and so decide that the request does.
    require(all(each.op in ops.ELEMENTWISE - {"FloorDiv", "FloorMod", "Pow"} for each in live))
    others = {each for step in live for each in step.inputs if graph[each] not in live} - {chosen}
    require((dims and dims == shapes.dims(chosen)) or all(shapes.rank(t) == 0 for t in others))
    return Replacement(chosen, bypassed=skipped)


@rule(op("Reshape", "x", "sizes"))
def _drop_flattening(at: Attempt, found: Match) -> Replacement:
    dims = require(at.shapes.dims(x := found["x"]))
    require(len(dims) >= 2 and set(dims[1:-1]) <= {1})
    width = require(dims[-1] if isinstance(dims[-1], int) else None)
    require(at.shapes.sizes_in(found["sizes"]) in ((dims[0], width), (-1, width)))
    if x.node in at.graph.fed:
        # A server checks no shape, and this reshape is why a vector passes for a column.
        require(not at.workspace.is_fixed(found["sizes"]))
        return Replacement(at.build.reshape(x, [-1, width], "flat"))
    return Replacement(at.build.squeeze(x, range(1, len(dims) - 1), "flat") if dims[2:] else x)


def _twins(editor: Editor) -> Iterator[tuple[Node, Node]]:
    """Each table that is filled like an earlier one, with that one."""
    workspace, graph = editor.workspace, editor.graph
    assets = assets_of(workspace.model.source.meta_graph)
    files = {Tensor.parse(tensor).node: name for tensor, name in assets.items()}

    def recipe(node: Node, inputs: tuple[Tensor, ...], depth: int = 0) -> Hashable:
        return node.settings(), tuple(source(each, depth + 1) for each in inputs)

    def source(tensor: Tensor, depth: int) -> Hashable:
        node = graph[tensor]
        if node.name in graph.fed or depth > _DEEPEST or not ops.is_pure(node.op):
            return files.get(node.name, tensor)
        return tensor.output, recipe(node, node.inputs, depth)

    first: dict[Hashable, Node] = {}
    for table in [node for node in graph.order() if node.op == "HashTableV2"]:
        if not workspace.is_fixed(table.tensor) or not (filler := filler_of(workspace, table)):
            continue
        dtypes = table.attr("key_dtype"), table.attr("value_dtype")
        twin = first.setdefault((dtypes, recipe(filler, filler.inputs[1:])), table)
        if twin is not table:
            yield table, twin


@region_rule(_twins)
def _share_equal_tables(at: Attempt, twin: Node) -> Replacement:
    """An Estimator builds a feature's vocabulary once for each side of the model."""
    loading = at.graph.ancestors(filter(None, [at.workspace.model.init_op]))
    readers = require([user for user in at.graph.users(at.node.name) if user.name not in loading])
    detail = f"it has the entries of {twin.label}, so requests read that one"
    return Replacement(twin.tensor, detail, readers=readers)


def _run(editor: Editor) -> None:
    (_drop_flattening | _drop_decided_select)(editor)
    _share_equal_tables(editor)
    merge_repeated_ids(editor)


PASS = Pass("shared ids", Numerics.EXACT, _run, Stage.COLUMNS + 40, repeats=True)
