"""Frees the reshape that ends a `tf.repeat` of the signature's size, so that the repeat can move.

    reshape(tile(user), [n, k])  =  reshape(tile(user), [-1, k])    and the request must make n rows

For a user of shape [1, k], TensorFlow writes the left form, which fits only that one row.
"""

from __future__ import annotations

from finalizer.graph.dimensions import product, quotient
from finalizer.graph.ir import Node
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.repeats import find_repeat
from finalizer.rewrite.passes.base import Editor, Pass, at_each
from finalizer.rewrite.passes.rates.draft import Draft


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, (x, shape) = editor.workspace, node.inputs
    before, after = workspace.shapes.dims(x), workspace.shapes.dims(node.tensor)
    if not before or not after or product(before) == product(after):
        return
    if not all(isinstance(size, int) and size for size in after[1:]):
        return
    rows = quotient(product(before), product(after[1:]))
    is_spelled_out = workspace.shapes.sizes_in(shape) == after
    if (
        rows is None
        or not is_spelled_out
        or not find_repeat(workspace.declared_shapes, node.tensor)
    ):
        return
    if editor.accepts(node):
        draft = Draft(editor, node, [node, editor.graph[x]])
        draft.known_sizes[after[0]] = draft.element(shape, 0)
        draft.require_equal(rows, after[0], x)
        editor.replace(node, draft.checked(draft.reshaped(x, [rows, *after[1:]], x)), None)


def _run(editor: Editor) -> None:
    at_each({"Reshape"}, _rewrite)(editor)
    if editor.changed:
        editor.workspace.forget_shapes()  # The rows are now known by what they are made of.


PASS = Pass("once per request", Numerics.ROUNDING, _run)
