"""Checks a model, adds warmup requests, and makes it the next version."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from finalizer.base.errors import InputError
from finalizer.base.reports import Report
from finalizer.check.options import CheckOptions
from finalizer.check.report import VerifyReport
from finalizer.check.run import Checker
from finalizer.check.thresholds import Limit, Thresholds, require_check_for
from finalizer.check.tolerances import Tolerances
from finalizer.measure.drift.report import CompareReport
from finalizer.release.gate import apply_gate
from finalizer.runtime.meta_graph import reduced_precision_of
from finalizer.serving.protocol.warmup import WARMUP_FILE, write_warmup
from finalizer.storage.files import PathLike, as_path, copy_folder, is_local, staging_folder
from finalizer.storage.saved_model import Tags, open_saved_model
from finalizer.storage.version_record import NOT_CHECKED, VersionRecord, step_of
from finalizer.storage.versions import (
    add_version,
    check_export_base,
    contains,
    remove_old_versions,
)

Requests = Iterable[tuple[str, Mapping[str, Any]]]


@dataclass
class PublishReport(Report):
    """`warmup` is "written", "the model's own" or "none". `check` is None if it was turned off.

    `gate` is the comparison with the version before, if there were thresholds and such a version.
    """

    version: str
    warmup: str
    check: VerifyReport | None
    gate: CompareReport | None = None


def publish(
    model: PathLike,
    export_base: PathLike,
    *,
    reference: PathLike | None = None,
    inputs: Any = None,
    server: str = "auto",
    verify: bool = True,
    keep: int | None = None,
    tags: Tags = None,
    images: Iterable[str] | None = None,
    tolerances: Tolerances = None,
    batching: bool = False,
    warmup: bool = True,
    max_drift: Limit = None,
    min_cosine: Limit = None,
    min_agreement: Limit = None,
    min_overlap: Limit = None,
    kinds: Mapping[str, str] | None = None,
) -> str:
    """Checks a copy of a model, adds warmup requests, and makes it the next version.

    Args:
        model: A SavedModel's folder. It is never changed.
        export_base: The folder of numbered versions, which a server gets as `--model_base_path`.
        keep: Afterwards, delete all but this many of the newest versions. None keeps all.
        warmup: Whether to store the check's requests as the version's warmup file.
        verify: False skips the check, and so the warmup file too.
        reference, inputs, server, images, tolerances, tags, batching: As for `verify`.
        max_drift, min_cosine, min_agreement, min_overlap, kinds: A gate against the newest
            version, as for `compare`.

    Returns:
        The new version's folder.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so no version appeared. It is a
            `MismatchError` if the answers differ, or the gate fails.
    """
    gate = Thresholds(max_drift, min_cosine, min_agreement, min_overlap, kinds)
    checks = CheckOptions(inputs, server, images, tolerances, batching, for_serving=True, gate=gate)
    return publish_and_report(
        model,
        export_base,
        checks,
        reference=reference,
        verify=verify,
        keep=keep,
        tags=tags,
        warmup=warmup,
    ).version


def publish_and_report(
    model: PathLike,
    export_base: PathLike,
    checks: CheckOptions,
    *,
    reference: PathLike | None,
    verify: bool,
    keep: int | None,
    tags: Tags,
    warmup: bool,
) -> PublishReport:
    opened = open_saved_model(model, tags)
    source, base = opened.folder, as_path(export_base)
    if contains(source, base):
        raise InputError(f"{base} lies inside the model {source}. Publish to another folder.")
    check_export_base(base, keep)
    require_check_for(checks.gate, verify)
    if not verify and (reference is not None or checks.inputs is not None):
        raise InputError("A reference and inputs are for the check. Drop them, or --no-verify.")
    originals = (source,) if reference is None else (source, as_path(reference))
    if contains(source, originals[-1]) and contains(originals[-1], source):
        reference = None
    with staging_folder(base, source) as staging:
        # The copy is what gets checked: the source may change, or be half written.
        copy_folder(source, staged := os.path.join(staging, "model"))
        report, requests = None, []
        if verify:
            checked = Checker(reference, checks, tags).check(staged, source)
            report, requests = checked.report, checked.requests if warmup else []
        gate = apply_gate(staged, base, checks, source, tags)
        added = _add_warmup(staged, requests, replace=checks.inputs is not None)
        record = version_record(
            os.path.abspath(source) if is_local(source) else source,
            step_of(staged),
            report,
            reduced_precision_of(opened.meta_graph),
        )
        return PublishReport(
            _make_version(staged, base, record, keep, originals), added, report, gate
        )


def publish_staged(
    staged_folder: PathLike,
    export_base: PathLike,
    record: VersionRecord,
    *,
    requests: Requests,
    keep: int | None = None,
    replace_warmup: bool = False,
    plain_export: str | None = None,
) -> str:
    """Publishes an already checked folder that was made inside `staging_folder(export_base)`."""
    staged, base = as_path(staged_folder), as_path(export_base)
    _add_warmup(staged, requests, replace=replace_warmup)
    return _make_version(staged, base, record, keep, (), plain_export)


def version_record(
    source: str, step: int | None, check: VerifyReport | None, precision: list[str]
) -> VersionRecord:
    verdict, runtimes = (check.verdict, check.runtimes) if check else (NOT_CHECKED, [])
    return VersionRecord(
        source=source, step=step, check=verdict, runtimes=runtimes, reduced_precision=precision
    )


def _add_warmup(staged: str, requests: Requests, *, replace: bool) -> str:
    """A model's own warmup file is worth more than generated requests."""
    has_own = os.path.exists(os.path.join(staged, WARMUP_FILE))
    if (replace or not has_own) and write_warmup(staged, requests):
        return "written"
    return "the model's own" if has_own else "none"


def _make_version(
    staged: str,
    base: str,
    record: VersionRecord,
    keep: int | None,
    originals: tuple[str, ...],
    plain_export: str | None = None,
) -> str:
    version = add_version(staged, base, record, plain_export)
    if keep is not None:
        remove_old_versions(base, keep, spare=(version, *originals))
    return version
