"""Where a request's time goes, by layer and by op, from traces in a session."""

from __future__ import annotations

import collections
import re
import statistics
import time
from collections.abc import Sequence
from typing import Any

from finalizer.base.progress import track
from finalizer.graph.ops import BRANCHES, LOOPS
from finalizer.measure.speed.report import Profile
from finalizer.measure.speed.workload import Workload
from finalizer.runtime.meta_graph import CALL_OPS
from finalizer.storage.saved_model import SavedModel

_MIN_TRACES, _MAX_TRACES = 3, 25
# Their time is that of the nodes inside them, which are traced too.
_CONTAINERS = CALL_OPS | LOOPS | BRANCHES
_CALL_SCOPE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Func|body|then|else|_\d+")
_OP_SCOPE = re.compile(r"(Tensordot|Gelu|moments|batchnorm|einsum|embedding_lookup)(_\d+)?")


def profile_of(model: SavedModel, workload: Workload, seconds: float) -> Profile:
    name, requests = workload.signature.name, workload.requests
    traces: list[list[tuple[str, str, float]]] = []
    with model.load() as session:
        session.profile(name, requests[0])  # A first run optimises the graph.
        end = time.monotonic() + seconds
        for number in track(range(_MAX_TRACES), "Profiling"):
            if number < _MIN_TRACES or time.monotonic() < end:
                nodes = session.profile(name, requests[number % len(requests)])
                traces.append([node for node in nodes if node[1] not in _CONTAINERS])
    # Each node's own median, since an interruption hits another node in every trace.
    by_node = _median_ms(traces)
    layers: Any = collections.Counter()
    ops: Any = collections.Counter()
    for (node, op), milliseconds in by_node.items():
        layers[layer_of(node)] += milliseconds
        ops[op] += milliseconds
    return Profile(sum(by_node.values()), dict(layers.most_common()), dict(ops.most_common()))


def layer_of(node: str) -> str:
    """A node's name scope, in which the numbers of repeated blocks become `*`."""
    *scopes, leaf = node.split("/")
    scopes = [scope for scope in scopes if not _CALL_SCOPE.fullmatch(scope)]
    while len(scopes) > 1 and any(map(_OP_SCOPE.fullmatch, scopes[1:])):
        scopes.pop()
    if not scopes:
        return leaf
    return "/".join([*(re.sub(r"(?<=[_.])\d+", "*", scope) for scope in scopes[:-1]), scopes[-1]])


def _median_ms(traces: Sequence[Sequence[tuple[str, str, float]]]) -> dict[tuple[str, str], float]:
    """A node in a loop runs many times in one trace, and one in a branch may not run at all."""
    totals: dict[tuple[str, str], list[float]] = collections.defaultdict(lambda: [0] * len(traces))
    for number, nodes in enumerate(traces):
        for name, op, seconds in nodes:
            totals[name, op][number] += 1000 * max(seconds, 0)
    return {node: statistics.median(times) for node, times in totals.items()}
