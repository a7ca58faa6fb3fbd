"""The last steps of `publish` and of every exporter: gate, warmup, record, number and retention."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass

from finalizer.base.errors import CheckError, FinalizerError, InputError
from finalizer.base.progress import log
from finalizer.check.options import CheckOptions
from finalizer.check.report import VerifyReport
from finalizer.check.run import Check
from finalizer.measure.drift.report import CompareReport
from finalizer.release.loading import can_load, why_unloadable
from finalizer.release.options.shared import Warmup
from finalizer.release.publishing.gate import Gate
from finalizer.release.publishing.labels import Labels
from finalizer.release.publishing.reports import PublishReport
from finalizer.release.warmup import add_warmup
from finalizer.storage.locks import locked
from finalizer.storage.model_files import fingerprint
from finalizer.storage.saved_model import Tags
from finalizer.storage.versioning.checksums import checksums_of
from finalizer.storage.versioning.deployments import deployments_of
from finalizer.storage.versioning.retention import remove_broken_uploads, remove_old_versions
from finalizer.storage.versioning.uploads import uploaded
from finalizer.storage.versioning.version_record import NOT_CHECKED, VersionRecord, earlier_check
from finalizer.storage.versioning.versions import add_version

_GATE_ATTEMPTS = 10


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
    labels: Labels | None = None
    version_label: str | None = None

    def publish(
        self,
        staged: str,
        checked: Check | None,
        record: VersionRecord,
        plain_export: str | None = None,
    ) -> PublishReport:
        """For local folders that were made inside `staging_folder(base)`."""
        requests, check = (checked.requests, checked.report) if checked else ([], None)
        with _noting_progress(check=check) as known:
            if checked is None and (problem := why_unloadable(staged)):
                raise InputError(f"No server could load {self.label}. {problem}")
            gate = Gate(staged, self.base, self.checks, self.label, self.tags, self.labels)
            gate.apply()
            known["gate"] = gate.report
            are_real = self.checks is not None and self.checks.inputs is not None
            warmup = add_warmup(staged, requests, self.warmup, are_real=are_real, tags=self.tags)
            record = _with_checksums(_with_check(record, staged, check), staged)
            if self.labels and self.version_label:
                self.labels.adopt()
            version = self._add(staged, record, gate, plain_export)
            known.update(version=version, warmup=warmup, gate=gate.report)
            labels = self._serve(int(os.path.basename(version)))
        remove_broken_uploads(self.base)
        if self.keep is not None:
            remove_old_versions(
                self.base,
                self.keep,
                lambda path: path == version or can_load(path),
                spare=(version, *self.spare),
            )
        return PublishReport(version, warmup, check, gate.report, labels)

    def _serve(self, number: int) -> dict[str, int] | None:
        if self.labels and self.version_label:
            return self.labels.give(self.version_label, number)
        if self.labels:
            self.labels.remember()
        for each in deployments_of(self.base)[-1:]:
            if each.pinned:
                log.warning(
                    "%s pins other versions, so its servers will not load version %d. Publish "
                    "with --label, or use `finalizer promote --version %d`.",
                    *(each.config, number, number),
                )
        return None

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


@contextlib.contextmanager
def _noting_progress(**known: object) -> Iterator[dict[str, object]]:
    """An error's own `report` stays that of the step that failed."""
    try:
        yield known
    except FinalizerError as error:
        if isinstance(error.report, CompareReport):
            known["gate"] = error.report
        if "version" in known:
            error.args = (f"{known['version']} is published. {error}",)
        error.progress = known
        raise


def _with_checksums(record: VersionRecord, staged: str) -> VersionRecord:
    """The weights have just been read, by the check or in place of it."""
    if why_unloadable(staged, read_weights=False):
        return record
    return dataclasses.replace(record, checksums=checksums_of(staged))


def _with_check(record: VersionRecord, staged: str, check: VerifyReport | None) -> VersionRecord:
    """That these very files once matched a reference says more than that they serve."""
    verdict, runtimes = (check.verdict, check.runtimes) if check else (NOT_CHECKED, [])
    files = fingerprint(staged)
    if (check is None or check.reference is None) and (earlier := earlier_check(staged, files)):
        verdict, runtimes = earlier.check or verdict, earlier.runtimes
    return dataclasses.replace(record, check=verdict, runtimes=runtimes, fingerprint=files)
