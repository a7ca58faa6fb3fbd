"""Joins the parts of a partitioned table, which one server holds together anyway.

    stitch(gather(E_k, ids of part k) for each k)  =  gather(E, ids)

With the "div" strategy, E is the parts one after another. With "mod", their rows take turns.
"""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import Match, Matcher, either, match, op
from finalizer.rewrite.analysis.id_ranges import SELECTS, IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.passes.columns.dense_values import skipped_nodes
from finalizer.rewrite.passes.columns.tables import why_not_copied


def _after_extras(kind: str, tag: str) -> Matcher:
    return op(kind, op("Sub", "ids", f"extras/{tag}"), f"size/{tag}")


_DIV_PART = op("Maximum", op("FloorDiv", "ids", "larger/0"), _after_extras("FloorDiv", "0"))
_DIV_ROW = op(
    SELECTS,
    op("Less", _DIV_PART, "extras/1"),
    op("FloorMod", "ids", "larger/1"),
    _after_extras("FloorMod", "2"),
)
_DIV = op("DynamicPartition", _DIV_ROW, either(op("Cast", _DIV_PART), _DIV_PART))
_MOD_PART = op("FloorMod", "ids", "parts/0")
_MOD = op(
    "DynamicPartition", op("FloorDiv", "ids", "parts/1"), either(op("Cast", _MOD_PART), _MOD_PART)
)
_POSITIONS = op("DynamicPartition", op("Range", "start", "stop", "step"), "part")


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, graph, count = editor.workspace, editor.graph, node.attr("N")
    gathers = [graph[each] for each in node.inputs[count:]]
    if not all(ops.gathers_rows(graph, each) for each in gathers):
        return
    positions, rows = graph[node.inputs[0]], graph[gathers[0].inputs[1]]
    numbered = match(graph, _POSITIONS, positions.tensor)
    found = match(graph, either(_DIV, _MOD), rows.tensor)
    tables, shapes = [each.inputs[0] for each in gathers], workspace.shapes
    sizes = [shape[0] for shape in map(shapes.full, tables) if shape]
    if (
        not (numbered and found)
        or numbered["part"] != rows.inputs[1]
        or graph.outputs(positions) != list(node.inputs[:count])
        or graph.outputs(rows) != [each.inputs[1] for each in gathers]
        or shapes.rank(found["ids"]) != 1
        or (shapes.sizes_in(numbered["start"]), shapes.sizes_in(numbered["step"])) != ((0,), (1,))
        or shapes.sizes_in(numbered["stop"]) != shapes.dims(found["ids"])
        or len(sizes) < count
    ):
        return
    reason = next(filter(None, (why_not_copied(workspace, each) for each in tables)), None)
    if not _is_even_split(IdRanges(workspace), found, sizes):
        reason = "its parts are not an even split of one table"
    if not editor.accepts(node, reason):
        return
    build, ids, total = editor.build(node), found["ids"], sum(sizes)
    if graph[ids].op == "Reshape" and shapes.dims(graph[ids].inputs[0]) == shapes.dims(ids):
        ids = graph[ids].inputs[0]
    table = build.concat(tables, 0, "table")
    if "parts/0" in found:
        every_id = build.op("Range", map(build.integers, (0, total, 1)), "ids")
        part, row = (
            build.op(k, [every_id, build.integers(count)]) for k in ("FloorMod", "FloorDiv")
        )
        starts = build.integers([sum(sizes[:index]) for index in range(count)])
        order = build.op("AddV2", [build.op("GatherV2", [starts, part, build.integers(0)]), row])
        table = build.op("GatherV2", [table, order, build.integers(0)], "table")
    results = {node.tensor: build.op("GatherV2", [table, ids, build.integers(0)], "rows")}
    for tensor in _reshapes_to_same(editor, node, ids):
        results[tensor] = results[node.tensor]
    editor.replace(node, results, f"{count} parts are one table", skipped_nodes(graph, results))


def _is_even_split(ranges: IdRanges, found: Match, sizes: list[int]) -> bool:
    """Whether the ids below the total, and no others, each find a row."""
    size, extras = divmod(sum(sizes), len(sizes))
    wanted = {"size": size, "larger": size + 1, "extras": extras, "parts": len(sizes)}
    return sizes == [size + (index < extras) for index in range(len(sizes))] and all(
        ranges.of(tensor).value == wanted[name.partition("/")[0]]
        for name, tensor in found.tensors.items()
        if name != "ids"
    )


def _reshapes_to_same(editor: Editor, node: Node, ids: Tensor) -> list[Tensor]:
    """The look-up flattens the ids and restores their shape, also if they were flat."""
    shapes, table = editor.workspace.shapes, editor.graph[node.inputs[-1]].inputs[0]
    dims = (*(shapes.dims(ids) or ()), *(shapes.dims(table) or ())[1:])
    return [
        user.tensor
        for user, _ in editor.graph.uses(node.tensor)
        if user.op == "Reshape"
        and editor.workspace.is_replaceable(user)
        and shapes.sizes_in(user.inputs[1]) == dims
    ]


PASS = Pass(
    "partitioned table",
    Numerics.EXACT,
    at_each({"DynamicStitch", "ParallelDynamicStitch"}, _rewrite),
    Stage.COLUMNS + 10,
)
