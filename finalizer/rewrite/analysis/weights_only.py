"""Marks the nodes whose values depend on weights alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node
from finalizer.runtime.meta_graph import VARIABLE_OPS

# Up to this size, a value costs less as a constant than as a variable, and runtimes fold it.
SMALL_BYTES = 4096


@dataclass(frozen=True)
class HeldConstants:
    """A tag for the weights that a module holds as constants, and that go when it does."""

    bytes: int


def find_fixed(graph: Graph, seeds: Collection[str], allowed: Callable[[Node], bool]) -> set[str]:
    """`seeds`, and each allowed node that computes on nothing else.

    Control inputs do not count, since they change no value: `cleanup` hands them on.
    """
    order = graph.order()
    gated, fixed = ops.gated_nodes(order), set[str]()
    for node in order:
        if node.name in seeds or (
            node.name not in gated and computes_on(graph, node, fixed) and allowed(node)
        ):
            fixed.add(node.name)
    return fixed


def computes_on(graph: Graph, node: Node, fixed: Collection[str]) -> bool:
    return (
        all(tensor.node in fixed for tensor in node.inputs)
        and node.op != "NoOp"
        and node.name not in graph.anchors
        and ops.only_computes(graph, node)
    )


def constant_bytes(node: Node) -> int:
    """What a Const takes in a file, where one value can stand for a whole tensor."""
    if node.op != "Const":
        return max((tag.bytes for tag in node.tagged(HeldConstants)), default=0)
    value = node.attr("value")
    is_filler = not value.tensor_content and value.ByteSize() < SMALL_BYTES
    if is_filler or value.string_val:
        return value.ByteSize()
    return math.prod(dim.size for dim in value.tensor_shape.dim) * node.attr("dtype").size


def weight_dependent(graph: Graph, fixed: set[str], seeds: Collection[str]) -> set[str]:
    """The fixed nodes that depend on a seed or a large constant, and not on literals alone."""
    large = [node.name for node in graph.nodes.values() if constant_bytes(node) > SMALL_BYTES]
    return graph.descendants([*seeds, *large], within=fixed)


def is_stored(node: Node) -> bool:
    """Whether the node only hands over something that the model holds already."""
    return node.op in ("Const", "ReadVariableOp") or node.op in VARIABLE_OPS | ops.STATIC_TABLES
