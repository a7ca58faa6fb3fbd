"""Quantises tables, runs matmuls in bfloat16 and indexes a top-k, where the thresholds allow it.

It starts from a result in full precision that has passed the check, so all that the thresholds
measure is the loss that was asked for.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from finalizer.base.errors import MismatchError
from finalizer.base.progress import log
from finalizer.base.timing import Ratio
from finalizer.check.options import CheckOptions
from finalizer.check.report import WITHIN_THRESHOLDS
from finalizer.check.run import Check, Checker
from finalizer.check.thresholds import Thresholds
from finalizer.measure.drift.comparer import Comparer
from finalizer.measure.drift.report import CompareReport
from finalizer.release.candidates.held_out import Queries
from finalizer.release.candidates.indexing import Indexed, Indexer, IndexReport, outputs_with_twins
from finalizer.release.candidates.trials import Trial, Trials
from finalizer.rewrite.decisions import Decisions, Site, Vetoes
from finalizer.rewrite.passes.lower import bfloat16_matmuls, quantised_tables
from finalizer.rewrite.pipeline import Rewritten
from finalizer.runtime.private import onednn_is_on

_TABLES, _MATMULS = quantised_tables.PASS.name, bfloat16_matmuls.PASS.name
_NEEDS_PRECISION = "the thresholds need full precision here"


@dataclass(frozen=True)
class PrecisionReport:
    """`reduced` says what was given up, such as "int8 tables". It is empty if nothing could be.

    `comparison` is the result's, with the source: with an `index`, on held-out queries alone.
    `speedups` has what "tables", "products" and "top-k" did to the latency, where they were timed.
    """

    reduced: list[str]
    comparison: CompareReport
    speedups: dict[str, Ratio]
    index: IndexReport | None = None


class Quantiser:
    """Making one runs the reference, and refuses thresholds that suit none of its outputs."""

    def __init__(
        self, trials: Trials, reference: str, checks: CheckOptions, queries: Queries | None
    ) -> None:
        self._trials, self._checks, self._options = trials, checks, trials.rewriter.options
        thresholds = Thresholds(**(self._options.within or {}))
        self._comparer_for = functools.partial(
            Comparer, reference, thresholds=thresholds, tags=trials.tags
        )
        self._queries = queries
        self._comparer = self._comparer_for(queries.tuning if queries else checks.inputs)
        self._speedups: dict[str, Ratio] = {}
        self.notes: list[str] = []

    def run(self, full: Trial) -> tuple[Trial, PrecisionReport]:
        """Raises MismatchError if even `full`, the adopted model, misses the thresholds."""
        comparison = self._compared(self._trials.folder, "Even in full precision")
        judged = frozenset(
            signature
            for signature, output in outputs_with_twins(comparison)
            if any(each.limit is not None for each in output.measures.values())
        )
        decisions = self._reduce(dataclasses.replace(full.rewritten.decisions, judged=judged))
        if indexed := self._indexed(decisions, comparison):
            decisions, comparison = indexed.decisions, indexed.comparison
        rewritten, check = self._trials.build(decisions), full.check
        if reduced := rewritten.changes.reduced_precision:
            if not indexed:
                comparison = self._compared(self._trials.path(decisions), "On a second run")
            self._note_limits(comparison, rewritten)
            check = self._served(decisions)
            check.report.verdict, check.report.reference = WITHIN_THRESHOLDS, comparison.reference
        elif self._options.tables or self._options.products:
            self.notes.append("Nothing could be quantised, so the model stays in full precision.")
        self._trials.adopt(decisions)
        index = indexed.report if indexed else None
        return Trial(rewritten, check), PrecisionReport(reduced, comparison, self._speedups, index)

    def _indexed(self, decisions: Decisions, baseline: CompareReport) -> Indexed | None:
        """Last, since the cheapest index uses up all the loss that the thresholds leave."""
        if not self._queries:
            return None
        if self._options.products:
            self._trials.adopt(decisions)  # What the index is timed against.
        indexer = Indexer(self._trials, self._queries, self._comparer, self._comparer_for)
        if isinstance(found := indexer.run(decisions, baseline), str):
            self.notes.append(
                f"No index was built, so the search stays exact: {found.rstrip('.')}."
            )
            return None
        if self._checks.measure_latency:
            self._speedups["top-k"] = self._trials.speedup(found.decisions, found.requests)
        return found

    def _compared(self, folder: str, when: str) -> CompareReport:
        report = self._comparer.compare(folder, self._trials.label)
        if report.verdict == "failed":
            heading = f"{when}, the model missed the thresholds. Loosen them."
            lines = [heading, *report.problems, *report.failures, *report.notes]
            raise MismatchError("\n".join(lines), report=report)
        return report

    def _served(self, decisions: Decisions) -> Check:
        """Against itself in a session, so that the thresholds hold for served answers too."""
        checks = dataclasses.replace(self._checks, measure_latency=False)
        trial = self._trials.check(decisions, Checker(None, checks, self._trials.tags))
        if trial.error:
            raise trial.error
        assert trial.check is not None
        return trial.check

    def _reduce(self, decisions: Decisions) -> Decisions:
        """Tables first, so that matmuls are timed against a model that has them."""
        if self._options.tables:
            tables = self._quantised_tables(decisions)
            if not (self._options.products or self._options.top_k):
                return tables
            taken = self._trials.adopt(tables).decisions
            decisions = dataclasses.replace(taken, disabled=decisions.disabled)
        return self._faster_matmuls(decisions) if self._options.products else decisions

    def _quantised_tables(self, decisions: Decisions) -> Decisions:
        """They are kept for their size, so they are timed only for the report."""
        later = {**decisions.disabled, _MATMULS: "matmuls are tried after the tables"}
        decisions = dataclasses.replace(decisions, disabled=later)
        admitted = self._admit(decisions, self._sites(decisions, _TABLES))
        if not self._sites(admitted, _TABLES):
            return admitted
        if self._options.tables == "int8":
            log.info("Measuring the loss of one scale for each table")
            faster = dataclasses.replace(admitted, shares_scales=True)
            if self._comparer.compare(self._trials.path(faster)).verdict == "passed":
                admitted = faster
        if self._checks.measure_latency:
            self._time(admitted, "tables")
        return admitted

    def _faster_matmuls(self, decisions: Decisions) -> Decisions:
        """Timed before the search, which may then be spared, and again if it leaves some out."""
        sites = self._sites(decisions, _MATMULS)
        if sites and (slow := self._why_slow(decisions)):
            return decisions.with_vetoes(dict.fromkeys(sites, slow))
        admitted = self._admit(decisions, sites)
        kept = self._sites(admitted, _MATMULS)
        if kept and kept != sites and (slow := self._why_slow(admitted)):
            return admitted.with_vetoes(dict.fromkeys(kept, slow))
        return admitted

    def _why_slow(self, decisions: Decisions) -> str:
        ratio, onednn = self._time(decisions, "products"), "on" if onednn_is_on() else "off"
        slow = f"bfloat16 is not measurably faster on this CPU, with oneDNN {onednn}"
        return "" if ratio.low > 1 else f"{slow}: {ratio.as_speedup()}"

    def _time(self, decisions: Decisions, option: str) -> Ratio:
        self._speedups[option] = self._trials.speedup(decisions, self._comparer.requests)
        return self._speedups[option]

    def _admit(self, decisions: Decisions, sites: Sequence[Site]) -> Decisions:
        """Vetoes what the thresholds cannot take. A group that fails is tried again in halves."""

        def admit(group: Sequence[Site], left_out: Vetoes) -> Vetoes:
            vetoes = {site: reason for site, reason in left_out.items() if site not in group}
            count = len(sites) - len(vetoes)
            log.info("Measuring the loss of '%s' at %d of %d places", rule, count, len(sites))
            candidate = self._trials.path(decisions.with_vetoes(vetoes))
            if self._comparer.compare(candidate).verdict == "passed":
                return vetoes
            half = len(group) // 2
            return admit(group[half:], admit(group[:half], left_out)) if half else left_out

        if not sites:
            return decisions
        rule = sites[0].rule
        return decisions.with_vetoes(admit(sites, dict.fromkeys(sites, _NEEDS_PRECISION)))

    def _sites(self, decisions: Decisions, rule: str) -> list[Site]:
        return [site for site in self._trials.build(decisions).sites if site.rule == rule]

    def _note_limits(self, comparison: CompareReport, rewritten: Rewritten) -> None:
        free = [
            f"{output.signature}/{output.name}"
            for output in comparison.outputs
            if output.moved_most and all(each.limit is None for each in output.measures.values())
        ]
        if free:
            self.notes.append(
                f"These outputs changed, and no threshold limits them: {', '.join(free)}."
            )
        if any(site.rule == _MATMULS for site in rewritten.sites):
            self.notes.append(
                "bfloat16 is slower than float32 on a server with oneDNN off, or whose CPU lacks "
                "bfloat16 instructions."
            )
