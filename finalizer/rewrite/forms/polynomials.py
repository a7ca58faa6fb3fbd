"""Multiplies out a few elementwise ops, so that a formula is found however it is bracketed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor

# The factors of each term, sorted, and its coefficient.
Terms = Mapping[tuple[Tensor, ...], float]
_ARITHMETIC = ops.ADDS | {"Sub", "Neg", "Mul", "RealDiv", "Square", "Pow"}
_DEEPEST = 5
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Polynomial:
    """`nodes` are the ops that were multiplied out: the result's own, and those only it reads."""

    terms: Terms
    nodes: tuple[Node, ...]

    @classmethod
    def of(cls, graph: Graph, tensor: Tensor) -> Polynomial:
        nodes: list[Node] = []
        return cls(_expand(graph, tensor, nodes, 0), tuple(nodes))

    @property
    def variables(self) -> list[Tensor]:
        return sorted({tensor for factors in self.terms for tensor in factors})

    def equals(self, terms: Terms) -> bool:
        """To the precision of a float32 constant."""
        wanted = {tuple(sorted(factors)): value for factors, value in terms.items()}
        return wanted.keys() == self.terms.keys() and all(
            math.isclose(self.terms[key], wanted[key], rel_tol=_TOLERANCE) for key in wanted
        )


def scalar_value(graph: Graph, tensor: Tensor) -> float | None:
    """The value of a float scalar that is spelled out, as `2.0` or `sqrt(cast(2))` is."""
    node, power = graph[tensor], 1.0
    while node.op in ("Cast", "Sqrt") and node.name not in graph.fed:
        if graph.dtype(node.tensor).name not in ("float32", "float64"):
            return None
        node, power = graph[node.inputs[0]], power / 2 if node.op == "Sqrt" else power
    if node.op != "Const" or node.attr("value").tensor_shape.dim:
        return None
    value = graph.constant_value(node.tensor)
    if value is None or value.dtype.kind not in "fi" or (value < 0 and power != 1):
        return None
    return math.pow(float(value), power)


def is_filled_with(graph: Graph, tensor: Tensor, number: float) -> bool:
    """Whether it is spelled out to hold nothing else."""
    node = graph[tensor]
    if node.op in ("ZerosLike", "OnesLike") and node.name not in graph.fed:
        return number == (node.op == "OnesLike")
    while node.op in ("Fill", "Cast") and node.name not in graph.fed:
        node = graph[node.inputs[-1]]
    value = graph.constant_value(node.tensor)
    return value is not None and value.dtype != object and bool((value == number).all())


def _expand(graph: Graph, tensor: Tensor, nodes: list[Node], depth: int) -> Terms:
    if (number := scalar_value(graph, tensor)) is not None:
        return {(): number}
    node = graph[tensor]
    is_shared = depth > 0 and (len(graph.users(tensor)) > 1 or node.name in graph.anchors)
    if node.op not in _ARITHMETIC or node.name in graph.fed or is_shared or depth > _DEEPEST:
        return {(tensor,): 1}
    number = scalar_value(graph, node.inputs[-1]) or 0
    if (node.op == "RealDiv" and not number) or (node.op == "Pow" and number not in (2, 3)):
        return {(tensor,): 1}
    nodes.append(node)
    first, *rest = (_expand(graph, each, nodes, depth + 1) for each in node.inputs)
    if node.op in ("Square", "Pow"):
        square = _times(first, first)
        return _times(square, first) if node.op == "Pow" and number == 3 else square
    if node.op in ("Neg", "RealDiv"):
        return _times(first, {(): -1 if node.op == "Neg" else 1 / number})
    if node.op == "Mul":
        return _times(first, rest[0])
    second = _times(rest[0], {(): -1}) if node.op == "Sub" else rest[0]
    return {key: first.get(key, 0) + second.get(key, 0) for key in {**first, **second}}


def _times(left: Terms, right: Terms) -> Terms:
    result = defaultdict[tuple[Tensor, ...], float](float)
    for factors, value in left.items():
        for other_factors, other_value in right.items():
            result[tuple(sorted(factors + other_factors))] += value * other_value
    return result
