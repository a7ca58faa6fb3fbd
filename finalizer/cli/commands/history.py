"""`finalizer versions`, `finalizer promote` and `finalizer rollback`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import finalizer
from finalizer.base.units import size_text
from finalizer.check.thresholds import OPTION_OF
from finalizer.cli.common import Call, ImportOption, command
from finalizer.cli.terminal import console
from finalizer.release.options.labels import PromoteArguments, RollbackArguments

if TYPE_CHECKING:
    from finalizer.release.publishing.reports import VersionsReport

Base = Annotated[str, typer.Argument(help="The folder that holds the versions.")]


@command(ImportOption)
def versions(
    call: Call,
    export_base: Base,
    quick: Annotated[
        bool, typer.Option("--quick", help="Do not verify the checksums of the weights.")
    ] = False,
) -> None:
    """List each version with its source, step, check and gate."""
    report = finalizer.versions(export_base, quick=quick)
    call.show(report, lambda: _print_versions(report))


@command(PromoteArguments, ImportOption)
def promote(call: Call) -> None:
    """Make the canary the stable version in a model config file."""
    report = finalizer.promote(**call.given(PromoteArguments))
    text = f"Promoted version {report.promoted}. {labels_text(report.labels)}"
    call.show(report, lambda: typer.echo(text))


@command(RollbackArguments, ImportOption)
def rollback(call: Call) -> None:
    """Go back to an earlier version. Nothing is deleted.

    It is published again under a new number. Where --model-config pins versions, labels move
    instead: a canary that is out is withdrawn, and otherwise stable goes back.
    """
    report = finalizer.rollback(**call.given(RollbackArguments))
    change = f"version {report.restored}, in place of version {report.replaced}."
    if report.labels is None:
        text = f"Published {report.version}, a copy of {change}"
    else:
        text = f"Went back to {change} {labels_text(report.labels)}"
    call.show(report, lambda: typer.echo(text))


def labels_text(labels: dict[str, int]) -> str:
    return f"Labels: {', '.join(f'{name} {number}' for name, number in sorted(labels.items()))}."


def _print_versions(report: VersionsReport) -> None:
    from rich.table import Table

    if not report.versions:
        typer.echo(f"{report.base} holds no version.")
        return
    table = Table(box=None, pad_edge=False)
    for name in ("Version", "Time (UTC)", "Size", "Step", "Check"):
        is_number = name in ("Version", "Size", "Step")
        table.add_column(name, justify="right" if is_number else "left", no_wrap=True)
    table.add_column("Gate", overflow="fold")
    table.add_column("Source", overflow="fold")
    for each in report.versions:
        notes = list(each.labels or ["pinned"] * each.pinned)
        notes += [] if each.restores is None else [f"copy of {each.restores}"]
        notes += ["rolled back"] if each.rolled_back else []
        notes += ["cannot load"] if each.loadable is False else []
        notes += each.reduced_precision
        table.add_row(
            str(each.number),
            each.time[:16].replace("T", " ") if each.time else "-",
            "-" if each.bytes is None else size_text(each.bytes),
            "-" if each.step is None else str(each.step),
            each.check or "-",
            "\n".join(_gate_lines(each.gate)) if each.gate else "-",
            (each.source or "-") + (f" ({', '.join(notes)})" if notes else ""),
        )
    console().print(table)
    for each in report.versions:
        if each.problem:
            typer.echo(f"Version {each.number}: {each.problem}")


def _gate_lines(gate: dict[str, Any]) -> Iterator[str]:
    """For each measure, the output that came closest to its threshold. The JSON has all."""
    yield "first version" if gate.get("against") is None else f"against {gate['against']}"
    for name in OPTION_OF:
        found = (output["measures"].get(name) for output in gate.get("outputs", ()))
        pairs = [
            (each["mean"], each["limit"]) for each in found if each and each["limit"] is not None
        ]
        if pairs:
            mean, limit = min(pairs, key=lambda pair: abs(pair[0] - pair[1]))
            yield f"{name} {mean:.4g} {'<=' if name == 'drift' else '>='} {limit:g}"
    if ungated := gate.get("ungated"):
        yield f"{len(ungated)} ungated"
