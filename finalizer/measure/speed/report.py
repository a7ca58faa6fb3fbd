"""What a benchmark measured."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from finalizer.base.reports import Report
from finalizer.base.timing import Ratio

DEFAULTS = "defaults"  # The setting that changes nothing.


@dataclass
class Latency:
    """The answered requests of one measurement, as their clients saw them."""

    clients: int
    requests: int
    per_second: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    failed: int = 0
    first_error: str = ""
    client_cores: float | None = None  # Under load: how many cores the clients kept busy.
    percentiles_ms: list[float] = field(default_factory=list, repr=False)  # From 0 to 100.


@dataclass
class Profile:
    """Milliseconds of one request in a session, added over threads. The largest come first."""

    total_ms: float
    layers: dict[str, float]
    ops: dict[str, float]


@dataclass
class ModelBench:
    """One model. What a server that was already running does not tell is None.

    `ready_seconds` runs from the server's start until the model is loaded and warmed up.
    `memory_bytes` is the whole server's resident memory after the measurements.
    """

    name: str
    first_request_ms: float
    latency: Latency
    under_load: Latency | None = None
    ready_seconds: float | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    profile: Profile | None = None


@dataclass
class Trial:
    """One setting of the server under one load. Without a `result`, `error` says why."""

    setting: str
    flags: list[str]
    batching_config: str
    result: Latency | None = None
    meets_limit: bool = False
    error: str = ""

    def rank(self) -> float:
        """Sorts those within the limit by throughput, and after them the others by latency."""
        if self.result is None:
            return math.inf
        return -self.result.per_second if self.meets_limit else self.result.p99_ms


@dataclass
class Sweep:
    """`best` and `default` were measured again, in turn. `gain` is the ratio of their throughputs.

    `best` is None if no setting met the limit. `folder` is where its files were written.
    """

    max_p99_ms: float
    trials: list[Trial] = field(default_factory=list)
    best: Trial | None = None
    default: Trial | None = None
    gain: Ratio | None = None
    folder: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class BenchReport(Report):
    """`inputs` is "given" or "generated". `request` gives the shapes of the first one.

    `speedup` is how many times as fast the model answers one client as the reference does, and
    `throughput_gain` how many times as many requests it answers under load.
    """

    server: str
    on_tf_serving: bool
    signature: str
    inputs: str
    request: str
    distinct_requests: int
    model: ModelBench
    reference: ModelBench | None = None
    speedup: Ratio | None = None
    throughput_gain: Ratio | None = None
    sweep: Sweep | None = None
    html: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def sides(self) -> dict[str, ModelBench]:
        """The reference, if there is one, and the model."""
        return ({"reference": self.reference} if self.reference else {}) | {"model": self.model}

    @property
    def latencies(self) -> dict[str, Latency]:
        return {side: each.latency for side, each in self.sides.items()}

    @property
    def latencies_under_load(self) -> dict[str, Latency]:
        return {side: each.under_load for side, each in self.sides.items() if each.under_load}
