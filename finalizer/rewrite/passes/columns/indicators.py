"""Takes the sparse machinery out of indicator columns on dense inputs.

sparse_to_dense(where(m), shape(x), f(gather_nd(x, where(m))), d)  =  select(m, f(x), d)
sum(one_hot(ids), axis=-2)  =  one_hot(squeeze(ids)), where a row has one id
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.ops.known import integers_in
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.analysis.id_ranges import IdRanges
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.columns.dense_values import on_dense, picked_by, skipped_nodes
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule

_SCATTERED = op("SparseToDense", op("Where", "mask", name="indices"), "shape", "values", "default")
_ONE_HOT = op(
    "OneHot", "ids", ..., name="one_hot", sole_use=True, where=lambda n: n.attr("axis") == -1
)


@rule(_SCATTERED)
def _stay_dense(at: Attempt, found: Match) -> Replacement:
    require(at.graph.dtype(mask := found["mask"]) == tf.bool)
    reason = "its values do not each follow from one value of a dense input"
    require(require(at.shapes.dims(mask), reason) == at.shapes.sizes_in(found["shape"]), reason)
    source_of = picked_by(at.editor, found["indices"])
    dense = on_dense(at.editor, IdRanges(at.workspace), at.build, found["values"], source_of)
    results = {at.node.tensor: at.build.where(mask, require(dense, reason), found["default"])}
    return Replacement(results, "a dense input stays dense", skipped_nodes(at.graph, results))


@rule(op("Sum", _ONE_HOT, "axes", where=lambda node: not node.attr("keep_dims")))
def _drop_sum_of_one(at: Attempt, found: Match) -> Replacement:
    *outer, count = require(at.shapes.dims(found["ids"]))
    require(count == 1 and integers_in(at.shapes, found["axes"]) in ([-2], [len(outer)]))
    ids, one_hot = at.build.squeeze(found["ids"], [len(outer)], "ids"), found.node("one_hot")
    return Replacement(at.build.copy(one_hot, [ids, *one_hot.inputs[1:]]))


def _run(editor: Editor) -> None:
    _stay_dense(editor)
    if editor.changed:
        editor.workspace.forget_shapes()  # SparseToDense hid that the batch size stays.
        _drop_sum_of_one(editor)


PASS = Pass("dense indicator", Numerics.EXACT, _run, Stage.COLUMNS + 30)
