"""Prints what `inspect` and `finalize` found: the verdict first, and the rest in one screen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from finalizer.base.units import flops_text, size_text
from finalizer.cli.check_printing import write_check
from finalizer.cli.latency import latency_lines
from finalizer.cli.page import Page
from finalizer.cli.requested_printing import write_requested

if TYPE_CHECKING:
    from finalizer.release.reports import FinalizeReport
    from finalizer.rewrite.report import CachedTensor

_MOST_TENSORS, _MOST_RULES, _MOST_REASONS = 3, 8, 3
_NEGLIGIBLE = 0.005


def print_finalize_report(report: FinalizeReport, everything: bool = False) -> None:
    page = Page(everything)
    page.write(_verdict(report))
    for line in latency_lines(report.check) if report.check else ():
        page.write(line)
    for each in report.skipped:
        what = "positions are padding" if each.rule == "skip padding" else "rows are repeats"
        gain = f" Skipping them: {each.speedup.as_speedup()}." if each.speedup else ""
        page.write(f"In your requests, {each.share:.0%} of the {what}.{gain}")
    write_requested(page, report)
    is_brief = report.destination is not None and not everything  # `inspect` says what was left.
    _write_cached(page, report, is_brief)
    _write_rewrites(page, report)
    if not is_brief:
        _write_declined(page, report)
    if report.declared:
        page.write(f"Declared: {page.listed(report.declared)}")
    if everything:
        dropped = f" ({page.listed(report.dropped)})" if report.dropped else ""
        added, freed = size_text(report.bytes_added), size_text(report.bytes_dropped)
        page.write(f"Weights: {added} added, {freed} dropped{dropped}")
    for note in report.notes:
        page.write(note, max_lines=3)
    if report.check:
        write_check(page, report.check, is_brief=not everything)
    if report.destination:
        page.write(f"Wrote {report.destination}")
    page.end()


def _verdict(report: FinalizeReport) -> str:
    after = report.destination_bytes
    if after is None:
        after = max(0, report.source_bytes + report.bytes_added - report.bytes_dropped)
    share = f"about {min(report.work_saved, 0.99):.0%}"
    work = f"{share if report.work_saved >= _NEGLIGIBLE else 'under 1%'} of a request's work"
    if report.unpriced:
        work = f"an unknown share of a request's work ({report.unpriced[0]} has no cost estimate)"
    sizes = f"{size_text(report.source_bytes)} -> {size_text(after)}"
    if report.destination is None:
        return f"Would save {work}; {sizes}; not checked (a dry run)."
    if report.check is None:
        return f"Saves {work}; {sizes}; not checked."
    place = "on TF Serving" if report.check.on_tf_serving else "on the embedded server"
    place = "in a session" if report.check.runtimes == ["a session"] else place
    return f"Saves {work}; {sizes}; {report.check.verdict} {place}."


def _write_cached(page: Page, report: FinalizeReport, is_brief: bool) -> None:
    """A tensor that saves next to nothing, such as a rewrite's bias, is only counted."""
    by_gain = sorted(report.cached, key=_gain, reverse=True)
    least = max(1, _NEGLIGIBLE * sum(map(_gain, by_gain)))
    gains = [each for each in by_gain if page.shows_everything or _gain(each) >= least]
    if not by_gain:
        return
    verb = "Cached" if report.destination else "Would cache"
    end = "." if is_brief and not gains else ":"
    page.write(f"{verb} {_count(len(by_gain), 'tensor')}, {size_text(report.bytes_added)}{end}")
    for each in (shown := page.first(gains, _MOST_TENSORS)):
        saved = (
            f"{flops_text(max(0, each.flops_saved))} and {size_text(max(0, each.bytes_read_saved))}"
        )
        origin = (
            f", from {page.listed(each.variables)}"
            if page.shows_everything and each.variables
            else ""
        )
        page.item(f"{each.name} {each.dtype}{list(each.shape)}: saves {saved} a request{origin}")
    if rest := len(by_gain) - len(shown):
        page.is_cut = True
        small = len(by_gain) - len(gains)
        parts = [f"and {rest} more"] if shown else []
        parts += [f"{small} save next to nothing"] if small and not is_brief else []
        if parts:
            page.item("; ".join(parts))


def _gain(tensor: CachedTensor) -> int:
    return max(0, tensor.flops_saved + tensor.bytes_read_saved)


def _write_rewrites(page: Page, report: FinalizeReport) -> None:
    if report.rewrites:
        verb = "Made" if report.destination else "Would make"
        page.write(f"{verb} {_count(len(report.rewrites), 'rewrite')}:")
        rows = [(each.rule, each.name, each.detail) for each in report.rewrites]
        _write_groups(page, rows, _MOST_RULES, by_text=False)


def _write_declined(page: Page, report: FinalizeReport) -> None:
    if report.declined:
        page.write(f"Declined {len(report.declined)}:")
        rows = [(each.rule, each.name, each.reason) for each in report.declined]
        _write_groups(page, rows, _MOST_REASONS, by_text=True)


def _write_groups(
    page: Page, rows: Sequence[tuple[str, str, str]], most: int, *, by_text: bool
) -> None:
    """Takes (rule, name, text). A group shows its first row, and how many there are."""
    groups = defaultdict(list)
    for index, (rule, name, text) in enumerate(rows):
        # Texts that differ only in their names and numbers are one reason.
        words = tuple(word for word in text.split() if word.isalpha()) if by_text else ()
        groups[index if page.shows_everything else (rule, words)].append((rule, name, text))
    shown = page.first(sorted(groups.values(), key=len, reverse=True), most)
    for (rule, name, text), *others in shown:
        page.is_cut |= bool(others)
        page.item(f"{rule} x{len(others) + 1}: {text}" if others else f"{rule} at {name}: {text}")
    if rest := len(rows) - sum(map(len, shown)):
        page.item(f"and {rest} more")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
