"""Estimates a request's time from its arithmetic and the bytes that it reads.

The rates are those of a small CPU server. They are fixed, so that the same source gives the same
graph on any machine, and only their ratios decide anything.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from finalizer.graph import dimensions, ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.known import is_constant, slice_indices
from finalizer.graph.shapes import Shape, Shapes, item_bytes
from finalizer.rewrite.analysis.modules import AROUND_A_MODULE, modules_run_by, summaries_in
from finalizer.rewrite.analysis.weights_only import is_stored
from finalizer.runtime import effects

_FLOPS_PER_SECOND = 6e10
_BYTES_PER_SECOND = 2e10
_SECONDS_PER_OP = 2e-6
# What one more matmul costs before it does any work: threads to wake, and an allocation.
_SECONDS_PER_EXTRA_MATMUL = 2e-5
# What a server spends on a request besides running the graph.
_SECONDS_PER_REQUEST = 3e-4
_SHARE_PER_DOUBLING, _LARGEST_SHARE = 0.1, 0.5
_NEGLIGIBLE_BYTES = 1 << 20
# Without real requests: the batch sizes to price, and any other unknown size.
_BATCHES, _LENGTH = (1, 256), 32
SIZED_BY_VALUE = "sized by value"  # The tag of a node that sets much work by a request's numbers.


@dataclass(frozen=True)
class Work:
    ops: int = 0
    flops: int = 0
    bytes_read: int = 0

    def __add__(self, other: Work) -> Work:
        return Work(
            self.ops + other.ops, self.flops + other.flops, self.bytes_read + other.bytes_read
        )

    def __sub__(self, other: Work) -> Work:
        return self + Work(-other.ops, -other.flops, -other.bytes_read)

    @property
    def seconds(self) -> float:
        return (
            self.ops * _SECONDS_PER_OP
            + self.flops / _FLOPS_PER_SECOND
            + self.bytes_read / _BYTES_PER_SECOND
        )


@dataclass(frozen=True)
class Request:
    """A request to price. `given` has input shapes; other unknown first axes have `batch` rows."""

    shapes: Shapes
    batch: int
    given: Mapping[Tensor, Shape]

    def shape(self, tensor: Tensor) -> Shape:
        dims = self.shapes.dims(tensor) or ()
        return tuple(dimensions.evaluate(dim, self._size_of) for dim in dims)

    def _size_of(self, unknown: dimensions.Axis) -> int:
        if unknown.axis < len(shape := self.given.get(unknown.tensor, ())):
            return shape[unknown.axis]
        if (length := self._sliced_length(unknown)) is not None:
            return length
        return _LENGTH if unknown.axis else self.batch

    def _sliced_length(self, unknown: dimensions.Axis) -> int | None:
        """What a slice with constant bounds, such as `[-1:]`, leaves of an unknown size."""
        node = self.shapes.graph.nodes.get(unknown.tensor.node)
        if node is None or node.op != "StridedSlice" or not self.shapes.rank(node.inputs[0]):
            return None
        shape = self.shape(node.inputs[0])
        sizes, lengths = iter(shape), list[int | None]()
        for index in slice_indices(self.shapes, node, len(shape)) or ():
            size = 1 if index is None else next(sizes)
            if isinstance(index, slice):
                lengths.append(len(range(size)[index]) if is_constant(index) else None)
            elif index is None:
                lengths.append(1)
        return lengths[unknown.axis] if unknown.axis < len(lengths) else None

    def elements(self, tensor: Tensor) -> int:
        return math.prod(self.shape(tensor))

    def bytes(self, tensor: Tensor) -> int:
        return self.elements(tensor) * item_bytes(self.shapes.graph.dtype(tensor))

    def work(self, nodes: Iterable[Node]) -> Work:
        return sum((_work_of(node, self) for node in nodes), Work())


def requests_to_price(shapes: Shapes, given: Sequence[Mapping[str, Shape]]) -> list[Request]:
    """The smallest and the largest of the user's requests, or one row and a batch."""
    if not given:
        return [Request(shapes, batch, {}) for batch in _BATCHES]
    return [
        Request(
            shapes,
            max((shape[0] for shape in request.values() if shape), default=1),
            {Tensor.parse(name): shape for name, shape in request.items()},
        )
        for request in given
    ]


def is_priced(graph: Graph, node: Node) -> bool:
    """False for a loop, a branch, a call or a custom op, whose work its shapes do not show."""
    inside = {each.op for each in graph.nodes_inside(node)}
    is_opaque = node.op in ops.LOOPS | effects.PYTHON_OPS | {"NextIteration"}
    if is_opaque or SIZED_BY_VALUE in node.tags or inside - AROUND_A_MODULE - {"Assert"}:
        return False
    is_known = ops.is_stock(node.op) or node.op in graph.functions or node.op == ops.MODULE
    priced = [each for each in summaries_in(graph, node) if not each.has_loop]
    return is_known and len(priced) == len(modules_run_by(graph, node))


def _work_of(node: Node, request: Request) -> Work:
    if is_stored(node) or node.op in ops.PLACEHOLDERS or node.op == "NoOp":
        return Work()
    if modules := summaries_in(request.shapes.graph, node):
        rows = (Work(*(request.batch * count for count in each.per_row)) for each in modules)
        return sum((*rows, *(Work(*each.once) for each in modules)), Work(ops=1))
    if not request.shapes.graph.dtypes(node):
        return Work(ops=1)
    record = ops.of(node.op)
    return Work(1, record.flops(request, node), record.bytes_read(request, node))


def product_work(rows: int, columns: int, item_bytes: int) -> Work:
    """One row of a request times a stored rows x columns matrix."""
    return Work(1, 2 * rows * columns, rows * columns * item_bytes)


def merging_pays(separate: Work, merged: Work) -> bool:
    """True at every batch size: the merged matmul does no more arithmetic and reads no more."""
    return merged.flops <= separate.flops and merged.bytes_read <= separate.bytes_read


def splitting_pays(separate: Work, merged: Work) -> bool:
    """With a margin, so that a near tie keeps the form that rounds as the source does."""
    return 1.25 * separate.seconds + _SECONDS_PER_EXTRA_MATMUL < merged.seconds


def is_near(one: Work, other: Work) -> bool:
    """Whether a measurement may well put the two the other way round."""
    return max(one.seconds, other.seconds) <= 2 * min(one.seconds, other.seconds)


def share_of_request(saved: Work, whole: Work) -> float:
    return saved.seconds / (whole.seconds + _SECONDS_PER_REQUEST)


def share_needed(added_bytes: int, weight_bytes: int) -> float:
    """How much of a request's time must go, to pay for storing more.

    It is a tenth for each doubling of the weights, a tenth too for any growth above a tenth, and
    less in proportion below that.
    """
    if added_bytes <= 0:
        return 0
    doublings = math.log2(1 + added_bytes / max(weight_bytes, _NEGLIGIBLE_BYTES))
    proportion = min(1, added_bytes / max(weight_bytes / 10, _NEGLIGIBLE_BYTES))
    return min(_LARGEST_SHARE, _SHARE_PER_DOUBLING * max(1, doublings) * proportion)
