"""What the child process is asked about a module, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class ModuleError(Exception):
    """Carries the reason why a module passes through untouched."""


class Effort(NamedTuple):
    ops: int = 0
    flops: int = 0
    bytes_read: int = 0


@dataclass(frozen=True)
class Summary:
    """A call takes `once`, and `per_row` for each row of its batch.

    `returned` maps each output that is only an input handed back to that input's position.
    """

    once: Effort
    per_row: Effort
    constant_bytes: int
    returned: dict[int, int]
    has_loop: bool  # Whose body counts once, however often it runs.


@dataclass(frozen=True)
class Call:
    """A module, and how many of each its op has. As a job, it asks for a Summary."""

    module: bytes
    platforms: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Cut:
    """`weights` are the inputs that never change, and `used` the outputs that something reads.

    No piece gets a name in `refused`. With `only`, the live module reads no other piece.
    """

    call: Call
    weights: frozenset[int]
    used: tuple[int, ...]
    refused: frozenset[str] = frozenset()
    only: frozenset[str] | None = None


class Source(NamedTuple):
    """An output of the piece of that name, or, with no name, an input of the original call."""

    piece: str | None
    position: int


@dataclass(frozen=True)
class Piece:
    """A module of weights-only work. Each output is a NumPy dtype's name and a shape.

    `released_bytes` are those of its constants that the live module no longer holds.
    """

    name: str
    module: bytes
    summary: Summary
    inputs: list[Source]
    outputs: list[tuple[str, tuple[int, ...]]]
    released_bytes: int


@dataclass(frozen=True)
class Parts:
    """The pieces, each after those that it reads, and the live module, which takes `inputs`.

    If nothing is left to do per request, `live` is None, and `inputs` are the used outputs.
    `kept` gives the reason for each op that stays live though it reads only weights.
    `older_version` is the live module's version of StableHLO, if that is not the source's.
    """

    pieces: list[Piece]
    live: bytes | None
    summary: Summary
    inputs: list[Source]
    kept: dict[str, str]
    has_effects: bool
    older_version: str | None = None
