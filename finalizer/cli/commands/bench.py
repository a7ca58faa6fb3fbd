"""`finalizer bench`, and how its report is printed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

import finalizer
from finalizer.cli import common, connection
from finalizer.measure.speed import summary
from finalizer.measure.speed.options import DEFAULT_MAX_REQUESTS, DEFAULT_SECONDS
from finalizer.measure.speed.report import BenchReport, Profile, Sweep, Trial

if TYPE_CHECKING:
    from rich.console import Console

_SWEEP_FOLDER = "serving_settings"
_BARS, _BAR_WIDTH, _SHOWN_TRIALS = 6, 20, 5


def bench(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="The SavedModel to measure.")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Measure this model in turn with it.")
    ] = None,
    inputs: common.Inputs = None,
    signature: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The signature to call. [default: serving_default, or the only one]",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Cut or fill the requests to N rows.")
    ] = None,
    clients: Annotated[
        int | None, typer.Option(metavar="N", help="Also measure with N clients at once.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="How long to measure each model, in seconds.")
    ] = DEFAULT_SECONDS,
    max_requests: Annotated[
        int, typer.Option(metavar="N", help="End each measurement after N requests.")
    ] = DEFAULT_MAX_REQUESTS,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show where the time goes, by layer and op.")
    ] = False,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Find TF Serving's best threads and batching.")
    ] = False,
    max_p99: Annotated[
        float | None, typer.Option(metavar="MS", help="The latency that --sweep must stay under.")
    ] = None,
    sweep_output: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help=f"Where --sweep writes its settings. [default: {_SWEEP_FOLDER}]"
        ),
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the report as a page with charts.")
    ] = None,
    server: Annotated[
        str,
        typer.Option(
            metavar="KIND", help=f"{common.SERVER_HELP} Or the HOST:PORT of a running server."
        ),
    ] = "auto",
    image: Annotated[str | None, typer.Option(help="The container image to serve with.")] = None,
    model_name: connection.ModelName = None,
    version: connection.Version = None,
    label: connection.Label = None,
    reference_version: Annotated[
        int | None, typer.Option(metavar="N", help="A running server's version to measure against.")
    ] = None,
    timeout: connection.Timeout = None,
    tls: connection.Tls = False,
    root_certificates: connection.RootCertificates = None,
    private_key: connection.PrivateKey = None,
    certificate_chain: connection.CertificateChain = None,
    server_name: connection.ServerName = None,
    tags: common.Tags = None,
    imports: common.Imports = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Measure a model's latency, throughput, load time and memory."""
    with common.command(verbose=verbose, as_json=as_json, imports=imports):
        try:
            report = finalizer.bench(
                model,
                reference,
                inputs,
                server,
                signature=signature,
                batch_size=batch_size,
                clients=clients,
                seconds=seconds,
                max_requests=max_requests,
                profile=profile,
                sweep=sweep,
                max_p99_ms=max_p99,
                sweep_output=_SWEEP_FOLDER if sweep and sweep_output is None else sweep_output,
                html=html,
                image=image,
                tags=tags,
                imports=imports,
                model_name=model_name,
                reference_version=reference_version,
                **connection.given_connection(context),
            )
        except finalizer.CheckError as error:
            if isinstance(error.report, BenchReport) and not as_json:
                print_bench_report(error.report)
            raise
        if as_json:
            typer.echo(report.to_json())
        else:
            print_bench_report(report)


def print_bench_report(report: BenchReport) -> None:
    out = common.console()
    for line in (*summary.verdicts(report), summary.conditions(report)):
        out.print(line, soft_wrap=True)
    _print_table(out, summary.latency_table(report))
    _print_table(out, summary.cost_table(report))
    for side, measured in report.sides.items():
        if measured.profile:
            _print_profile(out, side, measured.profile)
    if report.sweep:
        _print_sweep(out, report.sweep)
    out.print()
    for line in (*report.notes, *([f"Wrote {report.html}"] if report.html else [])):
        out.print(line, soft_wrap=True)


def _print_table(out: Console, rows: summary.Table) -> None:
    from rich.table import Column, Table

    table = Table(*(Column(each, overflow="fold") for each in rows[0]), box=None, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*row)
    out.print()
    out.print(table)


def _print_profile(out: Console, side: str, profile: Profile) -> None:
    block = "\u2588" if out.encoding.startswith("utf") else "#"
    for title, times in (("layer", profile.layers), ("op", profile.ops)):
        rows = [["ms", "Share", "", f"The {side} by {title}, in a session"]]
        for name, value in summary.largest(times, _BARS):
            share = value / (profile.total_ms or 1)
            bar = block * round(share * _BAR_WIDTH)
            rows.append([summary.number(value), f"{share:.0%}", f"{bar:{_BAR_WIDTH}}", name])
        _print_table(out, rows)


def _print_sweep(out: Console, sweep: Sweep) -> None:
    _print_table(out, summary.trial_table(sorted(sweep.trials, key=Trial.rank)[:_SHOWN_TRIALS]))
    wrote = [f"Wrote the settings to {sweep.folder}"] if sweep.folder else []
    for line in (*([summary.sweep_verdict(sweep)] if sweep.best else []), *sweep.notes, *wrote):
        out.print(line, soft_wrap=True)
