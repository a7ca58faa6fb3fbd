"""The ops behind each output of a model, and whether its weights are among them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import tensorflow as tf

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
    ops, has_weights, seen = set(), False, set()
    pending = [(flow.value(tensor), True)]
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        value, counts = step
        if not value.stack and value.tensor.node in flow.graph.fed:
            continue
        node, behind = flow.node(value), flow.copied_from(value)
        ops.add(node.op)
        inputs = [Value(value.stack, each) for each in node.inputs]
        has_weights |= counts and _holds_weights(flow, node, inputs)
        if node.op.removeprefix("Stateless") in ("If", "Case"):
            behind = [*behind, inputs[0]]
        elif not behind or node.op.endswith("While"):
            behind = [*behind, *inputs]
        pending += [(each, counts and node.op not in _SHAPE_OPS) for each in behind]
    return Sources(frozenset(ops), has_weights)


def _holds_weights(flow: Dataflow, node: Node, inputs: list[Value]) -> bool:
    """A frozen or finalized model has constants for weights: floats, or a table of anything."""
    if node.op == "Const":
        return tf.as_dtype(node.attr("dtype")).is_floating and _has_many_values(node)
    if node.op.startswith("Gather"):
        table = flow.node(flow.origin(inputs[0]))
        return table.op == "Const" and _has_many_values(table)
    return node.op in _OPAQUE_OPS or is_custom(node.op)


def _has_many_values(constant: Node) -> bool:
    return math.prod(stored_shape(constant.proto)) > 1
