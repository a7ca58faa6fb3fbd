"""Branches and loops whose bodies stand in the main graph, and what follows from that.

    y = If(test, x, W)      becomes      entry = (test, x)
                                         result = body(argument(x), W)      for each side
                                         y = join(result of each side)

A weight is read directly, so work on it is fixed like any other. A value from the request passes
through anchors, which no rule replaces, so no live work leaves its side. Joins and loop variables
count as fed, since their values do not follow from their inputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from finalizer.base.walk import post_order
from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Origin, Tensor
from finalizer.graph.shapes import Shapes
from finalizer.graph.static_shapes import Partial
from finalizer.rewrite.control_flow.holder import Holder

ENTRY = "entry"  # The role of the node that holds an open region's inputs.
PASSED_IN = "passed in"  # The tag of a constant that the source gave to a body from outside.


@dataclass(eq=False)
class Side:
    """One function of a region. `done` waits for its side effects."""

    region: Region
    arguments: list[Node]
    results: list[Node]
    done: Node


@dataclass(eq=False)
class Region:
    """`entry` was the node `proto`. `carried` are the positions that differ from run to run."""

    holder: Holder
    entry: Node
    proto: Any
    parent: Side | None
    carried: list[int]
    sides: list[Side] = field(default_factory=list)
    joins: dict[int, Node] = field(default_factory=dict)
    exit: str = ""

    @property
    def kind(self) -> str:
        if self.proto.op in ops.LOOPS:
            return "loop"
        return "branch" if self.proto.op in ops.BRANCHES else "batched function"

    @property
    def around(self) -> list[Side]:
        """The sides that it stands in, innermost first."""
        return [self.parent, *self.parent.region.around] if self.parent else []


class Regions:
    """`opened` has the outer ones first. `placed` has the side of each node, where it is known.

    `inputs` maps each argument of a branch that is an input of the model to that input.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.opened = graph, list[Region]()
        self.placed: dict[str, Side | None] = {}
        self.kind_by_origin: dict[Origin, str] = {}  # Where the source had each node of a body.
        self.inputs: dict[Tensor, Tensor] = {}

    def side_of(self, node: Node) -> Side | None:
        """A node that a rule has added is in the innermost side that its inputs are in."""
        if not self.opened:
            return None
        graph, placed = self.graph, self.placed
        for name in post_order([node.name], lambda n: (t.node for t in graph[n].inputs), placed):
            sides = filter(None, (placed.get(each.node) for each in graph[name].inputs))
            placed[name] = max(sides, key=lambda side: len(side.region.around), default=None)
        return placed[node.name]

    def sides_around(self, node: Node) -> list[Side]:
        side = self.side_of(node)
        return [side, *side.region.around] if side else []

    def may_be_skipped(self, given: Node) -> set[str]:
        """The nodes that control flow may skip in a request that runs this one."""
        around, nodes = [None, *self.sides_around(given)], self.graph.order() if self.opened else []
        inside = {node.name for node in nodes if self.side_of(node) not in around}
        return inside | ops.enclosed_nodes(self.graph)

    def carried(self) -> Iterator[tuple[Node, Tensor | None]]:
        """Each loop variable with its next value, and each input of a batch with None."""
        for region in self.opened:
            for position in region.carried:
                is_loop = region.kind == "loop"
                following = region.sides[-1].results[position].tensor if is_loop else None
                yield from ((side.arguments[position], following) for side in region.sides)

    def proved_shapes(
        self, declared: Shapes, versions: Any, inputs: Mapping[Tensor, Partial]
    ) -> Shapes:
        """Nothing enforces a loop's declared shapes, so they are relaxed until they must hold."""
        assumed = {node.tensor: declared.partial(node.tensor) for node, _ in self.carried()}
        while True:
            shapes = Shapes(self.graph, versions, inputs={**inputs, **assumed})
            proved = {
                node.tensor: _common(
                    map(shapes.partial, filter(None, (node.tensor, *node.inputs, following)))
                )
                for node, following in self.carried()
            }
            if proved == assumed:
                return shapes
            assumed = proved


def _common(shapes: Iterable[Partial]) -> Partial:
    first, *others = shapes
    if first is None or any(each is None or len(each) != len(first) for each in others):
        return None
    sizes = zip(first, *filter(None, others), strict=True)
    return tuple(each[0] if len(set(each)) == 1 else None for each in sizes)
