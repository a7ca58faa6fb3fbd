"""Times a checked model against its reference, interleaved, each in a session."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping

import tensorflow as tf

from finalizer.base.progress import log
from finalizer.base.timing import Timings, interleaved, seconds_of
from finalizer.base.units import shapes_text
from finalizer.check.reference.probing import SignatureProbe
from finalizer.check.reference.variation import request_size
from finalizer.check.report import SignatureReport
from finalizer.runtime.session import Arrays, SessionModel
from finalizer.storage.saved_model import SavedModel

_SECONDS, _SECONDS_FOR_ALL = 0.6, 2.0
_CALLS = 30  # With fewer, a slow model's interval is too wide to show a modest gain.
_QUICK_SECONDS = 0.025


def add_latencies(
    reports: Iterable[SignatureReport],
    probes: Mapping[str, SignatureProbe],
    reference: SavedModel,
    model: SavedModel,
) -> None:
    """Fills in the timing of each report. A signature that repeats another shares its timing."""
    log.info("Timing the source and the result")
    distinct = [probe for probe in probes.values() if probe.requests and not probe.twin_of]
    found, seconds = {}, _SECONDS_FOR_ALL / max(len(distinct), 1)
    with reference.load() as before, model.load() as after:
        for probe in distinct:
            with contextlib.suppress(tf.errors.OpError):  # As when its state runs out.
                found[probe.name] = _time(probe, {"reference": before, "model": after}, seconds)
    for report in reports:
        if timed := found.get(probes[report.name].twin_of or report.name):
            request, timings = timed
            typical = timings.typical()
            report.reference_ms = 1000 * typical["reference"]
            report.model_ms = 1000 * typical["model"]
            report.speedup = timings.speedup("model", over="reference").across_loads()
            report.timed_request = shapes_text(request)


def _time(
    probe: SignatureProbe, sessions: Mapping[str, SessionModel], max_seconds: float
) -> tuple[Arrays, Timings]:
    """On the user's request of median size, or on the smallest generated one."""
    given = sorted(probe.requests[: probe.given], key=request_size)
    request = given[len(given) // 2] if given else min(probe.requests, key=request_size)
    calls = {name: functools.partial(s.run, probe.name, request) for name, s in sessions.items()}
    for call in calls.values():
        call()  # A first run optimises the graph.
    took = seconds_of(calls["reference"])
    seconds = min(max(_SECONDS, _CALLS * took), max_seconds)
    return request, interleaved(calls, seconds, warm=took < _QUICK_SECONDS)
