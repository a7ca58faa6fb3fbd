"""A benchmark's report as sentences and tables of text, for the terminal and for the page."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping

from finalizer.base.units import size_text
from finalizer.measure.speed.report import BenchReport, Latency, Sweep, Trial

Table = list[list[str]]  # The first row holds the headings.
_FEW_REQUESTS = 100
_BUSY_CLIENT_CORES = 0.7  # Python runs one client at a time.
_LATENCY_HEADINGS = ["Clients", "p50 ms", "p95 ms", "p99 ms", "Requests/s", "Requests"]


def number(value: float) -> str:
    """About three digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def verdicts(report: BenchReport) -> Iterator[str]:
    model, loaded = report.model.latency, report.model.under_load
    if report.speedup:
        yield f"Latency against the reference: {report.speedup.as_speedup()}."
    else:
        yield f"Latency: {number(model.p50_ms)} ms at p50, {number(model.p99_ms)} ms at p99."
    if loaded:
        gain = f", {report.throughput_gain.as_speedup()}" if report.throughput_gain else ""
        yield f"With {loaded.clients} clients: {number(loaded.per_second)} requests/s{gain}."


def conditions(report: BenchReport) -> str:
    count = report.distinct_requests
    requests = "request:" if count == 1 else "requests, the first"
    return (
        f"{report.signature}, with {count:,} {report.inputs} {requests} {report.request}. "
        f"On {report.server}."
    )


def cautions(report: BenchReport) -> Iterator[str]:
    """Why the figures may mislead."""
    measured = [*report.latencies.values(), *report.latencies_under_load.values()]
    if report.sweep and report.sweep.best and report.sweep.best.result:
        measured.append(report.sweep.best.result)
    if not report.on_tf_serving:
        yield "This is not TF Serving: the embedded server adds Python's time to each request."
    if any(each.requests < _FEW_REQUESTS for each in measured):
        yield f"p99 is unreliable with fewer than {_FEW_REQUESTS} requests. Raise --seconds."
    if any((each.client_cores or 0) > _BUSY_CLIENT_CORES for each in measured):
        yield "The clients kept a CPU core busy, so they may be the bottleneck, not the server."
    for side, each in report.latencies_under_load.items():
        if each.failed:
            yield f"Under load, {each.failed:,} requests to the {side} failed. {each.first_error}"


def latency_table(report: BenchReport) -> Table:
    rows = [*report.latencies.items(), *report.latencies_under_load.items()]
    return [["", *_LATENCY_HEADINGS], *([side, *_cells(each)] for side, each in rows)]


def cost_table(report: BenchReport) -> Table:
    return [["", "Ready after", "First request", "Server memory", "On disk", "Name"]] + [
        [
            side,
            "-" if each.ready_seconds is None else f"{each.ready_seconds:.1f} s",
            f"{number(each.first_request_ms)} ms",
            "-" if each.memory_bytes is None else size_text(each.memory_bytes),
            "-" if each.disk_bytes is None else size_text(each.disk_bytes),
            each.name,
        ]
        for side, each in report.sides.items()
    ]


def trial_table(trials: list[Trial]) -> Table:
    return [["Setting", *_LATENCY_HEADINGS, "Limit"]] + [
        [each.setting, *_cells(each.result), "met" if each.meets_limit else "missed"]
        if each.result
        else [each.setting, *["-"] * len(_LATENCY_HEADINGS), "failed"]
        for each in trials
    ]


def sweep_verdict(sweep: Sweep) -> str:
    limit = f"a p99 of {sweep.max_p99_ms:g} ms"
    if sweep.best is None or sweep.best.result is None:
        lowest = min((each.result.p99_ms for each in sweep.trials if each.result), default=None)
        seen = "" if lowest is None else f" The lowest in a short trial was {number(lowest)} ms."
        return f"No setting stayed within {limit}.{seen}"
    result = sweep.best.result
    if sweep.gain and sweep.default:
        missed = "" if sweep.default.meets_limit else ", which miss the limit"
        against = f"Against the defaults{missed}: {sweep.gain.as_speedup()}."
    else:
        against = "No other setting was measurably better."
    return (
        f"Best within {limit}: {sweep.best.setting}, at {number(result.per_second)} requests/s "
        f"and a p99 of {number(result.p99_ms)} ms with {result.clients} clients. {against}"
    )


def largest(times: Mapping[str, float], count: int) -> list[tuple[str, float]]:
    """Up to `count` that matter, without the scopes that they share, and the sum of the others."""
    values = list(times.values())
    names = [name for name in list(times)[:count] if times[name] >= 0.005 * sum(values)]
    shared = posixpath.commonpath(
        [posixpath.dirname(name) for name in names if "/" in name] or [""]
    )
    shown = [(name.removeprefix(f"{shared}/"), times[name]) for name in names]
    others = values[len(names) :]
    return [*shown, (f"({len(others)} more)", sum(others))] if others else shown


def _cells(latency: Latency) -> list[str]:
    figures = (latency.p50_ms, latency.p95_ms, latency.p99_ms, latency.per_second)
    failed = f", {latency.failed:,} failed" if latency.failed else ""
    return [str(latency.clients), *map(number, figures), f"{latency.requests:,}{failed}"]
