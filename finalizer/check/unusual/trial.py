"""Sends unusual requests to a changed model and to its reference, each in a process of its own.

Either may crash on one. Where the reference's answer depends on oneDNN or on Grappler, any of its
answers is right, so each of those is asked for only while some difference is left.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from finalizer.base.errors import CheckError
from finalizer.base.units import shapes_text
from finalizer.check.reference.probing import SignatureProbe, batch_size
from finalizer.check.reference.variation import nudged, request_size
from finalizer.check.unusual.judging import Expected, Refusal, Reply, difference, has_same_form
from finalizer.check.unusual.requests import Unusual, unusual_requests
from finalizer.check.unusual.sending import Serving
from finalizer.runtime.private import onednn_is_on
from finalizer.runtime.session import Arrays
from finalizer.serving.embedded.worker import SettingUnavailableError
from finalizer.serving.servers import EmbeddedServer, Server
from finalizer.storage.saved_model import SavedModel


class UnusualTrial:
    """For any number of models against one reference, whose replies it keeps."""

    def __init__(self, probes: Mapping[str, SignatureProbe]) -> None:
        self._probes = probes
        self.sent = Counter[str]()  # To each signature of the last model, and compared.
        self._known: dict[Hashable, dict[Unusual, Reply]] = {}
        self._requests = {
            name: list(unusual_requests(probe.signature, _ordinary(probe)))
            for name, probe in probes.items()
            if probe.requests and not (probe.writes_state or probe.unservable)
        }
        self._nudged = {
            each: dataclasses.replace(each, inputs={k: nudged(v) for k, v in each.inputs.items()})
            for requests in self._requests.values()
            for each in requests
        }

    def faults(
        self,
        serving: Serving,
        model: SavedModel,
        reference: SavedModel,
        settings: Mapping[str, Sequence[str]],
        tolerances: Mapping[str, float],
    ) -> dict[str, str]:
        """The first of each signature in `settings`, which lists oneDNN's: "on", "off"."""
        found: dict[str, str] = {}
        self.sent.clear()
        for onednn in (onednn_is_on(), not onednn_is_on()):
            setting = "on" if onednn else "off"
            names = [n for n, each in settings.items() if setting in each and n not in found]
            requests = [each for name in names for each in self._requests.get(name, ())]
            try:
                actual = serving.replies(model, requests, onednn, grappler=True)
            except SettingUnavailableError:  # A custom op that only this process has.
                continue
            server = self._server_for(reference, serving.server, actual)
            for request, text in self._differences(server, reference, actual, onednn, tolerances):
                shapes = shapes_text(request.inputs)
                message = f"With oneDNN {setting}, a request with {request.kind} ({shapes}) {text}."
                found.setdefault(request.signature, message)
        return found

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
        self,
        server: Server,
        reference: SavedModel,
        actual: Mapping[Unusual, Reply],
        onednn: bool,
        tolerances: Mapping[str, float],
    ) -> Iterator[tuple[Unusual, str]]:
        replies = functools.partial(self._replies, server, reference)

        def judged(request: Unusual, expected: Expected, reply: Reply) -> str | None:
            return difference(request, expected, reply, self._probes[request.signature], tolerances)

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
                    moved = replies([self._nudged[each] for each in left], *variant)
                    expected = dataclasses.replace(
                        expected, nudged=moved.get(self._nudged[request])
                    )
                    text = judged(request, expected, actual[request])
                if text is None:
                    del left[request]
                elif variant == (onednn, True) or not left[request]:
                    left[request] = text
        self.sent.update(each.signature for each in actual if seen[each] and onednn == own)
        for request, text in left.items():
            # For an image smaller than its window, oneDNN answers with memory that nothing wrote.
            is_garbage = request.is_cropped and any(
                has_same_form(each, actual[request]) and judged(request, Expected(other), each)
                for each, other in itertools.permutations(seen[request], 2)
            )
            if text and not is_garbage:
                yield request, text


def _answers(replies: Mapping[Unusual, Reply], request: Unusual) -> bool:
    return request in replies and not isinstance(replies[request], Refusal)


def _ordinary(probe: SignatureProbe) -> Arrays:
    """The smallest with several rows, cut to two, or else the smallest."""
    usual = [each for each in probe.requests if id(each) not in probe.other_ranges]
    request = min(usual, key=lambda each: (batch_size(each) == 1, request_size(each)))
    is_free = all(not (port.shape or [None])[0] for port in probe.signature.inputs.values())
    return {k: v[:2] for k, v in request.items()} if batch_size(request) and is_free else request
