"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass, field

from finalizer.base.reports import Report
from finalizer.base.timing import Ratio

NOT_EXERCISED_NOTE = "Not exercised by this signature"
WITHIN_THRESHOLDS, WITHIN_TOLERANCES = "within thresholds", "within tolerances"
PARTLY_MATCHES = "partly matches"


@dataclass
class OutputReport:
    """One output over all requests. `status` is "ok", "mismatch", "random" or "no evidence".

    `passing_tolerance` is the largest error relative to the output's scale, so the smallest
    tolerance that would have passed. It is infinite where none would.
    """

    name: str
    dtype: str
    status: str
    max_error: float = 0.0
    tolerance: float = 0.0
    passing_tolerance: float = 0.0
    detail: str = ""


@dataclass
class SignatureReport:
    """One signature on one runtime. `status` is "verified", "failed" or "not verified"."""

    name: str
    runtime: str
    status: str
    reason: str = ""
    inputs: str = "generated"
    methods: list[str] = field(default_factory=list)
    requests: int = 0
    batch_sizes: list[int] = field(default_factory=list)
    writes_state: bool = False
    outputs: list[OutputReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reference_ms: float | None = None
    model_ms: float | None = None
    speedup: Ratio | None = None
    timed_request: str = ""  # Its shapes.
    onednn: list[str] = field(default_factory=list)  # The settings that it ran with: "on", "off".
    unusual_requests: int = 0  # Those sent besides `requests`: empty, ill-sized, non-finite.

    def fail(self, reason: str) -> None:
        """For a fault outside the requests that `outputs` describe."""
        self.status, self.reason, self.outputs = "failed", reason, []


@dataclass
class Flag:
    """Something that TF Serving rejects though Python accepts it, or a changed unusual answer."""

    kind: str
    signature: str | None
    message: str
    is_fatal: bool


@dataclass
class Unexercised:
    """A weight or vocabulary of the reference in which a fault would not show in any answer.

    Where only some rows are meant, `missed_rows` counts them, and `rows` has ranges
    [first, last] that hold them all. `reason` is a phrase, such as "no request reads it".
    """

    name: str
    reason: str
    total_rows: int | None = None
    missed_rows: int | None = None
    rows: list[list[int]] = field(default_factory=list)

    def __str__(self) -> str:
        if self.missed_rows is None:
            return f"{self.name}: {self.reason}"
        return f"{self.name}, {self.missed_rows:,} of {self.total_rows:,} rows: {self.reason}"


@dataclass
class VerifyReport(Report):
    """`verdict` is "matches", "serves" (there was no other model to compare with) or "failed".

    It is "partly matches" if some signature could not be run, and the others match.
    A model that has given up precision, as `reduced_precision` lists, never matches a reference
    that has not. It is "within thresholds" when made, and "within tolerances" in a later check.
    """

    model: str
    reference: str | None
    verdict: str = "failed"
    runtimes: list[str] = field(default_factory=list)
    on_tf_serving: bool = False
    signatures: list[SignatureReport] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    not_exercised: list[Unexercised] = field(default_factory=list)
    onednn: list[str] = field(default_factory=list)  # Empty for a running server, which won't say.
    reduced_precision: list[str] = field(default_factory=list)
    guards: int = 0  # Those of which both sides ran. Only the command that made a model knows them.

    @property
    def not_verified(self) -> list[str]:
        names = [each.name for each in self.signatures if each.status == "not verified"]
        return list(dict.fromkeys(names))
