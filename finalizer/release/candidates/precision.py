"""Gives up precision on request, wherever the user's thresholds allow it.

It starts from a result in full precision that has passed the check, so all that the thresholds
measure is the loss that was asked for.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from finalizer.base.errors import InputError, MismatchError
from finalizer.base.progress import log
from finalizer.base.timing import Ratio
from finalizer.check.options import CheckOptions
from finalizer.check.report import WITHIN_THRESHOLDS
from finalizer.check.run import Checker
from finalizer.check.thresholds import Thresholds
from finalizer.measure.drift.comparer import Comparer
from finalizer.measure.drift.report import CompareReport
from finalizer.release.candidates.bisection import Trial
from finalizer.release.candidates.speedup import speedup_of
from finalizer.rewrite.decisions import Decisions, Site
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.lower import bfloat16_matmuls, quantised_tables
from finalizer.rewrite.pipeline import Rewriter, Rewritten
from finalizer.runtime.private import onednn_is_on
from finalizer.storage.files import remove_tree
from finalizer.storage.saved_model import Tags

_TABLES, _PRODUCTS = quantised_tables.PASS.name, bfloat16_matmuls.PASS.name
_NEEDS_PRECISION = "the thresholds need full precision here"


@dataclass(frozen=True)
class PrecisionReport:
    """`reduced` says what was given up, such as "int8 tables". It is empty if nothing could be.

    `comparison` is the result's, with the source. `speedups` has what "tables" and "products"
    did to the latency, where they were timed.
    """

    reduced: list[str]
    comparison: CompareReport
    speedups: dict[str, Ratio]


def thresholds_for(options: RewriteOptions, checks: CheckOptions | None) -> Thresholds:
    """Refuses options that give up precision with nothing to measure the loss by."""
    known = [each.name for each in dataclasses.fields(Thresholds)]
    if unknown := [name for name in options.within or () if name not in known]:
        raise InputError(f"within has no key {unknown[0]!r}. Its keys are {', '.join(known)}.")
    thresholds = Thresholds(**(options.within or {}))
    if not options.is_lossy:
        if thresholds:
            raise InputError(
                "A threshold (within=) bounds what --tables and --products may lose. Add one of "
                "them, or drop it."
            )
        return thresholds
    what = "--tables (tables=)" if options.tables else "--products (products=)"
    if checks is None:
        raise InputError(f"{what} has to measure what it loses. Drop --no-verify (verify=False).")
    if checks.inputs is None:
        raise InputError(
            f"{what} measures its loss on real requests. Give them with --inputs FILE (inputs=)."
        )
    if not thresholds:
        raise InputError(
            f"{what} changes the answers, so say how far: --max-drift, --min-cosine, "
            '--min-agreement or --min-overlap, or in Python within={"min_cosine": 0.999}.'
        )
    return thresholds


class Narrower:
    """Replaces the model in `folder`. Making one runs the reference, and tests the thresholds."""

    def __init__(
        self,
        rewriter: Rewriter,
        reference: str,
        checks: CheckOptions,
        tags: Tags,
        folder: str,
        label: str | None,
    ) -> None:
        self._rewriter, self._checks, self._tags = rewriter, checks, tags
        self._folder, self._candidate, self._label = folder, f"{folder}_narrow", label
        thresholds = thresholds_for(rewriter.options, checks)
        self._comparer = Comparer(reference, checks.inputs, thresholds, tags=tags)
        self._built: tuple[Decisions, Rewritten] | None = None
        self._speedups: dict[str, Ratio] = {}
        self.notes: list[str] = []

    def run(self, full: Trial) -> tuple[Trial, PrecisionReport]:
        """Raises MismatchError if even `full` misses the thresholds, as random outputs may."""
        comparison, options = self._compared("Even in full precision"), self._rewriter.options
        judged = frozenset(
            output.signature
            for output in comparison.outputs
            if any(each.limit is not None for each in output.measures.values())
        )
        decisions = dataclasses.replace(full.rewritten.decisions, judged=judged)
        if options.tables:
            rewritten = self._adopt(self._narrower_tables(decisions))
            decisions = decisions.with_vetoes(rewritten.decisions.vetoes)
        if options.products:
            rewritten = self._adopt(self._faster_products(decisions))
        check = full.check
        if reduced := rewritten.changes.reduced_precision:
            comparison = self._compared("When it was run again")
            self._note_limits(comparison, rewritten)
            # Against itself in a session, so that the thresholds hold for served answers too.
            served = dataclasses.replace(self._checks, measure_latency=False)
            check = Checker(None, served, self._tags).check(self._folder, self._label)
            check.report.verdict, check.report.reference = WITHIN_THRESHOLDS, comparison.reference
        else:
            self.notes.append("Everything stays in full precision: nothing could be narrowed.")
        return Trial(rewritten, check, None), PrecisionReport(reduced, comparison, self._speedups)

    def _compared(self, when: str) -> CompareReport:
        report = self._comparer.compare(self._folder, self._label)
        if report.verdict == "failed":
            heading = f"{when}, the model missed the thresholds. Loosen them."
            lines = [heading, *report.problems, *report.failures, *report.notes]
            raise MismatchError("\n".join(lines), report=report)
        return report

    def _narrower_tables(self, decisions: Decisions) -> Decisions:
        """They are kept for their size, so they are timed only for the report."""
        later = {**decisions.disabled, _PRODUCTS: "its turn comes after the tables'"}
        decisions = dataclasses.replace(decisions, disabled=later)
        admitted = self._admit(decisions, self._sites(decisions, _TABLES))
        if self._checks.measure_latency and self._sites(admitted, _TABLES):
            self._time(admitted, "tables")
        return admitted

    def _faster_products(self, decisions: Decisions) -> Decisions:
        """Timed before the search, which may then be spared, and again if it leaves some out."""
        sites = self._sites(decisions, _PRODUCTS)
        if sites and (slow := self._why_slow(decisions)):
            return decisions.with_vetoes(dict.fromkeys(sites, slow))
        admitted = self._admit(decisions, sites)
        kept = self._sites(admitted, _PRODUCTS)
        if kept and kept != sites and (slow := self._why_slow(admitted)):
            return admitted.with_vetoes(dict.fromkeys(kept, slow))
        return admitted

    def _why_slow(self, decisions: Decisions) -> str:
        ratio, onednn = self._time(decisions, "products"), "on" if onednn_is_on() else "off"
        slow = f"bfloat16 did not pay on this CPU, with oneDNN {onednn}: {ratio.as_speedup()}"
        return "" if ratio.low > 1 else slow

    def _time(self, decisions: Decisions, option: str) -> Ratio:
        self._build(decisions)
        requests = self._comparer.requests
        self._speedups[option] = speedup_of(self._candidate, self._folder, requests, self._tags)
        return self._speedups[option]

    def _admit(self, decisions: Decisions, sites: Sequence[Site]) -> Decisions:
        """Vetoes what the thresholds cannot take. A group that fails is tried again in halves."""
        left_out, groups = dict.fromkeys(sites, _NEEDS_PRECISION), [sites] if sites else []
        while groups:
            group = groups.pop()
            vetoes = {site: reason for site, reason in left_out.items() if site not in group}
            log.info("Measuring %d of %d x %s", len(sites) - len(vetoes), len(sites), group[0].rule)
            self._build(decisions.with_vetoes(vetoes))
            if self._comparer.compare(self._candidate).verdict == "passed":
                left_out = vetoes
            elif half := len(group) // 2:
                groups += [group[half:], group[:half]]
        return decisions.with_vetoes(left_out)

    def _sites(self, decisions: Decisions, rule: str) -> list[Site]:
        return [site for site in self._build(decisions).sites if site.rule == rule]

    def _build(self, decisions: Decisions) -> Rewritten:
        if self._built is None or self._built[0] != decisions:
            remove_tree(self._candidate)
            self._built = decisions, self._rewriter.run(decisions, self._candidate)
        return self._built[1]

    def _adopt(self, decisions: Decisions) -> Rewritten:
        rewritten, self._built = self._build(decisions), None
        remove_tree(self._folder)
        os.rename(self._candidate, self._folder)
        return rewritten

    def _note_limits(self, comparison: CompareReport, rewritten: Rewritten) -> None:
        free = [
            f"{output.signature}/{output.name}"
            for output in comparison.outputs
            if output.moved_most and all(each.limit is None for each in output.measures.values())
        ]
        if free:
            self.notes.append(
                f"These outputs moved, and no threshold bounds them: {', '.join(free)}."
            )
        if any(site.rule == _PRODUCTS for site in rewritten.sites):
            self.notes.append(
                "bfloat16 is slower than float32 on a server with oneDNN off, or whose CPU lacks "
                "bfloat16 instructions."
            )
