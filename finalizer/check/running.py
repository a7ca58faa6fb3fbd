"""Replays a recording on a server that other people use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from finalizer.check.compare.arrays import Scale
from finalizer.check.compare.verdict import judge
from finalizer.check.reference.recording import Recording
from finalizer.check.reference.reruns import Reruns
from finalizer.check.report import SignatureReport
from finalizer.check.sending import outcomes_of
from finalizer.check.tolerances import default_tolerance
from finalizer.serving.client import Client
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
    outcomes, reports = outcomes_of(calls, lambda _: client), []
    with Reruns(reference, None, recording) as reruns:
        for name, probe in recording.probes.items():
            reports.append(report := judge(probe, outcomes, runtime, tolerances, reruns))
            report.reason = skipped.get(name, report.reason)
    return reports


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
