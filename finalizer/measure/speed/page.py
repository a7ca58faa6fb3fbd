"""A benchmark's report as one page, which loads nothing and runs no script."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

import leather

from finalizer.base.timing import Ratio
from finalizer.measure.speed import summary
from finalizer.measure.speed.report import DEFAULTS, BenchReport, Latency, Sweep
from finalizer.measure.speed.summary import Table, number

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
_WIDTH, _LARGEST_RATIO = 480, 1e6
_BLUE, _ORANGE, _GREY = "#2b7bd6", "#c9710a", "#888"
_COLOURS = {"model": _BLUE, "best": _BLUE, "reference": _ORANGE, DEFAULTS: _ORANGE, "others": _GREY}
_DASHED = {"stroke_color": "#d33", "width": 1, "stroke_dasharray": "4 3"}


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
        _table(summary.cost_table(report)),
        *_profiles(report),
        *(_sweep(report.sweep) if report.sweep else ()),
    )
    return PAGE_START + tostring(element("html", head, body, lang="en"), "unicode", method="html")


def _latency(report: BenchReport) -> Iterator[Element]:
    yield element("h2", "Latency")
    yield _table(summary.latency_table(report))
    ratios = {"Speed-up": report.speedup, "Throughput gain": report.throughput_gain}
    yield _columns(_interval(ratio, title) for title, ratio in ratios.items() if ratio)
    loads = {"One client": report.latencies, "Under load": report.latencies_under_load}
    yield _columns(_percentiles(title, sides) for title, sides in loads.items() if sides)


def _profiles(report: BenchReport) -> Iterator[Element]:
    profiles = {side: each.profile for side, each in report.sides.items() if each.profile}
    for title, field in (("layer", "layers"), ("op", "ops")) if profiles else ():
        shown = {
            side: summary.largest(getattr(each, field), _BARS) for side, each in profiles.items()
        }
        longest = max((value for items in shown.values() for _, value in items), default=0)
        yield element("h2", f"Time by {title}, in a session")
        yield _columns(
            _bars(f"{side}: {number(each.total_ms)} ms in ops", shown[side], longest, side)
            for side, each in profiles.items()
        )


def _sweep(sweep: Sweep) -> Iterator[Element]:
    yield element("h2", "Server settings")
    yield from (element("p", line) for line in (summary.sweep_verdict(sweep), *sweep.notes))
    if sweep.best and (sweep.best.flags or sweep.best.batching_config):
        yield element("pre", "\n".join([*sweep.best.flags, sweep.best.batching_config]))
    if any(each.result for each in sweep.trials):
        yield _columns([trial_chart(sweep)])
    yield _table(summary.trial_table(sweep.trials))


def _columns(figures: Iterable[Element]) -> Element:
    return element("div", *figures, style_class="columns")


def element(tag: str, *content: Element | str, style_class: str = "", **values: object) -> Element:
    """`content` is any number of elements, or one text. That stays text: no name becomes markup."""
    made = Element(tag, {key.replace("_", "-"): str(value) for key, value in values.items()})
    if style_class:
        made.set("class", style_class)
    for each in content:
        if isinstance(each, str):
            made.text = each
        else:
            made.append(each)
    return made


def _table(rows: Table) -> Element:
    lines = (
        element("tr", *(element("td" if index else "th", cell) for cell in row))
        for index, row in enumerate(rows)
    )
    return element("div", element("table", *lines), style_class="scrolls")


def _bars(title: str, items: Sequence[tuple[str, float]], longest: float, side: str) -> Element:
    """Milliseconds. A bar of `longest` fills the width."""
    cells = []
    for name, value in items:
        style = f"width:{100 * value / (longest or 1):.1f}%;background:{_COLOURS[side]}"
        bar = element("span", element("i", style=style))
        cells += [element("span", name), bar, element("span", f"{number(value)} ms")]
    return element(
        "figure", element("figcaption", title), element("div", *cells, style_class="bars")
    )


def _interval(ratio: Ratio, title: str) -> Element:
    """The ratio and its confidence interval, beside a line at 1."""
    high = ratio.high if math.isfinite(ratio.high) else 2 * ratio.value
    low, value, high = (min(_LARGEST_RATIO, each) for each in (ratio.low, ratio.value, high))
    chart = leather.Chart()
    chart.add_x_scale(0, 1.05 * max(high, 1))
    chart.add_x_axis(tick_formatter=lambda tick, *_: f"{float(tick):g}x")
    chart.add_y_axis([0], lambda *_: "")
    chart.add_dots([(value, 0)], name="median", fill_color=_BLUE, radius=5)
    span = [(low, 0), (high, 0)]
    chart.add_line(span, name="95% interval", stroke_color=f"{_BLUE}55", width=14)
    chart.add_line([(1, -1), (1, 1)], name="no change", **_DASHED)
    return _figure(title, chart, 120)


def _percentiles(title: str, sides: Mapping[str, Latency]) -> Element:
    # Without the slowest request, which would flatten the rest.
    lines = {side: each.percentiles_ms[:-1] for side, each in sides.items()}
    chart = _chart("percentile", 100, "ms", max(map(max, lines.values())))
    for side, line in lines.items():
        chart.add_line(list(enumerate(line)), name=side, stroke_color=_COLOURS[side])
    return _figure(title, chart, 280)


def trial_chart(sweep: Sweep) -> Element:
    """A dot for each trial that has a result, with a tooltip that names its setting."""
    names = {DEFAULTS: DEFAULTS} | ({sweep.best.setting: "best"} if sweep.best else {})
    groups = defaultdict(list)
    for each in sweep.trials:
        if result := each.result:
            tip = f"{each.setting}; {result.clients} clients"
            groups[names.get(each.setting, "others")].append(
                (result.per_second, result.p99_ms, tip)
            )
    across, up, tips = zip(*itertools.chain(*groups.values()), strict=True)
    chart = _chart("requests/s", max(across), "p99 in ms", max(*up, sweep.max_p99_ms))
    for name, dots in groups.items():
        chart.add_dots(dots, name=name, fill_color=_COLOURS[name], radius=5)
    chart.add_line([(x, sweep.max_p99_ms) for x in (0, max(across))], name="limit", **_DASHED)
    figure = _figure("Throughput and latency of each trial", chart, 280)
    for circle, tip in zip(figure.findall(".//circle"), tips, strict=True):
        circle.append(element("title", tip))
    return figure


def _chart(x_name: str, right: float, y_name: str, top: float) -> leather.Chart:
    chart = leather.Chart()
    chart.add_x_scale(0, right)
    chart.add_y_scale(0, top)
    chart.add_x_axis(name=x_name, tick_formatter=lambda tick, *_: f"{float(tick):,g}")
    chart.add_y_axis(name=y_name, tick_formatter=lambda tick, *_: f"{float(tick):,g}")
    return chart


def _figure(title: str, chart: leather.Chart, height: int) -> Element:
    marks, box = chart.to_svg_group(_WIDTH, height), f"0 0 {_WIDTH} {height}"
    drawing = element("svg", marks, viewBox=box, role="img", aria_label=title)
    return element("figure", element("figcaption", title), drawing)
