"""Shortens chains of reshapes, and the arithmetic on shapes between them.

    reshape(reshape(x, a), b)  =  reshape(x, b)        shape(reshape(x, a))  =  a
    pack(a, b)[1]  =  b                                concat(a, [n])[:-1]  =  a

A read of a matmul's shape keeps the runtime from fusing the matmul with what follows. Every size
still comes from the request, so one that does not fit the signature fares as it did.
"""

from __future__ import annotations

from finalizer.graph.dimensions import product
from finalizer.graph.ir import Node
from finalizer.graph.ops.known import slice_indices
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule

_RESHAPE = op("Reshape", "x", "sizes", name="inner")
_BIASED = op("BiasAdd", ..., name="layer", sole_use=True)


def _inner(at: Attempt) -> Node:
    """The op before the matched one. One on weights alone is cached, and so costs nothing."""
    require(not at.workspace.is_fixed(at.node.inputs[0]))
    return at.graph[at.node.inputs[0]]


def _cannot_fail(at: Attempt, found: Match) -> bool:
    """Whether the inner reshape's sizes are known to fit its input."""
    before, after = at.shapes.dims(found["x"]), at.shapes.dims(found["inner"])
    return before is not None and after is not None and product(before) == product(after)


@rule(op("Reshape", _RESHAPE, "outer"), silent=True)
def _reshape(at: Attempt, found: Match) -> Replacement:
    inner, x, sizes = _inner(at), found["x"], require(at.shapes.sizes_in(found["outer"]))
    require(_cannot_fail(at, found) and None not in sizes)
    # Beside a size of 0, what -1 stands for depends on the input's shape.
    require(-1 not in sizes or all(isinstance(n, int) and n for n in sizes))
    is_a_matrix = at.graph[x].op != "Placeholder" and at.shapes.rank(x) == 2
    if is_a_matrix and sizes == (-1, *(at.shapes.dims(x) or ())[1:]):
        return Replacement(x, bypassed=[inner])
    return Replacement(at.build.copy(at.node, [x, found["outer"]]), bypassed=[inner])


@rule(op("Shape", _RESHAPE), silent=True)
def _shape(at: Attempt, found: Match) -> Replacement:
    inner, sizes = _inner(at), found["sizes"]
    require(_cannot_fail(at, found) and at.graph.dtype(sizes) == at.node.attr("out_type"))
    require(at.shapes.sizes_in(sizes) == at.shapes.dims(inner.tensor))
    # Where only its shape is read, the reshaped tensor must still be computed, as that may fail.
    require(any(user.op != "Shape" for user in at.graph.users(inner.name)))
    return Replacement(sizes, bypassed=[inner])


@rule(op("StridedSlice", op({"Pack", "ConcatV2"}, ..., name="vector"), ...), silent=True)
def _slice(at: Attempt, found: Match) -> Replacement:
    inner, shapes = _inner(at), at.shapes
    require(shapes.rank(found["vector"]) == 1)
    sizes = require(shapes.sizes_in(found["vector"]))
    index, *others = require(slice_indices(shapes, at.node, 1))
    require(None not in sizes and not others)
    if inner.op == "Pack" and isinstance(index, int) and 0 <= index < len(sizes):
        return Replacement(inner.inputs[index], bypassed=[inner])
    require(inner.op == "ConcatV2" and len(inner.inputs) == 3 and index == slice(0, -1, 1))
    require(shapes.full(inner.inputs[1]) == (1,))
    return Replacement(inner.inputs[0], bypassed=[inner])


@rule(op({"Relu", "Relu6"}, op("Reshape", _BIASED, "sizes", sole_use=True)), silent=True)
def _relu(at: Attempt, found: Match) -> Replacement:
    """Beside its layer, where the runtime may put it anyway, and where later passes expect it."""
    inner, activated = _inner(at), at.build.copy(at.node, [found["layer"]])
    return Replacement(at.build.copy(inner, [activated, found["sizes"]]), bypassed=[inner])


_RULES = _reshape | _shape | _slice | _relu
PASS = Pass("reshapes", Numerics.EXACT, _RULES, (Stage.FUSE + 10, Stage.FUSE + 30))
