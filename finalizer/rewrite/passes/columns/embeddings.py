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

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.ir import Tensor
from finalizer.graph.ops.known import slice_indices
from finalizer.graph.patterns import Match, constant, either, match, op
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.columns.dense_values import on_dense, picked_by, skipped_nodes
from finalizer.rewrite.passes.columns.sparse import PARSERS, Layout, SparseFacts
from finalizer.rewrite.passes.columns.tables import is_cheap_to_copy, reshapes_of
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule
from finalizer.rewrite.workspace import Workspace

_COMBINERS = frozenset({"SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"})
_IS_EMPTY = op("Tile", op("Reshape", "is_empty", constant([-1, 1])), "repeats")
_ZEROED = op(ops.SELECTS, _IS_EMPTY, op("ZerosLike", "combined"), "combined")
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


class _Facts:
    """What one run of the pass knows. `need_rows` are the results that refused an empty batch."""

    def __init__(self, workspace: Workspace) -> None:
        self.sparse, self.ranges = SparseFacts(workspace.shapes), IdRanges(workspace)
        self.need_rows: list[Tensor] = []


@rule(_ZEROED)
def _look_up(at: Attempt, zeroed: Match) -> Replacement:
    facts = at.editor.once(_Facts)
    lookup = _recognise(at, facts, zeroed)
    gathered = _single_valued(at, facts, lookup)
    result = gathered or _any_number_of_values(at, facts.ranges, lookup)
    # The reshapes after it that give it the shape which it has go too.
    results, dims = {}, (lookup.layout.rows, lookup.width)

    def idle_reshapes(tensor: Tensor) -> list[Tensor]:
        return reshapes_of(at.workspace, tensor, lambda each: facts.sparse.sizes_in(each) == dims)

    for tensor in walk([at.node.tensor], idle_reshapes):
        results[tensor], facts.sparse.given_dims[tensor] = result, dims
    return Replacement(
        results,
        f"one {'gather' if gathered else 'segment op'} in place of the sparse look-up",
        skipped_nodes(at.graph, results),
        then=lambda made: facts.need_rows.extend(made.values() if lookup.layout.needs_rows else ()),
    )


def _recognise(at: Attempt, facts: _Facts, zeroed: Match) -> _Lookup:
    graph, sparse = at.graph, facts.sparse
    unknown = "its ops differ from those of safe_embedding_lookup_sparse"
    weighted = "its values have weights, or its combiner is not sum, mean or sqrtn"
    combined = at.match(_COMBINED, zeroed["combined"], weighted)
    filled = at.match(_FILLED, combined["filled"], unknown)
    _, filled_ids, is_empty, _ = graph.outputs(combined.node("filled"))
    table, picks = combined["data"], combined["picks"]
    if (unique := graph[picks]).op == "Unique" and picks.output == 1:
        is_plain = ops.gathers_rows(graph, graph[table]) and graph[table].inputs[1] == unique.tensor
        require(is_plain, "its rows are clipped, or come from a table that may change")
        table, picks = graph[table].inputs[0], unique.inputs[0]
    shape = at.shapes.full(table) or ()
    layout = require(sparse.layout(filled["indices"], filled["shape"]), unknown)
    require(
        (picks, zeroed["is_empty"]) == (filled_ids, is_empty)
        and all(ops.gathers_rows(graph, filled.node(each)) for each in ("kept_indices", "kept_ids"))
        and slice_indices(sparse, combined.node("slice"), 2) == [slice(None, None, 1), 0]
        and len(shape) == 2
        and sparse.sizes_in(zeroed["repeats"]) == (1, shape[1])
        and facts.ranges.of(filled["filler"]).fits(shape[0]),
        unknown,
    )
    require(sparse.is_sorted_by_row(layout.indices), "its sparse indices may come in any order")
    combiner, kept = zeroed.node("combined").op, filled.node("kept_ids").inputs[1]
    return _Lookup(table, shape[0], shape[1], combiner, layout, filled["ids"], kept)


