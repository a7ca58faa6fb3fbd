"""An axis map says where each axis of an op's output comes from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from finalizer.graph.dimensions import Dim
from finalizer.graph.ops.known import Site


class Along(NamedTuple):
    """An axis whose positions are those of some (input, axis) pairs.

    Unless it `mixes` them, each position is computed on its own and in the same way. The op then
    gives the same values on any choice of positions: fewer, more, or in another order.
    """

    sources: tuple[tuple[int, int], ...]
    broadcasts: bool = False
    mixes: bool = False


# For each axis of an output: what it runs along, or else its size, or None if that is unknown.
Axes = list[Along | Dim | None]


def along(rank: int, *positions: int, mixes: bool = False) -> Axes:
    """Each axis runs along the same axis of these inputs, or of the first."""
    return [
        Along(tuple((each, axis) for each in positions or [0]), mixes=mixes) for axis in range(rank)
    ]


def unchanged(at: Site) -> Axes:
    return along(at.rank())


def aligned(ranks: Sequence[int], skipped: int = 0, *, broadcasts: bool = True) -> Axes:
    """Lines the inputs up by their last axes, and leaves out the last `skipped`."""
    return [
        Along(tuple((i, rank + axis) for i, rank in enumerate(ranks) if rank >= -axis), broadcasts)
        for axis in range(-max(ranks), -skipped)
    ]


def replaced(axes: Axes, axis: int, *new: Along | Dim | None) -> Axes:
    return [*axes[:axis], *new, *axes[axis + 1 :]]


def inserted(axes: Axes, axis: int, size: Dim | None) -> Axes:
    axis %= len(axes) + 1
    return [*axes[:axis], size, *axes[axis:]]
