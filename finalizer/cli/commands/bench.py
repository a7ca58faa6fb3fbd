"""`finalizer bench`, and how its report is printed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import finalizer
from finalizer.cli.common import Call, ImportOption, command
from finalizer.cli.terminal import bar, console
from finalizer.measure.speed import summary
from finalizer.measure.speed.report import BenchReport, Profile, Sweep, Trial
from finalizer.release.options.commands import SWEEP_FOLDER, BenchArguments

if TYPE_CHECKING:
    from rich.console import Console

_BARS, _BAR_WIDTH, _SHOWN_TRIALS = 6, 20, 5


@command(BenchArguments, ImportOption)
def bench(call: Call) -> None:
    """Measure a model's latency, throughput, load time and memory."""
    given = call.given(BenchArguments)
    if given.get("sweep"):
        given.setdefault("sweep_output", SWEEP_FOLDER)
    with call.showing_failure(BenchReport, print_bench_report):
        report = finalizer.bench(**given, imports=call.imports)
    call.show(report, lambda: print_bench_report(report))


def print_bench_report(report: BenchReport) -> None:
    out = console()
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
    for title, times in (("layer", profile.layers), ("op", profile.ops)):
        rows = [["ms", "Share", "", f"The {side} by {title}, in a session"]]
        for name, value in summary.largest(times, _BARS):
            share = value / (profile.total_ms or 1)
            drawn = bar(round(share * _BAR_WIDTH))
            rows.append([summary.number(value), f"{share:.0%}", f"{drawn:{_BAR_WIDTH}}", name])
        _print_table(out, rows)


def _print_sweep(out: Console, sweep: Sweep) -> None:
    _print_table(out, summary.trial_table(sorted(sweep.trials, key=Trial.rank)[:_SHOWN_TRIALS]))
    wrote = [f"Wrote the settings to {sweep.folder}"] if sweep.folder else []
    for line in (*([summary.sweep_verdict(sweep)] if sweep.best else []), *sweep.notes, *wrote):
        out.print(line, soft_wrap=True)
