"""Removes what jax2tf and Keras put around an XlaCallModule op, and that only ties up weights."""

from __future__ import annotations

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node
from finalizer.rewrite.analysis.modules import summaries_in
from finalizer.rewrite.analysis.resources import classify_resources
from finalizer.rewrite.load import Model


def drop_gradient_hooks(graph: Graph) -> None:
    """A custom gradient hangs on an IdentityN of all the op's outputs and all its inputs."""
    for hook in [node for node in graph.nodes.values() if node.op == "IdentityN"]:
        used = {each: hook.inputs[each.output] for each in graph.outputs(hook) if graph.uses(each)}
        calls = {ops.source(graph, tensor).node for tensor in used.values()}
        if len(calls) != 1 or (call := graph[calls.pop()]).op != ops.MODULE:
            continue
        # The call waits for its inputs anyway. Any other is an argument that JAX found unused.
        others = (graph[ops.source(graph, tensor)] for tensor in hook.inputs)
        is_idle = all(each is call or _is_at_hand(graph, each, call) for each in others)
        if is_idle and not hook.controls and hook.name not in graph.anchors:
            graph.replace_uses(used, {hook.name: call.name})
            graph.remove([hook])
    graph.prune()


def _is_at_hand(graph: Graph, node: Node, call: Node) -> bool:
    is_input = any(ops.source(graph, tensor).node == node.name for tensor in call.inputs)
    return is_input or node.op in ops.PLACEHOLDERS or node.op in ("ReadVariableOp", "Const")


def drop_write_backs(model: Model) -> None:
    """Keras' export assigns each frozen weight the value that the op hands back unchanged.

    Such a write does nothing, provided that there is no other write that it could undo.
    """
    graph = model.graph
    assigns = (node for node in graph.nodes.values() if node.op == "AssignVariableOp")
    if not (idle := {node.name: name for node in assigns if (name := _written_back(graph, node))}):
        return
    trial = model.clone()
    for name in idle:
        trial.graph.replace(trial.graph[name], "NoOp", [])
    unchanging = classify_resources(trial).fixed
    for name, variable in idle.items():
        if variable in unchanging:
            node = graph[name]
            graph.connect(node, controls=[*node.controls, ops.source(graph, node.inputs[1]).node])
            graph.replace(node, "NoOp", [])
    graph.prune()


def _written_back(graph: Graph, assign: Node) -> str | None:
    """The variable, if the value assigned to it is its own."""
    variable, value = (ops.source(graph, tensor) for tensor in assign.inputs)
    if (call := graph[value]).op != ops.MODULE:
        return None
    for summary in summaries_in(graph, call):
        if value.output in summary.returned:
            read = graph[ops.source(graph, call.inputs[summary.returned[value.output]])]
            if read.op == "ReadVariableOp" and ops.source(graph, read.inputs[0]) == variable:
                return variable.node
    return None
