"""The model in memory that a temporary SavedModel was exported from.

The export tells the check which requests to send, and the original gives the right answers. So a
fault of the export itself, such as Python state that tracing froze, fails the check.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Protocol

from finalizer.base.errors import CheckError, RequestError
from finalizer.check.answers import Answer
from finalizer.check.reference.probing import SignatureProbe
from finalizer.runtime.session import Arrays


class Original(Protocol):
    def reset(self) -> None:
        """Returns to the state that it was exported in."""

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        """Raises RequestError if it refuses the request."""


_by_folder: ContextVar[Mapping[str, Original]] = ContextVar(
    "originals", default=MappingProxyType({})
)


@contextlib.contextmanager
def answering_for(folder: str, original: Original) -> Iterator[None]:
    token = _by_folder.set({**_by_folder.get(), folder: original})
    try:
        yield
    finally:
        _by_folder.reset(token)


def original_of(folder: str) -> Original | None:
    return _by_folder.get().get(folder)


def ask_again(original: Original, probe: SignatureProbe, smallest: Arrays) -> None:
    """Replaces the export's answers. `smallest` is the request that was sampled."""
    ask = asking(original, [probe])
    probe.answers = [
        ask(probe.name, *each) for each in zip(probe.requests, probe.answers, strict=True)
    ]
    probe.samples = [ask(probe.name, smallest, each) for each in probe.samples]


def asking(
    original: Original, probes: Sequence[SignatureProbe]
) -> Callable[[str, Arrays, Answer], Answer]:
    """From a signature, a request and the export's answer, to the original's answer."""
    original.reset()
    by_name = {probe.name: probe for probe in probes}

    def ask(name: str, request: Arrays, exported: Answer) -> Answer:
        probe = by_name[name]
        try:
            return probe.store.keep(original.run(name, request))
        except RequestError as error:
            # Keras validates some values only outside a graph, and generated ones may be odd.
            if any(request is each for each in probe.requests[: probe.given or 1]):
                raise CheckError(
                    f"The Keras model fails on a request that its export answers: {error} "
                    "Give requests that it accepts with --inputs FILE (inputs=)."
                ) from error
            note = "The Keras model refuses some generated requests, which its export answered."
            probe.notes = list(dict.fromkeys([*probe.notes, note]))
            return exported

    return ask
