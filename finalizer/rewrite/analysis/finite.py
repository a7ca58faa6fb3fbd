"""Which tensors a request must show to be finite, for a later one to be finite too.

Weights count as finite. So does a sum or a matmul of values whose squares do not overflow.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from finalizer.base.walk import post_order
from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import Site
from finalizer.graph.patterns import match, op
from finalizer.rewrite import guards
from finalizer.rewrite.tags import STAYS_FINITE
from finalizer.rewrite.workspace import Workspace

_MOVED_AS_BITS = op("Bitcast", op("Transpose", op("Bitcast", "x"), ...))
_MOST_DOUBTS = 16  # Beyond this, one test of the result is cheaper.


class Finiteness:
    """For one run of one pass, whose tests it shares."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._graph = workspace, workspace.graph
        self._doubts: dict[Tensor, frozenset[Tensor]] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self._tests: dict[frozenset[Tensor], Tensor] = {}

    def doubts(self, tensor: Tensor) -> frozenset[Tensor]:
        """Empty if the tensor is finite in every request."""
        for each in post_order([tensor], lambda t: self._sources(t) or (), self._doubts):
            sources = self._sources(each)
            found = frozenset[Tensor]().union(*(self._doubts[t] for t in sources or ()))
            is_doubted = sources is None or len(found) > _MOST_DOUBTS
            self._doubts[each] = frozenset({each}) if is_doubted else found
        return self._doubts[tensor]

    def test(self, build: Builder, doubts: frozenset[Tensor]) -> Tensor:
        if doubts not in self._tests:
            for each in sorted(doubts - self._sums.keys()):
                self._sums[each] = build.cast(build.op("L2Loss", [each], "squares"), tf.float32)
            first, *others = sums = [self._sums[each] for each in sorted(doubts)]
            total = build.op("AddN", sums, "squares") if others else first
            self._tests[doubts] = build.op("IsFinite", [total], "is_finite")
        return self._tests[doubts]

    def _sources(self, tensor: Tensor) -> list[Tensor] | None:
        """None if it may be NaN or infinite though they are not."""
        graph, node = self._graph, self._graph[tensor]
        if not graph.dtype(tensor).is_floating or self._workspace.is_fixed(tensor):
            return []
        if node.name in graph.fed or any(map(self._is_infinite_literal, node.inputs)):
            return None
        if moved := match(graph, _MOVED_AS_BITS, tensor):
            return [moved["x"]] if graph.dtype(moved["x"]) == graph.dtype(tensor) else None
        return list(node.inputs) if self._keeps_finite(node) else None

    def _keeps_finite(self, node: Node) -> bool:
        if node.op == "RealDiv":
            return self._workspace.is_fixed(node.inputs[1])
        is_marked = node.role in (STAYS_FINITE, guards.OPAQUE)
        return is_marked or ops.of(node.op).keeps_finite(Site(self._workspace.shapes, node))

    def _is_infinite_literal(self, tensor: Tensor) -> bool:
        """Such as the -inf of a mask."""
        if not self._graph.dtype(tensor).is_floating or self._workspace.shapes.rank(tensor) != 0:
            return False
        value = self._graph.constant_value(tensor)
        return value is not None and not np.isfinite(value)
