"""`finalizer compare`, and how its report is printed."""

from __future__ import annotations

from collections.abc import Iterator

import finalizer
from finalizer.cli.common import Call, ImportOption, command
from finalizer.cli.terminal import console
from finalizer.measure.drift.report import CompareReport, OutputComparison
from finalizer.release.options.commands import CompareArguments

_SHOWN_OUTPUTS, _SHOWN_ROWS = 2, 3


@command(CompareArguments, ImportOption)
def compare(call: Call) -> None:
    """Measure how far a model's answers are from another model's.

    With a threshold, exit with status 1 if the model misses it.
    """
    with call.showing_failure(CompareReport, print_compare_report):
        report = finalizer.compare(**call.given(CompareArguments))
    call.show(report, lambda: print_compare_report(report))


def print_compare_report(report: CompareReport) -> None:
    from rich import box
    from rich.table import Table

    out = console()
    verdict = {"compared": "Compared", "passed": "Gate passed", "failed": "Gate failed"}
    out.print(
        f"{verdict[report.verdict]}: {report.model} against {report.reference}, "
        f"on {report.inputs} requests.",
        soft_wrap=True,
    )
    headings = ("Output", "Kind", "Rows", "Measure", "Mean", "Worst row", "Gate")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].overflow = "fold"
    for output in report.outputs:
        first = [_label(output, report), output.kind, f"{output.rows:,}"]
        for name, each in output.measures.items():
            gate = (
                "" if each.limit is None else f"{each.limit:g} {'ok' if each.passed else 'FAILED'}"
            )
            digits = ".3g" if name == "drift" else ".6g" if name == "cosine" else ".4g"
            table.add_row(*first, name, f"{each.mean:{digits}}", f"{each.worst:{digits}}", gate)
            first = ["", "", ""]
    if report.outputs:
        out.print(table)
    lines = [*_moved_rows(report), *report.notes]
    if report.ungated:
        lines.append(f"No threshold applies to {', '.join(report.ungated)}.")
    if report.verdict != "failed":  # Else the error lists them.
        lines += (f"warning: {problem}" for problem in report.problems)
    if report.inputs == "generated":
        lines.append("Generated requests are few and unlike real ones. Give yours with --inputs.")
    for line in lines:
        out.print(line, soft_wrap=True)


def _label(output: OutputComparison, report: CompareReport) -> str:
    is_alone = all(each.signature == output.signature for each in report.outputs)
    return output.name if is_alone else f"{output.signature}/{output.name}"


def _moved_rows(report: CompareReport) -> Iterator[str]:
    """Of a few outputs, those that failed first. The JSON has all."""
    moved = [output for output in report.outputs if output.moved_most]
    moved.sort(key=lambda output: all(each.passed for each in output.measures.values()))
    for output in moved[:_SHOWN_OUTPUTS]:
        yield f"Largest changes in {_label(output, report)}, by {next(iter(output.measures))}:"
        for row in output.moved_most[:_SHOWN_ROWS]:
            yield f"  {row.value:<7.4g} request {row.request}, row {row.row}: {row.inputs}"
            yield f"  {'':7} {row.reference} -> {row.model}"
