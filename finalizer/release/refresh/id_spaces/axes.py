"""What an op does with axes: which of them run over the same things, and which ids index them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shape_values import integers_in, slice_indices
from finalizer.graph.shapes import Shapes
from finalizer.release.refresh.id_spaces.ids import POINTWISE, is_opaque, moved_into

_GATHERS = frozenset({"Gather", "GatherV2", "ResourceGather"})
_RANKINGS = {"TopKV2": 1, "ApproxTopK": 1, "ArgMax": 0, "ArgMin": 0, "Multinomial": 0}


class Axis(NamedTuple):
    tensor: Tensor
    number: int


class Lookup(NamedTuple):
    """`ids` are positions along `axis`, of a table or of the op's result."""

    node: Node
    axis: Axis
    ids: Tensor


# A position along the first axis, plus the number, is the position along the second.
Link = tuple[Axis, Axis, int]


def sizes_of(shapes: Shapes, tensor: Tensor) -> Sequence[int | None]:
    """A handle stands for its variable. An unknown rank gives no axes."""
    node = ops.behind_copies(shapes.graph, shapes.graph[tensor])
    if node.op == "VarHandleOp":
        return [dim.size if dim.size >= 0 else None for dim in node.attr("shape").dim]
    return shapes.partial(tensor) or ()


def _axes(shapes: Shapes, tensor: Tensor) -> list[Axis]:
    return [Axis(tensor, number) for number in range(len(sizes_of(shapes, tensor)))]


def size_of(shapes: Shapes, axis: Axis) -> int | None:
    sizes = sizes_of(shapes, axis.tensor)
    return sizes[axis.number] if axis.number < len(sizes) else None


def _axis(shapes: Shapes, tensor: Tensor, number: int) -> Axis:
    return Axis(tensor, number % (len(sizes_of(shapes, tensor)) or 1))


def _number(shapes: Shapes, tensor: Tensor) -> int:
    return (integers_in(shapes, tensor) or [0])[0]


def lookups_at(shapes: Shapes, node: Node) -> Iterator[Lookup]:
    op, inputs = node.op, node.inputs
    if op in _GATHERS or op.startswith("SparseSegment"):
        axis = _number(shapes, inputs[2]) if op == "GatherV2" else node.attr("batch_dims") or 0
        yield Lookup(node, _axis(shapes, inputs[0], axis), inputs[1])
    elif op == "OneHot":
        yield Lookup(node, _axis(shapes, node.tensor, node.attr("axis")), inputs[0])
    elif op in ("Bincount", "DenseBincount", "SparseBincount", "RaggedBincount"):
        ids = inputs[int(op.startswith(("Sparse", "Ragged")))]
        yield Lookup(node, _axis(shapes, node.tensor, -1), ids)
    elif op.startswith("UnsortedSegment"):
        yield Lookup(node, Axis(node.tensor, 0), inputs[1])
    elif op.endswith("GatherNd") or op.startswith("TensorScatter") or op == "ScatterNd":
        table, ids = (node.tensor, inputs[0]) if op == "ScatterNd" else inputs[:2]
        maker = ops.behind_copies(shapes.graph, shapes.graph[ids])
        count = (sizes_of(shapes, ids) or [None])[-1]
        parts = moved_into(shapes.graph, maker.tensor) if maker.op in ("Pack", "ConcatV2") else []
        columns = [ids] if count == 1 else parts if len(parts) == count else []
        yield from (Lookup(node, Axis(table, n), each) for n, each in enumerate(columns))


def ranked_axis(shapes: Shapes, tensor: Tensor) -> Axis | None:
    """The axis whose positions the tensor picks, as a top-k does."""
    node = shapes.graph[tensor]
    if _RANKINGS.get(node.op) == tensor.output:
        number = _number(shapes, node.inputs[1]) if node.op.startswith("Arg") else -1
        return _axis(shapes, node.inputs[0], number)
    is_mask = node.op == "Where" and shapes.rank(node.inputs[0]) == 1
    return Axis(node.inputs[0], 0) if is_mask else None


def links_at(shapes: Shapes, node: Node) -> Iterator[Link]:
    graph = shapes.graph
    if not node.inputs or node.name in graph.fed or node.op in ops.SHAPE_READERS:
        return
    if node.op == "ConcatV2":
        yield from _joined(shapes, node)
    elif node.op == "StridedSlice":
        yield from _sliced(shapes, node)
    elif is_opaque(graph, node):
        by_size = defaultdict(list)
        for tensor in (*node.inputs, *graph.outputs(node)):
            for axis in _axes(shapes, tensor):
                by_size[size_of(shapes, axis) or 1].append(axis)
        groups = (axes for size, axes in by_size.items() if size > 1)
        yield from ((*pair, 0) for axes in groups for pair in itertools.pairwise(axes))
    else:
        pairs = (p for p in _pairs(shapes, node) if 1 not in (size_of(shapes, a) for a in p))
        yield from ((*pair, 0) for pair in pairs)


