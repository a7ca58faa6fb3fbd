"""Tables and charts as elements. Text only ever enters as text, so no name can become markup."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import leather

from finalizer.base.timing import Ratio
from finalizer.measure.speed.report import DEFAULTS, Latency, Sweep
from finalizer.measure.speed.summary import Table, number

_WIDTH, _LARGEST_RATIO = 480, 1e6
_BLUE, _ORANGE, _GREY = "#2b7bd6", "#c9710a", "#888"
_COLOURS = {"model": _BLUE, "best": _BLUE, "reference": _ORANGE, DEFAULTS: _ORANGE, "others": _GREY}
_DASHED = {"stroke_color": "#d33", "width": 1, "stroke_dasharray": "4 3"}


def element(tag: str, *content: Element | str, style_class: str = "", **values: object) -> Element:
    """`content` is one text, or any number of elements."""
    made = Element(tag, {key.replace("_", "-"): str(value) for key, value in values.items()})
    if style_class:
        made.set("class", style_class)
    for each in content:
        if isinstance(each, str):
            made.text = each
        else:
            made.append(each)
    return made


def table(rows: Table) -> Element:
    lines = (
        element("tr", *(element("td" if index else "th", cell) for cell in row))
        for index, row in enumerate(rows)
    )
    return element("div", element("table", *lines), style_class="scrolls")


def bars(title: str, items: Sequence[tuple[str, float]], longest: float, side: str) -> Element:
    """Milliseconds. A bar of `longest` fills the width."""
    cells = []
    for name, value in items:
        style = f"width:{100 * value / (longest or 1):.1f}%;background:{_COLOURS[side]}"
        bar = element("span", element("i", style=style))
        cells += [element("span", name), bar, element("span", f"{number(value)} ms")]
    return element(
        "figure", element("figcaption", title), element("div", *cells, style_class="bars")
    )


def interval(ratio: Ratio, title: str) -> Element:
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


def percentiles(title: str, sides: Mapping[str, Latency]) -> Element:
    # Without the slowest request, which would flatten the rest.
    lines = {side: each.percentiles_ms[:-1] for side, each in sides.items()}
    chart = _chart("percentile", 100, "ms", max(map(max, lines.values())))
    for side, line in lines.items():
        chart.add_line(list(enumerate(line)), name=side, stroke_color=_COLOURS[side])
    return _figure(title, chart, 280)


def trials(sweep: Sweep) -> Element:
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
