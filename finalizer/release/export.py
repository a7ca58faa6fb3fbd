"""The last steps of every exporter: rewrite a fresh export, check it, and publish it."""

from __future__ import annotations

import os

from finalizer.base.progress import log
from finalizer.base.units import size_text
from finalizer.check.options import CheckOptions
from finalizer.release.build import FinalizeReport, build_and_check, relabelled
from finalizer.release.gate import apply_gate
from finalizer.release.publish import publish_staged, version_record
from finalizer.rewrite.options import RewriteOptions
from finalizer.storage.files import PathLike, as_path, copy_folder, staging_folder
from finalizer.storage.saved_model import open_saved_model
from finalizer.storage.version_record import REPORT_FILE
from finalizer.storage.versions import check_export_base


def finalize_and_publish(
    source: PathLike,
    export_base: PathLike,
    options: RewriteOptions,
    checks: CheckOptions | None,
    *,
    reference: PathLike | None = None,
    keep: int | None = None,
    made_from: str = "",
    step: int | None = None,
) -> str:
    """Returns the version folder. `made_from` names the checkpoint or model behind `source`.

    `reference`, or else `source`, is an export that caches nothing. A copy is kept for refreshes.
    """
    model, base = open_saved_model(source), as_path(export_base)
    check_export_base(base, keep)
    with staging_folder(base) as staging:
        staged = os.path.join(staging, "model")
        report, checked = build_and_check(
            model, staged, options, checks, reference=as_path(reference or source)
        )
        if checks:
            apply_gate(staged, base, checks, made_from or model.folder)
        _store_report(report, staged, made_from)
        record = version_record(made_from, step, report.check, report.reduced_precision)
        requests = checked.requests if checked else []
        is_given = checks is not None and checks.inputs is not None
        copy_folder(as_path(reference or source), plain := os.path.join(staging, "plain"))
        version = publish_staged(
            staged,
            base,
            record,
            requests=requests,
            keep=keep,
            replace_warmup=is_given,
            plain_export=plain,
        )
    log.info(
        "Exported %s: %d tensors declared, %d more cached, %d rewrites, %s. %s",
        version,
        len(report.declared),
        len(report.cached),
        len(report.rewrites),
        size_text(report.destination_bytes or 0),
        f"Checked on {', '.join(report.check.runtimes)}." if report.check else "Not checked.",
    )
    if report.reduced_precision:
        log.info("It has %s.", " and ".join(report.reduced_precision))
    return version


def _store_report(report: FinalizeReport, folder: str, made_from: str) -> None:
    """An exporter returns only a path, so its report travels with the version."""
    report = relabelled(report, made_from, "", "")
    path = os.path.join(folder, REPORT_FILE)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as file:
        file.write(report.to_json())
