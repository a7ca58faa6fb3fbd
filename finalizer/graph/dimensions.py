"""Sizes that are not known until a request arrives, kept as products of named unknowns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finalizer.graph.node import Tensor


class Axis(NamedTuple):
    """The size of the tensor's axis at which an unknown first appeared."""

    tensor: Tensor
    axis: int


@dataclass(frozen=True)
class Broadcast:
    """What broadcasting makes of sizes that may be equal, or 1."""

    sizes: frozenset[Symbolic]


@dataclass(frozen=True)
class Strided:
    """(size + offset) // stride: what padding and a sliding window make of a size."""

    size: Symbolic
    offset: int
    stride: int


Unknown = Axis | Broadcast | Strided


@dataclass(frozen=True)
class Symbolic:
    """`factor` times each unknown to its power. Equal values are equal in every request."""

    factor: int
    powers: frozenset[tuple[Unknown, int]]

    @classmethod
    def of(cls, unknown: Unknown) -> Symbolic:
        return cls(1, frozenset({(unknown, 1)}))

    @property
    def unknown(self) -> Unknown | None:
        """The one that this is, if it is no product."""
        (first, _), *_ = self.powers
        return first if self == Symbolic.of(first) else None


Dim = int | Symbolic


def product(dims: Iterable[Dim]) -> Dim:
    factor, powers = 1, Counter[Unknown]()
    for dim in dims:
        factor *= dim if isinstance(dim, int) else dim.factor
        powers.update({} if isinstance(dim, int) else dict(dim.powers))
    return Symbolic(factor, frozenset(powers.items())) if powers and factor else factor


def product_if_known(sizes: Sequence[Dim | None]) -> Dim | None:
    factors = [size for size in sizes if size is not None]
    is_size = all(not isinstance(size, int) or size >= 0 for size in factors)
    return product(factors) if is_size and len(factors) == len(sizes) else None


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """None unless `part` divides `whole` in every request."""
    above, below = (Symbolic(d, frozenset()) if isinstance(d, int) else d for d in (whole, part))
    powers = Counter(dict(above.powers))
    powers.subtract(dict(below.powers))
    if below.factor <= 0 or above.factor % below.factor or -powers:
        return None
    factor = above.factor // below.factor
    return Symbolic(factor, frozenset((+powers).items())) if +powers else factor


def broadcast(dims: Iterable[Dim]) -> Dim:
    sizes: set[Symbolic] = set()
    for dim in dims:
        if isinstance(dim, Symbolic):
            sizes |= dim.unknown.sizes if isinstance(dim.unknown, Broadcast) else {dim}
        elif dim != 1:
            return dim
    if len(sizes) > 1:
        return Symbolic.of(Broadcast(frozenset(sizes)))
    return sizes.pop() if sizes else 1


def strided(dim: Dim, offset: int, stride: int = 1) -> Dim:
    """(dim + offset) // stride, in one form however it came about."""
    if isinstance(dim, int):
        return max(0, (dim + offset) // stride)
    if isinstance(inner := dim.unknown, Strided):
        dim, offset, stride = (
            inner.size,
            inner.offset + offset * inner.stride,
            stride * inner.stride,
        )
    return dim if (offset, stride) == (0, 1) else Symbolic.of(Strided(dim, offset, stride))


def covers(joint: Dim, part: Dim) -> bool:
    """Whether `joint` is `part`, or what broadcasting made of it and other sizes."""
    is_symbolic = isinstance(joint, Symbolic) and broadcast([joint, part]) == joint
    return joint == part or (is_symbolic and part != 1)


def evaluate(dim: Dim, size_of: Callable[[Axis], int]) -> int:
    if isinstance(dim, int):
        return dim
    return dim.factor * math.prod(_size(each, size_of) ** power for each, power in dim.powers)


def _size(unknown: Unknown, size_of: Callable[[Axis], int]) -> int:
    if isinstance(unknown, Strided):
        return max(1, (evaluate(unknown.size, size_of) + unknown.offset) // unknown.stride)
    if isinstance(unknown, Broadcast):
        return max(evaluate(each, size_of) for each in unknown.sizes)
    return size_of(unknown)
