"""What a rewrite did, what it left alone, and why."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CachedTensor:
    """The savings are estimates from shapes. Work that two tensors share counts for the first."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    variables: list[str]
    ops_saved: int
    flops_saved: int
    bytes_read_saved: int


@dataclass(frozen=True)
class Applied:
    rule: str
    name: str
    detail: str


@dataclass(frozen=True)
class Declined:
    rule: str
    name: str
    reason: str


@dataclass(frozen=True)
class Changes:
    """`dropped` are the source's checkpoint entries that the result does not hold.

    `unpinned` are the devices that nodes were pinned to, and that a CPU server lacks. `work_saved`
    is the share of a small request's time that the cost model expects to go, or 0 where loops,
    branches or calls hide work from it: `unpriced` names those. `reduced_precision` is what the
    model has given up, such as "int8 tables".
    """

    exact: bool
    cached: list[CachedTensor]
    declared: list[str]
    rewrites: list[Applied]
    declined: list[Declined]
    dropped: list[str]
    bytes_added: int
    bytes_dropped: int
    budget_bytes: int
    unpinned: list[str]
    work_saved: float
    unpriced: list[str]
    reduced_precision: list[str]
