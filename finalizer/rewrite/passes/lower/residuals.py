"""Writes a residual connection so that oneDNN adds it as it writes the convolution's result.

    (conv(x, K) + b) + r  =  add_n(conv(x, K) + b, r)     where the shapes are equal

The runtime fuses a plain sum only if it can tell that nothing broadcasts, and it knows no shapes of
a request. AddN never broadcasts.
"""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule

_LAYER = op("BiasAdd", op("Conv2D", ..., sole_use=True), ..., name="layer", sole_use=True)


@rule(op(ops.ADDS, _LAYER, "shortcut"))
def _as_add_n(at: Attempt, found: Match) -> Replacement:
    layer, shortcut = found["layer"], found["shortcut"]
    require(not at.workspace.is_fixed(shortcut))
    require(require(at.shapes.dims(layer)) == at.shapes.dims(shortcut))
    result = at.build.op("AddN", [layer, shortcut], "residual")
    return Replacement(result, "the sum is written so that it fuses with its convolution")


PASS = Pass("residual", Numerics.ROUNDING, _as_add_n, Stage.FUSE + 50)
