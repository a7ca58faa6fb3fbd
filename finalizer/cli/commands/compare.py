"""`finalizer compare`, its thresholds, and how its report is printed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import finalizer
from finalizer.base.errors import CheckError, InputError
from finalizer.check.thresholds import EVERY_OUTPUT, KINDS, OPTION_OF, flag_of
from finalizer.cli import common
from finalizer.measure.drift.report import CompareReport, OutputComparison

_SHOWN_OUTPUTS, _SHOWN_ROWS = 2, 3


def _threshold(measure: str, text: str) -> Any:
    return typer.Option(flag_of(measure), metavar="[OUTPUT=]VALUE", help=f"{text} Repeatable.")


MaxDrift = Annotated[
    list[str] | None, _threshold("drift", "Fail if floats change by more than this share.")
]
MinCosine = Annotated[
    list[str] | None, _threshold("cosine", "Fail if the mean cosine of embeddings is lower.")
]
MinAgreement = Annotated[
    list[str] | None, _threshold("agreement", "Fail if a smaller share of labels stays the same.")
]
MinOverlap = Annotated[
    list[str] | None, _threshold("overlap", "Fail if a smaller share of top-k ids stays.")
]
Kinds = Annotated[
    list[str] | None,
    typer.Option("--kind", metavar="OUTPUT=KIND", help=f"An output's kind: {', '.join(KINDS)}."),
]


def compare(
    model: Annotated[str, typer.Argument(help="The new SavedModel.")],
    reference: Annotated[
        str, typer.Option(metavar="OTHER", help="The SavedModel to compare it with.")
    ],
    inputs: common.Inputs = None,
    max_drift: MaxDrift = None,
    min_cosine: MinCosine = None,
    min_agreement: MinAgreement = None,
    min_overlap: MinOverlap = None,
    kind: Kinds = None,
    signature: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compare only this signature. Repeatable."),
    ] = None,
    tags: common.Tags = None,
    imports: common.Imports = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Measure how far a model's answers moved from another training's."""
    with common.command(verbose=verbose, as_json=as_json, imports=imports), printing_gate(as_json):
        report = finalizer.compare(
            model,
            reference,
            inputs,
            signatures=signature,
            tags=tags,
            **parse_thresholds(max_drift, min_cosine, min_agreement, min_overlap, kinds=kind),
        )
        if as_json:
            typer.echo(report.to_json())
        else:
            print_compare_report(report)


def parse_thresholds(*options: list[str] | None, kinds: list[str] | None) -> dict[str, Any]:
    """The keyword arguments for --max-drift, --min-cosine, --min-agreement and --min-overlap."""
    thresholds: dict[str, Any] = {"kinds": dict(each.rpartition("=")[::2] for each in kinds or ())}
    for (measure, keyword), texts in zip(OPTION_OF.items(), options, strict=True):
        for text in texts or ():
            name, _, value = text.rpartition("=")
            try:
                thresholds.setdefault(keyword, {})[name or EVERY_OUTPUT] = float(value)
            except ValueError:
                raise InputError(
                    f"{flag_of(measure)} takes a number or OUTPUT=NUMBER, not {text!r}."
                ) from None
    return thresholds


@contextlib.contextmanager
def printing_gate(as_json: bool) -> Iterator[None]:
    """Shows what a failed gate measured, above its error."""
    try:
        yield
    except CheckError as error:
        if not as_json and isinstance(error.report, CompareReport):
            print_compare_report(error.report)
        raise


def print_compare_report(report: CompareReport) -> None:
    from rich import box
    from rich.table import Table

    out = common.console()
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
        lines.append(f"No threshold gates {', '.join(report.ungated)}.")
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
        yield f"Moved most in {_label(output, report)}, by {next(iter(output.measures))}:"
        for row in output.moved_most[:_SHOWN_ROWS]:
            yield f"  {row.value:<7.4g} request {row.request}, row {row.row}: {row.inputs}"
            yield f"  {'':7} {row.reference} -> {row.model}"
