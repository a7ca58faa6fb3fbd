"""Turns a filled report into a verdict, or into an error that says what failed."""

from __future__ import annotations

from finalizer.base.errors import CheckError, MismatchError
from finalizer.base.progress import IN_REPORT, log
from finalizer.check.coverage.gaps import unexercised
from finalizer.check.reference.recording import Recording
from finalizer.check.report import PARTLY_MATCHES, WITHIN_TOLERANCES, VerifyReport
from finalizer.check.server_limits import JAX_VERSION, failure_flags

_LISTED_FAULTS = 6


def raise_differences(report: VerifyReport) -> None:
    if report.differences:
        lines = ["The model's signatures differ from the reference's.", *report.differences]
        raise MismatchError("\n".join(lines), report=report)


def conclude(
    report: VerifyReport, recording: Recording, for_serving: bool, is_lossy: bool = False
) -> None:
    """Raises unless the check passed. `is_lossy` if one of the two models gave up precision."""
    probes, skipped = recording.probes.values(), report.not_verified
    report.not_exercised = unexercised(
        verified=[probe.coverage for probe in probes if probe.name not in skipped],
        others=[probe.coverage for probe in probes if probe.name in skipped],
    )
    report.flags += failure_flags(report.signatures)
    if failed := [each for each in report.signatures if each.status == "failed"]:
        lines = [f"{each.name}: {each.reason}" for each in failed if not each.outputs]
        lines += (
            f"{each.name}/{output.name}: {output.detail} The relative error is "
            f"{output.passing_tolerance:.3g}, and the tolerance is {output.tolerance:.3g}."
            for each in failed
            for output in each.outputs
            if output.status == "mismatch"
        )
        what = "its own in a local session" if report.reference is None else "the reference's"
        heading = f"The served model's answers differ from {what}."
        if all(" failed: " in each.reason for each in failed):
            heading = "A request failed on the server, though the reference answers it."
        lines = list(dict.fromkeys(lines))
        if len(lines) > _LISTED_FAULTS:
            lines[_LISTED_FAULTS:] = [f"The report lists {len(lines) - _LISTED_FAULTS} more."]
        if is_lossy:
            lines.append(
                "One of the models gave up precision (--tables, --products or --top-k), so they "
                "are not meant to match. Measure the drift with `finalizer compare`, or drop "
                "--reference."
            )
        raise MismatchError("\n".join([heading, *lines]), report=report)
    if report.on_tf_serving:  # It has just run the module.
        report.flags = [flag for flag in report.flags if flag.kind != JAX_VERSION]
    if fatal := [f for f in report.flags if f.is_fatal and (for_serving or f.kind == JAX_VERSION)]:
        lines = [f"{flag.signature or 'The graph'}: {flag.message}" for flag in fatal]
        raise CheckError("\n".join(["TF Serving would reject this model.", *lines]), report=report)
    if not any(each.status == "verified" for each in report.signatures):
        lines = list(dict.fromkeys(f"{each.name}: {each.reason}" for each in report.signatures))
        advice = (
            "Give real requests with --inputs FILE (inputs=), "
            "or turn the check off with --no-verify (verify=False)."
        )
        heading = f"No signature could be checked{'' if lines else ': the model has none'}."
        raise CheckError("\n".join([heading, *lines, advice]), report=report)
    agreement = WITHIN_TOLERANCES if is_lossy else PARTLY_MATCHES if skipped else "matches"
    report.verdict = "serves" if report.reference is None else agreement


def warn(report: VerifyReport, warned: set[str]) -> None:
    """For a program that does not read the report. Adds to `warned`, and repeats none of it."""
    lines = [
        f"Signature {each.name!r} was not verified. {each.reason}"
        for each in report.signatures
        if each.status == "not verified"
    ]
    lines += (f"{flag.signature or 'The graph'}: {flag.message}" for flag in report.flags)
    for line in lines:
        if line not in warned:
            warned.add(line)
            log.warning("%s", line, extra={IN_REPORT: True})
