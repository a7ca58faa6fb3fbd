"""The last steps of every exporter: rewrite a fresh export, check it, and publish it."""

from __future__ import annotations

import os

from finalizer.base.progress import log
from finalizer.base.units import size_text
from finalizer.inputs.read import reading_once
from finalizer.release.build import build_and_check, relabelled
from finalizer.release.options.shared import ExportOptions
from finalizer.release.publishing.landing import Landing
from finalizer.release.stored_report import store_report
from finalizer.rewrite.options import RewriteOptions
from finalizer.storage.files import PathLike, as_path, copy_folder, staging_folder
from finalizer.storage.saved_model import open_saved_model
from finalizer.storage.versioning.version_record import VersionRecord
from finalizer.storage.versioning.versions import check_export_base


@reading_once()
def finalize_and_publish(
    source: PathLike,
    export_base: PathLike,
    options: ExportOptions,
    *,
    reference: PathLike | None = None,
    declared: tuple[str, ...] = (),
    made_from: str = "",
    step: int | None = None,
) -> str:
    """Returns the version folder. `made_from` names the checkpoint or model behind `source`.

    `reference`, or else `source`, is an export that caches nothing. A copy is kept for refreshes.
    """
    model, base = open_saved_model(source), as_path(export_base)
    check_export_base(base)
    rewriting, checks = options.to(RewriteOptions, declared=declared), options.checks
    with staging_folder(base) as staging:
        staged = os.path.join(staging, "model")
        report, checked = build_and_check(
            model, staged, rewriting, checks, reference=as_path(reference or source)
        )
        # An exporter returns only a path, so its report travels with the version.
        store_report(
            staged,
            relabelled(report, made_from, "", "").to_dict(),
            saw_real_requests=checks is not None and checks.inputs is not None,
            places=(base, model.folder, os.path.dirname(made_from)),
        )
        copy_folder(as_path(reference or source), plain := os.path.join(staging, "plain"))
        record = VersionRecord(
            source=made_from, step=step, reduced_precision=report.reduced_precision
        )
        landing = Landing(
            base, checks, made_from or model.folder, options.exports_to_keep, options.warmup
        )
        published = landing.publish(staged, checked, record, plain)
    log.info(
        "Exported %s: %d tensors declared, %d more cached, %d rewrites, %s. %s",
        published.version,
        len(report.declared),
        len(report.cached),
        len(report.rewrites),
        size_text(report.destination_bytes or 0),
        f"Checked on {', '.join(report.check.runtimes)}." if report.check else "Not checked.",
    )
    if report.reduced_precision:
        log.info("Its precision is reduced: it has %s.", " and ".join(report.reduced_precision))
    for note in report.notes:
        log.info("%s", note)
    if published.gate and published.gate.ungated:
        log.warning(
            "The gate did not cover these outputs, since no threshold applies to them: %s.",
            ", ".join(published.gate.ungated),
        )
    return published.version
