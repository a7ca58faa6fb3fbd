"""Any SavedModel in, a finalized SavedModel out: rewrite, check, and only then make it visible."""

from __future__ import annotations

import dataclasses
import os
import tempfile

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.options import takes
from finalizer.check.options import CheckOptions
from finalizer.check.reference.originals import original_of
from finalizer.check.run import Checker
from finalizer.release.build import (
    build_and_check,
    priced_for,
    relabelled,
    report_of,
    with_skipped,
)
from finalizer.release.mlflow_folders import describe_result
from finalizer.release.options.commands import FinalizeArguments, InspectArguments
from finalizer.release.refresh.source import Refresh, refreshed
from finalizer.release.reports import FinalizeReport
from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.skip import padding, repeated_rows
from finalizer.rewrite.pipeline import Rewriter
from finalizer.storage import files
from finalizer.storage.saved_model import open_saved_model
from finalizer.storage.versioning.version_record import record_check
from finalizer.storage.versioning.versions import contains


@takes(InspectArguments)
def inspect(given: InspectArguments) -> FinalizeReport:
    """Says what `finalize` would do, and writes nothing.

    Returns:
        A report with no destination and no check.

    Raises:
        InputError: An argument or the model cannot be used.
    """
    source = open_saved_model(given.model, given.tags)
    options = priced_for(given.to(RewriteOptions), source, given.inputs)
    rewriter, skipping = Rewriter(source, options), (padding.RULE, repeated_rows.RULE)
    report = report_of(source, rewriter.run(Decisions()).changes, None, None, [])
    if options.request_rows and any(each.rule in skipping for each in report.rewrites):
        with tempfile.TemporaryDirectory() as scratch:  # Only the model can tell what it skips.
            made = rewriter.run(Decisions(), folder := os.path.join(scratch, "model"))
            return with_skipped(report, open_saved_model(folder), made, given.inputs)
    return report


@takes(FinalizeArguments)
def finalize(given: FinalizeArguments) -> FinalizeReport:
    """Writes a constant-folded and rewritten copy of a SavedModel, and checks its answers.

    `values`, `assets` and `checkpoints` replace parts of the source first. A variable may get more
    or fewer rows.

    Returns:
        What was cached, rewritten and left alone, and what the check found.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so nothing was written. It is a
            `MismatchError` if the answers differ.
    """
    refresh = Refresh(given.values, given.assets, given.checkpoints, given.allow_missing)
    model, target = open_saved_model(given.source, given.tags), files.as_path(given.destination)
    if contains(model.folder, target):
        raise InputError(
            f"{target} lies inside the source {model.folder}, which is never changed. "
            "Choose a destination outside it."
        )
    files.check_destination(target)
    files.list_files(model.folder)  # Refuses a dangling link before the work, not after it.
    if tf.io.gfile.exists(target) or os.path.lexists(target):
        raise _taken(target)
    parent = os.path.dirname(os.path.abspath(target)) if files.is_local(target) else target
    options = given.to(RewriteOptions)
    options = options if given.verify else priced_for(options, model, given.inputs)
    reference = f"{model.folder} with the replacements" if refresh else model.folder
    with files.staging_folder(parent, target) as staging:
        staged = os.path.join(staging, "model")
        with refreshed(model, refresh, staging, reference) as new:
            if refresh and given.checks and original_of(model.folder):
                # The Keras model lacks the replacements, so it can vouch only for its export.
                Checker(None, given.to(CheckOptions, inputs=None)).check(model.folder)
            report, _ = build_and_check(new.model, staged, options, given.checks, label=target)
        notes = new.notes + report.notes + describe_result(model, staged)
        if report.check:
            record_check(staged, report.check.verdict, report.check.runtimes)
        try:
            files.move_into_place(staged, target)
        except FileExistsError:
            raise _taken(target) from None
    report = dataclasses.replace(report, replaced=new.replaced, notes=notes)
    return relabelled(report, model.folder, target, reference)


def _taken(destination: str) -> InputError:
    return InputError(
        f"{destination} exists already, and nothing is ever overwritten. Choose a new folder."
    )
