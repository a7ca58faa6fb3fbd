"""What a record's rules may ask about one node: the dims and the small integers of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Graph, Node, Tensor

Dims = Sequence[Dim | None] | None
Index = int | slice | str | None  # As in NumPy. "?" is an unknown bound.
WHOLE = (slice(None, None, 1), slice(0, None, 1))
_Value = TypeVar("_Value")


class Known(Protocol):
    graph: Graph

    def dims(self, tensor: Tensor) -> tuple[Dim, ...] | None: ...
    def sizes_in(self, tensor: Tensor) -> tuple[Dim | None, ...] | None: ...


class NotKnownError(Exception):
    """A rule needs something that the graph does not tell, and so has no answer."""


def needed(value: _Value | None) -> _Value:
    if value is None:
        raise NotKnownError
    return value


class Site(NamedTuple):
    """One output of a node. The methods take an input's position, and raise NotKnownError."""

    known: Known
    node: Node
    output: int = 0

    def dims(self, position: int = 0) -> tuple[Dim, ...]:
        return needed(self.known.dims(self.node.inputs[position]))

    def rank(self, position: int = 0) -> int:
        return len(self.dims(position))

    def sizes(self, position: int = 0) -> tuple[Dim | None, ...]:
        return needed(self.known.sizes_in(self.node.inputs[position]))

    def sizes_or_unknown(self, position: int, count: int) -> tuple[Dim | None, ...]:
        sizes = self.known.sizes_in(self.node.inputs[position])
        return sizes if sizes is not None and len(sizes) == count else (None,) * count

    def integers(self, position: int) -> list[int]:
        return needed(integers_in(self.known, self.node.inputs[position]))

    def axis(self, position: int, rank: int) -> int:
        """The one axis that the input names, counted from the front."""
        values = self.integers(position)
        return needed(values[0] % rank if len(values) == 1 and rank else None)


def answer(rule: Callable[[Site], _Value], at: Site) -> _Value | None:
    try:
        return rule(at)
    except NotKnownError:
        return None


def integers_in(known: Known, tensor: Tensor) -> list[int] | None:
    sizes = known.sizes_in(tensor)
    numbers = [size for size in sizes or () if isinstance(size, int)]
    return numbers if sizes is not None and len(numbers) == len(sizes) else None


def slice_indices(known: Known, node: Node, rank: int) -> list[Index] | None:
    """A StridedSlice as NumPy would index it, with no ellipsis."""
    starts, stops, steps = (known.sizes_in(tensor) for tensor in node.inputs[1:])
    if steps is None:
        return None
    return indices_of(
        node, rank, starts or [None] * len(steps), stops or [None] * len(steps), steps
    )


def indices_of(node: Node, rank: int, *bounds: Sequence[Dim | None]) -> list[Index] | None:
    """The same, for these starts, stops and steps."""

    def is_set(mask: str, position: int) -> bool:
        return bool(node.attr(f"{mask}_mask") >> position & 1)

    indices, rest_at = list[Index](), None
    for position, given in enumerate(zip(*bounds, strict=False)):
        start, stop, step = (each if isinstance(each, int) else "?" for each in given)
        if is_set("ellipsis", position):
            rest_at = position
        elif is_set("new_axis", position):
            indices.append(None)
        elif is_set("shrink_axis", position):
            indices.append(start)
        else:
            is_open = is_set("begin", position), is_set("end", position)
            indices.append(slice(None if is_open[0] else start, None if is_open[1] else stop, step))
    if (rest := rank - sum(index is not None for index in indices)) < 0:
        return None
    rest_at = len(indices) if rest_at is None else rest_at
    return [*indices[:rest_at], *[WHOLE[0]] * rest, *indices[rest_at:]]


def is_constant(index: slice) -> bool:
    return bool(index.step) and "?" not in (index.start, index.stop, index.step)
