"""Replays a recording on the servers that a check starts, and fills in the report.

A changed graph is served twice, with oneDNN on and off, since each fuses ops in its own way and
the server's CPU decides. The reference was recorded with this process's setting. Where the
other makes a difference, the reference is served with it too, and that answer counts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from contextlib import AbstractContextManager

from finalizer.base.errors import CheckError, InputError
from finalizer.check.compare.verdict import Outcome, joined, judge
from finalizer.check.job import Job
from finalizer.check.reference.recording import Call, fresh_session
from finalizer.check.reference.reruns import Reruns
from finalizer.check.reference.variation import note_rounding
from finalizer.check.report import SignatureReport
from finalizer.check.sending import outcomes_of
from finalizer.runtime.private import onednn_is_on
from finalizer.runtime.session import SessionModel
from finalizer.serving.client import Client
from finalizer.serving.embedded.worker import SettingUnavailableError
from finalizer.serving.servers import Server
from finalizer.storage.saved_model import SavedModel

IN_A_SESSION = "a session"
_MIN_CALLS, _SECOND_SETTING_BYTES = 3, 16 << 20  # For each signature.
_NARROW_MISS = 10  # In tolerances.
_SETTINGS = {True: "on", False: "off"}


def _fails_narrowly(reports: list[SignatureReport]) -> bool:
    wrong = [output for each in reports for output in each.outputs if output.status == "mismatch"]
    return bool(wrong) and all(o.passing_tolerance <= _NARROW_MISS * o.tolerance for o in wrong)


class Replay:
    def __init__(self, job: Job, has_changed: bool) -> None:
        self._job, self._recording, self._has_changed = job, job.recording, has_changed
        self._probes = probes = job.recording.probes
        model = None if job.report.reference is None else job.model
        self._reruns = Reruns(job.reference, model, job.recording)
        self._servable = {name for name, probe in probes.items() if not probe.unservable}
        # Past a write that cannot be sent, a server's state is not the reference's.
        stops = {name for name in probes.keys() - self._servable if probes[name].writes_state}
        in_step = itertools.takewhile(lambda call: call.signature not in stops, job.recording.calls)
        self._sendable = [call for call in in_step if call.signature in self._servable]

    def on(self, servers: list[Server]) -> None:
        report = self._job.report
        with self._reruns:
            if any(flag.kind == "python_op" and not flag.signature for flag in report.flags):
                servers = []  # None would load it.
                self._in_a_session()
            for server in servers:
                reports = self._with_each_setting(server)
                if _fails_narrowly(reports) and self._has_changed and self._learn_rounding(server):
                    reports = self._with_each_setting(server)
                report.signatures += reports
                report.runtimes.append(server.description)
        report.on_tf_serving = bool(servers) and all(each.is_tf_serving for each in servers)
        report.onednn = list(dict.fromkeys(s for each in report.signatures for s in each.onednn))

    def _with_each_setting(self, server: Server) -> list[SignatureReport]:
        reports = self._with_own_setting(server)
        if self._has_changed and all(each.status != "failed" for each in reports):
            return self._with_other_setting(server, reports)
        return reports

    def _learn_rounding(self, server: Server) -> bool:
        """Takes the reference's own difference between the settings for its rounding.

        That measures it where no input is a float. Returns whether it showed more than was known.
        """
        calls = [call for call in self._first_calls() if call.expected and not call.is_repeat]
        unanswered = [Outcome(call, None) for call in calls]
        others = self._against_served_reference(server, not onednn_is_on(), unanswered)
        widened = [
            note_rounding(self._probes[call.signature], call.inputs, call.expected, theirs)
            for call, other in zip(calls, others, strict=True)
            if call.expected and (theirs := other.call.expected)
        ]
        return any(widened)

    def _in_a_session(self) -> None:
        with self._session() as session:
            outcomes = outcomes_of(self._recording.calls, lambda _: session)
        for name in self._probes:
            judged = self._judge(name, outcomes, IN_A_SESSION, onednn_is_on())
            self._job.report.signatures.append(dataclasses.replace(judged, methods=[]))
        self._job.report.runtimes = [IN_A_SESSION]

    def _with_own_setting(self, server: Server) -> list[SignatureReport]:
        calls, servable, onednn = self._recording.calls, self._servable, onednn_is_on()
        with self._serving(server, self._job.model, onednn) as client:
            here = server.session  # It also runs what Predict cannot carry.
            outcomes = outcomes_of(
                calls if here else self._sendable,
                lambda call: here if here and call.signature not in servable else client,
            )
        if not here and any(call.signature not in servable for call in calls):
            needed = [
                call
                for call in calls
                if call.signature not in servable or self._probes[call.signature].writes_state
            ]
            with self._session() as session:
                in_session = outcomes_of(needed, lambda _: session)
                outcomes += [each for each in in_session if each.call.signature not in servable]
        reports = []
        for name, probe in self._probes.items():
            runtime = server.description if name in servable else IN_A_SESSION
            reports.append(report := self._judge(name, outcomes, runtime, onednn))
            if name not in servable:
                report.methods = []
                report.notes.append(f"Compared in a session, not on a server. {probe.unservable}")
        return reports

    def _with_other_setting(
        self, server: Server, first: list[SignatureReport]
    ) -> list[SignatureReport]:
        onednn, runtime = not onednn_is_on(), server.description
        names = {call.signature for call in self._sendable}
        if not names:
            return first
        try:
            with self._serving(server, self._job.model, onednn) as client:
                outcomes = outcomes_of(self._first_calls(), lambda _: client)
        except SettingUnavailableError as error:
            for report in first:
                report.notes.append(f"Not checked with oneDNN {_SETTINGS[onednn]}. {error}")
            return first
        second = {name: self._judge(name, outcomes, runtime, onednn) for name in names}
        if failed := [name for name in names if second[name].status == "failed"]:
            again = self._against_served_reference(server, onednn, outcomes)
            for name in failed:
                second[name] = self._judge(name, again, runtime, onednn)
                if second[name].status != "failed":
                    second[name].notes.append(
                        "The reference itself answers differently with oneDNN on and off. "
                        "The model matches it with each setting."
                    )
                elif self._neither_runs(name, outcomes, server, onednn):
                    names.remove(name)
                    next(each for each in first if each.name == name).notes.append(
                        f"Like the reference, it does not run with oneDNN {_SETTINGS[onednn]}."
                    )
        return [joined(each, second[each.name]) if each.name in names else each for each in first]

    def _neither_runs(self, name: str, sent: list[Outcome], server: Server, onednn: bool) -> bool:
        """As with channels first, for which only oneDNN has kernels on a CPU."""
        known, place = self._recording.served_answers, (server.description, onednn)
        own = (each for each in sent if each.call.signature == name)
        return all(each.answer is None and known[place, each.call.key] is None for each in own)

    def _first_calls(self) -> list[Call]:
        """A setting changes kernels, not weights, so it needs no sweep of every table's rows."""
        if any(probe.writes_state for probe in self._probes.values()):
            return self._sendable
        calls = []
        sizes: dict[str, list[int]] = defaultdict(list)
        for call in self._sendable:
            sent = sizes[call.signature]
            has_room = len(sent) < _MIN_CALLS
            if not call.is_repeat and (has_room or sum(sent) <= _SECOND_SETTING_BYTES):
                sides = (call.inputs, call.expected or {})
                sent.append(sum(value.nbytes for side in sides for value in side.values()))
            if call.is_repeat or has_room or sum(sent) <= _SECOND_SETTING_BYTES:
                calls.append(call)
        return calls

    def _against_served_reference(
        self, server: Server, onednn: bool, outcomes: list[Outcome]
    ) -> list[Outcome]:
        """The same outcomes, expecting what the reference answers there, if it loads there."""
        known, place = self._recording.served_answers, (server.description, onednn)
        if missing := [each.call for each in outcomes if (place, each.call.key) not in known]:
            served = [Outcome(call, call.expected) for call in missing]
            with (
                contextlib.suppress(CheckError),
                self._serving(server, self._job.reference, onednn) as client,
            ):
                served = outcomes_of(missing, lambda _: client)
            known |= {(place, each.call.key): each.answer for each in served}
        # A refusal of some requests there must not excuse the model's.
        calls = (
            dataclasses.replace(o.call, expected=known[place, o.call.key] or o.call.expected)
            for o in outcomes
        )
        return [dataclasses.replace(o, call=call) for o, call in zip(outcomes, calls, strict=True)]

    def _judge(
        self, name: str, outcomes: list[Outcome], runtime: str, onednn: bool
    ) -> SignatureReport:
        report = judge(self._probes[name], outcomes, runtime, self._job.tolerances, self._reruns)
        report.onednn = [_SETTINGS[onednn]] if report.requests else []
        return report

    def _serving(
        self, server: Server, model: SavedModel, onednn: bool
    ) -> AbstractContextManager[Client]:
        tags = list(model.meta_graph.meta_info_def.tags)
        return server.serve(model.folder, tags, xla=self._job.needs_xla, onednn=onednn)

    def _session(self) -> SessionModel:
        try:
            return fresh_session(self._job.model)
        except InputError as error:
            raise CheckError(str(error), blames_model=True) from error
