"""What a user can ask of a benchmark, and the bounds on the load that it makes."""

from __future__ import annotations

import math

from finalizer.base.arguments import above_zero, whole_number
from finalizer.base.errors import InputError
from finalizer.base.options import Options, option

MAX_CLIENTS = 256
LOAD_ROUNDS = 10
_MAX_SECONDS, _MAX_REQUESTS, _MAX_BATCH = 3600, 10_000_000, 1_000_000


class BenchOptions(Options):
    signature: str | None = option(
        "The signature to call. By default serving_default, or the only one.",
        default=None,
        metavar="NAME",
    )
    batch_size: int | None = option(
        "Truncate or repeat each request's rows to this batch size.",
        default=None,
        accepts=whole_number(1, _MAX_BATCH),
        metavar="N",
    )
    clients: int | None = option(
        "Also measure under the load of this many concurrent clients.",
        default=None,
        accepts=whole_number(1, MAX_CLIENTS),
        metavar="N",
    )
    seconds: float = option(
        "How many seconds each measurement of each model lasts.",
        default=5.0,
        accepts=above_zero(_MAX_SECONDS),
    )
    max_requests: int = option(
        "End each measurement of each model after this many requests.", default=100_000, metavar="N"
    )
    profile: bool = option(
        "Also measure where the time goes, by layer and by op, in a session.", default=False
    )
    sweep: bool = option(
        "Also search for TF Serving's best thread counts and batching. Needs `max_p99_ms`.",
        default=False,
    )
    max_p99_ms: float | None = option(
        "The 99th-percentile latency, in milliseconds, that `sweep` must stay under.",
        default=None,
        accepts=above_zero(),
        flag="--max-p99",
        metavar="MS",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        enough = whole_number(LOAD_ROUNDS * max(self.clients or 0, 2), _MAX_REQUESTS)
        self.OPTIONS["max_requests"].require(enough, self.max_requests)
        if self.sweep and self.max_p99_ms in (None, math.inf):
            raise InputError(
                "--sweep needs a latency limit in milliseconds, such as --max-p99 50 "
                "(max_p99_ms=50)."
            )
        if not self.sweep and self.max_p99_ms is not None:
            raise InputError("--max-p99 is the limit of a sweep. Add --sweep, or drop it.")
