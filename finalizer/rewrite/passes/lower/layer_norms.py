"""Writes a layer norm with the fewest passes over its input.

    (normal * gamma + beta) @ W + b  =  normal @ (gamma W) + (beta @ W + b)

It avoids the form that oneDNN fuses: that takes an epsilon of its own, gives noise for a constant
row, and is made on a GPU too, where it has no kernel.
"""

from __future__ import annotations

import math

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layer_norm import LayerNorm
from finalizer.rewrite.forms.layers import bias_after
from finalizer.rewrite.forms.matmuls import Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.tags import STAYS_FINITE
from finalizer.rewrite.workspace import Workspace


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, dtype = editor.workspace, editor.graph.dtype(node.tensor)
    if not dtype.is_floating or not (norm := LayerNorm.match(workspace, node)):
        return
    other = norm.found.outside_user()
    reason = other and f"{other.label} reads a value inside it"
    if not editor.accepts(node, reason or why_not_regrouped(dtype)):
        return
    build = editor.build(node)
    gamma, beta = (build.reshape(norm.found[name], [norm.width]) for name in ("gamma", "beta"))
    gamma = build.op("Mul", [gamma, build.number(math.sqrt(norm.width))], "gamma")
    normal = _of_length_one(editor, build, norm)
    if layers := _layers_after(workspace, node):
        results = dict(_absorbing(editor, each, normal, gamma, beta) for each in layers)
        detail = "it takes fewer passes, and its gamma and beta are folded into the next layer"
        editor.replace(node, results, detail, [*norm.found.nodes, *(p.node for p in layers)])
    else:
        result = build.op("BiasAdd", [build.op("Mul", [normal, gamma], "scaled"), beta], "norm")
        editor.replace(node, result, "it takes fewer passes")


def _of_length_one(editor: Editor, build: Builder, norm: LayerNorm) -> Tensor:
    """The normalised rows over the root of their width. EuclideanNorm stores no squares."""
    last = build.integers([-1])
    mean = build.op("Mean", [norm.x, last], "mean", keep_dims=True)
    centred = build.op("Sub", [norm.x, mean], "centred")
    length = build.op("EuclideanNorm", [centred, last], "length", keep_dims=True)
    terms = [build.op("Square", [length], "squares"), build.number(norm.epsilon * norm.width)]
    inverse = build.op("Rsqrt", [build.op("AddV2", terms, "spread")], "inverse")
    editor.graph[inverse].role = STAYS_FINITE if norm.epsilon else ""
    return build.op("Mul", [centred, inverse], "normal")


def _layers_after(workspace: Workspace, node: Node) -> list[Matmul]:
    """Empty unless only dense layers read the norm, each with a bias and a kernel of its own."""
    layers = []
    for user in workspace.graph.users(node.name):
        product = Matmul.match(workspace, user) if workspace.is_replaceable(user) else None
        bias = product and bias_after(workspace, product)[1]
        if not product or product.x != node.tensor or not bias or not workspace.is_fixed(bias):
            return []
        is_shared = any(each.origin != user.origin for each in workspace.live_users(product.kernel))
        if is_shared or any(map(workspace.why_kept_as_is, (product.kernel, bias))):
            return []
        layers.append(product)
    return layers


def _absorbing(
    editor: Editor, product: Matmul, normal: Tensor, gamma: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The layer's result, and the same from the normalised rows."""
    build, (last, bias) = editor.build(product.node), bias_after(editor.workspace, product)
    assert bias
    turned = product.is_transposed
    scales = gamma if turned else build.reshape(gamma, [-1, 1])
    kernel = build.op("Mul", [product.kernel, scales], "kernel")
    shift = build.op("MatMul", [build.reshape(beta, [1, -1]), product.kernel], transpose_b=turned)
    bias = build.op("AddV2", [bias, build.reshape(shift, [-1])], "bias")
    return last.tensor, build.copy(last, [build.copy(product.node, [normal, kernel]), bias])


PASS = Pass(
    "layer norm",
    Numerics.ROUNDING,
    at_each(ops.ADDS | {"BiasAdd"}, _rewrite),
    Stage.LOWER + 10,
    needs_finite=True,
)
