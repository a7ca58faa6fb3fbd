"""Sends unusual requests to a changed model and to its reference, each in a process of its own.

Either may crash on one. Where the reference's answer depends on oneDNN or on Grappler, any of its
answers is right, so each of those is asked for only while some difference is left.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence

from finalizer.base.errors import CheckError
from finalizer.base.units import shapes_text
from finalizer.check.job import Job
from finalizer.check.reference.probing import SignatureProbe
from finalizer.check.reference.variation import nudged
from finalizer.check.report import Flag
from finalizer.check.unusual.judging import Expected, Refusal, Reply, difference, has_same_form
from finalizer.check.unusual.requests import (
    Unusual,
    guard_requests,
    ordinary_request,
    unusual_requests,
)
from finalizer.check.unusual.sending import Serving
from finalizer.inputs.guard_requests import RequestChanges
from finalizer.runtime.meta_graph import is_finalized
from finalizer.runtime.private import onednn_is_on
from finalizer.serving.embedded.worker import SettingUnavailableError
from finalizer.serving.servers import EmbeddedServer, Server
from finalizer.storage.saved_model import SavedModel


class UnusualTrial:
    """For any number of models against one reference, whose replies it keeps."""

    def __init__(self, probes: Mapping[str, SignatureProbe]) -> None:
        self._probes = probes
        self._known: dict[Hashable, dict[Unusual, Reply]] = {}
        self._requests = {
            name: list(unusual_requests(probe.signature, ordinary_request(probe)))
            for name, probe in probes.items()
            if probe.requests and not (probe.writes_state or probe.unservable)
        }
        self._for_guards: dict[str, list[Unusual]] = {name: [] for name in self._requests}
        self._nudged = functools.cache(_nudged)

    def run(self, job: Job, server: Server, changes: Mapping[str, list[RequestChanges]]) -> None:
        """A finalized model must answer these as its source does. Any other gets a warning.

        `changes` are the requests that the model's guards add to each signature.
        """
        reports = {
            each.name: each
            for each in job.report.signatures
            if (each.runtime, each.status) == (server.description, "verified")
            and each.name in self._requests
            and not job.recording.probes[each.name].twin_of
        }
        requests = {name: self._requests_with(name, changes.get(name, ())) for name in reports}
        faults: dict[str, str] = {}  # The first of each signature.
        for onednn in (onednn_is_on(), not onednn_is_on()):
            setting = "on" if onednn else "off"
            names = [n for n, each in reports.items() if setting in each.onednn and n not in faults]
            sent = [each for name in names for each in requests[name]]
            try:
                actual = Serving(server, job.needs_xla).replies(job.model, sent, onednn, True)
            except SettingUnavailableError:  # A custom op that only this process has.
                continue
            for request, text in self._differences(job, server, actual, onednn).items():
                reports[request.signature].unusual_requests += onednn == onednn_is_on()
                what = f"a request with {request.kind} ({shapes_text(request.inputs)})"
                if text:
                    faults.setdefault(request.signature, f"With oneDNN {setting}, {what} {text}.")
        for name, fault in faults.items():
            if is_finalized(job.model.meta_graph):
                reports[name].fail(fault)
            else:
                job.report.flags.append(Flag("unusual_request", name, fault, is_fatal=False))

    def _requests_with(self, name: str, changes: Sequence[RequestChanges]) -> list[Unusual]:
        """A request is made once, so that it is sent once and the reference's reply is kept."""
        requests, made = list(self._requests[name]), self._for_guards[name]
        for change in dict.fromkeys(changes):
            for new in guard_requests(self._probes[name], change):
                if not any(map(new.is_like, requests + made)):
                    made.append(new)
                requests.append(next(filter(new.is_like, requests + made)))
        return list(dict.fromkeys(requests))

    def _server_for(
        self, reference: SavedModel, server: Server, actual: Mapping[Unusual, Reply]
    ) -> Server:
        """A rewrite may have removed the op that keeps the reference from running on this one."""
        known = self._replies(server, reference, list(actual), onednn_is_on(), True)
        firsts = {self._requests[each.signature][0] for each in actual}
        runs = all(_answers(known, each) for each in firsts if _answers(actual, each))
        return server if runs else EmbeddedServer()

    def _replies(
        self, server: Server, reference: SavedModel, requests: list[Unusual], *variant: bool
    ) -> dict[Unusual, Reply]:
        known = self._known.setdefault((server.description, *variant), {})
        missing = [each for each in dict.fromkeys(requests) if each not in known]
        with contextlib.suppress(CheckError):  # It does not load in that way.
            known |= Serving(server, xla=True).replies(reference, missing, *variant)
        return known

    def _differences(
        self, job: Job, server: Server, actual: Mapping[Unusual, Reply], onednn: bool
    ) -> dict[Unusual, str]:
        """For each request that was compared, how its answer differs, if it does."""
        server = self._server_for(job.reference, server, actual)
        replies = functools.partial(self._replies, server, job.reference)

        def judged(request: Unusual, expected: Expected, reply: Reply) -> str | None:
            probe = self._probes[request.signature]
            return difference(request, expected, reply, probe, job.tolerances)

        left, own = dict.fromkeys(actual, ""), onednn_is_on()
        seen: dict[Unusual, list[Reply]] = {each: [] for each in actual}
        # This process's setting is needed in any case, so to begin with it spares a load.
        variants = [(on, grappler) for grappler in (True, False) for on in (own, not own)]
        for variant in variants:
            firsts = {each: self._requests[each.signature][0] for each in left}
            known = replies([*firsts.values(), *left], *variant)
            for request in [each for each in left if each in known]:
                if _answers(actual, firsts[request]) and not _answers(known, firsts[request]):
                    continue  # It does not run at all in this way.
                seen[request].append(known[request])
                expected = Expected(known[request], None, known.get(firsts[request]))
                text = judged(request, expected, actual[request])
                if text and variant == variants[1]:
                    moved = replies(list(map(self._nudged, left)), *variant)
                    expected = expected._replace(nudged=moved.get(self._nudged(request)))
                    text = judged(request, expected, actual[request])
                if text is None:
                    del left[request]
                elif variant == (onednn, True) or not left[request]:
                    left[request] = text
        for request in list(left):
            # For an image smaller than its window, oneDNN answers with memory that nothing wrote.
            if request.is_cropped and any(
                has_same_form(each, actual[request]) and judged(request, Expected(other), each)
                for each, other in itertools.permutations(seen[request], 2)
            ):
                del left[request]
            elif _depends_on_kernels(request, actual[request]):
                first = self._requests[request.signature][0]
                if not _answers(replies([first], onednn, True), first):
                    del left[request]  # The reference needs the other setting's kernels.
        return {each: left.get(each, "") for each in actual if seen[each]}


def _answers(replies: Mapping[Unusual, Reply], request: Unusual) -> bool:
    return request in replies and not isinstance(replies[request], Refusal)


def _depends_on_kernels(request: Unusual, reply: Reply) -> bool:
    """oneDNN has ways of its own with NaN, and with images that are empty or tiny."""
    is_empty = any(not each.size for each in request.inputs.values())
    is_crash = isinstance(reply, Refusal) and reply.is_crash
    return (is_empty or request.is_cropped or not request.is_finite) and not is_crash


def _nudged(request: Unusual) -> Unusual:
    return dataclasses.replace(request, inputs={k: nudged(v) for k, v in request.inputs.items()})
