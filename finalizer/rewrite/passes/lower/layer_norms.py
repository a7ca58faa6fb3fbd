"""Writes a layer norm with the fewest passes over its input.

    (normal * gamma + beta) @ W + b  =  normal @ (gamma W) + (beta @ W + b)

It avoids the form that oneDNN fuses: that takes an epsilon of its own, gives noise for a constant
row, and is made on a GPU too, where it has no kernel.
"""

from __future__ import annotations

import math

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layer_norm import LayerNorm
from finalizer.rewrite.forms.layers import bias_after
from finalizer.rewrite.forms.matmuls import Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, form_rule
from finalizer.rewrite.tags import STAYS_FINITE
from finalizer.rewrite.workspace import Workspace


@form_rule(ops.ADDS | {"BiasAdd"}, LayerNorm.match)
def _in_fewer_passes(at: Attempt, norm: LayerNorm) -> Replacement:
    at.require_private(norm.found)
    decline_if(why_not_regrouped(at.graph.dtype(norm.x)))
    build = at.build
    gamma, beta = (build.reshape(norm.found[name], [norm.width]) for name in ("gamma", "beta"))
    gamma = build.mul(gamma, math.sqrt(norm.width), "gamma")
    # The normalised rows over the root of their width. EuclideanNorm stores no squares.
    centred = build.sub(norm.x, build.op("Mean", [norm.x, [-1]], "mean", keep_dims=True), "centred")
    length = build.op("EuclideanNorm", [centred, [-1]], "length", keep_dims=True)
    spread = build.add(build.op("Square", [length], "squares"), norm.epsilon * norm.width, "spread")
    inverse = build.op("Rsqrt", [spread], "inverse")
    at.graph[inverse].role = STAYS_FINITE if norm.epsilon else ""
    normal = build.mul(centred, inverse, "normal")
    if layers := _layers_after(at.workspace, at.node):
        results = dict(_absorbing(at.editor, each, normal, gamma, beta) for each in layers)
        detail = "it reads its input fewer times, and gamma and beta are folded into the next layer"
        return Replacement(results, detail, [*norm.found.nodes, *(each.node for each in layers)])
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