def _pairs(shapes: Shapes, node: Node) -> Iterator[tuple[Axis, Axis]]:
    graph, outputs = shapes.graph, shapes.graph.outputs(node)
    first, result = _axes(shapes, node.inputs[0]), _axes(shapes, node.tensor) if outputs else []
    if node.op in ops.MATMULS:
        sides = [_axes(shapes, each)[-2:] for each in node.inputs]
        flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
        left, right = (s[::-1] if node.attr(f) else s for s, f in zip(sides, flags, strict=True))
        yield from zip(left[1:], right[:1], strict=False)
        yield from zip(left[:1], result[-2:], strict=False)
        yield from zip(right[1:], result[-1:], strict=False)
    elif node.op == "Einsum":
        terms, last = ops.einsum_terms(node)
        by_label = defaultdict(list)
        for term, tensor in zip([*terms, last], [*node.inputs, node.tensor], strict=True):
            (before, _, after), axes = term.partition("..."), _axes(shapes, tensor)
            labels = [*zip(before, axes, strict=False), *zip(after[::-1], axes[::-1], strict=False)]
            for label, axis in labels:
                by_label[label].append(axis)
        yield from (pair for axes in by_label.values() for pair in itertools.pairwise(axes))
    elif node.op == "Transpose" and first and (order := integers_in(shapes, node.inputs[1])):
        yield from zip((first[number] for number in order), result, strict=False)
    elif node.op in _GATHERS:
        number = next(lookups_at(shapes, node)).axis.number
        picked = _axes(shapes, node.inputs[1])[node.attr("batch_dims") or 0 :]
        yield from zip([*first[:number], *picked], result, strict=False)
        yield from zip(first[:number:-1], result[::-1], strict=False)
    elif node.op in POINTWISE | {"BiasAdd", "Softmax", "LogSoftmax"}:
        for tensor in node.inputs:
            yield from zip(_axes(shapes, tensor)[::-1], result[::-1], strict=False)
    elif node.op in ops.REDUCTIONS and (gone := integers_in(shapes, node.inputs[1])) is not None:
        kept = [axis for axis in first if not {axis.number, axis.number - len(first)} & {*gone}]
        yield from zip(first if node.attr("keep_dims") else kept, result, strict=False)
    elif node.op not in _RANKINGS:
        floats = [each for each in node.inputs if graph.dtype(each).is_floating]
        for output in outputs:
            for tensor in moved_into(graph, output) or dict.fromkeys([node.inputs[0], *floats]):
                yield from _of_equal_size(shapes, tensor, output)


def _of_equal_size(shapes: Shapes, tensor: Tensor, output: Tensor) -> Iterator[tuple[Axis, Axis]]:
    """In their order, from the last."""
    free = _axes(shapes, output)[::-1]
    for axis in _axes(shapes, tensor)[::-1]:
        size = size_of(shapes, axis)
        if size and (same := next((a for a in free if size_of(shapes, a) == size), None)):
            free.remove(same)
            yield axis, same


def _joined(shapes: Shapes, node: Node) -> Iterator[Link]:
    along, start = _axis(shapes, node.tensor, _number(shapes, node.inputs[-1])), 0
    for tensor in node.inputs[:-1]:
        for axis in _axes(shapes, tensor):
            if axis.number != along.number:
                yield axis, Axis(node.tensor, axis.number), 0
    for tensor in node.inputs[:-1]:
        yield Axis(tensor, along.number), along, start
        if (size := size_of(shapes, Axis(tensor, along.number))) is None:
            return
        start += size


def _sliced(shapes: Shapes, node: Node) -> Iterator[Link]:
    axes, results = _axes(shapes, node.inputs[0]), iter(_axes(shapes, node.tensor))
    sources = iter(axes)
    for index in slice_indices(shapes, node, len(axes)) or ():
        axis = None if index is None else next(sources, None)
        result = next(results, None) if index is None or isinstance(index, slice) else None
        if axis and result and isinstance(index, slice) and index.step == 1:
            start = index.start or 0
            if isinstance(start, int) and start >= 0:
                yield result, axis, start
