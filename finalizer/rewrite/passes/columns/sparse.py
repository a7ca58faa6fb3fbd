"""What is known about a SparseTensor from the ops that made it."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from finalizer.graph.dimensions import Axis, Dim, Symbolic
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import Dims
from finalizer.graph.ops.records import sizes_of
from finalizer.graph.patterns import constant, match, op
from finalizer.graph.shapes import Shapes

PARSERS = frozenset({"ParseExample", "ParseExampleV2"})
_IN_ROW_MAJOR_ORDER = PARSERS | {"Where", "StringSplit", "StringSplitV2"}
_IN_ROW_MAJOR_ORDER |= {"SparseCross", "SparseCrossHashed", "RaggedTensorToSparse"}
_HIGHEST_RANK = 8

# How a bucketized column lists every place of a matrix.
_ROW_NUMBERS = op("ExpandDims", op("Range", constant(0), "rows", constant(1)), constant(1))
_EACH_ROW = op("Reshape", op("Tile", _ROW_NUMBERS, "repeats"), constant([-1]))
_PAIRS = op("Pack", _EACH_ROW, "columns", where=lambda node: node.attr("axis") == 0)
_EVERY_PLACE = op("Cast", op("Transpose", _PAIRS, constant([1, 0])))


@dataclass(frozen=True)
class Layout:
    """Where the entries of a sparse matrix are, behind any reshapes that change nothing.

    `needs_rows` says that one of those reshapes refuses an empty batch.
    """

    indices: Tensor
    shape: Tensor
    rows: Dim
    needs_rows: bool


class SparseFacts:
    """Like `Shapes`, but it also names the unknown elements of a SparseTensor's shape.

    `given_dims` are what the caller knows beyond the shape rules.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.graph, self._shapes = shapes.graph, shapes
        self.given_dims: dict[Tensor, tuple[Dim, ...]] = {}
        self._sizes: dict[Tensor, tuple[Dim, ...] | None] = {}

    def dims(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        return self.given_dims.get(tensor) or self._shapes.dims(tensor)

    def sizes_in(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        if tensor not in self._sizes:
            self._sizes[tensor] = self._named_sizes(tensor)
        return self._sizes[tensor]

    def layout(self, indices: Tensor, shape: Tensor) -> Layout | None:
        needs_rows = False
        while (node := self.graph[indices]).op == "SparseReshape" and self._keeps_shape(node):
            if shape != Tensor(node.name, 1):
                return None
            needs_rows |= -1 in (self.sizes_in(node.inputs[2]) or ())
            indices, shape = node.inputs[:2]
        sizes = self.sizes_in(shape) or ()
        return Layout(indices, shape, sizes[0], needs_rows) if len(sizes) == 2 else None

    def is_sorted_by_row(self, indices: Tensor) -> bool:
        if match(self.graph, _EVERY_PLACE, indices):
            return True
        while (node := self.graph[indices]).op == "SparseReshape" and not indices.output:
            if node.name in self.graph.fed:
                return False
            indices = node.inputs[0]
        is_indices = (
            indices.output < _sparse_count(node) if node.op in PARSERS else not indices.output
        )
        return node.op in _IN_ROW_MAJOR_ORDER and is_indices and node.name not in self.graph.fed

    def fills_a_column(self, layout: Layout) -> bool:
        """Whether each row has exactly one entry."""
        if not (found := match(self.graph, _EVERY_PLACE, layout.indices)):
            return False
        rows, repeats = self.sizes_in(found["rows"]), self.sizes_in(found["repeats"])
        return rows == (layout.rows,) and repeats == (1, 1)

    def _keeps_shape(self, reshape: Node) -> bool:
        before, after = map(self.sizes_in, reshape.inputs[1:])
        if before is None or len(before) != 2 or reshape.name in self.graph.fed:
            return False
        return after in (before, (before[0], -1))

    def _named_sizes(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        shape, node = self._shapes.full(tensor), self.graph[tensor]
        if shape is None or len(shape) > 1 or self.graph.dtype(tensor) not in (tf.int32, tf.int64):
            return None
        if (length := shape[0] if shape else 1) > _HIGHEST_RANK:
            return None
        sizes: Dims
        if node.name in self.graph.fed or node.op.endswith("Merge"):
            sizes = None
        elif node.op == "SparseReshape":
            sizes = self.sizes_in(node.inputs[1]) if self._keeps_shape(node) else None
        else:
            sizes = sizes_of(self, node, tensor.output)
        # A negative axis cannot be mistaken for one of the tensor's own.
        return tuple(
            Symbolic.of(Axis(tensor, -1 - index)) if size is None else size
            for index, size in enumerate(sizes or [None] * length)
        )


def _sparse_count(parser: Node) -> int:
    return parser.attr("num_sparse" if parser.op == "ParseExampleV2" else "Nsparse")
