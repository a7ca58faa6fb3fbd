"""The ops behind each output of a model, and whether its weights are among them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.dataflow import Dataflow, Value, stored_shape
from finalizer.graph.ir import Node
from finalizer.runtime.meta_graph import VARIABLE_OPS
from finalizer.runtime.op_libraries import is_custom

_OPAQUE_OPS = VARIABLE_OPS | {"XlaCallModule"}


@dataclass(frozen=True)
class Sources:
    ops: frozenset[str]
    has_weights: bool


def sources_of(flow: Dataflow, tensor: str) -> Sources:
    """A tensor that only lends its shape does not count as a weight."""

    def is_computed(value: Value) -> bool:
        return bool(value.stack) or value.tensor.node not in flow.graph.fed

    def sources(value: Value) -> Iterable[Value]:
        return filter(is_computed, flow.computed_from(value))

    output = list(filter(is_computed, [flow.value(tensor)]))
    read = walk(output, sources, stop=lambda value: not ops.of(flow.node(value).op).reads_values)
    return Sources(
        frozenset(flow.node(value).op for value in walk(output, sources)),
        any(_holds_weights(flow, value) for value in read),
    )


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
