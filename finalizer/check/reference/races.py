"""Finds outputs that read a variable while the same request writes it, as a TF1 metric's does.

Only the main graph can race: inside a function, TensorFlow orders the uses of each variable.
"""

from __future__ import annotations

import functools
from collections import defaultdict

from finalizer.graph.ir import Graph, Node
from finalizer.runtime.effects import writes_state
from finalizer.runtime.meta_graph import VARIABLE_OPS, Signature, called_functions, node_name

_ALIASES = ("Identity", "RefIdentity")  # These share a reference variable's memory.


def racing_outputs(graph: Graph, signature: Signature) -> set[str]:
    @functools.cache
    def behind(name: str) -> set[str]:
        return graph.ancestors([name])

    def variable_of(node: Node) -> str | None:
        while node.op in _ALIASES:
            node = graph[node.inputs[0]]
        return node.name if node.op in VARIABLE_OPS else None

    names = {key: node_name(port.tensor) for key, port in signature.outputs.items()}
    outputs = {key: name for key, name in names.items() if name in graph.nodes}
    run = [graph[name] for name in graph.ancestors(outputs.values())]
    writers = defaultdict(list)
    for node in run:
        if writes_state(node.op) and node.inputs and not called_functions(node.proto):
            writers[variable_of(graph[node.inputs[0]])].append(node.name)
    writers.pop(None, None)
    racing = {
        node.name
        for node in (run if writers else ())
        if node.op not in _ALIASES or node.name in outputs.values()
        for tensor in node.inputs
        for writer in writers.get(variable_of(graph[tensor]), ())
        if writer not in behind(node.name) and node.name not in behind(writer)
    }
    return {
        key
        for key, name in outputs.items()
        if (racing and racing & behind(name)) or variable_of(graph[name]) in writers
    }
