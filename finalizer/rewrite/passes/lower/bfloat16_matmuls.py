"""Runs a large matmul with a fixed kernel in bfloat16.

    f(x @ W + b)  ~  float32(f(bfloat16(x) @ bfloat16(W) + bfloat16(b)))

The sums are still taken in float32. The bias and a ReLU or GELU stay next to the matmul, so that
oneDNN fuses them.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layers import bias_and_activation_after
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.index.searches import scoring_nodes
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, form_rule, require
from finalizer.rewrite.tags import BFLOAT16_MATMUL

_SMALLEST_BYTES = 256 << 10  # Below this, the casts take what the matmul saves.
_RELUS = frozenset({"Relu", "Relu6"})


@form_rule(MATMUL_SPELLINGS, Matmul.match)
def _in_bfloat16(at: Attempt, matmul: Matmul) -> Replacement:
    workspace, node, build, kernel = at.workspace, at.node, at.build, matmul.kernel
    require(workspace.options.products and workspace.decisions.judged)
    require(at.graph.dtype(kernel) == tf.float32 and at.shapes.bytes(kernel) >= _SMALLEST_BYTES)
    require(node.op != "Einsum" or (at.shapes.rank(matmul.x) or 0) >= 2)  # Else, maybe a vector.
    is_search = workspace.options.top_k and node in at.editor.once(scoring_nodes)
    require(not is_search, "--top-k promises exact scores")
    at.require_own_kernel(kernel, lambda user: Matmul.match(workspace, user))
    decline_if(workspace.why_kept_as_is(kernel) or workspace.why_not_lossy([node]))
    operands = [build.cast(each, tf.bfloat16, "bfloat16") for each in node.inputs]
    # Never an Einsum: with oneDNN off, that takes its sums in bfloat16 too.
    kind, flag = ("MatMul", "transpose_b") if node.op == "MatMul" else ("BatchMatMulV2", "adj_y")
    last, result = node, build.op(kind, operands, "matmul", **{flag: matmul.is_transposed})
    at.graph[result].role = BFLOAT16_MATMUL
    if after := bias_and_activation_after(workspace, node):
        bias, *activation = after
        addend = build.cast(bias.inputs[1], tf.bfloat16, "bias")
        last, result = bias, build.copy(bias, [result, addend], T=tf.bfloat16)
        kinds = {each.op for each in activation}
        if activation and (kinds <= _RELUS or kinds & {"Erf", "Pow"}):
            last, result = activation[-1], _copied(at.graph, activation, bias, result)
    return Replacement(
        {last.tensor: build.cast(result, tf.float32)},
        f"the {matmul.rows}x{matmul.columns} matmul runs in bfloat16",
        then=lambda _: workspace.reduced_precision.setdefault("bfloat16 products"),
    )


def _copied(graph: Graph, nodes: list[Node], layer: Node, quantised: Tensor) -> Tensor:
    build, copies = Builder.sorting_after(graph, quantised), {layer.tensor: quantised}
    for node in nodes:
        inputs = [
            copies.get(each) or build.constant(graph.constant_value(each), tf.bfloat16)
            for each in node.inputs
        ]
        copies[node.tensor] = build.op(node.op, inputs, node.name.rpartition("/")[2])
    return copies[nodes[-1].tensor]


PASS = Pass("narrow product", Numerics.LOSSY, _in_bfloat16, Stage.QUANTISE + 20)
