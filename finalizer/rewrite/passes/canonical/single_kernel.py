"""Gives a batched product its one kernel as a plain matrix, so that the other passes can see it.

    x @ stack([W])  =  x @ W     where x has at least as many axes

Transformers' tied output layers come in the left form.
"""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.ir import Node
from finalizer.graph.patterns import match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, at_each

_PRODUCTS = ops.MATMULS - {"MatMul", "BatchMatMul"}  # Those two do not broadcast.
_WRAPPED = op({"Pack", "ExpandDims", "Reshape"}, "matrix", ...)


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, (x, kernel) = editor.workspace, node.inputs
    found = match(editor.graph, _WRAPPED, kernel) if workspace.is_fixed(kernel) else None
    if not found or workspace.why_kept_as_is(kernel):
        return
    matrix, wrapped = (workspace.shapes.full(each) or () for each in (found["matrix"], kernel))
    is_same = len(matrix) == 2 and wrapped == (1,) * (len(wrapped) - 2) + matrix
    if is_same and (workspace.shapes.rank(x) or 0) >= len(wrapped) and editor.accepts(node):
        editor.replace(node, editor.build(node).copy(node, [x, found["matrix"]]), None)


PASS = Pass("single kernel", Numerics.ROUNDING, at_each(_PRODUCTS, _rewrite))
