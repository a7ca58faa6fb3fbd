"""Finds signatures that are one computation under two names, as every Keras 3 export has."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from finalizer.base.walk import walk
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.runtime.meta_graph import CALL_OPS, Signature, nodes_of, signatures_of
from finalizer.runtime.private import op_definition

_Pair = tuple[Tensor, ...]
_CONTROL = -1  # The output that a control edge leaves from.


def find_twins(meta_graph: Any) -> dict[str, str]:
    """Maps each such signature to the one that stands for it, `serving_default` if possible."""
    signatures = sorted(
        signatures_of(meta_graph).values(), key=lambda s: s.name != "serving_default"
    )
    graph = functools.cache(lambda: Graph.parse(meta_graph.graph_def))
    twins: dict[str, str] = {}
    for one, other in itertools.combinations(signatures, 2):
        is_open = twins.keys().isdisjoint((one.name, other.name))
        if is_open and _outline(one) == _outline(other) and _are_twins(graph(), one, other):
            twins[other.name] = one.name
    return twins


def _are_twins(graph: Graph, one: Signature, other: Signature) -> bool:
    keys = [{Tensor.parse(p.tensor): key for key, p in s.inputs.items()} for s in (one, other)]

    def is_fed(pair: _Pair) -> bool:
        return pair[0] in keys[0] or pair[1] in keys[1]

    def matches(pair: _Pair) -> bool:
        left, right = pair
        if is_fed(pair):
            return keys[0].get(left) == keys[1].get(right)
        first, second = graph[left], graph[right]
        return left.output == right.output and (
            first is second
            or (not _has_identity(first) and _alike(graph, first.proto, second.proto))
        )

    def edges(tensor: Tensor) -> list[Tensor]:
        return [*graph[tensor].inputs, *(Tensor(name, _CONTROL) for name in graph[tensor].controls)]

    outputs = [[Tensor.parse(s.outputs[key].tensor) for key in one.outputs] for s in (one, other)]
    pairs = walk(zip(*outputs, strict=True), lambda p: zip(*map(edges, p), strict=True), is_fed)
    return all(map(matches, pairs))


def _alike(graph: Graph, one: Any, other: Any) -> bool:
    keys = [{key for key in node.attr if not key.startswith("_")} for node in (one, other)]
    if (one.op, len(one.input), keys[0]) != (other.op, len(other.input), keys[1]):
        return False
    return all(
        one.attr[key] == other.attr[key]
        or (one.op in CALL_OPS and key == "f" and _same_callee(graph, one, other))
        for key in keys[0]
    )


def _same_callee(graph: Graph, *calls: Any) -> bool:
    one, other = (graph.functions[call.attr["f"].func.name] for call in calls)
    return (
        list(one.signature.input_arg) == list(other.signature.input_arg)
        and list(one.signature.output_arg) == list(other.signature.output_arg)
        and (dict(one.ret), dict(one.control_ret)) == (dict(other.ret), dict(other.control_ret))
        and len(nodes_of(one)) == len(nodes_of(other))
        and all(
            (a.name, list(a.input)) == (b.name, list(b.input)) and _alike(graph, a, b)
            for a, b in zip(nodes_of(one), nodes_of(other), strict=True)
        )
    )


def _outline(signature: Signature) -> object:
    ports = [
        {key: (port.dtype, port.shape) for key, port in side.items()}
        for side in (signature.inputs, signature.outputs)
    ]
    return ports, signature.is_dense, dict(signature.definition.defaults)


def _has_identity(node: Node) -> bool:
    """Two variables or tables that look alike still hold different values."""
    definition = op_definition(node.op)
    is_stateful = definition is not None and definition.is_stateful
    return not node.sources() and (is_stateful or node.op != "Const")
