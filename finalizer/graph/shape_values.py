"""The values of small integer tensors that are computed from constants and shapes."""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.ir import Node
from finalizer.graph.ops.known import Dims, Known, Site, answer, integers_in, slice_indices

__all__ = ["Dims", "integers_in", "sizes_in", "slice_indices"]


def sizes_in(known: Known, node: Node, output: int) -> Dims:
    """The elements of an output of rank 0 or 1, if it is shape arithmetic."""
    return answer(ops.of(node.op).sizes, Site(known, node, output))
