"""The positions along one axis that a slice or a gather reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from finalizer.graph.dimensions import Dim, product
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import WHOLE, integers_in, slice_indices
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.guards import Predicate
from finalizer.rewrite.passes.rates import sizes
from finalizer.rewrite.passes.rates.draft import Draft

SELECTORS = frozenset({"StridedSlice", "Slice", "GatherV2"})
_ALL = WHOLE[0]


@dataclass(frozen=True)
class Sliced:
    """`node` reads `index` along `axis`. In `indices`, which are all of its own, that is `at`."""

    node: Node
    axis: int
    indices: tuple[int | slice | None, ...]
    at: int
    per_row = False

    @property
    def index(self) -> int | slice | None:
        return self.indices[self.at]

    @property
    def is_an_end(self) -> bool:
        """The first or last position is there also in an operand that is broadcast."""
        return self.index in (0, -1, slice(-1, None, 1), slice(None, 1, 1), slice(0, 1, 1))

    def take(self, draft: Draft, tensor: Tensor, axis: int) -> Tensor:
        """The axis stays, also for a single position."""
        kept = [] if isinstance(self.index, slice) else [None]
        return _sliced(draft, tensor, [*[_ALL] * axis, self.index, *kept], like=tensor)

    def count(self, draft: Draft, size: Dim, near: Tensor) -> Tensor:
        """How many positions it takes of `size`."""
        if not isinstance(self.index, slice):
            return draft.build.integers(1)
        positions = draft.build.op("Range", [0, draft.size(size, near), 1])
        return draft.build.op("Size", [self.take(draft, positions, 0)], "size")

    def finish(self, draft: Draft, taken: Tensor) -> Tensor:
        """The node's result, from its input with these positions alone."""
        rest = list(self.indices)
        rest[self.at] = _ALL if isinstance(self.index, slice) else 0
        is_done = all(each in WHOLE for each in rest)
        return taken if is_done else _sliced(draft, taken, rest, like=self.node.inputs[0])


def _sliced(draft: Draft, x: Tensor, indices: list[int | slice | None], like: Tensor) -> Tensor:
    """On a GPU, Grappler's layout optimiser crashes on four indices into five axes."""
    is_short = len(indices) == 4 and len(draft.dims(like)) == 5
    return draft.build.index(x, indices + [_ALL] * is_short, "read")


@dataclass(frozen=True)
class Gathered:
    """`node` reads its ids along `axis`. With `per_row`, each row of the batch has its own."""

    node: Node
    axis: int
    per_row: bool
    is_an_end = False

    def _dims(self, draft: Draft) -> tuple[Dim, ...]:
        dims = draft.dims(self.node.inputs[1])
        return (*dims[: self.per_row], product(dims[self.per_row :]))

    def ids(self, draft: Draft) -> Tensor:
        """A vector, or one for each row. Zeros for an empty result, whose ids nothing checks."""
        (x, ids, _), build = self.node.inputs, draft.build
        ids = draft.reshaped(ids, self._dims(draft), ids)
        others = product(d for i, d in enumerate(draft.dims(x)) if self.per_row <= i != self.axis)
        if isinstance(others, int) and others:
            return ids
        is_read = build.minimum(draft.size(others, x), 1, "is_read")
        return build.mul(ids, build.cast(is_read, draft.graph.dtype(ids)), "ids")

    def take(self, draft: Draft, tensor: Tensor, axis: int, *, shared: bool = False) -> Tensor:
        """A `shared` tensor has no axis for the batch."""
        batch = int(self.per_row > shared)
        return draft.build.op("GatherV2", [tensor, self.ids(draft), axis], "read", batch_dims=batch)

    def test(self, draft: Draft, *, reads_kernel_rows: bool) -> Predicate | None:
        """Whether a request has few enough ids, or None if all have."""
        *rows, count = self._dims(draft)
        size = draft.dims(self.node.inputs[0])[self.axis]
        if self.per_row and reads_kernel_rows and isinstance(size, int):
            return sizes.lookups_pay(draft, rows[0], count, size, self.node.tensor)
        return sizes.reads_few(draft, count, size, self.node.tensor)

    def count(self, draft: Draft, size: Dim, near: Tensor) -> Tensor:
        return draft.size(self._dims(draft)[-1], self.node.inputs[1])

    def finish(self, draft: Draft, taken: Tensor) -> Tensor:
        x, ids, _ = self.node.inputs
        if self.per_row:
            draft.require_equal(draft.dims(x)[0], draft.dims(ids)[0], self.node.tensor)
        if draft.dims(ids) == self._dims(draft):
            return taken
        return draft.reshaped(taken, draft.dims(self.node.tensor), self.node.tensor)


Selection = Sliced | Gathered


def selections_of(shapes: Shapes, node: Node) -> Iterator[Selection]:
    """One for each axis along which the node may leave positions unread."""
    dims = shapes.dims(node.inputs[0])
    if not dims or shapes.rank(node.tensor) is None:
        return
    if node.op == "GatherV2":
        given, batch = integers_in(shapes, node.inputs[2]), node.attr("batch_dims")
        is_usual = shapes.graph.dtype(node.inputs[1]) in (tf.int32, tf.int64)
        if given and batch in (0, 1) and is_usual:
            yield Gathered(node, given[0] % len(dims), bool(batch))
        return
    indices, axis = _indices(shapes, node, dims), 0
    for at, index in enumerate(indices):
        if index is not None and index not in WHOLE and dims[axis] != 1:
            yield Sliced(node, axis, indices, at)
        axis += index is not None


def _indices(shapes: Shapes, node: Node, dims: tuple[Dim, ...]) -> tuple[int | slice | None, ...]:
    """Empty unless every bound is a constant."""
    if node.op == "StridedSlice":
        found = slice_indices(shapes, node, len(dims)) or ()
        known = [each for each in found if not isinstance(each, str)]
        bounds = [(s.start, s.stop, s.step) for s in known if isinstance(s, slice)]
        return () if len(known) < len(found) or any("?" in b for b in bounds) else tuple(known)
    starts, lengths = (integers_in(shapes, each) or () for each in node.inputs[1:])
    indices = []
    for start, size, dim in zip(starts, lengths, dims, strict=False):
        # Unlike an index, a Slice fails beyond the end, so it must be known to stay within.
        if (start, size) != (0, -1) and not (isinstance(dim, int) and start + max(size, 0) <= dim):
            return ()
        indices.append(_ALL if size == dim else slice(start, None if size < 0 else start + size, 1))
    return tuple(indices)
