"""Runs a 1x1 convolution of a single pixel, as in squeeze-and-excitation, as a matrix product.

    conv(x, K)  =  x @ K[0, 0]

oneDNN takes several times as long to start a convolution, and at this size starting is all it does.
"""

from __future__ import annotations

from finalizer.graph.ir import Node
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.passes.lower.flat_matmuls import flattened

_LARGEST_KERNEL_BYTES = 512 << 10  # Beyond it, a convolution gains more by packing it only once.


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, (x, kernel) = editor.workspace, node.inputs
    if node.attr("data_format") != "NHWC" or node.attr("padding") == "EXPLICIT":
        return
    given, shape = workspace.shapes.dims(x), workspace.shapes.full(kernel)
    if not given or not shape or not given[1:] == shape[:3] == (1, 1, shape[2]):
        return
    if not workspace.is_fixed(kernel) or max(node.attr("strides")) > 1:
        return
    if workspace.shapes.bytes(kernel) > _LARGEST_KERNEL_BYTES:
        return
    reason = workspace.why_kept_as_is(kernel) or why_not_regrouped(editor.graph.dtype(x))
    if editor.accepts(node, reason):
        matrix = editor.build(node).reshape(kernel, shape[2:], "kernel")
        product = Matmul(node, x, matrix, False, shape[2], shape[3])
        editor.replace(node, flattened(editor, product), "it runs as a matrix product")


PASS = Pass("single pixel", Numerics.ROUNDING, at_each({"Conv2D"}, _rewrite), Stage.LOWER + 40)
