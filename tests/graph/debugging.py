"""A graph as text, and a test of its invariants."""

from __future__ import annotations

from collections import Counter

from finalizer.graph import attributes
from finalizer.graph.ir import Graph, Node

_SHOWN_ELEMENTS = 8


def dump(graph: Graph) -> str:
    """One line a node, in order, such as `y = MatMul(x, w) {transpose_b=True} after check`."""
    return "\n".join(_line(graph, node) for node in graph.order())


def _line(graph: Graph, node: Node) -> str:
    arguments = [str(tensor).removesuffix(":0") for tensor in node.inputs]
    if (value := graph.constant_value(node.tensor)) is not None:
        arguments = [str(value.tolist() if value.size <= _SHOWN_ELEMENTS else value.shape)]
    settings = [
        f"{name}={value}"
        for name in sorted(node.proto.attr)
        if name[0] != "_"
        and isinstance(value := node.attr(name), str | int | float | list)
        and value
    ]
    line = f"{node.name} = {node.op}({', '.join(arguments)})"
    line += f" {{{', '.join(settings)}}}" if settings else ""
    return line + (f" after {', '.join(node.controls)}" if node.controls else "")


def validate(graph: Graph) -> None:
    """Raises ValueError for a missing node, a stale use list, a wrong dtype or a cycle."""
    if missing := (graph.anchors | graph.fed) - graph.nodes.keys():
        raise ValueError(f"The anchors {sorted(missing)} are gone.")
    edges = Counter((name, node) for node in graph.nodes.values() for name in node.sources())
    for name, node in edges:
        if name not in graph.nodes:
            raise ValueError(f"{node.name} reads {name}, which is gone.")
    listed = Counter((name, user) for name in graph.nodes for user in graph.users(name))
    for name, node in (edges - listed) + (listed - edges):
        raise ValueError(f"The use list of {name} is wrong about {node.name}.")
    for node in graph.order():
        if any(tensor.output >= len(graph.dtypes(graph[tensor])) for tensor in node.inputs):
            raise ValueError(f"{node.name} reads an output that does not exist.")
        declared = attributes._signature(node.proto, graph.functions).input_arg
        wanted = [each.base_dtype for _, each in attributes._arguments(node.proto, declared)]
        if (given := [graph.dtype(tensor) for tensor in node.inputs]) != wanted:
            raise ValueError(f"{node.name} ({node.op}) takes {wanted}, and gets {given}.")
