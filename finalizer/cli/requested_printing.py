"""Prints what `finalize` does only on request: a refresh, tuning, and reduced precision."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from finalizer.cli.page import Page

if TYPE_CHECKING:
    from finalizer.release.candidates.precision import PrecisionReport
    from finalizer.release.candidates.tune import TuneReport
    from finalizer.release.refresh.source import Replaced
    from finalizer.release.reports import FinalizeReport

_MOST_LINES = 4


def write_requested(page: Page, report: FinalizeReport) -> None:
    if report.replaced:
        page.write(f"Replaced {len(report.replaced)}:")
        resized_first = sorted(report.replaced, key=lambda each: each.before == each.after)
        for each in page.first(resized_first, _MOST_LINES):
            page.item(f"{each.name}{_size(each)}, from {each.origin}")
    if report.tuning:
        _write_tuning(page, report.tuning)
    if report.precision:
        _write_precision(page, report.precision)


def _size(replaced: Replaced) -> str:
    if replaced.before is None or replaced.after is None:
        return ""
    sizes = [list(each) for each in dict.fromkeys((replaced.before, replaced.after))]
    if replaced.kind == "asset":
        return f" ({' -> '.join(str(lines) for (lines,) in sizes)} lines)"
    return f" {' -> '.join(map(str, sizes))}"


def _write_tuning(page: Page, tuning: TuneReport) -> None:
    outcomes = Counter(each.outcome for each in tuning.alternatives)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    page.write(
        f"Tuned for {tuning.seconds:.0f} s: {counts or 'no rewrite was uncertain enough to time'}."
    )
    for each in tuning.alternatives:
        if each.outcome == "kept" or page.shows_everything:
            timing = f", {each.speedup.as_speedup()}" if each.speedup else ""
            page.item(f"{each.change}: {each.outcome}{timing}")


def _write_precision(page: Page, precision: PrecisionReport) -> None:
    if not precision.reduced:
        return
    queries = precision.index and f" on {precision.index.held_out_queries:,} held-out queries"
    page.write(f"With {' and '.join(precision.reduced)}, against the source{queries or ''}:")
    lines = [
        f"{output.signature}/{output.name}: {name} {each.mean:.6g} (threshold {each.limit:g}, "
        f"worst row {each.worst:.6g})"
        for output in precision.comparison.outputs
        for name, each in output.measures.items()
        if each.limit is not None
    ]
    for line in page.first(lines, _MOST_LINES):
        page.item(line)
    for reduced in precision.reduced:
        if speedup := precision.speedups.get(reduced.split()[-1]):
            before = "the exact search, for one query" if "top-k" in reduced else "float32"
            page.write(f"Latency with {reduced}, against {before}: {speedup.as_speedup()}")
