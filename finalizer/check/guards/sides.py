"""Runs both sides of each guard, in a session, on a copy of the model that logs them.

1. The check's own requests, whose served answers were compared, show which sides they took.
2. For a quick side that is left, the request that its rule supplied is run and compared.
3. A general side that is left is run and compared with its test forced false.

A side counts only if it fed an output that has finite values and is compared.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from finalizer.base.errors import CheckError
from finalizer.base.walk import walk
from finalizer.check.answers import AnswerStore
from finalizer.check.compare.arrays import has_evidence
from finalizer.check.compare.verdict import Outcome, judge
from finalizer.check.guards.logs import Log, Side, read_log, with_log
from finalizer.check.job import Job
from finalizer.check.reference.recording import Call, answers_of, fresh_session
from finalizer.check.reference.reruns import Reruns
from finalizer.check.reference.variation import request_form
from finalizer.check.report import SignatureReport, VerifyReport
from finalizer.check.unusual.requests import changed_requests
from finalizer.graph.dataflow import Flow
from finalizer.graph.ir import Graph
from finalizer.inputs.guard_requests import GENERAL, QUICK, LoweredGuard, RequestChanges
from finalizer.runtime.session import error_text, without_grappler
from finalizer.storage.saved_model import SavedModel

Forced = frozenset[LoweredGuard]


class GuardNotRunError(CheckError):
    """`reasons` says, for each such guard, which of its sides never ran."""

    ADVICE = "Give a request that reaches it with --inputs FILE (inputs=)."

    def __init__(self, reasons: Mapping[LoweredGuard, str], report: VerifyReport) -> None:
        lines = dict.fromkeys(f"{_name(guard)}: {reason}." for guard, reason in reasons.items())
        heading = f"A side of a guard never ran. {self.ADVICE}"
        super().__init__("\n".join([heading, *lines]), report=report, blames_model=True)
        self.reasons = reasons


class _Visit(NamedTuple):
    """A run in which a guard took its quick side, and the shapes that it gave."""

    forced: Forced
    call: Call
    shapes: set[str]


class GuardCheck:
    """For a model whose signatures are in the report, and have passed so far."""

    def __init__(self, job: Job, guards: Sequence[LoweredGuard]) -> None:
        self._job, self._recording = job, job.recording
        self._is_stateful = any(probe.writes_state for probe in job.recording.probes.values())
        # With state, an answer is known only after all the calls before it.
        self._earlier = job.recording.calls if self._is_stateful else []
        self._outputs: dict[tuple[str, LoweredGuard], set[str]] = {}  # Those that are compared.
        self._guards = self._find_outputs(guards)
        self._left = {(guard, side) for guard in self._guards for side in (GENERAL, QUICK)}
        self._visits: dict[LoweredGuard, _Visit] = {}

    def run(self) -> dict[str, list[RequestChanges]]:
        """A wrong answer fails its signature in the report. A side that never ran raises.

        Returns, by signature, the rules' requests, which the servers have yet to get.
        """
        self._observe()
        supplied, tried = self._supplied(), set[Forced]()
        calls = self._calls_for_quick_sides()
        passes = not calls or self._compare(frozenset(), calls)
        while passes and (plan := next((p for p in self._plans() if p[0] not in tried), None)):
            tried.add(plan[0])
            passes = self._compare(plan[0], calls + plan[1])
        if passes and self._left:
            reasons = {each: self._why_left(each) for each in self._guards}
            raise GuardNotRunError({k: v for k, v in reasons.items() if v}, self._job.report)
        self._job.report.guards = len(self._guards) if passes else 0
        return supplied

    def _find_outputs(self, guards: Sequence[LoweredGuard]) -> list[LoweredGuard]:
        """Returns the guards, less those of signatures that are not verified or repeat another."""
        flow, excused = Flow(Graph.parse(self._job.model.meta_graph.graph_def)), set[LoweredGuard]()
        for each in self._job.report.signatures:
            probe = self._recording.probes[each.name]
            compared = {out.name for out in each.outputs if out.status in ("ok", "random")}
            for key, port in probe.signature.outputs.items():
                names = _computed_by(flow, port.tensor)
                for guard in (guard for guard in guards if guard.merge in names):
                    if each.status != "verified" or probe.twin_of:
                        excused.add(guard)
                    else:
                        self._outputs.setdefault((each.name, guard), set()).update({key} & compared)
        excused -= {guard for _, guard in self._outputs}
        return [guard for guard in guards if guard not in excused]

    def _observe(self) -> None:
        signatures = {name for name, _ in self._outputs}
        calls = [c for c in self._recording.calls if c.signature in signatures and not c.is_repeat]
        logging = with_log(self._job.model, self._guards, ())
        for outcome, log in self._replay(logging, calls, self._is_stateful) if calls else ():
            self._credit(frozenset(), outcome.call, log)
            if all(side == GENERAL for _, side in self._left):
                break

    def _supplied(self) -> dict[str, list[RequestChanges]]:
        found: dict[str, list[RequestChanges]] = {name: [] for name, _ in self._outputs}
        for name, guard in self._outputs:
            found[name] += guard.requests if self._needs_own(guard) else [guard.requests[GENERAL]]
        return found

    def _needs_own(self, guard: LoweredGuard) -> bool:
        """Whether the quick side needs its rule's request, though the servers may have run it.

        One that skips work does: a single user, or padding on the right, tests too little of it.
        """
        return (guard, QUICK) in self._left or bool(guard.needed_share)

    def _calls_for_quick_sides(self) -> list[Call]:
        earlier = self._earlier
        wanted = [(n, g.requests[QUICK]) for n, g in self._outputs if self._needs_own(g)]
        calls = [
            Call(name, inputs, None, position=len(earlier))
            for name, changes in dict.fromkeys(wanted)
            for inputs in changed_requests(self._recording.probes[name], changes)
        ]
        answers = answers_of(self._job.reference, earlier + calls)[len(earlier) :] if calls else []
        return [dataclasses.replace(c, expected=a) for c, a in zip(calls, answers, strict=True)]

    def _plans(self) -> Iterator[tuple[Forced, list[Call]]]:
        """All at once, and then those again that a forced guard around them had skipped."""
        groups: dict[tuple[Forced, bool], dict[LoweredGuard, Call]] = {}
        for guard, visit in self._visits.items():
            if (guard, GENERAL) in self._left:
                groups.setdefault((visit.forced, guard.shape_only), {})[guard] = visit.call
        for (forced, _), group in groups.items():
            yield forced | set(group), list(group.values())

    def _compare(self, forced: Forced, calls: list[Call]) -> bool:
        """Whether the answers are right. Grappler is slow, so it runs only to confirm a fault."""
        logging, failed = with_log(self._job.model, self._guards, forced), None
        names = {call.signature for call in calls}
        calls = calls + [c for c in self._recording.calls if c.is_repeat and c.signature in names]
        for grappler in dict.fromkeys([self._is_stateful, True]):
            runs = list(self._replay(logging, calls, grappler))
            if any(guard.shape_only for guard in forced):
                self._credit_shapes(runs)
                return True
            if not (failed := self._first_failure(logging, [outcome for outcome, _ in runs])):
                for outcome, log in runs:
                    self._credit(forced, outcome.call, log)
                return True
        assert failed
        how = "With guards forced to their general side" if forced else "On a guard's own request"
        wrong = (
            f"{o.name!r} differs. {o.detail}" for o in failed.outputs if o.status == "mismatch"
        )
        reason = f"{how}, in a session: {next(wrong, failed.reason)}"
        for each in (each for each in self._job.report.signatures if each.name == failed.name):
            each.fail(reason)
        return False

    def _replay(
        self, logging: SavedModel, calls: list[Call], grappler: bool
    ) -> Iterator[tuple[Outcome, Log]]:
        store = AnswerStore()
        with fresh_session(logging) if grappler else logging.load(without_grappler()) as session:
            read_log(session, self._guards)  # That of the warmup.
            for call in {id(call): call for call in self._earlier + calls}.values():
                try:
                    outcome = Outcome(call, store.keep(session.run(call.signature, call.inputs)))
                except tf.errors.OpError as error:
                    outcome = Outcome(call, None, error_text(error))
                yield outcome, read_log(session, self._guards)

    def _first_failure(self, model: SavedModel, outcomes: list[Outcome]) -> SignatureReport | None:
        # Those answers are kept by the id of a request, and these requests do not last.
        recording = dataclasses.replace(self._recording, jittered_answers={})
        probes = (recording.probes[n] for n in dict.fromkeys(o.call.signature for o in outcomes))
        with Reruns(self._job.reference, model, recording) as reruns:
            reports = (judge(probe, outcomes, "", self._job.tolerances, reruns) for probe in probes)
            return next((each for each in reports if each.status == "failed"), None)

    def _credit(self, forced: Forced, call: Call, log: Log) -> None:
        unsteady, form = self._recording.probes[call.signature].unsteady, request_form(call.inputs)
        telling = {key for key, value in (call.expected or {}).items() if has_evidence(value)}
        telling -= {key for key, forms in unsteady.items() if form in forms}
        for (guard, side), shapes in log.items():
            if telling & self._outputs.get((call.signature, guard), set()):
                self._left.discard((guard, side))
                if side == QUICK:
                    self._visits.setdefault(guard, _Visit(forced, call, shapes))

    def _credit_shapes(self, runs: list[tuple[Outcome, Log]]) -> None:
        """A side that computes no values must give the shape that the quick side gave."""
        logs = {id(outcome.call): log for outcome, log in runs}
        for guard, visit in self._visits.items():
            side: Side = guard, GENERAL
            if guard.shape_only and logs.get(id(visit.call), {}).get(side) == visit.shapes:
                self._left.discard(side)

    def _why_left(self, guard: LoweredGuard) -> str | None:
        quick, general = ((guard, side) in self._left for side in (QUICK, GENERAL))
        if quick and general:
            return "no request that the check could compare reached its guard"
        if quick:
            return "no request that the check could compare took the quick side of its guard"
        return "the check could not confirm the general side of its guard" if general else None


def _computed_by(flow: Flow, tensor: str) -> set[str]:
    """The nodes whose values it depends on. One that it only waits for does not count."""
    names = set()
    for value in walk([flow.value(tensor)], flow.computed_from):
        inside = [] if flow.copied_from(value) else flow.graph.nodes_inside(flow.node(value))
        names |= {value.tensor.node, *(node.name for node in inside)}
    return names


def _name(guard: LoweredGuard) -> str:
    return f"{guard.rule} at {guard.origin[1]}"
