"""Looks up many features at once, in one table that holds all of theirs.

    concat(gather(E_i, ids_i))  =  reshape(gather(concat(E_i), [ids_i + first row of E_i]))
    sum(gather(E_i, ids_i))     =  that gather, summed over the features

An id outside its own table must not find a neighbour's row, so it becomes -1, which fails.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.passes.columns.side_by_side import (
    FEWEST_JOINED,
    JOINS,
    behind_views,
    is_column,
    operands_and_axis,
    side_by_side,
)
from finalizer.rewrite.passes.columns.tables import is_cheap_to_copy
from finalizer.rewrite.workspace import Workspace

_WIDEST_SUMMED_ROW = 16  # Wider rows are added faster one feature at a time.


@dataclass(frozen=True)
class _Lookup:
    """`result` has one of the `count` rows of `table` for each row of the column `ids`."""

    result: Tensor
    table: Tensor
    count: int
    width: int
    ids: Tensor
    tags: frozenset[Hashable]


def _as_lookup(workspace: Workspace, result: Tensor) -> _Lookup | None:
    graph, shapes = workspace.graph, workspace.shapes
    chain = behind_views(workspace, result)
    gather = graph[chain[-1]]
    if not ops.gathers_rows(graph, gather) or not workspace.is_replaceable(gather):
        return None
    table, ids = gather.inputs[:2]
    shape, dims = shapes.full(table) or (), shapes.dims(result) or ()
    if len(shape) != 2 or 0 in shape or len(dims) < 2 or set(dims[1:-1]) - {1}:
        return None
    is_unshared = all(len(graph.users(each)) == 1 for each in chain)
    if not (is_unshared and is_column(workspace, ids) and is_cheap_to_copy(workspace, table)):
        return None
    if graph.dtype(ids) not in (tf.int32, tf.int64):
        return None
    columns = [each for each in behind_views(workspace, ids) if is_column(workspace, each)]
    return _Lookup(result, table, shape[0], shape[1], columns[-1], gather.tags)


def _gather_all(
    workspace: Workspace, build: Builder, lookups: Sequence[_Lookup], blocks: Sequence[Tensor]
) -> Tensor:
    """[rows, features, width]. The `blocks` hold the ids of `lookups`, in order."""
    graph, ranges = workspace.graph, IdRanges(workspace)
    counts = {each.table: each.count for each in lookups}
    starts = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))
    is_short = sum(counts.values()) <= tf.int32.max
    dtype = tf.int32 if is_short and set(map(graph.dtype, blocks)) == {tf.int32} else tf.int64
    blocks = [b if graph.dtype(b) == dtype else build.op("Cast", [b], DstT=dtype) for b in blocks]
    picks = ids = build.concat(blocks, 1, "ids")
    if len(counts) > 1:
        offsets = build.constant([starts[each.table] for each in lookups], dtype)
        picks = build.op("AddV2", [ids, offsets], "ids")
        if not all(ranges.of(each.ids).fits(each.count) for each in lookups):
            limits = build.constant([each.count for each in lookups], dtype)
            is_id = build.op("GreaterEqual", [ids, build.constant(0, dtype)], "in_range")
            fits = build.op("LogicalAnd", [is_id, build.op("Less", [ids, limits])], "in_range")
            picks = build.op("SelectV2", [fits, picks, build.constant(-1, dtype)], "ids")
    table = build.concat(list(counts), 0, "table")
    rows = build.op("GatherV2", [table, picks, build.integers(0)], "ids_of_all_features")
    graph[rows].tags = frozenset().union(*(each.tags for each in lookups))
    return rows


def _join_concatenated(editor: Editor, node: Node) -> None:
    workspace, graph, build = editor.workspace, editor.graph, editor.build(node)
    if node.attr("N") < FEWEST_JOINED:
        return
    operands, axis = operands_and_axis(workspace, node)
    lookups = {each: found for each in operands if (found := _as_lookup(workspace, each))}
    if not axis or len(lookups) < FEWEST_JOINED:
        return

    def kind(operand: Tensor) -> tuple[int, tf.DType] | None:
        found = lookups.get(operand)
        return (found.width, graph.dtype(found.ids)) if found else None

    runs = [(key, list(run)) for key, run in itertools.groupby(operands, kind)]
    shape, parts, joined = [-1, *(workspace.shapes.partial(node.tensor) or ())[1:]], [], 0
    if node.op == "Pack" and (len(runs) > 1 or axis == len(shape) - 1):
        return
    for key, run in runs:
        if key is None or len(run) < FEWEST_JOINED:
            parts += run
            continue
        ids = side_by_side(workspace, build, [lookups[each].ids for each in run])
        rows = _gather_all(workspace, build, [lookups[each] for each in run], [ids])
        sizes = [-1, *[1] * (len(shape) - 2), key[0]]
        sizes[axis] *= len(run)
        parts.append(build.reshape(rows, sizes, "rows"))
        joined += len(run)
    if joined:
        editor.replace_if_faster(node, build.concat(parts, axis), f"{joined} look-ups are joined")
    else:
        editor.decline(node, "too few neighbouring look-ups have rows of one width")


def _join_summed(editor: Editor, node: Node) -> None:
    workspace, graph, shapes = editor.workspace, editor.graph, editor.workspace.shapes
    if _is_partial_sum(workspace, node) or graph.dtype(node.tensor) not in (tf.float32, tf.float64):
        return
    terms, pending = [], list(reversed(node.inputs))
    while pending:
        if _is_partial_sum(workspace, graph[term := pending.pop()]):
            pending += reversed(graph[term].inputs)
        else:
            terms.append(term)
    row = (shapes.dims(node.tensor) or ())[1:]
    lookups = [
        found
        for each in terms
        if (found := _as_lookup(workspace, each))
        and found.width <= _WIDEST_SUMMED_ROW
        and (shapes.dims(each) or ())[1:] == row
    ]
    if len(lookups) < FEWEST_JOINED:
        return
    if not _have_as_many_rows(workspace, node, [each.result for each in lookups]):
        editor.decline(node, "a feature may have one row, which the sum would repeat")
        return
    build = editor.build(node)
    lookups, blocks = _in_blocks(workspace, build, lookups)
    total = build.op("Sum", [_gather_all(workspace, build, lookups, blocks), build.integers(1)])
    if len(row) > 1:
        total = build.reshape(total, [-1, *[1] * (len(row) - 1), lookups[0].width])
    joined = {each.result for each in lookups}
    others = [each for each in terms if each not in joined]
    if node.op == "AddN" and others:
        total = build.op("AddN", [*others, total])
    else:
        total = functools.reduce(lambda a, b: build.op(node.op, [a, b]), others, total)
    editor.replace_if_faster(node, total, f"{len(lookups)} look-ups are joined and summed")


def _is_partial_sum(workspace: Workspace, node: Node) -> bool:
    users = workspace.graph.users(node.name)
    return len(users) == 1 and all(
        each.op in ops.ADDS and workspace.is_replaceable(each) and not each.controls
        for each in (node, *users)
    )


def _have_as_many_rows(workspace: Workspace, node: Node, tensors: Sequence[Tensor]) -> bool:
    """Whether every request that needs `node` fails unless they do."""
    graph, shapes = workspace.graph, workspace.shapes
    outputs = graph.descendants([node.name]) & graph.anchors
    always_run = set.intersection(*(graph.ancestors([name], graph.fed) for name in outputs))

    def rows(of: Sequence[Tensor]) -> set[Dim]:
        return {dims[0] for dims in map(shapes.dims, of) if dims}

    equal_sets = [
        rows(each.inputs)
        for each in workspace.live_nodes(JOINS | {"AddN"})
        if each.name in always_run
        and (each.op in ("AddN", "Pack") or operands_and_axis(workspace, each)[1])
    ]
    equal = rows(tensors[:1])
    while linked := [each for each in equal_sets if each & equal and not each <= equal]:
        equal = equal.union(*linked)
    return rows(tensors) <= equal


def _in_blocks(
    workspace: Workspace, build: Builder, lookups: Sequence[_Lookup]
) -> tuple[list[_Lookup], list[Tensor]]:
    """Orders a sum's look-ups so that it shares the ids that the deep side has joined."""
    graph, left, ordered, blocks = workspace.graph, list(lookups), list[_Lookup](), list[Tensor]()
    joins = (user for each in lookups for user in graph.users(each.ids) if user.op in JOINS)
    for join in dict.fromkeys(joins):
        (columns, axis), by_ids = operands_and_axis(workspace, join), {e.ids: e for e in left}
        is_matrix = axis == 1 and workspace.shapes.rank(join.tensor) == 2 and not join.controls
        if is_matrix and len(by_ids.keys() & columns) == len(columns):
            ordered += [by_ids[each] for each in columns]
            left = [each for each in left if each not in ordered]
            blocks.append(join.tensor)
    groups: dict[tuple[str, tf.DType], list[_Lookup]] = {}
    for each in left:
        groups.setdefault((graph[each.ids].op, graph.dtype(each.ids)), []).append(each)
    for group in groups.values():
        ordered += group
        blocks.append(side_by_side(workspace, build, [each.ids for each in group]))
    return ordered, blocks


CONCATENATED = Pass(
    "joined look-ups", Numerics.EXACT, at_each(JOINS, _join_concatenated), Stage.MERGE + 60
)
SUMMED = Pass(
    "summed look-ups",
    Numerics.ROUNDING,
    at_each(ops.ADDS | {"AddN"}, _join_summed),
    Stage.MERGE + 70,
)
