"""Recognises a layer norm over the last axis, as Keras 2, Keras 3 and people spell it."""

from __future__ import annotations

from dataclasses import dataclass

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.patterns import (
    Match,
    Pattern,
    constant,
    either,
    fixed,
    match,
    op,
    tensor_where,
)
from finalizer.graph.shape_values import integers_in
from finalizer.rewrite.forms.polynomials import scalar_value
from finalizer.rewrite.workspace import Workspace


@dataclass(frozen=True)
class LayerNorm:
    """(x - mean(x)) / sqrt(variance(x) + epsilon) * gamma + beta, with `width` values a row."""

    found: Match
    x: Tensor
    width: int
    epsilon: float

    @classmethod
    def match(cls, workspace: Workspace, node: Node) -> LayerNorm | None:
        graph, shapes = workspace.graph, workspace.shapes
        if not (found := match(graph, _pattern(graph), node.tensor, workspace.is_fixed)):
            return None
        dims, epsilon = shapes.dims(found["x"]), scalar_value(graph, found["epsilon"])
        if not dims or len(dims) < 2 or not isinstance(width := dims[-1], int) or not width:
            return None
        if epsilon is None or epsilon < 0 or node.attr("data_format") == "NCHW":
            return None
        axes = (integers_in(shapes, each.inputs[1]) for each in found.nodes if each.op == "Mean")
        if any(each not in ([-1], [len(dims) - 1]) for each in axes):
            return None
        per_channel = [(1,) * ones + (width,) for ones in range(len(dims))]
        if any(shapes.full(found[name]) not in per_channel for name in ("gamma", "beta")):
            return None
        is_replaceable = all(map(workspace.is_replaceable, found.nodes))
        return cls(found, found["x"], width, epsilon) if is_replaceable else None


def _pattern(graph: Graph) -> Pattern:
    def mean_of(operand: Pattern) -> Pattern:
        return op("Mean", operand, ..., where=lambda node: node.attr("keep_dims"))

    mean = mean_of("x")
    centred = op("Sub", "x", mean)
    squares = either(
        op("SquaredDifference", "x", mean),
        op("Square", centred),
        op("Mul", centred, centred),
        op("Pow", centred, constant(2)),
    )
    # Keras 3 takes away the square of the mean of x - mean(x), which is zero but for rounding.
    corrected = op("Sub", mean_of(squares), op("Square", mean_of(centred)))
    zero = tensor_where(lambda each: scalar_value(graph, each) == 0)
    variance = either(mean_of(squares), corrected, op("Maximum", corrected, zero))
    spread = op(ops.ADDS, variance, fixed("epsilon"))
    gamma, beta, inverse = fixed("gamma"), fixed("beta"), op("Rsqrt", spread)
    factor = op("Mul", inverse, gamma)
    normal = either(op("Mul", centred, inverse), op("RealDiv", centred, op("Sqrt", spread)))
    shift = either(
        op("Sub", beta, op("Mul", mean, factor)),
        op(ops.ADDS, op("Mul", op("Neg", mean), factor), beta),
    )
    scaled = either(op("Mul", centred, factor), op("Mul", normal, gamma))
    return either(
        op(ops.ADDS, op("Mul", "x", factor), shift), op(ops.ADDS | {"BiasAdd"}, scaled, beta)
    )
