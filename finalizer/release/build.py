"""Rewrites a model into a staged folder and checks it: the work that every way in shares."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from finalizer.base.progress import log
from finalizer.check.options import CheckOptions
from finalizer.check.report import VerifyReport
from finalizer.check.run import Check, Checker
from finalizer.inputs.read import read_inputs
from finalizer.measure.skipping import skipped_in
from finalizer.release.candidates.bisection import first_passing
from finalizer.release.candidates.held_out import split_queries
from finalizer.release.candidates.precision import Quantiser
from finalizer.release.candidates.trials import Trials
from finalizer.release.candidates.tune import tuned
from finalizer.release.reports import FinalizeReport
from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.pipeline import Rewriter, Rewritten
from finalizer.rewrite.report import Changes
from finalizer.runtime.meta_graph import signatures_of
from finalizer.runtime.session import Array
from finalizer.storage import files
from finalizer.storage.saved_model import SavedModel, open_saved_model

_MOST_NUMBERED = 64


def build_and_check(
    source: SavedModel,
    folder: str,
    options: RewriteOptions,
    checks: CheckOptions | None,
    *,
    reference: str | None = None,
    label: str | None = None,
) -> tuple[FinalizeReport, Check | None]:
    """Rewrites into `folder`, and checks it unless `checks` is None."""
    queries = split_queries(source, checks.inputs) if checks and options.top_k else None
    if checks and queries:
        checks = dataclasses.replace(checks, inputs=queries.checked)
    log.info("Rewriting the graph")
    rewriter = Rewriter(source, priced_for(options, source, checks and checks.inputs))
    if checks is None:
        changes = rewriter.run(Decisions(), folder).changes
        note = "Not checked: the check was turned off."
        return report_of(source, changes, folder, None, [note]), None
    tags = list(source.meta_graph.meta_info_def.tags)
    reference = reference or source.folder
    trials = Trials(rewriter, Checker(reference, checks, tags), tags, folder, label)
    quantiser = Quantiser(trials, reference, checks, queries) if options.is_lossy else None
    notes: list[str] = []
    trial, tuning, precision = first_passing(trials, Decisions(), notes), None, None
    if trial.error:
        if isinstance(checked := trial.error.report, VerifyReport):
            trial.error.report = report_of(source, trial.rewritten.changes, None, checked, notes)
        raise trial.error
    if unchecked := ", ".join(sorted(trial.rewritten.decisions.unchecked)):
        notes.append(
            f"The check could not run {unchecked}, which therefore got only exact rewrites."
        )
    if options.tune:
        requests = read_inputs(checks.inputs, signatures_of(source.meta_graph))
        trial, tuning = tuned(trials, trial, requests)
    if quantiser:
        trial, precision = quantiser.run(trial)
        notes += quantiser.notes
    assert trial.check is not None
    report = report_of(source, trial.rewritten.changes, folder, trial.check.report, notes)
    if any(guard.needed_share for guard in trial.rewritten.guards):
        model, timed = open_saved_model(folder, tags), checks.measure_latency
        report = with_skipped(report, model, trial.rewritten, checks.inputs, timed=timed)
    return dataclasses.replace(report, tuning=tuning, precision=precision), trial.check


def priced_for(options: RewriteOptions, source: SavedModel, inputs: Any) -> RewriteOptions:
    """Has the cost model price the smallest and the largest of the user's requests.

    It also learns which of their rows are equal.
    """
    signatures = signatures_of(source.meta_graph)
    ends: tuple[dict[str, tuple[int, ...]], ...] = ({}, {})
    rows = []
    for name, requests in read_inputs(inputs, signatures).items():
        for request in requests[:_MOST_NUMBERED]:
            ports = signatures[name].inputs
            rows.append({ports[k].tensor: _numbered(v) for k, v in request.items() if v.ndim})
        by_size = sorted(requests, key=lambda request: sum(each.size for each in request.values()))
        for shapes, request in zip(ends, by_size[:1] + by_size[-1:], strict=False):
            ports = signatures[name].inputs
            shapes |= {ports[key].tensor: value.shape for key, value in request.items()}
    priced = dataclasses.replace(options, request_shapes=ends, request_rows=tuple(rows))
    return priced if ends[0] else options


def _numbered(value: Array) -> tuple[int, ...]:
    numbers: dict[object, int] = {}
    rows = (tuple(np.ravel(row)) if value.dtype == object else row.tobytes() for row in value)
    return tuple(numbers.setdefault(row, len(numbers)) for row in rows)


def with_skipped(
    report: FinalizeReport, model: SavedModel, made: Rewritten, inputs: Any, *, timed: bool = True
) -> FinalizeReport:
    requests = read_inputs(inputs, signatures_of(model.meta_graph))
    skipped = skipped_in(model, made.guards, requests, timed=timed)
    return dataclasses.replace(report, skipped=skipped)


def report_of(
    source: SavedModel,
    changes: Changes,
    folder: str | None,
    checked: VerifyReport | None,
    notes: list[str],
) -> FinalizeReport:
    if not (changes.cached or changes.rewrites or changes.declared):
        notes = [*notes, "Nothing to cache: no request does work that could be done ahead."]
        if changes.declined:
            notes[-1] = "Nothing to cache: every possible rewrite was declined."
    if changes.unpinned:
        devices = ", ".join(changes.unpinned)
        notes = [*notes, f"Nodes were unpinned from {devices}, which a CPU server lacks."]
    if source.other_tag_sets:
        others = "; ".join(source.other_tag_sets)
        notes = [*notes, f"The source's MetaGraphs with other tags are left out: {others}."]
    return FinalizeReport(
        **{field.name: getattr(changes, field.name) for field in dataclasses.fields(changes)},
        source=source.folder,
        source_bytes=files.folder_bytes(source.folder),
        destination=folder,
        destination_bytes=files.folder_bytes(folder) if folder else None,
        check=checked,
        notes=notes,
    )


def relabelled(
    report: FinalizeReport, source: str, destination: str, reference: str
) -> FinalizeReport:
    """With these names in place of those of temporary folders."""
    check, precision = report.check, report.precision
    if precision:
        comparison = dataclasses.replace(
            precision.comparison, model=destination, reference=reference
        )
        precision = dataclasses.replace(precision, comparison=comparison)
    check = check and dataclasses.replace(check, model=destination, reference=reference)
    return dataclasses.replace(
        report, source=source, destination=destination, check=check, precision=precision
    )
