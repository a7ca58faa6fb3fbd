"""The ways in which a model keeps padded positions out of an op that combines positions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from finalizer.graph.ir import Node, Tensor


@dataclass(frozen=True)
class Weighted:
    """Needs the positions along an axis of the mask at which it is not 0, or if inverted is 0."""

    mask: Tensor
    axis: int
    is_inverted: bool = False


@dataclass(frozen=True)
class Attended:
    """Needs the positions along an axis of the scores that no penalty hides. `masks` set those."""

    scores: Tensor
    axis: int
    masks: tuple[Tensor, ...]


@dataclass(frozen=True)
class Read:
    """Needs one position of every row, or those that a tensor gives for each row."""

    position: int | Tensor


Gate = Weighted | Attended | Read


class Gated(NamedTuple):
    """`path` are the nodes whose padded positions hold the zeros or penalties that it relies on."""

    gate: Gate
    path: tuple[Node, ...] = ()

    def through(self, node: Node) -> Gated:
        return Gated(self.gate, (*self.path, node))
