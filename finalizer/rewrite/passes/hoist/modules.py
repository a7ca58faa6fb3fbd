"""Splits the op that holds a JAX computation into weights-only calls and the live call.

    module(x, W)  =  live(x, weights_only(W))

The weights-only calls stand in the main graph, wherever the op does, and the plan caches them
like any other fixed node. If it declines one, the next attempt cuts further back.
"""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from finalizer.base.jax_versions import OLDER_MODULE_VERSION
from finalizer.graph import ops
from finalizer.graph.functions import Body
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.rewrite import cleanup
from finalizer.rewrite.analysis import modules
from finalizer.rewrite.analysis.weights_only import HeldConstants
from finalizer.rewrite.control_flow.holder import HOLDERS, MAX_NESTING, Holder, is_editable
from finalizer.rewrite.decisions import CACHE, Numerics, Site
from finalizer.rewrite.module_plumbing import drop_gradient_hooks
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.report import Declined
from finalizer.rewrite.stablehlo import process
from finalizer.rewrite.stablehlo.jobs import Cut, ModuleError, Parts, Piece, Source
from finalizer.rewrite.tags import RequiredBy
from finalizer.runtime.meta_graph import CALL_OPS

RULE = "split module"
_ENTERED = HOLDERS | CALL_OPS


class _Scope:
    """The main graph."""

    depth, is_compiled = 0, False

    def __init__(self, editor: Editor) -> None:
        self.editor, self.graph = editor, editor.graph

    def weight(self, tensor: Tensor) -> Tensor | None:
        """The fixed tensor of the main graph that has this one's value."""
        return tensor if self.editor.workspace.is_fixed(tensor) else None

    def bring_in(self, weight: Tensor) -> Tensor:
        return weight


class _Function(_Scope):
    """The body of a compiled call, a loop, a branch or a batched function."""

    def __init__(self, outer: _Scope, holder: Holder, body: Body) -> None:
        self.editor, self.graph, self.depth = outer.editor, body.graph, outer.depth + 1
        self.is_compiled = holder.is_compiled
        self._outer, self._holder, self._body = outer, holder, body

    def weight(self, tensor: Tensor) -> Tensor | None:
        node, main = ops.behind_copies(self.graph, self.graph[tensor]), self.editor.graph
        if node in self._body.arguments:
            given = self._holder.invariants().get(self._body.arguments.index(node))
            return given and self._outer.weight(given)
        if node.op == "Const":
            return main.copy(node, []).tensor
        if node.op == "ReadVariableOp" and (handle := self.weight(node.inputs[0])):
            return main.copy(node, [handle]).tensor
        return None

    def bring_in(self, weight: Tensor) -> Tensor:
        return self._holder.pass_in(self._outer.bring_in(weight), self._body)


