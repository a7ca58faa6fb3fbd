"""A benchmark's report as one page, which loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, tostring

from finalizer.measure.speed import charts, summary
from finalizer.measure.speed.charts import element
from finalizer.measure.speed.report import BenchReport, Sweep

PAGE_START = "<!DOCTYPE html><!-- finalizer bench -->"
_BARS = 15
_STYLE = """
:root { color-scheme: light dark; --faint: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; font-variant-numeric: tabular-nums; }
h1 { font-size: 1.4rem; } h2 { font-size: 1.15rem; margin-top: 2.2rem; }
.verdict { font-size: 1.15rem; font-weight: 600; margin: .3rem 0; }
.columns { display: grid; gap: 1rem 2rem; margin: 1rem 0;
  grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); }
figure { margin: 0; } figcaption { font-weight: 600; margin-bottom: .3rem; }
.scrolls, pre { overflow-x: auto; }
table { border-collapse: collapse; white-space: nowrap; }
th, td { padding: .25rem 1.4rem .25rem 0; text-align: left; border-bottom: 1px solid var(--faint); }
pre { background: #8882; padding: .7rem; }
.bars { display: grid; grid-template-columns: 1fr 30% 4.6rem; gap: .2rem .6rem; font-size: 13px;
  align-items: center; }
.bars i { display: block; height: .8rem; }
.bars span:nth-child(3n) { text-align: right; }
svg > g > rect { fill: none; } .tick line { stroke: var(--faint); }
text { font: 13px system-ui, sans-serif; fill: currentColor; }
"""


def page(report: BenchReport) -> str:
    title = f"Benchmark of {report.model.name}"
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", http_equiv="Content-Security-Policy", content=policy),
        element("title", title),
        element("style", _STYLE),
    )
    body = element(
        "body",
        element("h1", title),
        *(element("p", line, style_class="verdict") for line in summary.verdicts(report)),
        *(element("p", line) for line in (summary.conditions(report), *report.notes)),
        *_latency(report),
        element("h2", "Load time and memory"),
        charts.table(summary.cost_table(report)),
        *_profiles(report),
        *(_sweep(report.sweep) if report.sweep else ()),
    )
    return PAGE_START + tostring(element("html", head, body, lang="en"), "unicode", method="html")


def _latency(report: BenchReport) -> Iterator[Element]:
    yield element("h2", "Latency")
    yield charts.table(summary.latency_table(report))
    ratios = {"Speed-up": report.speedup, "Throughput gain": report.throughput_gain}
    yield _columns(charts.interval(ratio, title) for title, ratio in ratios.items() if ratio)
    loads = {"One client": report.latencies, "Under load": report.latencies_under_load}
    yield _columns(charts.percentiles(title, sides) for title, sides in loads.items() if sides)


def _profiles(report: BenchReport) -> Iterator[Element]:
    profiles = {side: each.profile for side, each in report.sides.items() if each.profile}
    for title, field in (("layer", "layers"), ("op", "ops")) if profiles else ():
        shown = {
            side: summary.largest(getattr(each, field), _BARS) for side, each in profiles.items()
        }
        longest = max((value for items in shown.values() for _, value in items), default=0)
        yield element("h2", f"Time by {title}, in a session")
        yield _columns(
            charts.bars(
                f"{side}: {summary.number(each.total_ms)} ms in ops", shown[side], longest, side
            )
            for side, each in profiles.items()
        )


def _sweep(sweep: Sweep) -> Iterator[Element]:
    yield element("h2", "Server settings")
    yield from (element("p", line) for line in (summary.sweep_verdict(sweep), *sweep.notes))
    if sweep.best and (sweep.best.flags or sweep.best.batching_config):
        yield element("pre", "\n".join([*sweep.best.flags, sweep.best.batching_config]))
    if any(each.result for each in sweep.trials):
        yield _columns([charts.trials(sweep)])
    yield charts.table(summary.trial_table(sweep.trials))


def _columns(figures: Iterable[Element]) -> Element:
    return element("div", *figures, style_class="columns")
