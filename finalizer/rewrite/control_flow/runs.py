"""How often a request runs the body of a branch or a loop."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from finalizer.base.walk import walk
from finalizer.graph import dimensions, ops
from finalizer.graph.ir import Node
from finalizer.graph.patterns import constant, match, op
from finalizer.rewrite.analysis.cost import Request, Work
from finalizer.rewrite.control_flow.regions import Region, Regions, Side

_ASSUMED_TRIPS = 32


@dataclass(frozen=True)
class RequestWithRegions(Request):
    """Prices a node in a loop once for each trip."""

    regions: Regions

    def work(self, nodes: Iterable[Node]) -> Work:
        once = super().work
        if not self.trips:
            return once(nodes)
        return sum((repeated(once([node]), self.runs(node)) for node in nodes), Work())

    def runs(self, node: Node) -> int:
        count = 1
        for side in self.regions.sides_around(node):
            count *= self.trips.get(side.region) or (
                _ASSUMED_TRIPS if side.region in self.trips else 1
            )
        return count

    def in_costliest_sides(self, nodes: list[Node]) -> list[Node]:
        """Less those in the other sides of each branch."""
        for region in reversed(self.regions.opened):
            if region.kind == "branch":
                inside = {
                    s: [n for n in nodes if s in self.regions.sides_around(n)] for s in region.sides
                }
                del inside[max(inside, key=lambda side: self.work(inside[side]).seconds)]
                skipped = {node for each in inside.values() for node in each}
                nodes = [node for node in nodes if node not in skipped]
        return nodes

    @cached_property
    def trips(self) -> dict[Region, int | None]:
        """For each loop. None where its condition does not count up to a known size."""
        loops = (region for region in self.regions.opened if region.kind == "loop")
        return {loop: self._trips(*loop.sides) for loop in loops}

    def _trips(self, condition: Side, body: Side) -> int | None:
        graph, counts = self.regions.graph, []

        def parts(node: Node) -> list[Node]:
            is_joint = node.op == "LogicalAnd" or node.op in ops.COPIES
            return [graph[each] for each in node.inputs] if is_joint else []

        for test in (each for each in walk(condition.results, parts) if each.op == "Less"):
            counter = ops.behind_copies(graph, graph[test.inputs[0]])
            if counter not in condition.arguments:
                continue
            position = condition.arguments.index(counter)
            following = ops.behind_copies(graph, body.results[position])
            step = match(graph, op(ops.ADDS, "counter", constant(1)), following.tensor)
            bounds = (counter.inputs or [None])[0], test.inputs[1]
            first, limit = (((each and self.shapes.sizes_in(each)) or [None])[0] for each in bounds)
            if step and isinstance(first, int) and limit is not None:
                counts.append(max(1, dimensions.evaluate(limit, self._size_of) - first))
        return min(counts, default=None)


def with_regions(request: Request, regions: Regions) -> RequestWithRegions:
    given = request.given
    copied = {copy: given[each] for copy, each in regions.inputs.items() if each in given}
    return RequestWithRegions(request.shapes, request.batch, {**given, **copied}, regions)


def repeated(work: Work, times: int) -> Work:
    return Work(work.ops * times, work.flops * times, work.bytes_read * times)
