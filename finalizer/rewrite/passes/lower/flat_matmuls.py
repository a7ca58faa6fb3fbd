"""Multiplies all the rows of a batch of sequences by a kernel at once.

    x @ W  =  reshape(reshape(x, [-1, k]) @ W, shape(x)[:-1] + [n])

A batched product packs the kernel again for each sequence, and is not fused with its bias.
"""

from __future__ import annotations

from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.passes.canonical.tensordot import ROLE

_WORTH_RESHAPING_BYTES = 64 << 10


def _rewrite(editor: Editor, node: Node) -> None:
    workspace = editor.workspace
    if not (product := Matmul.match(workspace, node)):
        return
    if node.role == ROLE:  # It had this form in the source.
        editor.replace(node, flattened(editor, product), None)
        return
    is_one_matrix = all(size == 1 for size in (workspace.shapes.dims(product.x) or ())[:-2])
    if is_one_matrix or workspace.shapes.bytes(product.kernel) < _WORTH_RESHAPING_BYTES:
        return
    if editor.accepts(node, why_not_regrouped(editor.graph.dtype(product.kernel))):
        editor.replace(node, flattened(editor, product), "all sequences share one product")


def flattened(editor: Editor, product: Matmul) -> Tensor:
    build = editor.build(product.node)
    if editor.workspace.shapes.rank(product.x) == 2:
        operands = [product.x, product.kernel]
        return build.op("MatMul", operands, "flat", transpose_b=product.is_transposed)
    rows = build.reshape(product.x, [-1, product.rows], "rows")
    flat = build.op("MatMul", [rows, product.kernel], "flat", transpose_b=product.is_transposed)
    # Sizes taken from x, so that an x of the wrong width fails and is not cut up anew.
    bounds = [build.integers([bound]) for bound in (0, -1, 1)]
    leading = build.op("StridedSlice", [build.op("Shape", [product.x], "shape"), *bounds], "shape")
    sizes = build.concat([leading, build.integers([product.columns])], 0, "shape")
    return build.op("Reshape", [flat, sizes], "sequences")


PASS = Pass(
    "flat product", Numerics.ROUNDING, at_each(MATMUL_SPELLINGS, _rewrite), Stage.LOWER + 20
)
