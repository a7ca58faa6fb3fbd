"""What a comparison found."""

from __future__ import annotations

from dataclasses import dataclass, field

from finalizer.base.reports import Report


@dataclass
class Measure:
    """One measure of one output: its mean over the rows, its worst row, and its gate if any."""

    mean: float
    worst: float
    limit: float | None = None
    passed: bool = True


@dataclass
class MovedRow:
    """A row that moved, and by how much in its output's first measure. Numbers count from 1."""

    request: int
    row: int
    value: float
    inputs: str
    reference: str
    model: str


@dataclass
class OutputComparison:
    """One output over all requests.

    `kind` is "scores", "probabilities", "embedding", "labels" or "top-k". `measures` holds those
    of "drift", "cosine", "agreement" and "overlap" that suit it, the main one first.
    """

    signature: str
    name: str
    kind: str
    rows: int
    measures: dict[str, Measure]
    moved_most: list[MovedRow]


@dataclass
class CompareReport(Report):
    """`verdict` is "passed" or "failed", or "compared" if no threshold was given.

    `inputs` is "given" or "generated". `problems` fail any gate: a change that would break a
    caller, a collapsed output, a new NaN. `failures` are the thresholds that were missed.
    `ungated` names each "signature/output" that no threshold of a gate applies to.
    `twins` maps a signature to the one whose rows stand for it, as they would be the same.
    """

    model: str
    reference: str
    inputs: str
    verdict: str = "compared"
    outputs: list[OutputComparison] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ungated: list[str] = field(default_factory=list)
    twins: dict[str, str] = field(default_factory=dict)
