"""Interleaved timing, so that drift in the machine's speed hits every variant alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

_BURST_SECONDS = 0.02


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float, *, warm: bool = True
) -> dict[str, float]:
    """The typical seconds of each call, from short bursts in shuffled rounds.

    Calls are compared within each round, since the machine's speed jumps between rounds.
    With `warm`, each burst drops its first call, which pays for what the last variant evicted.
    """
    rounds: list[dict[str, float]] = []
    order, shuffler, end = list(calls), random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(rounds) < 5:
        times = dict.fromkeys(calls, 0.0)  # In the caller's order, not the shuffled one.
        shuffler.shuffle(order)
        for name in order:
            if warm:
                calls[name]()
            burst = [seconds_of(calls[name])]
            while sum(burst) < _BURST_SECONDS:
                burst.append(seconds_of(calls[name]))
            times[name] = statistics.median(burst)
        rounds.append(times)
    return typical(rounds)


def typical(rounds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each name's median share of its round, times the median round."""
    paces = [statistics.geometric_mean(each.values()) for each in rounds]
    return {
        name: statistics.median(each[name] / pace for each, pace in zip(rounds, paces, strict=True))
        * statistics.median(paces)
        for name in rounds[0]
    }