class _Splitter:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._workspace = editor, editor.workspace
        self._answers: dict[Cut, Parts] = {}  # Signatures often run the same module.

    def split_in(self, scope: _Scope, nodes: Iterable[Node]) -> bool:
        graph, changed = scope.graph, False
        for node in [each for each in nodes if modules.modules_run_by(graph, each)]:
            if node.name not in graph.nodes:
                continue
            if node.origin in self._workspace.selection.forbidden:
                self._editor.decline(node, "it is forbidden")
            elif node.op == ops.MODULE:
                changed |= self._split(scope, node)
            elif node.op in _ENTERED and is_editable(graph, node) and scope.depth < MAX_NESTING:
                changed |= self._enter(scope, node)
            else:
                self._editor.decline(node, "it runs a JAX module in a function that is not edited")
        return changed

    def _enter(self, scope: _Scope, node: Node) -> bool:
        holder, changed = Holder(scope.graph, node, is_compiled=scope.is_compiled), False
        for body in holder.bodies:
            inner = _Function(scope, holder, body)
            drop_gradient_hooks(body.graph)
            # So that nothing waits for the read of a weight, which would keep that weight.
            reads = (n for n in body.graph.order() if n.op == "ReadVariableOp")
            fixed = {each.name for each in reads if inner.weight(each.tensor)}
            cleanup.drop_copies_and_idle_edges(body.graph, fixed)
            changed |= self.split_in(inner, body.graph.order())
            body.graph.prune()
        if changed:
            weights = (p for p, tensor in holder.invariants().items() if scope.weight(tensor))
            holder.drop(holder.unused(weights))
            holder.save()
        return changed

    def _split(self, scope: _Scope, call: Node) -> bool:
        editor, graph = self._editor, scope.graph
        weights = {i: found for i, each in enumerate(call.inputs) if (found := scope.weight(each))}
        used = tuple(each.output for each in graph.outputs(call) if graph.uses(each))
        if reason := _why_not_for_a_cpu(call):
            editor.decline(call, reason)
            return False
        try:
            parts = self._cut(call, frozenset(weights), used)
        except ModuleError as error:
            editor.decline(call, f"this JAX module is not rewritten: {error}")
            return False
        for name, reason in parts.kept.items():
            self._workspace.declined.append(Declined(RULE, f"{call.label}/{name}", reason))
        is_same = len(parts.inputs) == len(call.inputs) and len(used) == len(graph.dtypes(call))
        # A later version adds only a way to shard, and a sharded module is not read.
        if is_newer := call.attr("version") > OLDER_MODULE_VERSION:
            call.set_attrs(version=OLDER_MODULE_VERSION, use_shardy_partitioner=None)
        if is_same and not (parts.pieces or parts.older_version or is_newer):
            return False

        editor.record(call, _detail(parts, is_same, is_newer))
        made = {Source(None, position): tensor for position, tensor in weights.items()}
        read = {source.piece for source in parts.inputs}
        for piece in parts.pieces:
            node = self._add_call(call, piece, [made[source] for source in piece.inputs])
            made |= {Source(piece.name, each.output): each for each in editor.graph.outputs(node)}
            if piece.name in read:
                editor.record(node, None)
        inputs = [
            scope.bring_in(made[source]) if source.piece else call.inputs[source.position]
            for source in parts.inputs
        ]
        _make_live(graph, call, parts, inputs, used)
        if parts.live is None and graph is editor.graph:
            self._workspace.tidy()  # What reads its outputs may be fixed now, or another module.
        return True

    def _cut(self, call: Node, weights: frozenset[int], used: tuple[int, ...]) -> Parts:
        decisions, prefix = self._workspace.decisions, f"{call.label}/"

        def names(sites: Iterable[Site]) -> frozenset[str]:
            return frozenset(
                label.removeprefix(prefix)
                for rule, (function, label) in sites
                if rule in (RULE, CACHE) and function == call.origin[0] and label.startswith(prefix)
            )

        modules.summary_of(call.proto)  # It knows already if the module cannot be read.
        only = None if decisions.only is None else names(decisions.only)
        if not self._editor.accepts(call):
            only = frozenset()  # It is still written so that a server takes it.
        job = Cut(modules.as_call(call.proto), weights, used, names(decisions.vetoes), only)
        if job not in self._answers:
            self._answers[job] = process.run(job)
        return self._answers[job]

    def _add_call(self, like: Node, piece: Piece, inputs: list[Tensor]) -> Node:
        graph, label = self._editor.graph, f"{like.label}/{piece.name}"
        node = graph.add(
            ops.MODULE,
            inputs,
            label,
            version=like.attr("version"),
            module=piece.module,
            platforms=["CPU"],
            Tin=[graph.dtype(tensor) for tensor in inputs],
            Tout=[tf.as_dtype(dtype) for dtype, _ in piece.outputs],
            Sout=[shape for _, shape in piece.outputs],
        )
        node.origin, node.role = (like.origin[0], label), ops.PURE_MODULE
        node.tags |= {RequiredBy(self._editor.site(node)), HeldConstants(piece.released_bytes)}
        modules.remember(piece.module, piece.summary)
        return node


def _why_not_for_a_cpu(call: Node) -> str | None:
    platforms = call.attr("platforms")
    if platforms and "CPU" not in platforms and "platform" not in call.attr("disabled_checks"):
        return (
            f"it was exported for {', '.join(platforms)} only, and weights are computed on the "
            "CPU: add 'cpu' to native_serialization_platforms"
        )
    return None


def _detail(parts: Parts, has_same_ports: bool, was_newer: bool) -> str:
    said = []
    if count := sum(source.piece is not None for source in parts.inputs):
        said.append(f"{count} weights-only result{'s' * (count > 1)} moved out of a JAX module")
    elif not has_same_ports:
        said.append("its unused inputs and outputs are removed")
    if parts.has_effects:
        said.append("its effects stay in it, in order")
    if parts.older_version:
        said.append(f"it is written as StableHLO {parts.older_version}")
    if was_newer:
        said.append(f"its op has version {OLDER_MODULE_VERSION}")
    return "; ".join(said)


def _make_live(
    graph: Graph, call: Node, parts: Parts, inputs: list[Tensor], used: tuple[int, ...]
) -> None:
    """In place, so that what waits for the call's assertions and effects still does."""
    outputs = [Tensor(call.name, index) for index in used]
    if parts.live is None:
        graph.replace_uses(dict(zip(outputs, inputs, strict=True)))
        graph.replace(call, "NoOp", [])
        return
    graph.replace_uses({old: Tensor(call.name, new) for new, old in enumerate(outputs)})
    graph.connect(call, inputs)
    call.set_attrs(
        module=parts.live,
        Tin=[graph.dtype(tensor) for tensor in inputs],
        Tout=[call.attr("Tout")[index] for index in used],
        Sout=[call.attr("Sout")[index] for index in used],
        _output_shapes=None,
    )
    modules.remember(parts.live, parts.summary)


def _run(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    if not (calls := [node for node in graph.order() if modules.modules_run_by(graph, node)]):
        return
    served, enclosed = workspace.model.served() - graph.anchors, ops.enclosed_nodes(graph)
    for node in calls:
        if node.name in served & enclosed:
            editor.decline(node, "it runs a JAX module inside a TF1 loop or conditional")
    calls = [node for node in calls if node.name in served - enclosed]
    if _Splitter(editor).split_in(_Scope(editor), calls):
        workspace.forget_shapes()  # Outputs have new positions.


PASS = Pass(RULE, Numerics.EXACT, _run, Stage.HOIST + 30)
