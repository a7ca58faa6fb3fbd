"""Stores a kernel the way round that the CPU's matrix product reads fastest.

    matmul(x, K, transpose_b=True)  =  matmul(x, K')     with K' = transpose(K) stored

TensorFlow repacks a transposed kernel on every request, which can take longer than the product.
A kernel that must stay transposed goes to the batched op, which oneDNN runs faster that way round.
"""

from __future__ import annotations

from finalizer.graph.ir import Node
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, at_each
from finalizer.rewrite.workspace import Workspace

_WORTH_BATCHING_BYTES = 1 << 20


def _rewrite(editor: Editor, node: Node) -> None:
    workspace = editor.workspace
    product = Matmul.match(workspace, node)
    if not product or not product.is_transposed:
        return
    is_large = workspace.shapes.bytes(product.kernel) > SMALL_BYTES
    if is_large and editor.accepts(node, _objection(workspace, product)):
        build = editor.build(node)
        result = product.with_operands(build, product.x, build.transpose(product.kernel))
        detail = f"the kernel is stored as {product.rows}x{product.columns}, not transposed"
        editor.replace(node, result, detail)


def _objection(workspace: Workspace, product: Matmul) -> str | None:
    for user in workspace.live_users(product.kernel):
        other = Matmul.match(workspace, user)
        if not other or not other.is_transposed or other.kernel != product.kernel:
            return f"{user.label} shares the kernel, which would be stored twice"
    dtype = workspace.graph.dtype(product.kernel)
    return workspace.why_kept_as_is(product.kernel) or why_not_regrouped(dtype)


def _batch(editor: Editor, node: Node) -> None:
    product = Matmul.match(editor.workspace, node)
    if not product or not product.is_transposed:
        return
    is_large = editor.workspace.shapes.bytes(product.kernel) >= _WORTH_BATCHING_BYTES
    if is_large and editor.accepts(node, why_not_regrouped(editor.graph.dtype(product.kernel))):
        build = editor.build(node)
        rows = build.op("ExpandDims", [product.x, build.integers(0)], "rows")
        batched = build.op("BatchMatMulV2", [rows, product.kernel], "batched", adj_y=True)
        editor.replace(node, build.op("Squeeze", [batched], "rows", squeeze_dims=[0]), None)


PASS = Pass("layout", Numerics.ROUNDING, at_each(MATMUL_SPELLINGS, _rewrite))
BATCHED = Pass("layout", Numerics.ROUNDING, at_each({"MatMul"}, _batch))
