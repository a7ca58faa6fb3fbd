"""Replays a recording on a server that other people use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from finalizer.check.answers import AnswerStore
from finalizer.check.compare.arrays import Scale
from finalizer.check.compare.verdict import Outcome, judge
from finalizer.check.reference.recording import Recording
from finalizer.check.reference.reruns import Reruns
from finalizer.check.report import SignatureReport
from finalizer.check.sending import outcome_of, tracked
from finalizer.check.tolerances import default_tolerance
from finalizer.serving.client import Client
from finalizer.serving.rest.routes import is_rest
from finalizer.serving.rest.tensors import NotCarriedError, visible_shape
from finalizer.storage.saved_model import SavedModel


def replay_on_running(
    client: Client,
    runtime: str,
    reference: SavedModel,
    recording: Recording,
    tolerances: Mapping[str, float],
) -> list[SignatureReport]:
    """Sends nothing that writes state, and no NaN."""
    reads_state = "It reads state that other requests write, so its answers cannot be predicted."
    skipped = dict.fromkeys(_state_readers(recording), reads_state)
    for name, probe in recording.probes.items():
        if probe.writes_state:
            skipped[name] = "It writes state, so it is not sent to a running server."
        elif probe.unservable:
            skipped[name] = probe.unservable
    calls = [call for call in recording.calls if call.signature not in skipped]
    outcomes, store, reports = [], AnswerStore(), []
    notes: dict[str, list[str]] = {name: [] for name in recording.probes}
    for call in tracked(calls):
        try:
            outcome = outcome_of(call, client, store)
        except NotCarriedError as error:
            skipped[call.signature] = str(error)
        else:
            over_rest = is_rest(client.address)
            outcomes.append(_reshaped(outcome, notes[call.signature]) if over_rest else outcome)
    with Reruns(reference, None, recording) as reruns:
        for name, probe in recording.probes.items():
            reports.append(report := judge(probe, outcomes, runtime, tolerances, reruns))
            report.notes += dict.fromkeys(notes[name])
            # The requests that were sent can fail a signature, but cannot speak for the others.
            if name in skipped and report.status != "failed":
                report.status, report.reason = "not verified", skipped[name]
    return reports


def _reshaped(outcome: Outcome, notes: list[str]) -> Outcome:
    """JSON hides the sizes after an empty axis. They take the reference's, with a note."""
    expected, answer = outcome.call.expected, outcome.answer
    if expected is None or answer is None:
        return outcome
    mended = {}
    for key in expected.keys() & answer.keys():
        shape = expected[key].shape
        if shape != visible_shape(shape) == visible_shape(answer[key].shape):
            mended[key] = answer[key].reshape(shape)
            notes.append(f"Where {key!r} was empty, REST did not show its later dimensions.")
    return dataclasses.replace(outcome, answer={**answer, **mended}) if mended else outcome


def _state_readers(recording: Recording) -> Iterable[str]:
    """The signatures whose answer to one request changed as the writers ran."""
    for call in recording.calls:
        probe = recording.probes[call.signature]
        if call.inputs is not probe.requests[0] or probe.writes_state:
            continue
        for key in probe.answers[0].keys() - probe.random:
            first = probe.answers[0][key]
            allowed = default_tolerance(probe.signature.outputs[key].dtype)
            if (
                not call.expected
                or Scale([first]).difference(first, call.expected[key]).relative > allowed
            ):
                yield probe.name
