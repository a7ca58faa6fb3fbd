"""Which axes of an op's inputs become which of its results, under the assumed shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.dimensions import Axis, Dim, Symbolic, product, quotient
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.axis_maps import Along
from finalizer.graph.ops.known import Site, answer
from finalizer.graph.ops.records import axes_of
from finalizer.rewrite.analysis.axes import BROADCASTING, Place, place_after_reshape
from finalizer.rewrite.passes.skip.assumed import AssumedShapes

# Ops that are told their result's shape, each with the position of the input that has the values.
_SHAPED = {"Reshape": 0, "BroadcastTo": 0, "Tile": 0, "Fill": 1}


class Links(NamedTuple):
    """`passed` has, for each axis of each result that is read, the axes that it runs along.

    `mixed` has those whose positions affect each other. `summed` are a matmul's paired axes.
    Broadcast axes are in none of them. A tensor that is two inputs counts once for each.
    """

    passed: dict[Axis, list[tuple[int, int]]]
    mixed: dict[Axis, list[tuple[int, int]]]
    summed: list[list[tuple[int, int]]]

    @property
    def results(self) -> list[Tensor]:
        return list(dict.fromkeys(axis.tensor for axis in (*self.passed, *self.mixed)))


def operands(node: Node) -> dict[int, Tensor]:
    """The inputs that a copy of the node on other sizes reads."""
    positions = [_SHAPED[node.op]] if node.op in _SHAPED else range(len(node.inputs))
    return {position: node.inputs[position] for position in positions}


def links_of(shapes: AssumedShapes, node: Node) -> Links | None:
    """None unless the op is known, and the sizes that it pairs up fit."""
    graph = shapes.graph
    results = [each for each in graph.outputs(node) if graph.uses(each)]
    if any(shapes.dims(each) is None for each in (*node.inputs, *results)):
        return None
    if node.op in _SHAPED:
        return _shaped(shapes, node)
    if node.op != "GatherV2" and not ops.of(node.op).is_movable(node):
        return None
    links = Links({}, {}, [])
    for result in results:
        axes = axes_of(shapes, node, result.output)
        if axes is None or len(axes) != len(shapes[result]):
            return None
        for index, (axis, size) in enumerate(zip(axes, shapes[result], strict=True)):
            along = axis if isinstance(axis, Along) else Along(())
            if (sources := _of_size(shapes, node, along, size)) is None:
                return None
            (links.mixed if along.mixes else links.passed)[Axis(result, index)] = sources
    for along in answer(ops.of(node.op).contracts, Site(shapes, node)) or ():
        if len({shapes[node.inputs[i]][axis] for i, axis in along.sources}) > 1:
            return None
        links.summed.append(list(along.sources))
    return links


def _of_size(
    shapes: AssumedShapes, node: Node, along: Along, size: Dim
) -> list[tuple[int, int]] | None:
    sizes = {each: shapes[node.inputs[each[0]]][each[1]] for each in along.sources}
    allowed = (size, 1) if along.broadcasts and node.op in BROADCASTING else (size,)
    fits = all(each in allowed for each in sizes.values())
    return [source for source, each in sizes.items() if each == size] if fits else None


def _shaped(shapes: AssumedShapes, node: Node) -> Links | None:
    position = _SHAPED[node.op]
    before, after = shapes[node.inputs[position]], shapes[node.tensor]
    is_reshape = node.op == "Reshape"
    sizes = shapes.wanted_by(node) if is_reshape else shapes.sizes_in(node.inputs[1 - position])
    if sizes is None or None in sizes:
        return None
    passed = {Axis(node.tensor, axis): list[tuple[int, int]]() for axis in range(len(after))}
    if is_reshape:
        told = (size in (-1, dim) for size, dim in zip(sizes, after, strict=True))
        if product(before) != product(after) or not all(told):
            return None
        for axis in (axis for axis, dim in enumerate(before) if dim != 1):
            if (place := place_after_reshape(before, Place(axis), after)) and place.is_whole:
                passed[Axis(node.tensor, place.axis)].append((0, axis))
        if _flattens(before, after):
            passed[Axis(node.tensor, 0)] = [(0, 1)]
        elif _flattens(after, before):
            passed[Axis(node.tensor, 1)] = [(0, 0)]
        return Links(passed, {}, [])
    for axis, dim in enumerate(before, len(after) - len(before)):
        if dim == after[axis]:
            passed[Axis(node.tensor, axis)].append((0, axis - len(after) + len(before)))
        elif dim != 1:
            return None
    return Links(passed, {}, [])


def _flattens(apart: Sequence[Dim], flat: Sequence[Dim]) -> bool:
    """Whether the positions of all rows become one axis, which then counts as theirs."""
    is_batch = len(apart) > 1 and isinstance(apart[0], Symbolic) and apart[1] != 1
    return is_batch and tuple(flat[:1]) == (product(apart[:2]),)


def axes_with(dims: Sequence[Dim], size: Symbolic) -> list[int]:
    """The axes whose size is a multiple of this one."""
    return [axis for axis, dim in enumerate(dims) if dim and quotient(dim, size) is not None]


def keeps_rows_apart(shapes: AssumedShapes, node: Node, links: Links, rows: Symbolic) -> bool:
    """Whether each row of its results follows from that row of its inputs, all in the same way.

    An axis may hold the rows and, within each, something else: as after `reshape(x, [-1, k])`.
    """
    given = {(i, a) for i, each in operands(node).items() for a in axes_with(shapes[each], rows)}
    for result in links.results:
        dims, axes = shapes[result], axes_with(shapes[result], rows)
        if len(axes) != 1 or axes_with([quotient(dims[axes[0]], rows) or 0], rows):
            return False
        if node.op == "Reshape":
            before = shapes[node.inputs[0]]
            if [product(before[:axis]) for _, axis in given] != [product(dims[: axes[0]])]:
                return False
        else:
            sources = links.passed.get(Axis(result, axes[0]))
            if sources is None or set(sources) != given or not (given or spreads(node)):
                return False
    return bool(links.results)


def spreads(node: Node) -> bool:
    """Whether it makes axes along which every position has the same values."""
    return node.op in _SHAPED and node.op != "Reshape"


def is_shaped(node: Node) -> bool:
    return node.op in _SHAPED


def resized(build: Builder, node: Node, inputs: Sequence[Tensor], shape: Tensor | None) -> Tensor:
    """The op on these `operands`. One that `is_shaped` needs its result's shape."""
    if shape is None:
        return build.copy(node, inputs)
    if node.op == "Fill":
        return build.op("Fill", [shape, *inputs], "filled")
    if node.op == "Reshape":
        return build.copy(node, [*inputs, shape], Tshape=tf.int32)
    return build.op("BroadcastTo", [*inputs, shape], "spread")
