"""The last steps of `publish` and of every exporter: gate, warmup, record, number and retention."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass

from finalizer.base.errors import CheckError, InputError
from finalizer.base.progress import log
from finalizer.base.reports import Report
from finalizer.check.options import CheckOptions
from finalizer.check.report import VerifyReport
from finalizer.check.run import Check
from finalizer.measure.drift.report import CompareReport
from finalizer.release.loading import can_load, why_unloadable
from finalizer.release.options.shared import Warmup
from finalizer.release.publishing.gate import Gate
from finalizer.release.warmup import add_warmup
from finalizer.storage.locks import locked
from finalizer.storage.model_files import fingerprint
from finalizer.storage.saved_model import Tags
from finalizer.storage.versioning.retention import remove_broken_uploads, remove_old_versions
from finalizer.storage.versioning.uploads import uploaded
from finalizer.storage.versioning.version_record import NOT_CHECKED, VersionRecord, earlier_check
from finalizer.storage.versioning.versions import add_version

_GATE_ATTEMPTS = 10


@dataclass
class PublishReport(Report):
    """`warmup` is "written", "the model's own" or "none". `check` is None if it was turned off.

    `gate` is the comparison with the version before, if there were thresholds and such a version.
    """

    version: str
    warmup: str
    check: VerifyReport | None
    gate: CompareReport | None = None


@dataclass(frozen=True)
class Landing:
    """Where and how to publish. `label` names the model in errors, and retention leaves `spare`."""

    base: str
    checks: CheckOptions | None
    label: str
    keep: int | None = None
    warmup: Warmup = True
    tags: Tags = None
    spare: tuple[str, ...] = ()

    def publish(
        self,
        staged: str,
        checked: Check | None,
        record: VersionRecord,
        plain_export: str | None = None,
    ) -> PublishReport:
        """For local folders that were made inside `staging_folder(base)`."""
        if checked is None and (problem := why_unloadable(staged)):
            raise InputError(f"No server could load {self.label}. {problem}")
        gate = Gate(staged, self.base, self.checks, self.label, self.tags)
        gate.apply()
        are_real = self.checks is not None and self.checks.inputs is not None
        requests, report = (checked.requests, checked.report) if checked else ([], None)
        warmup = add_warmup(staged, requests, self.warmup, are_real=are_real, tags=self.tags)
        version = self._add(staged, _with_check(record, staged, report), gate, plain_export)
        remove_broken_uploads(self.base)
        if self.keep is not None:
            remove_old_versions(
                self.base,
                self.keep,
                lambda path: path == version or can_load(path),
                spare=(version, *self.spare),
            )
        return PublishReport(version, warmup, report, gate.report)

    def _add(self, staged: str, record: VersionRecord, gate: Gate, plain: str | None) -> str:
        """Compares outside the lock, so that a rollback never has to wait for a gate."""
        with contextlib.ExitStack() as stack:
            plain = plain and stack.enter_context(uploaded(plain, self.base))
            staged = stack.enter_context(uploaded(staged, self.base))
            for _ in range(_GATE_ATTEMPTS):
                with locked(self.base):
                    if gate.is_current():
                        record = dataclasses.replace(record, gate=gate.record())
                        return add_version(staged, self.base, record, plain)
                log.info("%s has a new version, so the gate is applied again.", self.base)
                gate.apply()
        raise CheckError(
            f"{self.base} got a new version during each of {_GATE_ATTEMPTS} comparisons, so "
            "nothing was published. Publish again when fewer jobs write there."
        )


def _with_check(record: VersionRecord, staged: str, check: VerifyReport | None) -> VersionRecord:
    """That these very files once matched a reference says more than that they serve."""
    verdict, runtimes = (check.verdict, check.runtimes) if check else (NOT_CHECKED, [])
    files = fingerprint(staged)
    if (check is None or check.reference is None) and (earlier := earlier_check(staged, files)):
        verdict, runtimes = earlier.check or verdict, earlier.runtimes
    return dataclasses.replace(record, check=verdict, runtimes=runtimes, fingerprint=files)
