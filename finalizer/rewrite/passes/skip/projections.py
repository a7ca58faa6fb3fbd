"""A tight bound on the length of attention's queries and keys.

    |x @ A + c|  <=  |x| * (the largest singular value of A) + |c|

A bound for each element would be a thousand times too large for BERT's penalty of 10,000. `A` and
`c` come from running the graph's own linear ops on the rows of an identity matrix, and on zeros.
"""

from __future__ import annotations

import math

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.passes.skip.gates import Read
from finalizer.rewrite.passes.skip.links import is_shaped, resized
from finalizer.rewrite.passes.skip.masks import PRODUCTS
from finalizer.rewrite.passes.skip.peaks import MOVERS, Peaks, norm_at
from finalizer.rewrite.passes.skip.sequences import Sequences

_SHIFTS = ops.ADDS | {"BiasAdd"}
_WIDEST = 4096
_SQUARINGS = 2  # The bound is then at most width ** (1 / 16) times too large.


def length_bound(sequences: Sequences, peaks: Peaks, tensor: Tensor, axis: int) -> Tensor | None:
    """None unless the tensor is a dense layer's result, rearranged."""
    shapes, build, steps, start = sequences.shapes, peaks.build, list[Node](), tensor
    while (node := peaks.region.members.get(start.node)) and (x := _linear_in(sequences, node)):
        steps.insert(0, node)
        start = x
    sizes = {each: _sizes(sequences, each, 1) for each in (tensor, start, *_inputs(steps, peaks))}
    is_dense = any(node.op in PRODUCTS for node in steps)
    if not all(sizes.values()) or not is_dense or axis in sequences.positions(tensor):
        return None
    width, dtype = math.prod(sizes[start]), shapes.graph.dtype(start)
    if _sizes(sequences, start, 0)[0] or width > _WIDEST or sequences.is_flat(tensor):
        return None
    ones = build.op("Fill", [[width], build.constant(1, dtype)], "bound")
    basis = build.reshape(build.op("Diag", [ones], "bound"), _sizes(sequences, start, width))
    origin = build.op("Fill", [sizes[start], build.constant(0, dtype)], "bound")
    results = [*_inputs(steps, peaks)[1:], tensor]
    for node, x, result in zip(steps, _inputs(steps, peaks), results, strict=True):
        origin = _applied(sequences, build, node, {x: origin}, result, 1)
        if node.op not in _SHIFTS:
            basis = _applied(sequences, build, node, {x: basis}, result, width)
    norm = norm_at(shapes, shapes.graph[start]) if start.node in peaks.region.members else None
    if norm and width == shapes[start][-1]:
        radius = peaks.number(norm.length)
    else:
        radius = build.mul(peaks[start], math.sqrt(width), "bound")
    rows = shapes[tensor].index(sequences.rows)
    order = [*(i for i in range(len(sizes[tensor])) if i not in (rows, axis)), rows, axis]
    gain = peaks.largest(_singular_value_bound(build, build.transpose(basis, order)))
    offset = peaks.largest(build.op("EuclideanNorm", [origin, axis], "bound"))
    return peaks.total([build.mul(radius, gain, "bound"), offset])


def _inputs(steps: list[Node], peaks: Peaks) -> list[Tensor]:
    is_fixed = peaks.region.workspace.is_fixed
    return [next(each for each in node.inputs if not is_fixed(each)) for node in steps]


def _linear_in(sequences: Sequences, node: Node) -> Tensor | None:
    """The one live operand of an op that does the same affine thing to it at every position."""
    is_fixed = sequences.shapes.workspace.is_fixed
    given = node.inputs[:1] if node.op == "Reshape" else node.inputs
    weights = [each for each in given if is_fixed(each)]
    if len(weights) != len(given) - 1 or any(map(sequences.positions, weights)):
        return None
    live = next(each for each in given if each not in weights)
    if node in sequences.gates and sequences.gates[node].gate not in (Read(0), Read(-1)):
        return None
    if node.op in MOVERS or node.op == "RealDiv":
        return live if live == node.inputs[node.op == "Split"] else None
    return live if node.op in PRODUCTS | _SHIFTS | {"Mul"} and len(given) == 2 else None


def _sizes(sequences: Sequences, tensor: Tensor, rows: int) -> list[int]:
    """With that many rows of one position each. Empty if another size is unknown."""
    dims, positions = sequences.shapes[tensor], sequences.positions(tensor)
    if sequences.rows not in dims and not sequences.is_flat(tensor):
        return []
    sizes = [1 if i in positions else size for i, size in enumerate(dims)]
    sizes[0 if sequences.is_flat(tensor) else dims.index(sequences.rows)] = rows
    known = [size for size in sizes if isinstance(size, int)]
    return known if len(known) == len(dims) and len(positions) <= 1 else []


def _applied(
    sequences: Sequences,
    build: Builder,
    node: Node,
    given: dict[Tensor, Tensor],
    result: Tensor,
    rows: int,
) -> Tensor:
    inputs = [given.get(each, each) for each in node.inputs]
    if is_shaped(node):
        return resized(build, node, inputs[:1], build.integers(_sizes(sequences, result, rows)))
    return Tensor(build.copy(node, inputs).node, result.output)


def _singular_value_bound(build: Builder, matrices: Tensor) -> Tensor:
    """The Frobenius norm of a power of the Gram matrix, which a NaN cannot make fail."""
    power = build.cast(matrices, tf.float64, "bound")
    for _ in range(1 + _SQUARINGS):
        power = build.op("BatchMatMulV2", [power, power], "bound", adj_x=True)
    norm = build.op("EuclideanNorm", [power, [-2, -1]], "bound")
    return build.op("Pow", [norm, build.constant(0.5 ** (1 + _SQUARINGS), tf.float64)], "bound")
