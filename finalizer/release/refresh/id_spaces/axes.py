"""What an op does with axes: which of them run over the same things, and which ids index them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from finalizer.graph import ops
from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.axis_maps import Along
from finalizer.graph.ops.known import Site, answer, integers_in, slice_indices
from finalizer.graph.ops.records import Kind, axes_of
from finalizer.graph.shapes import Shapes
from finalizer.release.refresh.id_spaces.ids import is_opaque, moved_into


class Axis(NamedTuple):
    tensor: Tensor
    number: int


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


def lookups_at(shapes: Shapes, node: Node) -> Iterator[tuple[Axis, Tensor]]:
    """An axis, of a table or of the op's result, and the ids that are positions along it."""
    op, inputs = node.op, node.inputs
    if op in ops.ROW_GATHERS:
        axis = _number(shapes, inputs[2]) if op == "GatherV2" else node.attr("batch_dims") or 0
        yield _axis(shapes, inputs[0], axis), inputs[1]
    elif encodes := ops.of(op).encodes:
        axis = node.attr("axis") if op == "OneHot" else encodes.axis
        yield _axis(shapes, node.tensor, axis), inputs[encodes.ids]
    elif op in ops.ND_GATHERS or op.startswith("TensorScatter") or op == "ScatterNd":
        table, ids = (node.tensor, inputs[0]) if op == "ScatterNd" else inputs[:2]
        maker = ops.behind_copies(shapes.graph, shapes.graph[ids])
        count = (sizes_of(shapes, ids) or [None])[-1]
        parts = moved_into(shapes.graph, maker.tensor) if maker.op in ("Pack", "ConcatV2") else []
        columns = [ids] if count == 1 else parts if len(parts) == count else []
        yield from ((Axis(table, n), each) for n, each in enumerate(columns))


def ranked_axis(shapes: Shapes, tensor: Tensor) -> Axis | None:
    """The axis whose positions the tensor picks, as a top-k does."""
    node = shapes.graph[tensor]
    if ops.of(node.op).ranking == tensor.output:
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
    if node.op == "StridedSlice":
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


class _WithVariables:
    """Shapes as `sizes_of` sees them, for the op records."""

    def __init__(self, shapes: Shapes) -> None:
        self.graph, self.sizes_in, self._shapes = shapes.graph, shapes.sizes_in, shapes

    def dims(self, tensor: Tensor) -> tuple[Dim, ...]:
        return self._shapes.dims(tensor) or tuple(n or 0 for n in sizes_of(self._shapes, tensor))


def _pairs(shapes: Shapes, node: Node) -> Iterator[tuple[Axis, Axis]]:
    """As the op's record says. Any other axis goes with one of the same size."""
    graph, known, record = shapes.graph, _WithVariables(shapes), ops.of(node.op)

    def inputs_along(along: Along | Dim | None) -> list[Axis]:
        pairs = ((node.inputs[i], n) for i, n in along.sources) if isinstance(along, Along) else ()
        return [Axis(*pair) for pair in pairs if pair in _axes(shapes, pair[0])]

    summed = list(map(inputs_along, answer(record.contracts, Site(known, node)) or ()))
    yield from (pair for axes in summed for pair in itertools.pairwise(axes))
    floats = [each for each in node.inputs if graph.dtype(each).is_floating]
    for output in graph.outputs(node):
        result, mapped = _axes(shapes, output), axes_of(known, node, output.output) or []
        if len(mapped) != len(result) and Kind.BROADCASTING not in record.kind:
            mapped = []
        ends = zip(mapped[::-1], result[::-1], strict=False)
        pairs = [(axis, end) for along, end in ends for axis in inputs_along(along)]
        yield from pairs
        if record.ranking is None and node.op != "ConcatV2":
            taken = set(itertools.chain(*pairs, *summed))
            for tensor in moved_into(graph, output) or dict.fromkeys([node.inputs[0], *floats]):
                free = ([a for a in _axes(shapes, t) if a not in taken] for t in (tensor, output))
                yield from _of_equal_size(shapes, *free)


def _of_equal_size(
    shapes: Shapes, axes: list[Axis], free: list[Axis]
) -> Iterator[tuple[Axis, Axis]]:
    """In their order, from the last."""
    for axis in axes[::-1]:
        size = size_of(shapes, axis)
        if size and (same := next((a for a in free[::-1] if size_of(shapes, a) == size), None)):
            free.remove(same)
            yield axis, same


def _joined(shapes: Shapes, node: Node) -> Iterator[Link]:
    along, start = _axis(shapes, node.tensor, _number(shapes, node.inputs[-1])), 0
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
