"""Writes a dense layer on a sequence as one op, so that the other passes can see it.

    reshape(reshape(x, [-1, k]) @ W, shape(x)[:-1] + [n])  =  einsum("abi,io->abo", x, W)

That is how `tf.tensordot`, and so Keras 2 and `tf.layers`, apply a kernel to more than two axes.
`flat_matmuls` undoes this afterwards, so the report does not mention it.
"""

from __future__ import annotations

import string

from finalizer.graph.patterns import Match, match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule

ROLE = "tensordot"
_FLATTENED = op("Reshape", "source", "sizes", sole_use=True)
_MATMUL = op("MatMul", _FLATTENED, "kernel", name="matmul", sole_use=True)


@rule(op("Reshape", _MATMUL, ...), silent=True)
def _as_einsum(at: Attempt, found: Match) -> Replacement:
    matmul, x = require(Matmul.match(at.workspace, found.node("matmul"))), found["source"]
    if turned := match(at.graph, op("Transpose", "x", "axes", sole_use=True), x):
        axes = at.shapes.sizes_in(turned["axes"])
        x = turned["x"] if axes is not None and axes == tuple(range(len(axes))) else x
    *outer, width = require(at.shapes.dims(x))
    require(width == matmul.rows and at.shapes.dims(at.node.tensor) == (*outer, matmul.columns))
    require(at.graph.dtype(x).is_floating and not at.workspace.is_fixed(matmul.x))
    leading = string.ascii_uppercase[: len(outer)]
    equation = f"{leading}i,{'oi' if matmul.is_transposed else 'io'}->{leading}o"
    result = at.build.op("Einsum", [x, matmul.kernel], "einsum", equation=equation)
    at.graph[result].role = ROLE
    return Replacement(result)


PASS = Pass("tensordot", Numerics.ROUNDING, _as_einsum, Stage.CANONICAL + 50)
