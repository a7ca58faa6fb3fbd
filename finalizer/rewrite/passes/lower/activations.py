"""Spells GELU and hard swish the one way that oneDNN fuses with the layer before them.

    0.5 x erfc(-x / sqrt 2)  =  0.5 x (1 + erf(x / sqrt 2))
    gelu(reshape(x @ W + b))  =  reshape(gelu(x @ W + b))

The runtime matches a fixed tree of ops after sorting each op's operands by name. So the new nodes
are named after the layer's result, which then sorts first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import either, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.polynomials import Polynomial
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, form_rule, require
from finalizer.rewrite.tags import FUSED_GELU
from finalizer.rewrite.workspace import Workspace

_ROOT_HALF, _TANH_SCALE, _TANH_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def _gelu(build: Builder, x: Tensor) -> Tensor:
    return _gated(build, x, build.op("Erf", [build.mul(x, _ROOT_HALF, "scaled")], "erf"))


def _tanh_gelu(build: Builder, x: Tensor) -> Tensor:
    cubic = build.mul(_TANH_CUBIC, build.op("Pow", [x, build.number(3)], "cube"), "cubic")
    scaled = build.mul(_TANH_SCALE, build.add(x, cubic), "scaled")
    return _gated(build, x, build.op("Tanh", [scaled], "tanh"))


def _gated(build: Builder, x: Tensor, curve: Tensor) -> Tensor:
    return build.mul(build.mul(0.5, x, "half"), build.add(1, curve, "gate"), "gelu")


def _hard_swish(build: Builder, x: Tensor) -> Tensor:
    clipped = build.op("Relu6", [build.add(x, 3, "shifted")], "clipped")
    return build.mul(x, build.mul(clipped, 1 / 6, "gate"), "hard_swish")


@dataclass(frozen=True)
class _Activation:
    """x * (offset + scale * curve(p(x))). `argument` maps each power in p to its coefficient."""

    name: str
    offset: float
    scale: float
    argument: dict[int, float]
    fuses_with: Collection[str]
    spell: Callable[[Builder, Tensor], Tensor]


_TANH_ARGUMENT = {1: _TANH_SCALE, 3: _TANH_SCALE * _TANH_CUBIC}
_BY_CURVE = {
    "Erf": _Activation("GELU", 0.5, 0.5, {1: _ROOT_HALF}, {"MatMul"}, _gelu),
    "Erfc": _Activation("GELU", 0, 0.5, {1: -_ROOT_HALF}, {"MatMul"}, _gelu),
    "Tanh": _Activation("GELU", 0.5, 0.5, _TANH_ARGUMENT, {"MatMul"}, _tanh_gelu),
    "Relu6": _Activation(
        "hard swish", 0, 1 / 6, {0: 3, 1: 1}, {"Conv2D", "DepthwiseConv2dNative"}, _hard_swish
    ),
}


_Found = tuple[_Activation, Tensor, list[Node]]


def _recognise(workspace: Workspace, node: Node) -> _Found | None:
    """The float32 activation that ends at `node`, its input and its nodes."""
    if (graph := workspace.graph).dtype(node.tensor) != tf.float32:
        return None
    outer = Polynomial.of(graph, node.tensor)
    if len(outer.variables) != 2:
        return None
    x, curve = sorted(outer.variables, key=lambda each: graph[each].op in _BY_CURVE)
    if not (kind := _BY_CURVE.get(graph[curve].op)):
        return None
    inner = Polynomial.of(graph, graph[curve].inputs[0])
    terms: dict[tuple[Tensor, ...], float] = {(x, curve): kind.scale}
    if kind.offset:
        terms[x,] = kind.offset
    argument = {(x,) * power: value for power, value in kind.argument.items()}
    if outer.equals(terms) and inner.equals(argument):
        return kind, x, [*outer.nodes, graph[curve], *inner.nodes]
    return None


@form_rule({"Mul", "RealDiv"}, _recognise)
def _respell(at: Attempt, activation: _Found) -> Replacement:
    kind, x, nodes = activation
    biased = op("BiasAdd", op(kind.fuses_with, ..., sole_use=True), ..., name="layer")
    found = at.match(either(biased, op("Reshape", biased, "sizes")), x)
    found = replace(found, nodes=(*nodes, *found.nodes))
    require(all(map(at.workspace.is_replaceable, found.nodes)))
    at.require_private(found)
    result = kind.spell(Builder.sorting_after(at.graph, found["layer"]), found["layer"])
    at.graph[result].role = FUSED_GELU if kind.name == "GELU" else ""
    if "sizes" in found:
        result = at.build.copy(at.graph[x], [result, found["sizes"]])
    return Replacement(result, f"{kind.name} is written so that it fuses with its layer")


PASS = Pass("activation", Numerics.ROUNDING, _respell, Stage.FUSE + 20)
