"""Writes a dense layer on a sequence as one op, so that the other passes can see it.

    reshape(reshape(x, [-1, k]) @ W, shape(x)[:-1] + [n])  =  einsum("abi,io->abo", x, W)

That is how `tf.tensordot`, and so Keras 2 and `tf.layers`, apply a kernel to more than two axes.
`flat_matmuls` undoes this afterwards, so the report does not mention it.
"""

from __future__ import annotations

import string

from finalizer.graph.ir import Node
from finalizer.graph.patterns import match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each

ROLE = "tensordot"
_FLATTENED = op("Reshape", "source", "sizes", sole_use=True)
_TENSORDOT = op("Reshape", op("MatMul", _FLATTENED, "kernel", name="product", sole_use=True), ...)


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, graph, shapes = editor.workspace, editor.graph, editor.workspace.shapes
    found = match(graph, _TENSORDOT, node.tensor)
    product = found and Matmul.match(workspace, found.node("product"))
    if not found or not product or not all(map(workspace.is_replaceable, found.nodes)):
        return
    x = found["source"]
    if turned := match(graph, op("Transpose", "x", "axes", sole_use=True), x):
        axes = shapes.sizes_in(turned["axes"])
        x = turned["x"] if axes is not None and axes == tuple(range(len(axes))) else x
    given = shapes.dims(x)
    if not given or given[-1] != product.rows or not graph.dtype(x).is_floating:
        return
    is_same = shapes.dims(node.tensor) == (*given[:-1], product.columns)
    if (
        is_same
        and node.name not in workspace.steps
        and not workspace.decisions.objection(editor.site(node))
    ):
        leading = string.ascii_uppercase[: len(given) - 1]
        equation = f"{leading}i,{'oi' if product.is_transposed else 'io'}->{leading}o"
        result = editor.build(node).op("Einsum", [x, product.kernel], "einsum", equation=equation)
        graph[result].role = ROLE
        editor.replace(node, result, None)


PASS = Pass("tensordot", Numerics.ROUNDING, at_each({"Reshape"}, _rewrite), Stage.CANONICAL + 50)
