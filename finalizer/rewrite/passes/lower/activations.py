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
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.patterns import either, match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.polynomials import Polynomial
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.tags import FUSED_GELU

_FUSED_DTYPE = tf.float32
_ROOT_HALF, _TANH_SCALE, _TANH_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def _gelu(build: Builder, x: Tensor) -> Tensor:
    scaled = build.op("Mul", [x, build.number(_ROOT_HALF)], "scaled")
    return _half_of_x_times_one_plus(build, x, build.op("Erf", [scaled], "erf"))


def _tanh_gelu(build: Builder, x: Tensor) -> Tensor:
    cube = build.op("Pow", [x, build.number(3)], "cube")
    cubic = build.op("Mul", [build.number(_TANH_CUBIC), cube], "cubic")
    scaled = build.op("Mul", [build.number(_TANH_SCALE), build.op("AddV2", [x, cubic])], "scaled")
    return _half_of_x_times_one_plus(build, x, build.op("Tanh", [scaled], "tanh"))


def _half_of_x_times_one_plus(build: Builder, x: Tensor, curve: Tensor) -> Tensor:
    half = build.op("Mul", [build.number(0.5), x], "half")
    return build.op("Mul", [half, build.op("AddV2", [build.number(1), curve], "gate")], "gelu")


def _hard_swish(build: Builder, x: Tensor) -> Tensor:
    clipped = build.op("Relu6", [build.op("AddV2", [x, build.number(3)], "shifted")], "clipped")
    gate = build.op("Mul", [clipped, build.number(1 / 6)], "gate")
    return build.op("Mul", [x, gate], "hard_swish")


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


def _recognise(graph: Graph, node: Node) -> tuple[_Activation, Tensor, list[Node]] | None:
    """The activation that ends at `node`, its input and its nodes."""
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


def _rewrite(editor: Editor, node: Node) -> None:
    graph = editor.graph
    if graph.dtype(node.tensor) != _FUSED_DTYPE or not (recognised := _recognise(graph, node)):
        return
    kind, x, nodes = recognised
    biased = op("BiasAdd", op(kind.fuses_with, ..., sole_use=True), ..., name="layer")
    found = match(graph, either(biased, op("Reshape", biased, "sizes")), x)
    if not found or not all(map(editor.workspace.is_replaceable, [*nodes, *found.nodes])):
        return
    inside = [*nodes, *found.nodes]
    users = (user for each in inside[1:] for user in graph.users(each.name))
    other = next((user for user in users if user not in inside), None)
    if editor.accepts(node, f"{other.label} reads a value inside it" if other else None):
        layer = found.node("layer")
        result = kind.spell(editor.build(replace(layer, origin=("", layer.name))), layer.tensor)
        graph[result].role = FUSED_GELU if kind.name == "GELU" else ""
        if "sizes" in found:
            result = editor.build(node).copy(graph[x], [result, found["sizes"]])
        editor.replace(node, result, f"{kind.name} is written so that it fuses with its layer")


PASS = Pass("activation", Numerics.ROUNDING, at_each({"Mul", "RealDiv"}, _rewrite), Stage.FUSE + 20)
