"""Recognises a tensor that only repeats the rows of a smaller one, in any of its spellings."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from finalizer.graph.dimensions import Dim, product, quotient
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.shapes import Shapes

MOVES = frozenset({"Tile", "BroadcastTo", "Reshape", "GatherV2"})


class Order(enum.Enum):
    """What becomes of the rows a, b. A single row always counts as TILED."""

    TILED = enum.auto()  # a b a b
    EACH = enum.auto()  # a a b b
    STRETCHED = enum.auto()  # a b, or a a if the request brings one row.
    PICKED = enum.auto()  # Those that `ids` name.


@dataclass(frozen=True)
class Repeat:
    """`base`, reshaped to `dims`, repeated along `axis`.

    `count` says how often, or to what size. Its value is the element `counted_by` of a vector.
    With PICKED, a count says that `ids` name the rows of an EACH repeat.
    """

    base: Tensor
    dims: tuple[Dim, ...]
    axis: int
    order: Order
    count: Dim | None = None
    counted_by: tuple[Tensor, int] | None = None
    ids: Tensor | None = None

    @property
    def rows(self) -> Dim:
        return self.dims[self.axis]

    @property
    def is_single(self) -> bool:
        return self.rows == 1 and self.order is Order.TILED

    @property
    def times(self) -> object:
        """Equal for two repeats that have the same count and ids in every request."""
        return self.counted_by if self.count is None else self.count, self.ids


def find_repeat(shapes: Shapes, tensor: Tensor) -> Repeat | None:
    node = shapes.graph[tensor]
    if node.op not in MOVES or node.name in shapes.graph.fed:
        return None
    inner = find_repeat(shapes, node.inputs[0]) if node.op in ("Reshape", "GatherV2") else None
    return (inner and repeat_continued(shapes, node, inner)) or repeat_begun(shapes, node)


def repeat_continued(shapes: Shapes, node: Node, inner: Repeat) -> Repeat | None:
    """The node's result as a repeat of the same base as its first input, which is `inner`."""
    before, after = shapes.dims(node.inputs[0]), shapes.dims(node.tensor)
    if before is None or after is None:
        return None
    if node.op == "Reshape":
        return _reshaped(inner, before, after)
    # `tf.repeat` with a count for each row repeats them all alike, and then picks.
    is_along_it = node.op == "GatherV2" and _picked_axis(shapes, node) == inner.axis
    if is_along_it and (inner.order is Order.EACH or inner.is_single):
        return replace(inner, order=Order.PICKED, ids=node.inputs[1])
    return None


def repeat_begun(shapes: Shapes, node: Node) -> Repeat | None:
    """The node's result as a repeat of its first input."""
    if node.op not in MOVES - {"Reshape"}:
        return None
    before, after = shapes.dims(node.inputs[0]), shapes.dims(node.tensor)
    if before is None or after is None:
        return None
    if node.op == "GatherV2":
        if (axis := _picked_axis(shapes, node)) is None:
            return None
        return Repeat(node.inputs[0], before, axis, Order.PICKED, ids=node.inputs[1])
    before = (1,) * (len(after) - len(before)) + before
    changed = [axis for axis, dim in enumerate(after) if dim != before[axis]]
    if len(changed) != 1:
        return None
    (axis,) = changed
    is_tiled = node.op == "Tile" or before[axis] == 1
    count = quotient(after[axis], before[axis]) if is_tiled else after[axis]
    order = Order.TILED if is_tiled else Order.STRETCHED
    return Repeat(node.inputs[0], before, axis, order, count, (node.inputs[1], axis))


def _reshaped(inner: Repeat, before: tuple[Dim, ...], after: tuple[Dim, ...]) -> Repeat | None:
    if before == after:
        return inner
    if inner.order not in (Order.TILED, Order.EACH) or product(before) != product(after):
        return None
    cut = inner.axis + (inner.order is Order.EACH)
    outside, inside = product(inner.dims[:cut]), product(inner.dims[cut:])
    for axis, dim in enumerate(after):
        if inner.count is None or (rows := quotient(dim, inner.count)) is None:
            continue
        dims = (*after[:axis], rows, *after[axis + 1 :])
        if product(after[:axis]) == outside:
            return replace(inner, dims=dims, axis=axis, order=Order.TILED)
        if product(after[axis + 1 :]) == inside:
            return replace(inner, dims=dims, axis=axis, order=Order.EACH)
    return None


def _picked_axis(shapes: Shapes, node: Node) -> int | None:
    axes, rank = integers_in(shapes, node.inputs[2]), shapes.rank(node.inputs[0])
    is_plain = shapes.rank(node.inputs[1]) == 1 and not node.attr("batch_dims")
    return axes[0] % rank if axes and rank and is_plain else None
