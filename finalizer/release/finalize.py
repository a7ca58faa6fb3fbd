"""Any SavedModel in, a finalized SavedModel out: rewrite, check, and only then make it visible."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.arguments import Names
from finalizer.base.errors import InputError
from finalizer.check.options import CheckOptions
from finalizer.mapping.rules import Sources
from finalizer.release.build import (
    FinalizeReport,
    build_and_check,
    priced_for,
    relabelled,
    report_of,
)
from finalizer.release.options.conflicts import refuse_conflicts
from finalizer.release.refresh.source import Refresh, refreshed
from finalizer.rewrite.options import TUNE_SECONDS, RewriteOptions
from finalizer.rewrite.pipeline import rewrite
from finalizer.storage import files
from finalizer.storage.files import PathLike
from finalizer.storage.saved_model import Tags, open_saved_model
from finalizer.storage.versioning.version_record import record_check
from finalizer.storage.versioning.versions import contains


def inspect(
    model: PathLike,
    *,
    inputs: Any = None,
    tags: Tags = None,
    exact: bool = False,
    force: Names = (),
    forbid: Names = (),
    max_growth_bytes: int | None = None,
) -> FinalizeReport:
    """Says what `finalize` would do, and writes nothing.

    Args:
        model: A SavedModel's folder.
        inputs, tags, exact, force, forbid, max_growth_bytes: As for `finalize`.

    Returns:
        A report with no destination and no check.

    Raises:
        InputError: An argument or the model cannot be used.
    """
    options = RewriteOptions(exact, force, forbid, max_growth_bytes)
    source = open_saved_model(model, tags)
    return report_of(source, rewrite(source, priced_for(options, source, inputs)), None, None, [])


def finalize(
    source: PathLike,
    destination: PathLike,
    inputs: Any = None,
    *,
    server: str = "auto",
    verify: bool = True,
    tags: Tags = None,
    exact: bool = False,
    force: Names = (),
    forbid: Names = (),
    max_growth_bytes: int | None = None,
    images: Iterable[str] | None = None,
    tolerances: Mapping[str, float] | None = None,
    measure_latency: bool = False,
    values: Mapping[str, Any] | None = None,
    assets: Mapping[str, PathLike] | None = None,
    checkpoints: Sources | None = None,
    allow_missing: bool = False,
    tables: str | None = None,
    products: str | None = None,
    within: Mapping[str, Any] | None = None,
    tune: bool = False,
    tune_seconds: float = TUNE_SECONDS,
) -> FinalizeReport:
    """Writes a copy of a SavedModel whose weights-only tensors are computed already.

    Args:
        source: The SavedModel's folder. It is never changed.
        destination: A new folder. It appears whole, after its answers matched the source's.
        tags: The tags of the graph to take, if they are not `serve`.
        exact: Run no pass that changes rounding.
        force: Names or patterns of tensors to cache, whatever their size or cost.
        forbid: Names or patterns of tensors to compute on each request.
        max_growth_bytes: How much the weights may grow, in place of the default budget.
        verify: False skips the check.
        inputs, server, images, tolerances: As for `verify`.
        measure_latency: Also time both models, for the report.
        values: `{variable: array}`, to replace before caching. It may have more or fewer rows.
        assets: `{name: file}`, to replace an asset or a vocabulary inside the graph.
        checkpoints, allow_missing: Variables to take from other checkpoints, as `graft` takes
            its `sources`. A SavedModel's vocabularies come with its variables.
        tables: "float16" or "int8", to store look-up tables in.
        products: "bfloat16", to run large products in, if that is faster on this machine.
        within: How far `tables` and `products` may move the answers to `inputs`: the thresholds
            and `kinds` of `compare`, as in `{"min_cosine": 0.999}`.
        tune: Time the close alternatives on `inputs`, and keep the fastest that passes the check.
        tune_seconds: After this long, tuning begins no further alternative.

    Returns:
        What was cached, rewritten and left alone, and what the check found.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so nothing was written. It is a
            `MismatchError` if the answers differ.
    """
    options = RewriteOptions(
        exact, force, forbid, max_growth_bytes, tables, products, within, tune, tune_seconds
    )
    checks = CheckOptions(inputs, server, images, tolerances, measure_latency=measure_latency)
    refuse_conflicts(options, checks if verify else None)
    refresh = Refresh(values, assets, checkpoints, allow_missing)
    model, target = open_saved_model(source, tags), files.as_path(destination)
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
    options = options if verify else priced_for(options, model, inputs)
    reference = f"{model.folder} with the replacements" if refresh else model.folder
    with files.staging_folder(parent, target) as staging:
        staged = os.path.join(staging, "model")
        with refreshed(model, refresh, staging, reference) as new:
            report, _ = build_and_check(
                new.model, staged, options, checks if verify else None, label=target
            )
        if report.check:
            record_check(staged, report.check.verdict, report.check.runtimes)
        try:
            files.move_into_place(staged, target)
        except FileExistsError:
            raise _taken(target) from None
    report = dataclasses.replace(report, replaced=new.replaced, notes=new.notes + report.notes)
    return relabelled(report, model.folder, target, reference)


def _taken(destination: str) -> InputError:
    return InputError(
        f"{destination} exists already, and nothing is ever overwritten. Choose a new folder."
    )
