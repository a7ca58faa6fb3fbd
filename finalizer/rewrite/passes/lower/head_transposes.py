"""Keeps the transposes between attention's heads and positions away from oneDNN.

    transpose(x)  =  bitcast(transpose(bitcast(x, uint32)), float32)

oneDNN takes over each float transpose, and needs several times as long to start it as TensorFlow's
own kernel needs to move whole rows. A bitcast copies nothing.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph.ops.known import integers_in
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule

_SHORTEST_ROW = 16


@rule(op("Transpose", "x", "axes", where=lambda node: node.attr("T") == tf.float32))
def _as_integers(at: Attempt, found: Match) -> Replacement:
    shapes = at.workspace.declared_shapes  # The width decides only the speed.
    order = require(integers_in(shapes, found["axes"]))
    require(order != sorted(order) and order[-1] == len(order) - 1)
    require(((shapes.partial(found["x"]) or (None,))[-1] or 0) >= _SHORTEST_ROW)
    bits = at.build.op("Bitcast", [found["x"]], "bits", type=tf.uint32)
    moved = at.build.copy(at.node, [bits, found["axes"]], T=tf.uint32)
    return Replacement(at.build.op("Bitcast", [moved], "floats", type=tf.float32))


PASS = Pass("head transpose", Numerics.EXACT, _as_integers, Stage.FUSE + 80)
