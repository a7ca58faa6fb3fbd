"""`finalizer versions` and `finalizer rollback`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finalizer.base.units import size_text
from finalizer.check.thresholds import OPTION_OF
from finalizer.cli.common import Imports, Json, Verbose, command, console

if TYPE_CHECKING:
    from finalizer.release.publishing.history import Version

Base = Annotated[str, typer.Argument(help="The folder that holds the versions.")]


def versions(
    export_base: Base,
    quick: Annotated[
        bool, typer.Option("--quick", help="Do not read the weights against their checksums.")
    ] = False,
    imports: Imports = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List each version with its source, step, check and gate."""
    with command(verbose=verbose, as_json=as_json, imports=imports):
        from finalizer.release.publishing import history

        report = history.versions(export_base, quick=quick)
        if as_json:
            typer.echo(report.to_json())
        elif report.versions:
            _print_versions(report.versions)
        else:
            typer.echo(f"{report.base} holds no version.")


def rollback(
    export_base: Base,
    to: Annotated[
        int | None,
        typer.Option(metavar="N", help="The version to go back to. [default: the previous model]"),
    ] = None,
    imports: Imports = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Publish an earlier version again under a new number. Nothing is deleted."""
    with command(verbose=verbose, as_json=as_json, imports=imports):
        from finalizer.release.publishing import history

        report = history.rollback(export_base, to)
        typer.echo(
            report.to_json()
            if as_json
            else f"Published {report.version}, a copy of version {report.restored}, "
            f"in place of version {report.replaced}."
        )


def _print_versions(listed: list[Version]) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for name in ("Version", "Time (UTC)", "Size", "Step", "Check"):
        is_number = name in ("Version", "Size", "Step")
        table.add_column(name, justify="right" if is_number else "left", no_wrap=True)
    table.add_column("Gate", overflow="fold")
    table.add_column("Source", overflow="fold")
    for each in listed:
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
    for each in listed:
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
