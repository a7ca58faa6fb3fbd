"""Turns the answers that one signature gave into its report."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from finalizer.check.answers import Answer
from finalizer.check.compare.outputs import UNSTEADY, Answered, OutputJudge
from finalizer.check.reference.probing import SignatureProbe, batch_size
from finalizer.check.reference.recording import Call
from finalizer.check.reference.reruns import Reruns
from finalizer.check.report import SignatureReport
from finalizer.check.server_limits import refused_module


@dataclass(frozen=True)
class Outcome:
    call: Call
    answer: Answer | None
    error: str = ""


def judge(
    probe: SignatureProbe,
    outcomes: Sequence[Outcome],
    runtime: str,
    tolerances: Mapping[str, float],
    reruns: Reruns,
) -> SignatureReport:
    outcomes = [outcome for outcome in outcomes if outcome.call.signature == probe.name]
    calls = [outcome.call for outcome in outcomes]
    report = SignatureReport(
        probe.name,
        runtime,
        "not verified",
        inputs=probe.inputs,
        methods=list(dict.fromkeys(call.method.title() for call in calls)),
        requests=len(calls),
        batch_sizes=sorted({batch_size(call.inputs) or 0 for call in calls} - {0}),
        writes_state=probe.writes_state,
        notes=list(probe.notes),
    )
    if failure := next(filter(None, map(_failure, outcomes)), None):
        report.status, report.reason = "failed", failure
        return report
    answered = [
        Answered(each.call, each.call.expected, each.answer)
        for each in outcomes
        if each.call.expected is not None and each.answer is not None
    ]
    if not answered:
        report.reason = probe.skipped or "The reference failed on every request."
        return report
    report.outputs = [
        OutputJudge(probe, key, tolerances, reruns).judge(answered, report.notes)
        for key in probe.signature.outputs
    ]
    if probe.twin_of:
        report.notes = [f"It runs the same computation as {probe.twin_of!r}, in both models."]
    statuses = {output.status for output in report.outputs}
    if "mismatch" in statuses:
        report.status, report.reason = "failed", "Its answers differ from the reference's."
    elif statuses <= {"no evidence"}:
        report.reason = "Every answer was empty, NaN or infinite, which proves nothing."
        if any(output.detail == UNSTEADY for output in report.outputs):
            report.reason = f"{UNSTEADY} The inputs may be too small: pass real ones with --inputs."
    else:
        report.status = "verified"
    return report


def joined(first: SignatureReport, second: SignatureReport) -> SignatureReport:
    """One report from those of the two oneDNN settings. Only the second can have failed."""
    report = dataclasses.replace(
        first,
        onednn=first.onednn + second.onednn,
        notes=list(dict.fromkeys(first.notes + second.notes)),
        outputs=[
            max(pair, key=lambda each: (each.status == "mismatch", each.passing_tolerance))
            for pair in zip(first.outputs, second.outputs, strict=False)
        ],
    )
    if second.status == "failed":
        setting = f"Only with oneDNN {second.onednn[0]}."
        report.status, report.reason = "failed", f"{second.reason} {setting}"
        for output in report.outputs:
            if output.status == "mismatch":
                output.detail += f" {setting}"
    return report


def _failure(outcome: Outcome) -> str | None:
    expected, answer = outcome.call.expected, outcome.answer
    if expected is not None and answer is None:
        cause = refused_module(outcome.error) or outcome.error
        return f"{outcome.call.method.title()} failed: {cause}"
    if expected is None and answer is not None:
        return "The model answered a request on which the reference fails."
    if expected is not None and answer is not None and answer.keys() != expected.keys():
        return f"The model returned the outputs {sorted(answer)}, expected {sorted(expected)}."
    return None
