"""Joins the parts of a partitioned table, which one server holds together anyway.

    stitch(gather(E_k, ids of part k) for each k)  =  gather(E, ids)

With the "div" strategy, E is the parts one after another. With "mod", their rows take turns.
"""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.patterns import Match, Matcher, either, op
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.columns.dense_values import skipped_nodes
from finalizer.rewrite.passes.columns.tables import reshapes_of, why_not_copied
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, require, rule


def _after_extras(kind: str, tag: str) -> Matcher:
    return op(kind, op("Sub", "ids", f"extras/{tag}"), f"size/{tag}")


_DIV_PART = op("Maximum", op("FloorDiv", "ids", "larger/0"), _after_extras("FloorDiv", "0"))
_DIV_ROW = op(
    ops.SELECTS,
    op("Less", _DIV_PART, "extras/1"),
    op("FloorMod", "ids", "larger/1"),
    _after_extras("FloorMod", "2"),
)
_DIV = op("DynamicPartition", _DIV_ROW, either(op("Cast", _DIV_PART), _DIV_PART))
_MOD_PART = op("FloorMod", "ids", "parts/0")
_MOD = op(
    "DynamicPartition", op("FloorDiv", "ids", "parts/1"), either(op("Cast", _MOD_PART), _MOD_PART)
)
_ROWS = either(_DIV, _MOD)
_POSITIONS = op("DynamicPartition", op("Range", "start", "stop", "step"), "part")


@rule(op({"DynamicStitch", "ParallelDynamicStitch"}, ...))
def _join(at: Attempt, _: Match) -> Replacement:
    node, graph, shapes, build, count = at.node, at.graph, at.shapes, at.build, at.node.attr("N")
    gathers = [graph[each] for each in node.inputs[count:]]
    require(all(ops.gathers_rows(graph, each) for each in gathers))
    positions, rows = graph[node.inputs[0]], graph[gathers[0].inputs[1]]
    numbered, found = at.match(_POSITIONS, positions.tensor), at.match(_ROWS, rows.tensor)
    ids, tables = found["ids"], [each.inputs[0] for each in gathers]
    require(numbered["part"] == rows.inputs[1] and shapes.rank(ids) == 1)
    require(graph.outputs(positions) == list(node.inputs[:count]))
    require(graph.outputs(rows) == [each.inputs[1] for each in gathers])
    bounds = [shapes.sizes_in(numbered[name]) for name in ("start", "stop", "step")]
    require(bounds == [(0,), shapes.dims(ids), (1,)])
    sizes = [require(shapes.full(each))[0] for each in tables]
    is_even = _is_even_split(IdRanges(at.workspace), found, sizes)
    require(is_even, "its parts are not an even split of one table")
    decline_if(*(why_not_copied(at.workspace, each) for each in tables))

    if graph[ids].op == "Reshape" and shapes.dims(graph[ids].inputs[0]) == shapes.dims(ids):
        ids = graph[ids].inputs[0]
    table = build.concat(tables, 0, "table")
    if "parts/0" in found:
        every_id = build.op("Range", [0, sum(sizes), 1], "ids")
        start = build.gather([sum(sizes[:i]) for i in range(count)], build.mod(every_id, count))
        table = build.gather(table, build.add(start, build.floor_div(every_id, count)), "table")
    # The look-up flattens the ids and restores their shape, also if they were flat.
    dims = (*(shapes.dims(ids) or ()), *(shapes.dims(tables[-1]) or ())[1:])
    idle = reshapes_of(at.workspace, node.tensor, lambda each: shapes.sizes_in(each) == dims)
    results = dict.fromkeys([node.tensor, *idle], build.gather(table, ids, "rows"))
    return Replacement(results, f"{count} parts are one table", skipped_nodes(graph, results))


def _is_even_split(ranges: IdRanges, found: Match, sizes: list[int]) -> bool:
    """Whether the ids below the total, and no others, each find a row."""
    size, extras = divmod(sum(sizes), len(sizes))
    wanted = {"size": size, "larger": size + 1, "extras": extras, "parts": len(sizes)}
    return sizes == [size + (index < extras) for index in range(len(sizes))] and all(
        ranges.of(tensor).value == wanted[name.partition("/")[0]]
        for name, tensor in found.tensors.items()
        if name != "ids"
    )


PASS = Pass("partitioned table", Numerics.EXACT, _join, Stage.COLUMNS + 10)
