"""How much of the user's requests is padding or repeats, and what it gains to skip that."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from finalizer.base.timing import Ratio, interleaved
from finalizer.check.guards.logs import read_log, with_log
from finalizer.inputs.guard_requests import LoweredGuard
from finalizer.runtime.session import Arrays, SessionModel, without_grappler
from finalizer.storage.saved_model import SavedModel

Calls = Sequence[tuple[str, Arrays]]
_MOST_COUNTED, _MOST_TIMED, _SECONDS = 16, 3, 1.0


@dataclass(frozen=True)
class Skipped:
    """`share` of the positions or rows that the rule looked at were not needed.

    `speedup` is over the same model with the rule's guards forced off, if that was timed.
    """

    rule: str
    share: float
    speedup: Ratio | None


def skipped_in(
    model: SavedModel,
    guards: Sequence[LoweredGuard],
    requests: Mapping[str, Sequence[Arrays]],
    *,
    timed: bool,
) -> list[Skipped]:
    """In sessions, on an even sample of the requests."""
    calls = [(name, request) for name, each in requests.items() for request in each]
    skipping = [guard for guard in guards if guard.needed_share]
    if not (calls and skipping):
        return []
    needed: dict[str, list[float]] = {}
    with with_log(model, skipping, (), shares=True).load(without_grappler()) as session:
        read_log(session, skipping)  # That of the warmup.
        for call in _sample(calls, _MOST_COUNTED):
            session.run(*call)
            for (guard, _), lines in read_log(session, skipping).items():
                needed.setdefault(guard.rule, []).extend(map(float, lines))
    found = []
    for rule, shares in needed.items():
        share, own = 1 - statistics.mean(shares), [each for each in guards if each.rule == rule]
        speedup = _speedup(model, own, _sample(calls, _MOST_TIMED)) if timed and share else None
        found.append(Skipped(rule, round(share, 4), speedup))
    return found


def _sample(calls: Calls, most: int) -> Calls:
    return calls[:: math.ceil(len(calls) / most)]


def _speedup(model: SavedModel, guards: Sequence[LoweredGuard], calls: Calls) -> Ratio:
    def run(session: SessionModel) -> None:
        for call in calls:
            session.run(*call)

    with model.load() as skipping, with_log(model, (), guards).load() as whole:
        runs = {"with": functools.partial(run, skipping), "without": functools.partial(run, whole)}
        for each in runs.values():
            each()
        timings = interleaved(runs, _SECONDS, warm=False, description="Timing what is skipped")
    return timings.speedup("with", over="without").across_loads()
