"""Gives a batched matmul its one kernel as a plain matrix, so that the other passes can see it.

    x @ stack([W])  =  x @ W     where x has at least as many axes

Transformers' tied output layers come in the left form.
"""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.patterns import Match, fixed, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule

_BROADCASTING = ops.MATMULS - {"MatMul", "BatchMatMul"}


@rule(op(_BROADCASTING, "x", fixed("kernel")))
def _unwrap(at: Attempt, found: Match) -> Replacement:
    x, kernel = found["x"], found["kernel"]
    matrix = at.match(op({"Pack", "ExpandDims", "Reshape"}, "matrix", ...), kernel)["matrix"]
    inner, outer = (require(at.shapes.full(each)) for each in (matrix, kernel))
    require(len(inner) == 2 and outer == (1,) * (len(outer) - 2) + inner)
    require((at.shapes.rank(x) or 0) >= len(outer) and not at.workspace.why_kept_as_is(kernel))
    return Replacement(at.build.copy(at.node, [x, matrix]))


PASS = Pass("single kernel", Numerics.ROUNDING, _unwrap, Stage.CANONICAL + 30)
