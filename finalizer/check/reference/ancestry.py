"""What each output of a signature is computed from, followed into the functions that it calls."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.check.tolerances import default_tolerance
from finalizer.graph.dataflow import Flow, Value
from finalizer.graph.ir import Graph, Node
from finalizer.runtime.effects import PYTHON_OPS, is_random, writes_state
from finalizer.runtime.meta_graph import VARIABLE_OPS, Signature, called_functions, node_name
from finalizer.runtime.op_libraries import is_custom
from finalizer.runtime.private import op_definition

TOP_K_OPS = frozenset({"TopK", "TopKV2", "ApproxTopK"})
RANKING_OPS = TOP_K_OPS | {"ArgMax", "ArgMin"}
_LAYER_WORDS = ("MatMul", "Conv", "Einsum")
_ALIASES = ("Identity", "RefIdentity")  # These share a reference variable's memory.


@dataclass(frozen=True)
class Ancestry:
    """The ops behind one output."""

    random_ops: Counter[str]
    is_ranked: bool  # It comes from a top-k or an argmax, where ties may fall either way.
    precision: tf.DType | None  # The coarsest type that its layers and rankings compute in.
    is_racing: bool  # It reads a variable that the same request writes, in no fixed order.


def ancestries(graph_def: Any, signature: Signature) -> dict[str, Ancestry]:
    flow = Flow(Graph.parse(graph_def))
    fed = {flow.value(port.tensor) for port in signature.inputs.values()}

    @functools.cache
    def has_switches(graph: Graph) -> bool:
        return any("Switch" in node.op for node in graph.nodes.values())

    @functools.cache
    def sources(value: Value) -> list[Value]:
        graph, found = flow.graph_at(value.stack), flow.computed_from(value)
        # Elsewhere a control edge only orders effects. In TF1's conditionals it picks the branch.
        for name in graph[value.tensor].controls if has_switches(graph) else ():
            tensors = graph.outputs(graph[name]) or [graph[name].tensor]
            found += [Value(value.stack, each) for each in tensors]
        return [each for each in found if each not in fed]

    @functools.cache
    def run_for(value: Value) -> list[Node]:
        """Where the flow does not enter a node's functions, all that they hold counts."""
        node = flow.node(value)
        return [node] if flow.copied_from(value) else [node, *flow.graph.nodes_inside(node)]

    racing, found = _racing_outputs(flow.graph, signature), {}
    for key, port in signature.outputs.items():
        output = flow.value(port.tensor)
        is_computed = output not in fed and output.tensor.node in flow.graph.nodes
        values = walk([output] if is_computed else [], sources)
        nodes = {node.origin: node for value in values for node in run_for(value)}.values()
        ops = Counter(node.op for node in nodes)
        layers = {op for op in ops if op in RANKING_OPS or any(w in op for w in _LAYER_WORDS)}
        types = {node.attr("T") for node in nodes if node.op in layers and "T" in node.proto.attr}
        found[key] = Ancestry(
            Counter({op: count for op, count in ops.items() if _may_vary(op)}),
            not RANKING_OPS.isdisjoint(ops),
            max((t for t in types if isinstance(t, tf.DType)), key=default_tolerance, default=None),
            key in racing,
        )
    return found


def _may_vary(op: str) -> bool:
    """A stateful op from another package may be random under any name."""
    return is_random(op) or op in PYTHON_OPS or (is_custom(op) and op_definition(op).is_stateful)


def _racing_outputs(graph: Graph, signature: Signature) -> set[str]:
    """Those that read a variable while the same request writes it, as a TF1 metric's does.

    Only the main graph can race: inside a function, TensorFlow orders the uses of each variable.
    """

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
