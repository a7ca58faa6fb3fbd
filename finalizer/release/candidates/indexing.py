"""Finds the cheapest index that meets the thresholds, and judges it on held-out queries."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from finalizer.base.errors import MismatchError
from finalizer.base.progress import log
from finalizer.check.guards.logs import read_log, with_log
from finalizer.graph.ir import Tensor
from finalizer.inputs.guard_requests import QUICK
from finalizer.measure.drift.comparer import Comparer
from finalizer.measure.drift.report import CompareReport, Measure, OutputComparison
from finalizer.measure.requests import Requests
from finalizer.release.candidates.held_out import FEWEST_QUERIES, Queries
from finalizer.release.candidates.trials import Trials
from finalizer.rewrite.decisions import Decisions, Indexing, Site
from finalizer.rewrite.passes.index import top_k
from finalizer.runtime.meta_graph import signatures_of
from finalizer.runtime.session import Arrays
from finalizer.storage.saved_model import open_saved_model

_EFFORTS = [2 ** (step / 4) for step in range(-8, 39)]
# Of the largest that a mean and a worst row allow. An overlap, itself a mean, varies far less.
_STANDARD_ERRORS, _STANDARD_ERRORS_OF_OVERLAP = 2, 1.5
_PICKING = ("overlap", "agreement")  # The measures that tell whether the same items are picked.


@dataclass(frozen=True)
class IndexReport:
    """How many queries chose the index's setting, and how many others measured its recall."""

    tuning_queries: int
    held_out_queries: int


@dataclass(frozen=True)
class Indexed:
    """`comparison` is on the held-out `requests`."""

    decisions: Decisions
    comparison: CompareReport
    requests: Requests
    report: IndexReport


