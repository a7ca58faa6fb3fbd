"""Prints a check's report: the verdict first, and the rest in one screen."""

from __future__ import annotations

from collections.abc import Iterator

import typer

from finalizer.check.report import (
    NOT_EXERCISED_NOTE,
    PARTLY_MATCHES,
    OutputReport,
    SignatureReport,
    VerifyReport,
)
from finalizer.cli.page import WIDTH, Page

_MAX_ROWS = 6
_HEADINGS = ("Output", "Calls", "Max error", "Tolerance", "Passes at", "Result")
_WORST_FIRST = ("mismatch", "no evidence", "random", "ok")


def print_verify_report(report: VerifyReport, everything: bool = False) -> None:
    page = Page(everything)
    write_check(page, report)
    page.end()


def print_failed_check(report: VerifyReport | None, everything: bool) -> None:
    if report and report.signatures:
        print_verify_report(report, everything)


def write_check(page: Page, report: VerifyReport, *, is_brief: bool = False) -> None:
    """A brief one leaves out the table of outputs."""
    everything = page.shows_everything
    page.write(_verdict(report))
    if report.runtimes:
        settings = f", with oneDNN {' and '.join(report.onednn)}" if report.onednn else ""
        page.write(f"Checked in {'; '.join(report.runtimes)}{settings}.")
    for runtime in (
        dict.fromkeys(each.runtime for each in report.signatures) if everything else [""]
    ):
        if everything and len(report.runtimes) > 1:
            page.write(f"In {runtime}:")
        if is_brief:
            page.is_cut = True
            break
        _write_table(page, [each for each in report.signatures if runtime in ("", each.runtime)])
    # The error that follows a failed check names what failed.
    is_told = report.verdict == "failed" and not everything
    has_failed = any(each.status == "failed" for each in report.signatures)
    flags = [flag for flag in report.flags if has_failed or not (is_told and flag.is_fatal)]
    page.remarks(((flag.signature or "the graph", flag.message) for flag in flags), "warning: ")
    has_none = all(each.status == "not verified" for each in report.signatures)
    told = {"not verified"} if has_none else {"failed"}
    page.remarks(
        (each.name, f"{each.status}. {each.reason}")
        for each in report.signatures
        if each.status != "verified" and not (is_told and each.status in told)
    )
    if everything:
        for each in report.not_exercised:
            page.write(f"Not exercised: {each}")
    elif report.not_exercised:
        names = page.listed([each.name for each in report.not_exercised])
        page.write(f"Not exercised, wholly or partly, so the check could miss a fault in: {names}.")
        page.is_cut = True
    page.remarks(_details(report.signatures, is_told))


def _verdict(report: VerifyReport) -> str:
    if report.verdict == "failed":
        return "The check failed."
    names = {each.name for each in report.signatures}
    count = f"{len(names) - len(report.not_verified)} of {len(names)} signatures verified"
    if report.verdict in ("matches", PARTLY_MATCHES):
        return f"The model {report.verdict} {report.reference} ({count})."
    if report.verdict != "serves":
        lost = (
            f", with {' and '.join(report.reduced_precision)}," if report.reduced_precision else ""
        )
        return f"The model{lost} is {report.verdict} of {report.reference} ({count})."
    return f"The model serves ({count}). It was compared only with itself, in a session."


def _details(signatures: list[SignatureReport], is_told: bool) -> Iterator[tuple[str, str]]:
    for each in signatures:
        for output in each.outputs:
            if output.detail and not (is_told and output.status == "mismatch"):
                yield f"{each.name}/{output.name}", output.detail
        # The report's own list has named the weights that were not exercised.
        notes = (note for note in each.notes if not note.startswith(NOT_EXERCISED_NOTE))
        yield from ((each.name, note) for note in notes)


def _figures(output: OutputReport) -> list[str]:
    if output.status == "no evidence" or (output.status == "random" and not output.tolerance):
        return ["", "", ""]
    figures = (output.max_error, output.tolerance, output.passing_tolerance)
    return [f"{figure:.2e}" if figure else "0" for figure in figures]


def _severity(output: OutputReport) -> tuple[int, float]:
    return _WORST_FIRST.index(output.status), -output.passing_tolerance / (output.tolerance or 1)


def _write_table(page: Page, signatures: list[SignatureReport]) -> None:
    outputs = [(each, output) for each in signatures for output in each.outputs]
    if not page.shows_everything:
        outputs.sort(key=lambda pair: _severity(pair[1]))
    rows: dict[str, list[str]] = {}  # An output's worst result stands for every runtime's.
    for each, output in outputs:
        name = f"{each.name}/{output.name}"
        rows.setdefault(name, [name, str(each.requests), *_figures(output), output.status])
    if not (shown := page.first(list(rows), _MAX_ROWS)):
        return
    table = [list(_HEADINGS), *(rows[name] for name in shown)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    widths[0] = min(widths[0], WIDTH - sum(width + 2 for width in widths[1:]) - 2)
    for row in table:
        if len(row[0]) > widths[0]:  # A long name gets a line of its own.
            typer.echo(f"  {row[0]}")
            row[0] = ""
        typer.echo(f"  {'  '.join(map(str.ljust, row, widths)).rstrip()}")
    if rest := [row[-1] for name, row in rows.items() if name not in shown]:
        counts = ", ".join(f"{rest.count(each)} {each}" for each in dict.fromkeys(rest))
        typer.echo(f"  and {len(rest)} more: {counts}")
