"""Runs a large product with a fixed kernel in bfloat16.

    f(x @ W + b)  ~  float32(f(bfloat16(x) @ bfloat16(W) + bfloat16(b)))

The sums are still taken in float32. The bias and a ReLU or GELU stay next to the product, so that
oneDNN fuses them.
"""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layers import bias_and_activation_after
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.tags import NARROW_PRODUCT
from finalizer.rewrite.workspace import Workspace

_SMALLEST_BYTES = 256 << 10  # Below this, the casts take what the product saves.
_RELUS = frozenset({"Relu", "Relu6"})


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, graph = editor.workspace, editor.graph
    if not (workspace.options.products and workspace.decisions.judged):
        return
    product = Matmul.match(workspace, node)
    if not product or graph.dtype(product.kernel) != tf.float32:
        return
    may_be_a_vector = node.op == "Einsum" and (workspace.shapes.rank(product.x) or 0) < 2
    if may_be_a_vector or workspace.shapes.bytes(product.kernel) < _SMALLEST_BYTES:
        return
    if not editor.accepts(node, _objection(workspace, product)):
        return
    build = editor.build(node)
    operands = [build.cast(each, tf.bfloat16, "bfloat16") for each in node.inputs]
    # Never an Einsum: with oneDNN off, that takes its sums in bfloat16 too.
    kind, flag = ("MatMul", "transpose_b") if node.op == "MatMul" else ("BatchMatMulV2", "adj_y")
    last, result = node, build.op(kind, operands, "product", **{flag: product.is_transposed})
    graph[result].role = NARROW_PRODUCT
    if after := bias_and_activation_after(workspace, node):
        bias, *activation = after
        addend = build.cast(bias.inputs[1], tf.bfloat16, "bias")
        last, result = bias, build.copy(bias, [result, addend], T=tf.bfloat16)
        kinds = {each.op for each in activation}
        if activation and (kinds <= _RELUS or kinds & {"Erf", "Pow"}):
            last, result = activation[-1], _copied(editor, activation, bias, result)
    detail = f"the {product.rows}x{product.columns} product runs in bfloat16"
    editor.replace(node, {last.tensor: build.cast(result, tf.float32)}, detail)
    workspace.reduced_precision["bfloat16 products"] = None


def _objection(workspace: Workspace, product: Matmul) -> str | None:
    for user in workspace.live_users(product.kernel):
        if not Matmul.match(workspace, user):
            return f"{user.label} shares the kernel, which would be stored twice"
    return workspace.why_kept_as_is(product.kernel) or workspace.why_not_lossy([product.node])


def _copied(editor: Editor, nodes: list[Node], layer: Node, narrow: Tensor) -> Tensor:
    """Named after the layer, since the runtime matches operands in the order of their names."""
    graph, copies = editor.graph, {layer.tensor: narrow}
    build = editor.build(replace(graph[narrow], origin=("", narrow.node)))
    for node in nodes:
        inputs = [
            copies.get(each) or build.constant(graph.constant_value(each), tf.bfloat16)
            for each in node.inputs
        ]
        copies[node.tensor] = build.op(node.op, inputs, node.name.rpartition("/")[2])
    return copies[nodes[-1].tensor]


PASS = Pass(
    "narrow product", Numerics.LOSSY, at_each(MATMUL_SPELLINGS, _rewrite), Stage.QUANTISE + 20
)
