"""Does row-wise work once for each id, ahead of the look-up.

    f(gather(E, ids))  =  gather(f(E), ids)

The new table has as many rows as the old one, so an id that is out of range fails as before.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from finalizer.base.units import size_text
from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shape, Shapes, all_known
from finalizer.rewrite.analysis import axes, cost
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, region_rule, require
from finalizer.rewrite.tags import MOVED_GATHER, RequiredBy
from finalizer.rewrite.workspace import Workspace


@dataclass
class _Region:
    """The look-ups of one `ids` in tables of `count` rows, and the row-wise work on them."""

    ids: Tensor
    count: int
    leading: int  # The axes that follow the ids. Those of one row come after them.
    lookups: list[Node] = field(default_factory=list)
    work: list[Node] = field(default_factory=list)
    rows: dict[Tensor, Shape] = field(default_factory=dict)  # The shape of one row of each tensor.


def _regions(editor: Editor) -> Iterator[tuple[Node, tuple[_Region, set[Node]]]]:
    """Each comes with the nodes of all regions."""
    workspace = editor.workspace
    regions: dict[tuple[Tensor, int], _Region] = {}
    region_of: dict[Tensor, _Region] = {}
    for node in workspace.live_nodes():
        if found := _as_lookup(workspace, node):
            region = regions.setdefault((found.ids, found.count), found)
            region.lookups.append(node)
        elif grown := _region_that_takes(editor, node, region_of):
            region = grown
            region.work.append(node)
        else:
            continue
        region.rows[node.tensor] = _row_shape(workspace, node, region.leading) or ()
        region_of[node.tensor] = region
    absorbed = {editor.graph[tensor] for tensor in region_of}
    return ((each.lookups[0], (each, absorbed)) for each in regions.values() if each.work)


def _as_lookup(workspace: Workspace, node: Node) -> _Region | None:
    if not ops.gathers_rows(workspace.graph, node) or not workspace.is_fixed(node.inputs[0]):
        return None
    table, ids = node.inputs[:2]
    shape, leading = workspace.shapes.full(table), workspace.shapes.rank(ids)
    return _Region(ids, shape[0], leading) if shape and shape[0] and leading else None


def _row_shape(workspace: Workspace, node: Node, leading: int) -> Shape | None:
    shape = workspace.shapes.partial(node.tensor)
    return None if shape is None else all_known(shape[leading:])


def _region_that_takes(
    editor: Editor, node: Node, region_of: dict[Tensor, _Region]
) -> _Region | None:
    workspace = editor.workspace
    regions = [region_of.get(tensor) for tensor in node.inputs if not workspace.is_fixed(tensor)]
    region = regions[0] if regions else None
    if region is None or any(other is not region for other in regions):
        return None
    if node.op == "TopKV2":
        return None  # Its table is small, but the export would score every item for each id.
    reason = _why_not_row_wise(workspace.shapes, node, region)
    if reason is None:
        shape = _row_shape(workspace, node, region.leading)
        dtype = workspace.graph.dtype(node.tensor)
        if shape is None or 0 in shape or dtype == tf.string:
            return None
        size = region.count * math.prod(shape) * dtype.size
        if size <= workspace.budget + workspace.weight_bytes:
            return region
        budget = size_text(workspace.budget)
        reason = f"its table would take {size_text(size)}, over the size budget of {budget}"
    if reason:
        editor.decline(node, reason)
    return None


def _why_not_row_wise(shapes: Shapes, node: Node, region: _Region) -> str | None:
    """None if it is row-wise, and "" if this is no op that could be. Its other inputs are fixed."""
    found, rows, leading = axes.routes(shapes, node), region.rows, region.leading
    if found is None or node.op == "GatherV2":
        return ""
    pairs = list(zip(node.inputs, found, strict=True))
    if any(each in rows and [*route[:leading]] != [*range(leading)] for each, route in pairs):
        return axes.MIXES_ROWS
    for axis in range(leading):
        for index, own in axes.sources(found, axis).items():
            is_shared = (shapes.dims(node.inputs[index]) or ())[own] == 1
            if node.inputs[index] not in rows and not (is_shared and node.op in axes.BROADCASTING):
                return "it depends on the position of an id"
    return None


def _cut(at: Attempt, region: _Region, absorbed: set[Node]) -> None:
    """Ends the region's work where further bytes buy too little."""
    workspace, graph = at.workspace, at.graph

    def table_bytes(node: Node) -> int:
        return region.count * math.prod(region.rows[node.tensor]) * graph.dtype(node.tensor).size

    # A table is stored while any of its readers is outside. One that others share stays anyway.
    readers = {node.tensor: len(graph.users(node.name)) for node in region.lookups + region.work}
    shared = {
        lookup.tensor
        for lookup in region.lookups
        if any(user not in absorbed for user in workspace.live_users(lookup.inputs[0]))
    }
    saved, growth, best, best_length = [cost.Work() for _ in workspace.requests], 0, 0.0, 0
    for length, node in enumerate(region.work, 1):
        saved = [w + r.work([node]) for w, r in zip(saved, workspace.requests, strict=True)]
        growth += table_bytes(node)
        for tensor in (each for each in node.inputs if each in readers):
            readers[tensor] -= 1
            growth -= 0 if readers[tensor] or tensor in shared else table_bytes(graph[tensor])
        share = min(map(cost.share_of_request, saved, workspace.request_work))
        if (surplus := share - cost.share_needed(growth, workspace.weight_bytes)) >= best:
            best, best_length = surplus, length
    reason = f"it saves too little work to be worth {size_text(growth)} more of weights"
    if require(best_length, reason) < len(region.work):
        at.editor.decline(region.work[best_length], reason)
    del region.work[best_length:]


@region_rule(_regions)
def _tabulate(at: Attempt, found: tuple[_Region, set[Node]]) -> Replacement:
    region, editor, graph, first = found[0], at.editor, at.graph, at.node
    read = (each for node in region.lookups + region.work for each in node.inputs)
    decline_if(*map(at.workspace.why_kept_as_is, filter(at.workspace.is_fixed, read)))
    _cut(at, *found)
    copies, inside = dict[Tensor, Tensor](), set(region.work)
    waits = {lookup.tensor: set(lookup.controls) for lookup in region.lookups}
    for lookup in region.lookups:
        # All the rows as one request, of the rank that the copied ops expect.
        shape = [1] * (region.leading - 1) + [region.count, *region.rows[lookup.tensor]]
        copies[lookup.tensor] = editor.build(lookup).reshape(lookup.inputs[0], shape, "rows")
        graph[copies[lookup.tensor]].role = "rows"
    results = {}
    for node in region.work:
        build = editor.build(node)
        copies[node.tensor] = build.copy(node, [copies.get(each, each) for each in node.inputs])
        graph[copies[node.tensor]].tags |= {RequiredBy(editor.site(first))}
        waits[node.tensor] = set(node.controls).union(*(waits.get(t, ()) for t in node.inputs))
        if not inside.issuperset(graph.users(node.name)):
            table = build.reshape(copies[node.tensor], [-1, *region.rows[node.tensor]], "table")
            graph[table].role = "table"
            result = build.copy(first, [table, *first.inputs[1:]], Tparams=graph.dtype(table))
            graph.connect(graph[result], controls=sorted(waits[node.tensor]))
            graph[result].tags |= {MOVED_GATHER}
            results[node.tensor] = result
    detail = f"{len(region.work)} ops after the look-up run once for all {region.count} ids"
    return Replacement(results, detail)


PASS = Pass("per-id table", Numerics.ROUNDING, _tabulate, Stage.ALGEBRA + 60)
