"""Writes a layer norm with the fewest passes over its input.

    (normal * gamma + beta) @ W + b  =  normal @ (gamma W) + (beta @ W + b)

It avoids the form that oneDNN fuses: that takes an epsilon of its own, gives noise for a constant
row, and is made on a GPU too, where it has no kernel.
"""

from __future__ import annotations

import math

from finalizer.graph import ops
from finalizer.graph.dimensions import product
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.patterns import Match, Pattern, constant, either, fixed, op, tensor_where
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layers import bias_after
from finalizer.rewrite.forms.matmuls import Matmul, why_not_regrouped
from finalizer.rewrite.forms.polynomials import is_filled_with, scalar_value
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Decline, Replacement, decline_if, require, rule
from finalizer.rewrite.tags import STAYS_FINITE
from finalizer.rewrite.workspace import Workspace


def _pattern(graph: Graph) -> Pattern:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta, in Keras 2, Keras 3 or by hand."""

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


def _as_batch_norm(graph: Graph) -> Pattern:
    """Keras 2's spelling for an epsilon from 1.001e-5: each row is a channel, in training mode."""

    def filled(number: float) -> Pattern:
        return tensor_where(lambda each: is_filled_with(graph, each, number))

    def is_over_rows(node: Node) -> bool:
        return node.attr("is_training") and node.attr("data_format") == "NCHW"

    rows = op("Reshape", "x", ..., name="rows")
    norm = op(ops.BATCH_NORMS, rows, filled(1), filled(0), ..., name="norm", where=is_over_rows)
    normal = op("Reshape", norm, ..., name="normal")
    return op(ops.ADDS, op("Mul", normal, fixed("gamma")), fixed("beta"))


def _recognise(at: Attempt) -> tuple[Match, int, float]:
    """A layer norm over the last axis, with its width and its epsilon."""
    pattern, shapes = either(_pattern(at.graph), _as_batch_norm(at.graph)), at.shapes
    found = at.match(pattern, at.node.tensor)
    dims = require(shapes.dims(found["x"]))
    width = require(dims[-1] if len(dims) > 1 and isinstance(dims[-1], int) else None)
    epsilon: float | None
    if "norm" in found:
        channels = product(dims[:-1])
        require(shapes.dims(found["rows"]) == (1, channels, width, 1))
        require(shapes.dims(found["normal"]) == dims)
        require(all(shapes.dims(each) == (channels,) for each in found.node("norm").inputs[1:3]))
        epsilon = found.node("norm").attr("epsilon")
    else:
        epsilon = scalar_value(at.graph, found["epsilon"])
    if epsilon is None or epsilon < 0 or at.node.attr("data_format") == "NCHW":
        raise Decline
    axes = (integers_in(shapes, each.inputs[1]) for each in found.nodes if each.op == "Mean")
    require(all(each in ([-1], [len(dims) - 1]) for each in axes))
    per_channel = [(1,) * ones + (width,) for ones in range(len(dims))]
    require(all(shapes.full(found[name]) in per_channel for name in ("gamma", "beta")))
    require(all(map(at.workspace.is_replaceable, found.nodes)))
    return found, width, epsilon


@rule(op(ops.ADDS | {"BiasAdd"}, ...))
def _in_fewer_passes(at: Attempt, _: Match) -> Replacement:
    found, width, epsilon = _recognise(at)
    build, x = at.build, found["x"]
    at.require_private(found)
    decline_if(why_not_regrouped(at.graph.dtype(x)))
    gamma, beta = (build.reshape(found[name], [width]) for name in ("gamma", "beta"))
    gamma = build.mul(gamma, math.sqrt(width), "gamma")
    # The normalised rows over the root of their width. EuclideanNorm stores no squares.
    centred = build.sub(x, build.op("Mean", [x, [-1]], "mean", keep_dims=True), "centred")
    length = build.op("EuclideanNorm", [centred, [-1]], "length", keep_dims=True)
    spread = build.add(build.op("Square", [length], "squares"), epsilon * width, "spread")
    inverse = build.op("Rsqrt", [spread], "inverse")
    at.graph[inverse].role = STAYS_FINITE if epsilon else ""
    normal = build.mul(centred, inverse, "normal")
    if layers := _layers_after(at.workspace, at.node):
        results = dict(_absorbing(at.editor, each, normal, gamma, beta) for each in layers)
        detail = "it reads its input fewer times, and gamma and beta are folded into the next layer"
        return Replacement(results, detail, [*found.nodes, *(each.node for each in layers)])
    result = build.op("BiasAdd", [build.mul(normal, gamma, "scaled"), beta], "norm")
    return Replacement(result, "it reads its input fewer times")


def _layers_after(workspace: Workspace, node: Node) -> list[Matmul]:
    """Empty unless only dense layers read the norm, each with a bias and a kernel of its own."""
    layers = []
    for user in workspace.graph.users(node.name):
        matmul = Matmul.match(workspace, user) if workspace.is_replaceable(user) else None
        bias = matmul and bias_after(workspace, matmul)[1]
        if not matmul or matmul.x != node.tensor or not bias or not workspace.is_fixed(bias):
            return []
        is_shared = any(each.origin != user.origin for each in workspace.live_users(matmul.kernel))
        if is_shared or any(map(workspace.why_kept_as_is, (matmul.kernel, bias))):
            return []
        layers.append(matmul)
    return layers


def _absorbing(
    editor: Editor, matmul: Matmul, normal: Tensor, gamma: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The layer's result, and the same from the normalised rows."""
    build, (last, bias) = editor.build(matmul.node), bias_after(editor.workspace, matmul)
    assert bias
    turned = matmul.is_transposed
    kernel = build.mul(matmul.kernel, gamma if turned else build.reshape(gamma, [-1, 1]), "kernel")
    shift = build.matmul(build.reshape(beta, [1, -1]), matmul.kernel, transpose_b=turned)
    bias = build.add(bias, build.reshape(shift, [-1]), "bias")
    return last.tensor, build.copy(last, [build.copy(matmul.node, [normal, kernel]), bias])


PASS = Pass("layer norm", Numerics.ROUNDING, _in_fewer_passes, Stage.LOWER + 10, needs_finite=True)
