"""Replaces each function call by the function's nodes, to any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import tensorflow as tf

from finalizer.base.walk import post_order
from finalizer.graph import ops, placement
from finalizer.graph.functions import Body, is_plain
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.runtime.meta_graph import CALL_OPS

# A call, and the functions that it was copied from. A recursive call stays a call.
_Site = tuple[Node, frozenset[str]]


def inline_calls(graph: Graph, *, is_compiled: bool = False) -> None:
    """A compiled call stays a call, unless XLA compiles the whole of `graph` anyway."""
    gated = ops.gated_nodes(graph.order())
    bodies: dict[str, Body | None] = {}
    results: dict[Tensor, Tensor] = {}

    def expand(site: _Site) -> list[_Site]:
        call, callers = site
        (name,) = ops.functions_called(call.proto, graph.functions)
        if name in callers or (not is_compiled and ops.is_compiled(call.proto, graph.functions)):
            return []
        if name not in bodies:
            bodies[name] = _body_to_inline(graph, name)
        copies = _expand(graph, call, body, results) if (body := bodies[name]) else []
        return _sites(graph, copies, callers | {name})

    # Depth first and last call first: a call must still see which of its inputs have effects.
    nodes = [node for node in graph.nodes.values() if node.name not in gated]
    list(post_order(_sites(graph, nodes, frozenset()), expand))
    graph.replace_uses(results)
    graph.prune()


def _sites(graph: Graph, nodes: list[Node], callers: frozenset[str]) -> list[_Site]:
    calls = [node for node in nodes if node.op in CALL_OPS or node.op in graph.functions]
    return [(call, callers) for call in reversed(calls)]


def _body_to_inline(graph: Graph, name: str) -> Body | None:
    """A server places the top-level graph as it loads, and a function only when it is called."""
    function = graph.functions[name]
    if not is_plain(function) or placement.ops_without_cpu_kernel(function, graph.functions):
        return None
    return Body.parse(function, graph.functions)


def copy_into(
    graph: Graph, nodes: Iterable[Node], outside: Callable[[Node, Tensor], Tensor]
) -> dict[str, Node]:
    """Nodes of another graph, by their names there. `outside` stands in for any other input."""
    copies = {node: graph.copy(node, [], node.name) for node in nodes}
    names = {node.name: copy.name for node, copy in copies.items()}
    for node, copy in copies.items():
        inputs = [
            Tensor(names[each.node], each.output) if each.node in names else outside(node, each)
            for each in node.inputs
        ]
        graph.connect(copy, inputs, [names[each] for each in node.controls if each in names])
    return {node.name: copy for node, copy in copies.items()}


def _expand(graph: Graph, call: Node, body: Body, results: dict[Tensor, Tensor]) -> list[Node]:
    """Turns `call` into a node that waits for the body's side effects. Returns the body's copy."""
    copies = copy_into(graph, body.graph.nodes.values(), lambda _, tensor: tensor)
    entry = graph.add("NoOp", [], "entry")
    graph.connect(entry, controls=[*call.controls, *_implied_order(graph, call, body)])
    for copy in copies.values():
        if not copy.inputs:
            graph.connect(copy, controls=[*copy.controls, entry.name])
        _keep_context(copy, call)
    for argument, tensor in zip(body.arguments, call.inputs, strict=True):
        graph.replace(copies[argument.name], "Identity", [tensor], T=argument.attr("dtype"))

    done = copies[body.done.name]
    # A write that feeds an unused argument still has to happen.
    writes = [each.node for each in call.inputs if _has_effect(graph, graph[each])]
    graph.connect(done, controls=[*done.controls, *writes])
    outputs = [copies[result.name] for result in body.results]
    for output in outputs:
        graph.connect(output, controls=[done.name])
    graph.connect(call, controls=[done.name])
    if call.name in graph.anchors and outputs:
        dtypes = [output.attr("T") for output in outputs]
        graph.replace(call, "IdentityN", [output.tensor for output in outputs], T=dtypes)
    else:
        graph.replace(call, "NoOp", [])
        results |= {Tensor(call.name, index): node.tensor for index, node in enumerate(outputs)}
    return list(copies.values())


def _implied_order(graph: Graph, call: Node, body: Body) -> list[str]:
    """TF1 code has no automatic control edges. It relies on a call waiting for all its inputs."""
    is_in_function = bool(call.origin[0])
    if is_in_function or all(each.attr("dtype") != tf.resource for each in body.arguments):
        return []
    sources = [graph[tensor] for tensor in call.inputs if tensor.node not in graph.fed]
    return [node.name for node in sources if node.inputs and node.op not in ops.PLACEHOLDERS]


def _has_effect(graph: Graph, node: Node) -> bool:
    is_source = not node.inputs or node.name in graph.fed
    return not is_source and not ops.only_computes(graph, node)


def _keep_context(copy: Node, call: Node) -> None:
    """Spells out what the node took from its place: the call's device, and its own name."""
    if call.proto.device and not copy.proto.device:
        copy.set_attrs()  # A proto of its own.
        copy.proto.device = call.proto.device
    if "use_node_name_sharing" in copy.proto.attr and copy.attr("use_node_name_sharing"):
        copy.set_attrs(shared_name=copy.attr("shared_name") or copy.label)
