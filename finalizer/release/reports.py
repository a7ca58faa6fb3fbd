"""What `finalize`, `inspect` and `graft` report. It needs no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from finalizer.base.reports import Report
from finalizer.check.report import VerifyReport
from finalizer.rewrite.report import Changes

if TYPE_CHECKING:
    from finalizer.mapping.rules import Load
    from finalizer.measure.skipping import Skipped
    from finalizer.release.candidates.precision import PrecisionReport
    from finalizer.release.candidates.tune import TuneReport
    from finalizer.release.refresh.source import Replaced


@dataclass(frozen=True)
class FinalizeReport(Changes, Report):
    """What `finalize` did, or what `inspect` found that it would do.

    After `inspect`, `destination` and `destination_bytes` are None. Without a check, `check` is.
    `replaced` lists what a refresh replaced. `tuning` and `precision` are None unless asked for.
    `skipped` says how much of the given requests is padding or repeats.
    """

    source: str
    source_bytes: int
    destination: str | None
    destination_bytes: int | None
    check: VerifyReport | None
    notes: list[str]
    replaced: list[Replaced] = field(default_factory=list)
    tuning: TuneReport | None = None
    precision: PrecisionReport | None = None
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class GraftReport(Report):
    """`checkpoint` is the new latest, and `backup` a copy of `previous`. A dry run has neither."""

    dry_run: bool
    previous: str
    checkpoint: str | None
    backup: str | None
    loaded: list[Load]
    set: dict[str, str]
    left_alone: dict[str, str]
    dropped: list[str]
    possibly_stale: list[str]

    def __str__(self) -> str:
        lines = [
            f"load  {load.target}  <-  {load.source} in {load.checkpoint}  "
            f"({load.dtype} {list(load.shape)})"
            for load in self.loaded
        ]
        lines += [f"set   {key}  <-  {value}" for key, value in self.set.items()]
        lines += [f"keep  {key}  ({reason})" for key, reason in self.left_alone.items()]
        lines += [f"keep  {key}  (run_at_end; may be stale)" for key in self.possibly_stale]
        lines += [f"drop  {key}  (precomputed from the old weights)" for key in self.dropped]
        if self.dry_run:
            return "\n".join([*lines, f"Dry run on {self.previous}: nothing was written."])
        lines += [f"New latest checkpoint: {self.checkpoint}"]
        return "\n".join([*lines, f"The old one is kept as: {self.backup}"])
