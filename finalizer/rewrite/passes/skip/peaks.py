"""Upper bounds on the values that a region would compute, at padded positions too.

They show that a mask's penalty outweighs every score, and that what a mask multiplies by 0 is
finite. Each is a float32 scalar in the graph, and is NaN or infinite if a value may be. Most depend
on weights alone, since a normalised row is bounded whatever went in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import tensorflow as tf

from finalizer.base.walk import post_order
from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.dimensions import Dim, product, quotient
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.ops.records import Kind
from finalizer.graph.patterns import either, match, op
from finalizer.rewrite.forms.polynomials import scalar_value
from finalizer.rewrite.passes.skip.assumed import AssumedShapes
from finalizer.rewrite.passes.skip.links import Links, operands
from finalizer.rewrite.passes.skip.masks import PRODUCTS
from finalizer.rewrite.passes.skip.region import Entries, Region

MOVERS = ops.VIEWS | ops.named(Kind.SLICE | Kind.SPLIT) | {"Transpose"}
# The result is no larger than the sum of the operands.
_ADDITIVE = MOVERS | ops.ADDS | ops.SELECTS | {"Sub", "AddN", "BiasAdd", "Neg", "Abs", "Mean"}
_ADDITIVE |= {"Relu", "Relu6", "Maximum", "Minimum", "Max", "Min", "ClipByValue", "Cast"}
_ADDITIVE |= {"ConcatV2", "Pack", "Pad", "GatherV2", "Tile", "BroadcastTo"}
_SATURATING = dict.fromkeys(["Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Softsign", "Softmax"], 1)
_SATURATING |= {"Erfc": 2}
_NEARLY_LINEAR = {"Elu", "Selu", "Softplus", "LeakyRelu"}  # At most 2 |x| + 2.
_OTHERS = PRODUCTS | {"Mul", "Square", "SquaredDifference", "Sum", "EuclideanNorm", "Exp"}

_SQUARES = either(op("Square", "x"), op("Mul", "x", "x"), op("Pow", "x", "power"))
_SPREAD = op(
    ops.ADDS | {"Maximum"},
    either(
        op({"Sum", "Mean"}, _SQUARES, "axes", name="sum"),
        op("Square", op("EuclideanNorm", "x", "axes", name="sum")),
    ),
    "epsilon",
)
_NORM = either(op("Mul", "x", op("Rsqrt", _SPREAD)), op("RealDiv", "x", op("Sqrt", _SPREAD)))


class Norm(NamedTuple):
    """x, scaled so that its last axis has at most this length."""

    x: Tensor
    length: float
    nodes: tuple[Node, ...]


def norm_at(shapes: AssumedShapes, node: Node) -> Norm | None:
    graph = shapes.graph
    if not (found := match(graph, _NORM, node.tensor)) or found.outside_user():
        return None
    dims, total = shapes[found["x"]], found.node("sum")
    is_last = integers_in(shapes, found["axes"]) in ([-1], [len(dims) - 1])
    is_square = "power" not in found or scalar_value(graph, found["power"]) == 2
    if not (is_last and is_square and total.attr("keep_dims") and isinstance(dims[-1], int)):
        return None
    is_safe = (scalar_value(graph, found["epsilon"]) or 0) >= 1e-30
    length = math.sqrt(dims[-1]) if total.op == "Mean" else 1
    return Norm(found["x"], length, found.nodes) if is_safe else None


def inside_norms(shapes: AssumedShapes, nodes: Iterable[Node]) -> set[Node]:
    norms = (norm_at(shapes, node) for node in nodes if node.op in ("Mul", "RealDiv"))
    return {node for norm in norms if norm for node in norm.nodes}


def is_bounded(shapes: AssumedShapes, node: Node) -> bool:
    """A quotient is, if its divisor turns out to be an entry."""
    if node.op == "Pow":
        return scalar_value(shapes.graph, node.inputs[1]) in (2, 3)
    if node.op == "LeakyRelu":
        return abs(node.attr("alpha")) <= 2
    if node.op == "RealDiv":
        return True
    return node.op in _ADDITIVE | _SATURATING.keys() | _NEARLY_LINEAR | _OTHERS


class Peaks:
    """`limited` are bounds that no later one reflects, and that must be far from overflow.

    `length` may give a tighter bound on the length of a member along an axis. `is_average` says
    whether a member's values along an axis are shares of 1.
    """

    def __init__(
        self,
        build: Builder,
        region: Region,
        links: Mapping[Node, Links],
        entries: Entries,
        length: Callable[[Peaks, Tensor, int], Tensor | None],
        is_average: Callable[[Tensor, int], bool],
    ) -> None:
        self.build, self.region, self._links, self._entries = build, region, links, entries
        self._shapes, self._graph = region.shapes, region.graph
        self._length, self._is_average = length, is_average
        self._peaks: dict[Tensor, Tensor] = {}
        self.limited: list[Tensor] = []

    def __getitem__(self, tensor: Tensor) -> Tensor:
        for each in post_order([tensor], self._sources, self._peaks):
            is_member = each.node in self.region.members
            node = self._graph[each]
            self._peaks[each] = self._of(node) if is_member else self.largest(self._entries[each])
        return self._peaks[tensor]

    def _sources(self, tensor: Tensor) -> list[Tensor]:
        if not (node := self.region.members.get(tensor.node)):
            return []
        if norm := norm_at(self._shapes, node):
            return [norm.x]
        if node.op == "Softmax" and self._is_average(tensor, len(self._shapes[tensor]) - 1):
            return []  # Its gate sees to the scores.
        inputs = list(operands(node).values())[: 1 if node.op in ("Pow", "RealDiv") else None]
        return [each for each in inputs if self._graph.dtype(each).is_floating]

    def largest(self, values: Tensor) -> Tensor:
        build = self.build
        flat = build.reshape(build.op("Abs", [values], "bound"), [-1], "bound")
        return build.cast(build.op("Max", [flat, 0], "bound"), tf.float32, "bound")

    def number(self, value: float) -> Tensor:
        return self.build.constant(value, tf.float32)

    def total(self, bounds: Iterable[Tensor]) -> Tensor:
        """Those on weights alone are summed first, and so once."""
        ordered = sorted(bounds, key=self.region.workspace.is_fixed, reverse=True)
        return functools.reduce(lambda a, b: self.build.add(a, b, "bound"), ordered)

    def _times(self, *bounds: Tensor) -> Tensor:
        return functools.reduce(lambda a, b: self.build.mul(a, b, "bound"), bounds)

    def _count(self, size: Dim) -> Tensor:
        return self.build.cast(self._entries.sizes.of(size), tf.float32, "bound")

    def _of(self, node: Node) -> Tensor:
        build, shapes = self.build, self._shapes
        peaks, norm = [self._peaks[t] for t in self._sources(node.tensor)], norm_at(shapes, node)
        if norm or node.op in _SATURATING:
            self.limited += peaks
            return self.number(norm.length if norm else _SATURATING[node.op])
        if node.op in _ADDITIVE:
            return self.total(peaks)
        if node.op in _NEARLY_LINEAR:
            return self.total([*peaks, *peaks, self.number(2)])
        if node.op in PRODUCTS:
            return self._of_product(node)
        if node.op in ("Square", "SquaredDifference", "Pow"):
            power = scalar_value(self._graph, node.inputs[1]) if node.op == "Pow" else 2
            return self._times(*[self.total(peaks)] * int(power or 0))
        if node.op in ("Sum", "EuclideanNorm"):
            count = quotient(product(shapes[node.inputs[0]]), product(shapes[node.tensor]))
            return self._times(*peaks, self._count(count or 0))
        if node.op == "RealDiv" and node.inputs[1].node not in self.region.members:
            inverse = build.op("Reciprocal", [self._entries[node.inputs[1]]], "bound")
            return self._times(*peaks, self.largest(inverse))
        if node.op == "Exp":
            return build.op("Exp", peaks, "bound")
        return self._times(*peaks) if node.op == "Mul" else self.number(math.inf)

    def _of_product(self, node: Node) -> Tensor:
        build, shapes, summed = self.build, self._shapes, self._links[node].summed
        peaks = [self._peaks[each] for each in node.inputs]
        sizes = product(size for each in node.inputs for size in shapes[each])
        if len(peaks) != 2 or any(len(pair) != 2 for pair in summed):
            return self._times(*peaks, self._count(sizes))
        for position, kernel in enumerate(node.inputs):
            axes = [axis for pair in summed for i, axis in pair if i == position]
            if self.region.workspace.is_fixed(kernel):
                sums = build.op("Sum", [build.op("Abs", [kernel], "bound"), axes], "bound")
                return self._times(peaks[1 - position], self.largest(sums))
            if len(axes) == 1 and self._is_average(kernel, axes[0]):
                return self._times(*peaks)
        count = self._count(product(shapes[node.inputs[0]][pair[0][1]] for pair in summed))
        if len(summed) != 1:
            return self._times(*peaks, count)
        root = build.op("Sqrt", [count], "bound")
        lengths = [
            self._length(self, node.inputs[i], axis) or self._times(peaks[i], root)
            for i, axis in summed[0]
        ]
        self.limited += peaks
        return self._times(*lengths)
