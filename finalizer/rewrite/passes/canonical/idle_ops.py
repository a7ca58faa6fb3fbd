"""Drops the ops that change no value, yet keep the runtime from fusing their neighbours.

    x * 1  =  x          identity_n(y, x)[0]  =  y      where y needs x anyway

Both stand in every `tf.nn.silu`: the second is how a custom gradient is saved. Without them oneDNN
runs a convolution, its bias and its swish as one op.
"""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.patterns import Match, constant, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule
from finalizer.rewrite.tags import HAD_A_GRADIENT

_DEEPEST_SEARCH = 8
_BEFORE_A_SWISH = ops.ADDS | {"BiasAdd", "Mul", "Sub", "RealDiv", "Sigmoid"}


@rule(op("Mul", "x", constant(1, tolerance=0)), silent=True)
def _times_one(at: Attempt, found: Match) -> Replacement:
    require(not at.graph.is_reference(found["x"]))
    return Replacement(found["x"])


@rule(op("IdentityN", "y", ...), silent=True)
def _custom_gradient(at: Attempt, found: Match) -> Replacement:
    graph, y = at.graph, found["y"]
    require(not graph.is_reference(y) and not any(map(graph.uses, graph.outputs(at.node)[1:])))
    needed = {y}
    for _ in range(_DEEPEST_SEARCH):
        needed |= {each for t in needed if t.node not in graph.fed for each in graph[t].inputs}
    require(all(each in needed or at.workspace.is_fixed(each) for each in at.node.inputs))
    # Where a server knows the rank, it sees through both ops itself, and has fused the swish.
    source = graph[y]
    while source.op in _BEFORE_A_SWISH and source.name not in graph.fed:
        source = graph[source.inputs[0]]
    graph[y].tags |= set() if source.op in ("MatMul", "Reshape") else {HAD_A_GRADIENT}
    return Replacement(y)


PASS = Pass("idle op", Numerics.EXACT, _times_one | _custom_gradient, Stage.CANONICAL + 40)
