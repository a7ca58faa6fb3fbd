"""Takes the sparse machinery out of embedding columns and linear models.

`safe_embedding_lookup_sparse` drops negative ids, fills the empty rows, finds the unique ids,
gathers, combines each row, and zeroes the rows that it had filled. That is

    gather([E; 0], where(present, ids, len(E)))         if a row has one value at most, and
    sparse_segment_mean(E, ids, rows, num_segments)     otherwise, as for a tf.Example feature.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.patterns import constant, either, match, op
from finalizer.graph.shape_values import slice_indices
from finalizer.rewrite.analysis.id_ranges import SELECTS, IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.columns.dense_values import on_dense, picked_by, skipped_nodes
from finalizer.rewrite.passes.columns.sparse import PARSERS, Layout, SparseFacts
from finalizer.rewrite.passes.columns.tables import is_cheap_to_copy

_COMBINERS = frozenset({"SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"})
_IS_EMPTY = op("Tile", op("Reshape", "is_empty", constant([-1, 1])), "repeats")
_ZEROED = op(SELECTS, _IS_EMPTY, op("ZerosLike", "combined"), "combined")
_SLICE = op("StridedSlice", "filled", ..., name="slice")
_COMBINED = op(_COMBINERS, "data", "picks", either(op("Cast", _SLICE), _SLICE))
_KEPT = op("Reshape", op("Where", op("GreaterEqual", "ids", constant(0))), constant([-1]))
_FILLED = op(
    "SparseFillEmptyRows",
    op({"Gather", "GatherV2"}, "indices", _KEPT, ..., name="kept_indices"),
    op({"Gather", "GatherV2"}, "ids", _KEPT, ..., name="kept_ids"),
    "shape",
    "filler",
)


@dataclass(frozen=True)
class _Lookup:
    """`ids` are at the places of `layout`, and `kept` are the positions of those not negative."""

    table: Tensor
    count: int
    width: int
    combiner: str
    layout: Layout
    ids: Tensor
    kept: Tensor


def _run(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    nodes = [n for n in workspace.live_nodes(SELECTS) if match(graph, _ZEROED, n.tensor)]
    if not nodes:
        return
    facts, ranges, need_rows = SparseFacts(workspace.shapes), IdRanges(workspace), list[Tensor]()
    for node in nodes:
        lookup = _recognise(editor, facts, ranges, node)
        if isinstance(lookup, str):
            editor.decline(node, lookup)
        elif editor.accepts(node):
            build = editor.build(node)
            result = _single_valued(editor, facts, ranges, build, lookup)
            detail = f"one {'gather' if result else 'segment op'} in place of the sparse look-up"
            result = result or _any_number_of_values(graph, ranges, build, lookup)
            results = dict.fromkeys(_with_idle_reshapes(editor, facts, node, lookup), result)
            made = editor.replace(node, results, detail, skipped_nodes(graph, results))
            need_rows += made.values() if lookup.layout.needs_rows else ()
    _refuse_empty_batches(editor, need_rows)
    if editor.changed:
        workspace.forget_shapes()  # The old ops hid which sizes are equal.


def _recognise(editor: Editor, facts: SparseFacts, ranges: IdRanges, node: Node) -> _Lookup | str:
    """The look-up that ends at `node`, or the reason to leave it."""
    graph, unknown = editor.graph, "it is no plain sparse look-up"
    zeroed = match(graph, _ZEROED, node.tensor)
    if not zeroed or not (combined := match(graph, _COMBINED, zeroed["combined"])):
        return "its values have weights, or another combiner"
    if not (filled := match(graph, _FILLED, combined["filled"])):
        return unknown
    _, filled_ids, is_empty, _ = graph.outputs(combined.node("filled"))
    table, picks = combined["data"], combined["picks"]
    if (unique := graph[picks]).op == "Unique" and picks.output == 1:
        if not ops.gathers_rows(graph, graph[table]) or graph[table].inputs[1] != unique.tensor:
            return "its rows are clipped, or come from a table that may change"
        table, picks = graph[table].inputs[0], unique.inputs[0]
    gathers = [filled.node("kept_indices"), filled.node("kept_ids")]
    shape = editor.workspace.shapes.full(table) or ()
    layout = facts.layout(filled["indices"], filled["shape"])
    if (
        (picks, zeroed["is_empty"]) != (filled_ids, is_empty)
        or not all(ops.gathers_rows(graph, each) for each in gathers)
        or slice_indices(facts, combined.node("slice"), 2) != [slice(None, None, 1), 0]
        or len(shape) != 2
        or facts.sizes_in(zeroed["repeats"]) != (1, shape[1])
        or not ranges.of(filled["filler"]).fits(shape[0])
        or layout is None
    ):
        return unknown
    if not facts.is_sorted_by_row(layout.indices):
        return "its entries may come in any order"
    combiner, kept = zeroed.node("combined").op, gathers[1].inputs[1]
    return _Lookup(table, shape[0], shape[1], combiner, layout, filled["ids"], kept)


def _single_valued(
    editor: Editor, facts: SparseFacts, ranges: IdRanges, build: Builder, lookup: _Lookup
) -> Tensor | None:
    graph, layout = editor.graph, lookup.layout
    column, present = (layout.rows, 1), None

    def flattened(values: Tensor) -> Tensor | None:
        found = match(graph, op("Reshape", "dense", constant([-1])), values)
        return found["dense"] if found and facts.dims(found["dense"]) == column else None

    if found := match(graph, op("Where", "mask"), layout.indices):
        present, source_of = found["mask"], picked_by(editor, layout.indices)
        if facts.dims(present) != column or graph.dtype(present) != tf.bool:
            return None
    elif facts.fills_a_column(layout):
        source_of = flattened
    else:
        return None
    if not (ids := on_dense(editor, ranges, build, lookup.ids, source_of)):
        return None
    dtype, bounds = graph.dtype(ids), ranges.of(ids)
    if bounds.low < 0:
        is_id = build.op("GreaterEqual", [ids, build.constant(0, dtype)], "is_id")
        present = build.op("LogicalAnd", [present, is_id], "present") if present else is_id

    def gather(table: Tensor, missing: int) -> Tensor:
        picks = ids
        if present:
            picks = build.op("SelectV2", [present, ids, build.constant(missing, dtype)], "ids")
        picks = build.op("Squeeze", [picks], "ids", squeeze_dims=[1])
        return build.op("GatherV2", [table, picks, build.integers(0)], "rows")

    if not present:
        return gather(lookup.table, 0)
    # An id just past the table must fail, and would find the row of zeros.
    if bounds.high < lookup.count and is_cheap_to_copy(editor.workspace, lookup.table):
        zeros = build.constant(np.zeros([1, lookup.width]), graph.dtype(lookup.table))
        return gather(build.concat([lookup.table, zeros], 0, "table"), lookup.count)
    return build.op("SelectV2", [present, gather(lookup.table, 0), build.number(0)], "rows")


def _any_number_of_values(
    graph: Graph, ranges: IdRanges, build: Builder, lookup: _Lookup
) -> Tensor:
    ids, layout, zero = lookup.ids, lookup.layout, build.integers(0)
    rows = build.op("Unpack", [layout.indices], "row_numbers", num=2, axis=1)
    if ranges.of(ids).low < 0:
        ids, rows = (
            build.op("GatherV2", [each, lookup.kept, zero], "kept") for each in (ids, rows)
        )
    parser = graph[layout.shape]
    if parser.op in PARSERS and graph[layout.indices] is parser:  # One op for all features.
        count = build.op("Size", parser.inputs[:1], "batch")
    else:
        count = build.op("GatherV2", [layout.shape, zero, zero], "batch")
        count = build.op("Cast", [count], "batch", DstT=tf.int32)
    return build.op(f"{lookup.combiner}WithNumSegments", [lookup.table, ids, rows, count], "rows")


def _with_idle_reshapes(
    editor: Editor, facts: SparseFacts, node: Node, lookup: _Lookup
) -> list[Tensor]:
    """The node's tensor, and the reshapes after it that give it the shape which it has."""
    tensors, dims = [node.tensor], (lookup.layout.rows, lookup.width)
    for tensor in tensors:  # Grows while it is read.
        facts.given_dims[tensor] = dims
        tensors += [
            user.tensor
            for user, _ in editor.graph.uses(tensor)
            if user.op == "Reshape"
            and editor.workspace.is_replaceable(user)
            and facts.sizes_in(user.inputs[1]) == dims
        ]
    return tensors


def _refuse_empty_batches(editor: Editor, results: list[Tensor]) -> None:
    """A linear model fails on an empty batch, once for each feature. Once for their sum will do."""
    graph, guarded = editor.graph, dict[Tensor, None]()
    for result in (each for each in results if each.node in graph.nodes):
        users = graph.users(result)
        guarded[users[0].tensor if [user.op for user in users] == ["AddN"] else result] = None
    for tensor in guarded:
        uses, build = graph.uses(tensor), editor.build(graph[tensor])
        shape = build.op("Shape", [tensor], "shape", out_type=tf.int64)
        wanted = build.op("Minimum", [shape, build.constant([tf.int64.max, -1], tf.int64)], "shape")
        no_entries = build.constant(np.zeros([0, 2]), tf.int64)
        test = build.op("SparseReshape", [no_entries, shape, wanted], "has_rows")
        checked = build.op("Reshape", [tensor, Tensor(test.node, 1)], "checked")
        for user, _ in uses:
            graph.connect(user, [checked if each == tensor else each for each in user.inputs])


PASS = Pass("sparse look-up", Numerics.EXACT, _run, Stage.COLUMNS + 20)
