"""What the steps of one check share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from finalizer.check.reference.recording import Recording
from finalizer.check.report import VerifyReport
from finalizer.storage.saved_model import SavedModel


@dataclass(frozen=True)
class Job:
    """`recording` holds the reference's answers. Each step adds what it finds to `report`."""

    model: SavedModel
    reference: SavedModel
    recording: Recording
    tolerances: Mapping[str, float]
    report: VerifyReport

    @property
    def needs_xla(self) -> bool:
        return any(flag.kind == "xla" for flag in self.report.flags)

    @property
    def has_failed(self) -> bool:
        return any(each.status == "failed" for each in self.report.signatures)
