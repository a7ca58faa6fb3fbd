"""Keeps a new version from going live if its answers are too far from those in service."""

from __future__ import annotations

import os
from typing import Any

from finalizer.base.errors import InputError, MismatchError
from finalizer.base.progress import log
from finalizer.check.options import CheckOptions
from finalizer.check.thresholds import OPTION_OF
from finalizer.measure.drift.comparer import Comparer
from finalizer.measure.drift.report import CompareReport
from finalizer.release.loading import can_load, newest_loadable
from finalizer.release.publishing.labels import Labels, stable_version
from finalizer.storage.saved_model import Tags
from finalizer.storage.versioning.versions import list_versions


class Gate:
    """The comparison of one staged model with the version that it would follow."""

    def __init__(
        self,
        staged: str,
        export_base: str,
        checks: CheckOptions | None,
        label: str,
        tags: Tags,
        labels: Labels | None = None,
    ) -> None:
        self._staged, self._base, self._label, self._tags = staged, export_base, label, tags
        self._labels = labels
        self._checks = checks if checks and checks.gate else None
        self._against: str | None = None
        self.report: CompareReport | None = None

    def apply(self) -> None:
        """Raises MismatchError if the gate fails."""
        while self._checks:
            self._against = self._in_service()
            try:
                self.report = self._compare(self._checks)
                return
            except (InputError, MismatchError):
                if self.is_current():  # Else that version was replaced, or deleted, meanwhile.
                    raise

    def is_current(self) -> bool:
        """Whether the version that it compared with is still the one in service."""
        return not self._checks or self._in_service(self._against) == self._against

    def record(self) -> dict[str, Any] | None:
        """What the version keeps of it: names and numbers, and no row of any request."""
        if not self._checks:
            return None
        thresholds = {
            option: {name: float(value) for name, value in limits.items()}
            for measure, option in OPTION_OF.items()
            if (limits := self._checks.gate.limits(measure))
        }
        found = self.report.to_dict() if self.report else {"outputs": [], "ungated": []}
        return {
            "against": int(os.path.basename(self._against)) if self._against else None,
            "inputs": "generated" if self._checks.inputs is None else "given",
            "thresholds": thresholds,
            "outputs": [
                {key: output[key] for key in ("signature", "name", "kind", "rows", "measures")}
                for output in found["outputs"]
            ],
            "ungated": found["ungated"],
        }

    def _in_service(self, known: str | None = None) -> str | None:
        """Where there are labels, the newest version may be a canary that was turned down."""
        stable = stable_version(self._base, self._labels)
        for number, path in list_versions(self._base):
            if number == stable and (path == known or can_load(path)):
                return path
        return newest_loadable(self._base, known)

    def _compare(self, checks: CheckOptions) -> CompareReport | None:
        if self._against is None:
            # A threshold that suits no output is better found today than at the next version.
            Comparer(self._staged, checks.inputs, checks.gate, tags=self._tags)
            log.info("%s has no version to compare with, so this one passes the gate.", self._base)
            return None
        advice = "If the change is intended, publish this version without thresholds."
        try:
            comparer = Comparer(self._against, checks.inputs, checks.gate, tags=self._tags)
            report = comparer.require(self._staged, self._label)
        except InputError as error:
            raise InputError(f"The gate cannot use {self._against}. {error}") from error
        except MismatchError as error:
            raise MismatchError(
                f"{error}\nNothing was published. {advice}", report=error.report
            ) from None
        log.info("Passed the gate against %s, on %s requests.", self._against, report.inputs)
        return report
