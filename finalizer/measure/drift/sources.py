"""The ops behind each output of a model, and whether its weights are among them."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from finalizer.base.walk import walk
from finalizer.graph.dataflow import Dataflow, Value, stored_shape
from finalizer.graph.ir import Node
from finalizer.runtime.meta_graph import VARIABLE_OPS
from finalizer.runtime.op_libraries import is_custom

_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_OPAQUE_OPS = VARIABLE_OPS | {"XlaCallModule"}


@dataclass(frozen=True)
class Sources:
    ops: frozenset[str]
    has_weights: bool


def sources_of(flow: Dataflow, tensor: str) -> Sources:
    """A tensor that only lends its shape does not count as a weight."""

    def is_computed(value: Value) -> bool:
        return bool(value.stack) or value.tensor.node not in flow.graph.fed

    def behind(stop: Container[str]) -> list[Value]:
        def sources(value: Value) -> Iterable[Value]:
            return (
                ()
                if flow.node(value).op in stop
                else filter(is_computed, flow.computed_from(value))
            )

        return list(walk(filter(is_computed, [flow.value(tensor)]), sources))

    ops = frozenset(flow.node(value).op for value in behind(()))
    return Sources(ops, any(_holds_weights(flow, value) for value in behind(_SHAPE_OPS)))


def _holds_weights(flow: Dataflow, value: Value) -> bool:
    """A frozen or finalized model has constants for weights: floats, or a table of anything."""
    if (node := flow.node(value)).op == "Const":
        return node.attr("dtype").is_floating and _has_many_values(node)
    if node.op.startswith("Gather"):
        table = flow.node(flow.origin(Value(value.stack, node.inputs[0])))
        return table.op == "Const" and _has_many_values(table)
    return node.op in _OPAQUE_OPS or is_custom(node.op)


def _has_many_values(constant: Node) -> bool:
    return math.prod(stored_shape(constant.proto)) > 1