class Indexer:
    """`tuner` compares on the tuning queries, and `comparer_for` makes one for any others."""

    def __init__(
        self,
        trials: Trials,
        queries: Queries,
        tuner: Comparer,
        comparer_for: Callable[[Requests], Comparer],
    ) -> None:
        self._trials, self._queries = trials, queries
        self._tuner, self._comparer_for = tuner, comparer_for

    def run(self, decisions: Decisions, baseline: CompareReport) -> Indexed | str:
        """The index on top of `decisions`, or why there is none. `baseline` has the thresholds."""
        first = Indexing(_EFFORTS[0], self._measured(baseline))
        cheapest = dataclasses.replace(decisions, indexing=first)
        log.info("Building the index")
        if not self._sites(cheapest):
            return self._why_none(cheapest)
        tuning = self._answered_by_index(cheapest, self._queries.tuning)
        measured = {n: each for n, each in first.measured.items() if _are_enough(tuning, n)}
        if not measured:
            return _too_few(tuning, self._queries.tuning)

        def at(effort: float) -> Decisions:
            indexing = dataclasses.replace(first, effort=effort, measured=measured)
            return dataclasses.replace(decisions, indexing=indexing)

        is_same = _count(tuning) == _count(self._queries.tuning)
        tuner = self._tuner if is_same else self._comparer_for(tuning)
        enough = bisect.bisect(_EFFORTS, False, key=lambda each: self._suffices(at(each), tuner))
        if enough == len(_EFFORTS) or not self._sites(chosen := at(_EFFORTS[enough])):
            return top_k.NOT_FASTER
        if failure := self._audit(chosen):
            return f"the check failed with it. {failure}"
        held_out = self._answered_by_index(chosen, self._queries.held_out)
        if not all(_are_enough(held_out, name) for name in measured):
            return _too_few(held_out, self._queries.held_out)
        report = IndexReport(_count(tuning), _count(held_out))
        return Indexed(chosen, self._judged(chosen, held_out), held_out, report)

    def _measured(self, baseline: CompareReport) -> dict[str, frozenset[str]]:
        model = open_saved_model(self._trials.folder, self._trials.tags)
        signatures, found = signatures_of(model.meta_graph), dict[str, frozenset[str]]()
        for name, output in outputs_with_twins(baseline):
            if any(m.limit is not None and n in _PICKING for n, m in output.measures.items()):
                node = Tensor.parse(signatures[name].outputs[output.name].tensor).node
                found[name] = found.get(name, frozenset()) | {node}
        return found

    def _sites(self, decisions: Decisions) -> list[Site]:
        return [s for s in self._trials.build(decisions).sites if s.rule == top_k.PASS.name]

    def _why_none(self, decisions: Decisions) -> str:
        declined = self._trials.build(decisions).changes.declined
        reasons = dict.fromkeys(each.reason for each in declined if each.rule == top_k.PASS.name)
        return "; ".join(reasons) or "no top-k ranks the product of a query and stored items"

    def _answered_by_index(self, decisions: Decisions, requests: Requests) -> Requests:
        """Less those that get the exact search, whose perfect recall would flatter the index.

        A signature that never searches an index keeps its requests.
        """
        guards = [g for g in self._trials.build(decisions).guards if g.rule == top_k.PASS.name]
        model = open_saved_model(self._trials.path(decisions), self._trials.tags)
        kept: Requests = {}
        with with_log(model, guards, ()).load() as session:

            def sides(name: str, request: Arrays) -> set[int]:
                session.run(name, request)
                return {side for _, side in read_log(session, guards)}

            for name, sent in requests.items():
                taken = [sides(name, each) for each in sent]
                quick = list(itertools.compress(sent, (QUICK in each for each in taken)))
                kept[name] = quick if any(taken) else sent
        return {name: each for name, each in kept.items() if each}

    def _suffices(self, decisions: Decisions, tuner: Comparer) -> bool:
        """True too where no index is left, as it would be slower than the exact search."""
        log.info("Measuring the recall of a setting")
        if not self._sites(decisions):
            return True
        report = tuner.compare(self._trials.path(decisions))
        return report.verdict == "passed" and all(
            _has_room(name, measure, output.rows)
            for output in report.outputs
            for name, measure in output.measures.items()
        )

    def _audit(self, decisions: Decisions) -> str | None:
        """Has the ordinary check prove both sides of the guard, in full precision."""
        assert decisions.indexing
        log.info("Checking the index's scores")
        indexing = dataclasses.replace(decisions.indexing, is_audit=True)
        audited = dataclasses.replace(decisions, judged=frozenset(), indexing=indexing)
        error = self._trials.check(audited).error
        if error and not error.blames_model:
            raise error
        return " ".join(str(error).splitlines()[:2]) if error else None

    def _judged(self, decisions: Decisions, held_out: Requests) -> CompareReport:
        """Once only: a second try would tune the index on these queries."""
        comparer = self._comparer_for(held_out)
        report = comparer.compare(self._trials.path(decisions), self._trials.label)
        if report.verdict == "failed":
            heading = (
                f"The index met the thresholds on the queries that tuned it, and missed them on "
                f"{_count(held_out)} others. Give more queries with --inputs FILE (inputs=)."
            )
            lines = [heading, *report.problems, *report.failures]
            raise MismatchError("\n".join(lines), report=report)
        return report


def outputs_with_twins(report: CompareReport) -> Iterator[tuple[str, OutputComparison]]:
    """With its signature. A report lists only once what twin signatures, as Keras has, share."""
    for output in report.outputs:
        twins = (twin for twin, first in report.twins.items() if first == output.signature)
        yield from ((name, output) for name in (output.signature, *twins))


def _has_room(name: str, measure: Measure, rows: int) -> bool:
    """Whether another sample of as many rows would pass too, but for a rare chance."""
    if measure.limit is None:
        return True
    best = 0 if name == "drift" else 1
    # No values between `best` and `worst` with this mean vary more (Bhatia and Davis).
    variance = abs((best - measure.mean) * (measure.mean - measure.worst))
    error = math.sqrt(2 * variance / rows)
    count = _STANDARD_ERRORS_OF_OVERLAP if name == "overlap" else _STANDARD_ERRORS
    return abs(measure.mean - measure.limit) >= count * error


def _are_enough(requests: Requests, signature: str) -> bool:
    return len(requests.get(signature, ())) >= FEWEST_QUERIES // 4


def _count(requests: Requests) -> int:
    return sum(map(len, requests.values()))


def _too_few(answered: Requests, given: Requests) -> str:
    return (
        f"it would answer only {_count(answered)} of {_count(given)} requests: the others have too "
        "large a batch, k or mask for an index to be faster"
    )
