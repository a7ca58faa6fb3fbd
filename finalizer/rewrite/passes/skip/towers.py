"""Finds the *towers* of a model: row-wise work that needs only some of the request's tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from finalizer.graph.dimensions import Axis, Symbolic
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.passes.side_requests import input_name, inputs_behind
from finalizer.rewrite.passes.skip.assumed import AssumedShapes
from finalizer.rewrite.passes.skip.links import axes_with, keeps_rows_apart, operands
from finalizer.rewrite.passes.skip.region import Region, candidates, without_cycles
from finalizer.rewrite.passes.skip.sequences import find_sequences
from finalizer.rewrite.workspace import Workspace

_LEAST_SHARE = 0.25  # Of a request's time, if every row repeats.
_LEAST_SEEN_SHARE = 0.1  # With the repeats in the user's own requests.
_NEARLY_FREE = 0.02  # What it may cost to number the rows, as a share of the tower's work.
_PASSES_TO_NUMBER, _PASSES_TO_REPEAT = 6, 3
_NEARLY_AS_GOOD = 0.8  # A tower of fewer inputs is likelier to repeat.
_MOST_TRIED = 8
_Sources = frozenset[Tensor]


@dataclass(frozen=True)
class Tower:
    """`sources` are the entries that have rows. `description` names the inputs behind them.

    With `is_seen`, they repeat in the user's own requests.
    """

    region: Region
    rows: Symbolic
    sources: list[Tensor]
    seconds_per_row: float
    pays: bool
    is_seen: bool
    description: str


def find_towers(shapes: AssumedShapes, rule: str) -> Iterator[Tower]:
    """The most promising first."""
    links, workspace = candidates(shapes, rule), shapes.workspace
    request = workspace.requests[-1]

    @functools.cache
    def positions() -> set[Axis]:
        return {axis for each in find_sequences(shapes, links) for axis in each.axes}

    batches = dict.fromkeys(dims[0] for node in links if (dims := shapes[node.tensor]))
    for rows in (dim for dim in batches if isinstance(dim, Symbolic) and dim.unknown):
        needs: dict[Node, _Sources] = {}
        for node in (n for n, own in links.items() if keeps_rows_apart(shapes, n, own, rows)):
            with_rows = [t for t in operands(node).values() if axes_with(shapes[t], rows)]
            if all(shapes.graph[t] in needs or _can_number(shapes, t, rows) for t in with_rows):
                parts = (needs.get(shapes.graph[t], {t}) for t in with_rows)
                needs[node] = frozenset().union(*parts)
        own: dict[_Sources, float] = {}
        for node, sources in needs.items():
            own[sources] = own.get(sources, 0) + request.work([node]).seconds
        gains = {
            sources: sum(s for part, s in own.items() if part <= sources) * share
            for sources in sorted(own, key=own.__getitem__, reverse=True)[: 4 * _MOST_TRIED]
            if sources and (share := _repeated_share(workspace, sources))
        }
        for _ in range(min(len(gains), _MOST_TRIED)):
            good = [s for s in gains if gains[s] >= _NEARLY_AS_GOOD * max(gains.values())]
            del gains[sources := min(good, key=len)]
            members = without_cycles(shapes, [n for n, part in needs.items() if part <= sources])
            tower = _tower(shapes, _needed_by(shapes, members, needs), rows)
            # A guard in the middle of masked work would keep its padding from being skipped.
            if tower and (tower.is_seen or positions().isdisjoint(_axes_of_exits(tower.region))):
                yield tower


def _axes_of_exits(region: Region) -> Iterator[Axis]:
    return (Axis(each, axis) for each in region.exits for axis in range(len(region.shapes[each])))


def _can_number(shapes: AssumedShapes, tensor: Tensor, rows: Symbolic) -> bool:
    dtype = shapes.graph.dtype(tensor)
    is_plain = dtype.name in ("float32", "float64", "int32", "int64", "uint8", "bool", "string")
    return is_plain and shapes[tensor][0] == rows and axes_with(shapes[tensor], rows) == [0]


def _needed_by(shapes: AssumedShapes, members: set[Node], needs: dict[Node, _Sources]) -> set[Node]:
    """Less the constant rows that only other work reads, and what ends a tower by copying."""
    graph, members = shapes.graph, set(members)
    for node in (each for each in reversed(shapes.nodes) if each in members):
        is_cheap = not needs[node] or node.op in ("Tile", "BroadcastTo", "ConcatV2")
        if is_cheap and members.isdisjoint(graph.users(node.name)):
            members.remove(node)
    return members


def _seen_share(workspace: Workspace, inputs: list[Tensor]) -> float | None:
    """The share of repeats among these inputs' rows in the user's requests, if those can tell."""
    names = [input_name(workspace, each) for each in inputs]
    given = [each for each in workspace.options.request_rows if set(names) <= each.keys()]
    batches = [list(zip(*(each[name] for name in names), strict=False)) for each in given]
    count = sum(len(rows) for rows in batches if len(rows) > 1)
    return sum(len(rows) - len(set(rows)) for rows in batches) / count if count else None


def _repeated_share(workspace: Workspace, sources: _Sources) -> float:
    """Without requests, any but all the inputs may repeat."""
    inputs = inputs_behind(workspace, sources)
    is_parsed = not sources <= set(inputs) and len(inputs) == 1
    if (seen := _seen_share(workspace, inputs)) is not None and (seen or not is_parsed):
        return seen
    reached = workspace.graph.descendants(each.node for each in sources)
    ends = [Tensor(name) for names in workspace.model.outputs.values() for name in names]
    everything = inputs_behind(workspace, [each for each in ends if each.node in reached])
    return float(bool(inputs) and len(inputs) < len(everything))


def _tower(shapes: AssumedShapes, members: set[Node], rows: Symbolic) -> Tower | None:
    workspace, region = shapes.workspace, Region(shapes, members)
    sources = [each for each in region.entries() if axes_with(shapes[each], rows)]
    if not (region.exits and sources and all(_can_number(shapes, t, rows) for t in sources)):
        return None
    request, whole = workspace.requests[-1], workspace.request_work[-1].seconds
    inputs = inputs_behind(workspace, sources)
    work, runs = request.work(region.members.values()), request.runs(shapes.graph[region.exits[0]])
    seconds = cost.Work(0, work.flops, work.bytes_read).seconds
    numbering, repeating = (
        cost.Work(bytes_read=runs * passes * sum(map(request.bytes, tensors))).seconds
        for passes, tensors in ((_PASSES_TO_NUMBER, sources), (_PASSES_TO_REPEAT, region.exits))
    )
    if seen := _seen_share(workspace, inputs):
        pays = seen * seconds - numbering - repeating >= _LEAST_SEEN_SHARE * whole
    else:
        pays = seconds >= _LEAST_SHARE * whole and numbering <= _NEARLY_FREE * seconds
    pays &= numbering + repeating <= seconds / 5
    names = sorted(workspace.model.inputs[each] for each in inputs)
    description = ", ".join(names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} more"])
    per_row = max(seconds, 1e-12) / runs / max(1, request.shape(sources[0])[0])
    return Tower(region, rows, sources, per_row, pays, bool(seen), description)
