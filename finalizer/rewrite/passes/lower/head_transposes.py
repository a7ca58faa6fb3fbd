"""Keeps the transposes between attention's heads and positions away from oneDNN.

    transpose(x)  =  bitcast(transpose(bitcast(x, uint32)), float32)

oneDNN takes over each float transpose, and needs several times as long to start it as TensorFlow's
own kernel needs to move whole rows. A bitcast copies nothing.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.ir import Node
from finalizer.graph.shape_values import integers_in
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each

_SHORTEST_ROW = 16


def _rewrite(editor: Editor, node: Node) -> None:
    # The width decides only the speed.
    shapes, (x, axes) = editor.workspace.declared_shapes, node.inputs
    order, width = integers_in(shapes, axes), (shapes.partial(x) or (None,))[-1]
    moves_rows = order and order != sorted(order) and order[-1] == len(order) - 1
    if not moves_rows or (width or 0) < _SHORTEST_ROW or node.attr("T") != tf.float32:
        return
    if editor.accepts(node):
        build = editor.build(node)
        moved = build.copy(
            node, [build.op("Bitcast", [x], "bits", type=tf.uint32), axes], T=tf.uint32
        )
        editor.replace(node, build.op("Bitcast", [moved], "floats", type=tf.float32), None)


PASS = Pass("head transpose", Numerics.EXACT, at_each({"Transpose"}, _rewrite), Stage.FUSE + 80)
