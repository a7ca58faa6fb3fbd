"""Takes the sparse machinery out of indicator columns on dense inputs.

sparse_to_dense(where(m), shape(x), f(gather_nd(x, where(m))), d)  =  select(m, f(x), d)
sum(one_hot(ids), axis=-2)  =  one_hot(squeeze(ids)), where a row has one id
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.ir import Node
from finalizer.graph.patterns import match, op
from finalizer.graph.shape_values import integers_in
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.passes.columns.dense_values import on_dense, picked_by, skipped_nodes

_SCATTERED = op("SparseToDense", op("Where", "mask", name="indices"), "shape", "values", "default")
_ONE_HOT = op(
    "OneHot", "ids", ..., name="one_hot", sole_use=True, where=lambda n: n.attr("axis") == -1
)


def _stay_dense(editor: Editor, node: Node) -> None:
    graph, shapes = editor.graph, editor.workspace.shapes
    found = match(graph, _SCATTERED, node.tensor)
    if not found or graph.dtype(found["mask"]) != tf.bool:
        return
    dims, build, dense = shapes.dims(found["mask"]), editor.build(node), None
    if dims and shapes.sizes_in(found["shape"]) == dims:
        source_of = picked_by(editor, found["indices"])
        dense = on_dense(editor, IdRanges(editor.workspace), build, found["values"], source_of)
    if not dense:
        editor.decline(node, "its values do not each follow from one value of a dense input")
    elif editor.accepts(node):
        results = {node.tensor: build.op("SelectV2", [found["mask"], dense, found["default"]])}
        detail = "a dense input stays dense"
        editor.replace(node, results, detail, skipped_nodes(graph, results))


def _drop_sum_of_one(editor: Editor, node: Node) -> None:
    shapes = editor.workspace.shapes
    found = match(editor.graph, op("Sum", _ONE_HOT, "axes"), node.tensor)
    if not found or node.attr("keep_dims") or not (dims := shapes.dims(found["ids"])):
        return
    last = len(dims) - 1
    is_over_ids = integers_in(shapes, found["axes"]) in ([-2], [last])
    if dims[last] == 1 and is_over_ids and editor.accepts(node):
        build, one_hot = editor.build(node), found.node("one_hot")
        ids = build.op("Squeeze", [found["ids"]], "ids", squeeze_dims=[last])
        editor.replace(node, build.copy(one_hot, [ids, *one_hot.inputs[1:]]), None)


def _run(editor: Editor) -> None:
    at_each({"SparseToDense"}, _stay_dense)(editor)
    if editor.changed:
        editor.workspace.forget_shapes()  # SparseToDense hid that the batch size stays.
        at_each({"Sum"}, _drop_sum_of_one)(editor)


PASS = Pass("dense indicator", Numerics.EXACT, _run, Stage.COLUMNS + 30)
