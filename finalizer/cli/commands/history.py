"""`finalizer versions` and `finalizer rollback`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import finalizer
from finalizer.base.units import size_text
from finalizer.check.thresholds import OPTION_OF
from finalizer.cli.common import Call, ImportOption, command
from finalizer.cli.terminal import console

if TYPE_CHECKING:
    from finalizer.release.publishing.history import VersionsReport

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


@command(ImportOption)
def rollback(
    call: Call,
    export_base: Base,
    to: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The version to go back to. By default, the previous model."
        ),
    ] = None,
) -> None:
    """Publish an earlier version again under a new number. Nothing is deleted."""
    report = finalizer.rollback(export_base, to)
    copy = f"a copy of version {report.restored}, in place of version {report.replaced}"
    call.show(report, lambda: typer.echo(f"Published {report.version}, {copy}."))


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
        notes = [] if each.restores is None else [f"copy of {each.restores}"]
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