def _single_valued(at: Attempt, facts: _Facts, lookup: _Lookup) -> Tensor | None:
    graph, build, layout, table = at.graph, at.build, lookup.layout, lookup.table
    column, present = (layout.rows, 1), None

    def flattened(values: Tensor) -> Tensor | None:
        found = match(graph, op("Reshape", "dense", constant([-1])), values)
        return found["dense"] if found and facts.sparse.dims(found["dense"]) == column else None

    if found := match(graph, op("Where", "mask"), layout.indices):
        present, source_of = found["mask"], picked_by(at.editor, layout.indices)
        if facts.sparse.dims(present) != column or graph.dtype(present) != tf.bool:
            return None
    elif facts.sparse.fills_a_column(layout):
        source_of = flattened
    else:
        return None
    if not (ids := on_dense(at.editor, facts.ranges, build, lookup.ids, source_of)):
        return None
    if (bounds := facts.ranges.of(ids)).low < 0:
        is_id = build.at_least(ids, 0, "is_id")
        present = build.both(present, is_id, "present") if present else is_id

    def gather(table: Tensor, missing: int) -> Tensor:
        picks = build.where(present, ids, missing, "ids") if present else ids
        return build.gather(table, build.squeeze(picks, [1], "ids"), "rows")

    if not present:
        return gather(table, 0)
    # An id just past the table must fail, and would find the row of zeros.
    if bounds.high < lookup.count and is_cheap_to_copy(at.workspace, table):
        zeros = build.constant(np.zeros([1, lookup.width]), graph.dtype(table))
        return gather(build.concat([table, zeros], 0, "table"), lookup.count)
    return build.where(present, gather(table, 0), 0, "rows")


def _any_number_of_values(at: Attempt, ranges: IdRanges, lookup: _Lookup) -> Tensor:
    build, ids, layout = at.build, lookup.ids, lookup.layout
    rows = build.op("Unpack", [layout.indices], "row_numbers", num=2, axis=1)
    if ranges.of(ids).low < 0:
        ids, rows = (build.gather(each, lookup.kept, "kept") for each in (ids, rows))
    parser = at.graph[layout.shape]
    if parser.op in PARSERS and at.graph[layout.indices] is parser:  # One op for all features.
        count = build.op("Size", parser.inputs[:1], "batch")
    else:
        count = build.cast(build.gather(layout.shape, 0, "batch"), tf.int32, "batch")
    return build.op(f"{lookup.combiner}WithNumSegments", [lookup.table, ids, rows, count], "rows")


def _refuse_empty_batches(editor: Editor, results: list[Tensor]) -> None:
    """A linear model fails on an empty batch, once for each feature. Once for their sum will do."""
    graph, guarded = editor.graph, dict[Tensor, None]()
    for result in (each for each in results if each.node in graph.nodes):
        users = graph.users(result)
        guarded[users[0].tensor if [user.op for user in users] == ["AddN"] else result] = None
    for tensor in guarded:
        users, build = graph.users(tensor), editor.build(graph[tensor])
        shape = build.op("Shape", [tensor], "shape", out_type=tf.int64)
        wanted = build.minimum(shape, [tf.int64.max, -1], "shape")
        no_entries = build.constant(np.zeros([0, 2]), tf.int64)
        test = build.op("SparseReshape", [no_entries, shape, wanted], "has_rows")
        checked = build.op("Reshape", [tensor, Tensor(test.node, 1)], "checked")
        editor.redirect(users, {tensor: checked})


def _run(editor: Editor) -> None:
    _look_up(editor)
    if editor.changed:
        _refuse_empty_batches(editor, editor.once(_Facts).need_rows)
        editor.workspace.forget_shapes()  # The old ops hid which sizes are equal.


PASS = Pass("sparse look-up", Numerics.EXACT, _run, Stage.COLUMNS + 20)
