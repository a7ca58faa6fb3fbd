"""Whether TF Serving may batch a model's requests, and the config that makes it do so."""

from __future__ import annotations

import numpy as np

from finalizer.base.errors import RequestError
from finalizer.check.compare.arrays import is_inexact, widened
from finalizer.check.reference.probing import batch_size
from finalizer.measure.speed.workload import Workload, in_batches
from finalizer.runtime.session import Array
from finalizer.serving.client import Client

_JOINED_REQUESTS = 4
_ROUNDING = 1e-4  # A kernel may add in another order for another batch size.


def why_not_batched(client: Client, workload: Workload) -> str:
    """A batching server joins requests and cuts the answer up, without asking if that is right."""
    requests, name = workload.requests, workload.signature.name
    if not all(map(batch_size, requests)):
        return "the inputs have no common batch dimension"
    if len({str(sorted((k, v.shape[1:]) for k, v in each.items())) for each in requests}) > 1:
        return "the requests differ in more than their first dimension"
    parts = (requests if len(requests) > 1 else in_batches(requests, 1))[:_JOINED_REQUESTS]
    if all(np.array_equal(part[key], parts[0][key]) for part in parts for key in part):
        return "--inputs needs two different rows, to check that rows do not affect each other"
    joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    try:
        together = client.predict(joined, name)
        apart = [client.predict(part, name) for part in parts]
    except RequestError:
        return "the model refuses other batch sizes"
    ends = np.cumsum([batch_size(part) or 0 for part in parts])
    for key, value in together.items():
        if value.shape[:1] != (ends[-1],):
            return f"the output {key!r} does not have one row for each input row"
        if not all(map(_is_same, np.split(value, ends[:-1]), (each[key] for each in apart))):
            return f"the output {key!r} changes when requests are batched together"
    return ""


def batching_config(max_rows: int, wait_microseconds: int, threads: int, clients: int) -> str:
    return (
        "# The server refuses a request with more rows than max_batch_size.\n"
        f"max_batch_size {{ value: {max_rows} }}\n"
        f"batch_timeout_micros {{ value: {wait_microseconds} }}\n"
        f"num_batch_threads {{ value: {threads} }}\n"
        f"max_enqueued_batches {{ value: {2 * clients} }}\n"
    )


def _is_same(joined: Array, alone: Array) -> bool:
    if joined.shape != alone.shape or not is_inexact(alone):
        return np.array_equal(joined, alone)
    sizes = np.abs(widened(alone))
    typical = np.median(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else 0
    return np.allclose(widened(joined), widened(alone), _ROUNDING, _ROUNDING * typical, True)
