"""Shortens chains of reshapes, and the arithmetic on shapes between them.

    reshape(reshape(x, a), b)  =  reshape(x, b)        shape(reshape(x, a))  =  a
    pack(a, b)[1]  =  b                                concat(a, [n])[:-1]  =  a

A read of a product's shape keeps the runtime from fusing the product with what follows. Every size
still comes from the request, so one that does not fit the signature fares as it did.
"""

from __future__ import annotations

from finalizer.graph.dimensions import product
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import match, op
from finalizer.graph.shape_values import slice_indices
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.workspace import Workspace


def _rewrite(editor: Editor, node: Node) -> None:
    if editor.workspace.is_replaceable(editor.graph[node.inputs[0]]):
        result = _RULES[node.op](editor, node, editor.graph[node.inputs[0]])
        if result and not editor.workspace.decisions.objection(editor.site(node)):
            editor.replace(node, result, None, [editor.graph[node.inputs[0]]])


def _cannot_fail(workspace: Workspace, node: Node) -> bool:
    """Whether the node is a reshape whose sizes are known to fit its input."""
    if node.op != "Reshape":
        return False
    before, after = (workspace.shapes.dims(each) for each in (node.inputs[0], node.tensor))
    return before is not None and after is not None and product(before) == product(after)


def _reshape(editor: Editor, node: Node, inner: Node) -> Tensor | None:
    workspace = editor.workspace
    if not _cannot_fail(workspace, inner):
        return None
    x, sizes = inner.inputs[0], workspace.shapes.sizes_in(node.inputs[1]) or (None,)
    if None in sizes or (-1 in sizes and not all(isinstance(n, int) and n for n in sizes)):
        return None  # Beside a size of 0, what -1 stands for depends on the input's shape.
    is_a_matrix = editor.graph[x].op != "Placeholder" and workspace.shapes.rank(x) == 2
    if is_a_matrix and sizes == (-1, *(workspace.shapes.dims(x) or ())[1:]):
        return x
    return editor.build(node).copy(node, [x, node.inputs[1]])


def _shape(editor: Editor, node: Node, inner: Node) -> Tensor | None:
    workspace, graph = editor.workspace, editor.graph
    if not _cannot_fail(workspace, inner) or graph.dtype(inner.inputs[1]) != node.attr("out_type"):
        return None
    sizes = inner.inputs[1]
    is_spelled_out = workspace.shapes.sizes_in(sizes) == workspace.shapes.dims(inner.tensor)
    # Where only its shape is read, the reshaped tensor must still be computed, as that may fail.
    is_read = any(user.op != "Shape" for user in graph.users(inner.name))
    return sizes if is_spelled_out and is_read else None


def _slice(editor: Editor, node: Node, inner: Node) -> Tensor | None:
    workspace = editor.workspace
    shapes = workspace.shapes
    if inner.op not in ("Pack", "ConcatV2") or shapes.rank(inner.tensor) != 1:
        return None
    sizes, indices = shapes.sizes_in(inner.tensor), slice_indices(shapes, node, 1)
    if not sizes or None in sizes or not indices or len(indices) > 1:
        return None
    (index,) = indices
    if inner.op == "Pack":
        is_inside = isinstance(index, int) and 0 <= index < len(sizes)
        return inner.inputs[index] if isinstance(index, int) and is_inside else None
    is_two_parts = len(inner.inputs) == 3 and shapes.full(inner.inputs[1]) == (1,)
    return inner.inputs[0] if is_two_parts and index == slice(0, -1, 1) else None


def _relu(editor: Editor, node: Node, inner: Node) -> Tensor | None:
    """Beside its layer, where the runtime may put it anyway, and where later passes expect it."""
    layer = op("BiasAdd", ..., name="layer", sole_use=True)
    if not (found := match(editor.graph, op("Reshape", layer, ..., sole_use=True), inner.tensor)):
        return None
    build = editor.build(node)
    return build.copy(inner, [build.copy(node, [found["layer"]]), inner.inputs[1]])


_RULES = {"Reshape": _reshape, "Shape": _shape, "StridedSlice": _slice}
_RULES |= dict.fromkeys(("Relu", "Relu6"), _relu)
PASS = Pass(
    "reshapes", Numerics.EXACT, at_each(_RULES, _rewrite), (Stage.FUSE + 10, Stage.FUSE + 30)
)
