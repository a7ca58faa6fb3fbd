"""Keeps NaN and infinity as the source has them, where a rewrite changes what oneDNN fuses.

    relu(conv(x) + b)  =  fused if x is finite, and otherwise op by op

A fused ReLU turns NaN into 0, and a fused GELU turns infinity into NaN. Where a fusion of the
source's own is lost, no fusion may see such a value, so that the answer is that without oneDNN.
"""

from __future__ import annotations

from collections.abc import Iterator

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.patterns import Match, either, match, op
from finalizer.rewrite import guards
from finalizer.rewrite.analysis.finite import Finiteness
from finalizer.rewrite.control_flow.regions import ENTRY
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layers import FUSED_LAYER, LINEAR
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.images.layouts import is_channels_first
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    region_rule,
    require,
)
from finalizer.rewrite.passes.side_requests import nan_in
from finalizer.rewrite.tags import AWAITED, FUSED_GELU, MAKES_NAN
from finalizer.rewrite.workspace import Workspace

_RELUS = frozenset({"Relu", "Relu6"})
_RESIDUAL = either(
    op(ops.ADDS | {"AddN"}, FUSED_LAYER, "y", sole_use=True),
    op("AddN", "y", FUSED_LAYER, sole_use=True),
)
_GELU = op("Mul", op("Mul", "half", op("BiasAdd", LINEAR, "bias")), "gate")
_MAY_BE_FUSED = op(_RELUS, either(FUSED_LAYER, _RESIDUAL, op(ops.BATCH_NORMS, ...)))
_FUSED_IN_THE_SOURCE, _PERHAPS_FUSED = "fused in the source", "perhaps fused in the source"


def _is_surely_fused(workspace: Workspace, node: Node) -> bool:
    found = match(workspace.graph, op(_RELUS, FUSED_LAYER), node.tensor)
    # After a channels-first layer, a ReLU keeps a NaN in TensorFlow 2.19, and drops it in 2.22.
    if found is None or is_channels_first(found.node("linear")):
        return False
    return workspace.shapes.rank(found["bias"]) == 1


def _waits(graph: Graph, node: Node) -> bool:
    """Grappler fuses no op that has a control input, such as an assertion that we moved there."""
    found = match(graph, op(_RELUS, FUSED_LAYER), node.tensor)
    layer = [found.node("linear"), graph[node.inputs[0]], node] if found else []
    return any(graph[name].role != ENTRY for each in layer for name in each.controls)


def _mark(editor: Editor) -> None:
    workspace = editor.workspace
    # With oneDNN such a source refuses every request, so its only answers are those without.
    is_refused = any(
        editor.graph[node.inputs[0]].op in ops.BATCH_NORMS
        for node in workspace.live_nodes({"Tanh"}, enclosed=True)
    )
    for node in workspace.live_nodes(_RELUS, enclosed=True):
        if _is_surely_fused(workspace, node) and AWAITED not in node.tags and not is_refused:
            node.role = _FUSED_IN_THE_SOURCE
        elif match(editor.graph, _MAY_BE_FUSED, node.tensor):
            node.role = _PERHAPS_FUSED


def _fusion(graph: Graph, node: Node) -> Match | None:
    if node.role == FUSED_GELU:
        return match(graph, _GELU, node.tensor)
    return match(graph, op(_RELUS, either(FUSED_LAYER, _RESIDUAL)), node.tensor)


def _new_fusions(editor: Editor) -> Iterator[tuple[Node, tuple[Match, Finiteness, bool]]]:
    workspace, graph = editor.workspace, editor.graph
    nodes = workspace.live_nodes(enclosed=True)
    ends = [node for node in nodes if node.op in _RELUS or node.role == FUSED_GELU]
    has_moved_edges = any(n.role and (AWAITED in n.tags or _waits(graph, n)) for n in ends)
    if not workspace.relied_on and not has_moved_edges:
        return  # Nothing has changed what the runtime fuses.
    finite, enclosed = Finiteness(workspace), ops.enclosed_nodes(graph)
    doubted = [node for node in ends if finite.doubts(node.tensor)]
    kept = {node for node in doubted if node.role == _FUSED_IN_THE_SOURCE}
    if (
        any(not _is_surely_fused(workspace, node) or _waits(graph, node) for node in kept)
        or any(node.role == _PERHAPS_FUSED for node in doubted)
        or any(node.role == MAKES_NAN for node in graph.nodes.values())
    ):
        kept.clear()
    # The last first, so that a replaced tensor is in no test that is still to be built.
    for node in reversed(doubted):
        if node not in kept and (found := _fusion(graph, node)):
            yield node, (found, finite, node.name in enclosed)


@region_rule(_new_fusions, always=True)
def _fuse_only_if_finite(at: Attempt, fusion: tuple[Match, Finiteness, bool]) -> Replacement:
    graph, node, (found, finite, is_enclosed) = at.graph, at.node, fusion
    linear = found.node("linear")
    if linear.op == "MatMul" and node.op in _RELUS and not node.role:
        # As fast as the source, and on a few rows faster than a guard.
        return Replacement(at.build.copy(node, [guards.opaque(graph, node.inputs[0])]))
    inputs = [found[name] for name in ("x", "kernel", "bias", "y") if name in found]
    doubts = require(frozenset[Tensor]().union(*map(finite.doubts, inputs)))
    pad = graph[linear.inputs[0]]  # oneDNN fuses that too, if no switch comes between.
    is_padded = pad.op == "Pad" and graph.users(pad.name) == [linear]
    nodes = [pad] * (is_padded and at.workspace.is_replaceable(pad)) + [linear]
    nodes += _between(graph, linear, node)
    # Other rewrites rely on this one. Where it may have no guard, nothing fuses.
    if is_enclosed or node.name in at.workspace.kept_exact or not at.editor.accepts(node):
        return Replacement(guards.copies(graph, nodes, apart=linear)[node.tensor], bypassed=nodes)
    test = guards.Predicate(finite.test(at.build, doubts), (), nan_in(at.workspace, doubts))
    quick = guards.copies(graph, [node])[node.tensor]  # The others keep the names that fuse.
    general = guards.copies(graph, nodes, apart=linear)[node.tensor]
    return Replacement(at.editor.guard(node, guards.Guard(test, quick, general)), bypassed=nodes)


def _between(graph: Graph, first: Node, last: Node) -> list[Node]:
    """In order, for a `first` that only `last` needs."""
    before = graph.freed_by([last])  # Each comes after all its users.
    after = graph.descendants([first.name], within={node.name for node in before})
    return [node for node in reversed(before) if node.name in after and node is not first]


# The first notes, before any rewrite, which activations drop a NaN in the source already.
MARK = Pass("keep NaN", Numerics.EXACT, _mark, Stage.CANONICAL)
PASS = Pass("keep NaN", Numerics.EXACT, _fuse_only_if_finite, Stage.PROTECT + 40)
