"""How an axis passes through an op, as its record says.

An axis passes if each position along it is computed on its own, and in the same way. The op then
gives the same values on any choice of those positions: fewer, more, or in another order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from finalizer.graph import ops
from finalizer.graph.dimensions import Dim, product, quotient
from finalizer.graph.ir import Node
from finalizer.graph.ops.axis_maps import Along
from finalizer.graph.ops.records import Kind, axes_of, named
from finalizer.graph.shapes import Shapes

# For each axis of one input, the axis of the output that it becomes, or None.
Route = Sequence[int | None]

MIXES_ROWS = "it mixes rows"
BROADCASTING = named(Kind.BROADCASTING)


def routes(shapes: Shapes, node: Node) -> Sequence[Route] | None:
    """One route for each input, to the first output. None for an op that must stay where it is."""
    if not ops.of(node.op).is_movable(node) or (axes := axes_of(shapes, node)) is None:
        return None
    ranks = list(map(shapes.rank, node.inputs))
    has_other_results = any(map(shapes.graph.uses, shapes.graph.outputs(node)[1:]))
    if None in ranks or has_other_results or len(axes) != shapes.rank(node.tensor):
        return None
    passing = {end: a for end, a in enumerate(axes) if isinstance(a, Along) and not a.mixes}
    ends = {source: end for end, axis in passing.items() for source in axis.sources}
    return [[ends.get((i, axis)) for axis in range(rank or 0)] for i, rank in enumerate(ranks)]


def sources(found: Sequence[Route], axis: int) -> dict[int, int]:
    """For each input whose route ends at this axis of the output, its position and its own axis."""
    return {index: route.index(axis) for index, route in enumerate(found) if axis in route}


class Place(NamedTuple):
    """A part of an axis, whose size is `before` times the part's own times `after`."""

    axis: int
    before: Dim = 1
    after: Dim = 1

    @property
    def is_whole(self) -> bool:
        return self.before == self.after == 1


def place_after_reshape(old: Sequence[Dim], place: Place, new: Sequence[Dim]) -> Place | None:
    """Where a part of an axis is once the shape is `new`. None if it is cut up, or may be."""
    outer = product([*old[: place.axis], place.before])
    inner = product([place.after, *old[place.axis + 1 :]])
    for axis in range(len(new)) if product(old) == product(new) else ():
        before = quotient(outer, product(new[:axis]))
        after = quotient(inner, product(new[axis + 1 :]))
        if before is not None and after is not None:
            return Place(axis, before, after)
    return None
