"""Times one staged model against another, on the user's requests."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from finalizer.base.timing import Ratio, interleaved
from finalizer.runtime.session import Arrays, SessionModel
from finalizer.storage.saved_model import Tags, open_saved_model

_SECONDS, _MOST_REQUESTS = 2.0, 8


def speedup_of(
    folder: str, over: str, requests: Mapping[str, Sequence[Arrays]], tags: Tags
) -> Ratio:
    """In sessions, on an even sample of the requests. Above 1, `folder` is the faster."""
    calls = [(name, request) for name, each in requests.items() for request in each]
    sample = calls[:: math.ceil(len(calls) / _MOST_REQUESTS)]

    def run(session: SessionModel) -> None:
        for name, request in sample:
            session.run(name, request)

    with open_saved_model(folder, tags).load() as new, open_saved_model(over, tags).load() as old:
        runs = {"new": functools.partial(run, new), "old": functools.partial(run, old)}
        timings = interleaved(runs, _SECONDS, description="Timing")
    return timings.speedup("new", over="old").across_loads()
