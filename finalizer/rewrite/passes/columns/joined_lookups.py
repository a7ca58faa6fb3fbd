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

from finalizer.base.walk import post_order, walk
from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.columns.side_by_side import (
    FEWEST_JOINED,
    JOINS,
    behind_views,
    is_column,
    operands_and_axis,
    side_by_side,
)
from finalizer.rewrite.passes.columns.tables import is_cheap_to_copy
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule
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
    picks = ids = build.concat([build.cast(each, dtype, "folded") for each in blocks], 1, "ids")
    if len(counts) > 1:
        picks = build.add(ids, [starts[each.table] for each in lookups], "ids")
        if not all(ranges.of(each.ids).fits(each.count) for each in lookups):
            # Read as unsigned, a negative id is too large, so one comparison will do.
            unsigned = build.op("Bitcast", [ids], "ids", type=tf.as_dtype(f"u{dtype.name}"))
            fits = build.less(unsigned, [each.count for each in lookups], "in_range")
            picks = build.where(fits, picks, -1, "ids")
    rows = build.gather(build.concat(list(counts), 0, "table"), picks, "ids_of_all_features")
    graph[rows].tags = frozenset().union(*(each.tags for each in lookups))
    return rows


@rule(op(JOINS, ..., where=lambda node: node.attr("N") >= FEWEST_JOINED))
def _join_concatenated(at: Attempt, _: Match) -> Replacement:
    workspace, build = at.workspace, at.build
    operands, axis = operands_and_axis(workspace, at.node)
    lookups = {each: found for each in operands if (found := _as_lookup(workspace, each))}
    require(axis and len(lookups) >= FEWEST_JOINED)
    kinds = {each: (found.width, at.graph.dtype(found.ids)) for each, found in lookups.items()}
    runs = [(key, list(run)) for key, run in itertools.groupby(operands, kinds.get)]
    rank, parts, joined = require(at.shapes.rank(at.node.tensor)), [], 0
    require(at.node.op != "Pack" or (len(runs) == 1 and axis != rank - 1))
    for key, run in runs:
        if key is None or len(run) < FEWEST_JOINED:
            parts += run
            continue
        ids = side_by_side(workspace, build, [lookups[each].ids for each in run])
        rows = _gather_all(workspace, build, [lookups[each] for each in run], [ids])
        sizes = [-1, *[1] * (rank - 2), key[0]]
        sizes[axis] *= len(run)
        parts.append(build.reshape(rows, sizes, "rows"))
        joined += len(run)
    require(joined, f"fewer than {FEWEST_JOINED} neighbouring look-ups have rows of one width")
    return Replacement(build.concat(parts, axis), f"{joined} look-ups are joined", if_faster=True)


@rule(op(ops.ADDS | {"AddN"}, ...))
def _join_summed(at: Attempt, _: Match) -> Replacement:
    workspace, node, build = at.workspace, at.node, at.build
    require(at.graph.dtype(node.tensor) in (tf.float32, tf.float64))
    require(not _is_partial_sum(workspace, node))
    terms, row = _terms(workspace, node), (at.shapes.dims(node.tensor) or ())[1:]
    lookups = [
        found
        for each in terms
        if (found := _as_lookup(workspace, each))
        and found.width <= _WIDEST_SUMMED_ROW
        and (at.shapes.dims(each) or ())[1:] == row
    ]
    require(len(joined := [each.result for each in lookups]) >= FEWEST_JOINED)
    reason = "a feature may have one row, which the sum would broadcast to the others' rows"
    require(_have_as_many_rows(workspace, node, joined), reason)

    lookups, blocks = _in_blocks(workspace, build, lookups)
    total = build.op("Sum", [_gather_all(workspace, build, lookups, blocks), 1])
    if len(row) > 1:
        total = build.reshape(total, [-1, *[1] * (len(row) - 1), lookups[0].width])
    others = [each for each in terms if each not in joined]
    if node.op == "AddN" and others:
        total = build.op("AddN", [*others, total])
    else:
        total = functools.reduce(lambda a, b: build.op(node.op, [a, b]), others, total)
    return Replacement(total, f"{len(lookups)} look-ups are joined and summed", if_faster=True)


def _terms(workspace: Workspace, node: Node) -> list[Tensor]:
    """From left to right. Each goes with its position, since a term may come twice."""

    def operands(term: tuple[Tensor, Node, int]) -> list[tuple[Tensor, Node, int]]:
        adder = workspace.graph[term[0]]
        is_sum = adder is node or _is_partial_sum(workspace, adder)
        return [(each, adder, i) for i, each in enumerate(adder.inputs)] if is_sum else []

    return [
        each[0] for each in post_order([(node.tensor, node, -1)], operands) if not operands(each)
    ]


def _is_partial_sum(workspace: Workspace, node: Node) -> bool:
    users = workspace.graph.users(node.name)
    return len(users) == 1 and all(
        each.op in ops.ADDS and workspace.is_replaceable(each) and not each.controls
        for each in (node, *users)
    )


def _have_as_many_rows(workspace: Workspace, node: Node, tensors: Sequence[Tensor]) -> bool:
    """Whether every request that needs `node` fails unless they do."""
    shapes, always_run = workspace.shapes, workspace.always_run_with(node)

    def rows(of: Sequence[Tensor]) -> set[Dim]:
        return {dims[0] for dims in map(shapes.dims, of) if dims}

    equal_sets = [
        rows(each.inputs)
        for each in workspace.live_nodes(JOINS | {"AddN"})
        if each.name in always_run
        and (each.op in ("AddN", "Pack") or operands_and_axis(workspace, each)[1])
    ]
    equal = walk(rows(tensors[:1]), lambda dim: set().union(*(s for s in equal_sets if dim in s)))
    return rows(tensors) <= set(equal)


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


CONCATENATED = Pass("joined look-ups", Numerics.EXACT, _join_concatenated, Stage.MERGE + 60)
SUMMED = Pass("summed look-ups", Numerics.ROUNDING, _join_summed, Stage.MERGE + 70)
