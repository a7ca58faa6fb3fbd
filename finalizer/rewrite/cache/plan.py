"""Decides which fixed tensors to store: the border of the fixed region, where that pays."""

from __future__ import annotations

from dataclasses import dataclass, field

import tensorflow as tf

from finalizer.base.units import size_text
from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.cost import Work
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES, is_stored, weight_dependent
from finalizer.rewrite.cache.sizes import size_fixed_nodes
from finalizer.rewrite.control_flow.runs import repeated
from finalizer.rewrite.tags import HOISTED, RequiredBy, Saves
from finalizer.rewrite.workspace import Workspace

_LARGEST_REPEATED_BYTES = 1 << 20
_MOVED = (HOISTED, ops.PURE_MODULE)  # The roles of the source's own work, in a new node.


@dataclass
class CachePlan:
    """`left_live` maps each fixed node that requests still run to the reason, or to ""."""

    shapes: Shapes
    cached: list[Tensor] = field(default_factory=list)
    left_live: dict[str, str] = field(default_factory=dict)


def make_plan(workspace: Workspace) -> CachePlan:
    planner = _Planner(workspace)
    plan = planner.walk_back_from_the_border()
    while planner.decline_what_saves_too_little(plan) or planner.decline_what_is_over_budget(plan):
        plan = planner.walk_back_from_the_border()
    return plan


def work_saved(workspace: Workspace, plan: CachePlan) -> dict[Tensor, Work]:
    """What the source did on each request, and the result will not.

    Each node's work counts once, for the first cached tensor that needs it.
    """
    graph, counted, saved = workspace.graph, set(plan.left_live), {}
    request = cost.Request(plan.shapes, 1, {})
    for tensor in plan.cached:
        nodes = [graph[name] for name in graph.ancestors([tensor.node], counted) - counted]
        counted.update(node.name for node in nodes)
        # The work that a pass added was never done per request. It noted what it removed.
        original = [n for n in nodes if n.name in workspace.source_nodes or n.role in _MOVED]
        noted = (tag.work for node in nodes for tag in node.tagged(Saves))
        runs = max(map(workspace.requests[0].runs, workspace.live_users(tensor)), default=1)
        saved[tensor] = sum(noted, repeated(request.work(original), runs))
    return saved


class _Planner:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._graph = workspace, workspace.graph
        self._sizes = size_fixed_nodes(workspace)
        self._shapes = self._sizes.shapes
        self._declined: dict[str, str] = {}
        self._dependent = weight_dependent(self._graph, workspace.fixed, workspace.model.variables)
        self._computed: set[str] = set()  # More than a view of something that is stored.
        for node in self._graph.order():
            if node.name in workspace.fixed and not is_stored(node):
                sources = [tensor.node for tensor in node.inputs]
                if node.op not in ops.VIEWS or sources[0] in self._computed:
                    self._computed.add(node.name)
                if not self._dependent.isdisjoint(sources) or self._is_large(node):
                    self._dependent.add(node.name)

    def _is_large(self, node: Node) -> bool:
        return node.name in self._sizes.unreachable or self._shapes.bytes(node.tensor) > SMALL_BYTES

    def _is_forced(self, node: Node) -> bool:
        return node.origin in self._workspace.selection.forced

    def walk_back_from_the_border(self) -> CachePlan:
        plan, fixed = CachePlan(self._shapes), self._workspace.fixed
        served = self._workspace.model.served()
        needed: dict[str, set[Tensor]] = {}
        for node in reversed(self._graph.order()):
            if node.name in fixed:
                if node.name not in needed or is_stored(node):
                    continue
                outputs = sorted(needed[node.name])
                reason = self._why_not_cached(node, outputs)
                if reason is None:
                    plan.cached += reversed(outputs)
                    continue
                plan.left_live[node.name] = reason
            if node.name in served:
                for tensor in node.inputs:
                    needed.setdefault(tensor.node, set()).add(tensor)
        plan.cached.reverse()
        return plan

    def _why_not_cached(self, node: Node, outputs: list[Tensor]) -> str | None:
        """None to cache it, and "" where there is nothing to gain or to tell."""
        if node.name in self._sizes.unreachable:
            return self._sizes.refused.get(node.name, "")
        for dtype in map(self._graph.dtype, outputs):
            if dtype in (tf.resource, tf.variant) or dtype.is_quantized:
                is_worth_telling = node.name in self._dependent and node.name in self._computed
                return f"a {dtype.name} tensor cannot be stored" if is_worth_telling else ""
        if node.name not in self._computed:
            return ""
        if self._is_forced(node):
            return None
        if node.name in self._declined:
            return self._declined[node.name]
        if node.tagged(RequiredBy):
            return None
        if node.name not in self._dependent:
            return ""  # Arithmetic on a few literals, which the runtime folds as it loads.
        size = sum(map(self._shapes.bytes, outputs))
        if node.op in ops.REPEATERS and size > _LARGEST_REPEATED_BYTES:
            return f"it only repeats values, and would add {size_text(size)}"
        if node.op in ops.VIEWS and size > SMALL_BYTES:
            return ""  # Free at any size, and two views of one tensor would be stored twice.
        return None

    def decline_what_saves_too_little(self, plan: CachePlan) -> bool:
        """Memory is spent only for time. A pass has priced the weights that it made."""
        workspace, graph, before = self._workspace, self._graph, len(self._declined)
        large = [
            tensor
            for tensor in plan.cached
            if self._shapes.bytes(tensor) > _LARGEST_REPEATED_BYTES
            and not (self._is_forced(graph[tensor]) or _is_priced(graph[tensor]))
        ]
        if not large:
            return False
        saved, needed = work_saved(workspace, plan), still_needed(workspace, plan)
        for tensor in large:
            size = self._shapes.bytes(tensor)
            growth = size - workspace.bytes_of_weights(graph.ancestors([tensor.node]) - needed)
            share = cost.share_of_request(saved[tensor], workspace.request_work[0] + saved[tensor])
            if share < cost.share_needed(growth, workspace.weight_bytes):
                self._decline(tensor, f"it saves too little time to add {size_text(growth)}")
        return len(self._declined) > before

    def decline_what_is_over_budget(self, plan: CachePlan) -> bool:
        workspace, graph, shapes = self._workspace, self._graph, self._shapes
        optional = [tensor for tensor in plan.cached if not self._is_forced(graph[tensor])]
        gone = workspace.model.served() - still_needed(workspace, plan)
        room = workspace.budget + workspace.bytes_of_weights(gone)
        excess = sum(map(shapes.bytes, optional)) - room
        if excess <= 0:
            return False
        saved = work_saved(workspace, plan)
        growth = {
            tensor: shapes.bytes(tensor)
            - workspace.bytes_of_weights(graph.ancestors([tensor.node]))
            for tensor in optional
        }
        # Those that grow their own inputs go first, and of them those that save least per byte.
        optional.sort(key=lambda t: (growth[t] <= 0, saved[t].seconds / max(1, shapes.bytes(t))))
        for tensor in optional:
            size, budget = shapes.bytes(tensor), size_text(workspace.budget)
            self._decline(tensor, f"its {size_text(size)} does not fit the size budget of {budget}")
            excess -= growth[tensor] if growth[tensor] > 0 else size
            if excess <= 0:
                break
        return True

    def _decline(self, tensor: Tensor, reason: str) -> None:
        """Its inputs of the same size or more are no better to store."""
        self._declined[tensor.node], size = reason, self._shapes.bytes(tensor)

        def as_large(result: Tensor) -> list[Tensor]:
            return [each for each in self._graph[result].inputs if self._shapes.bytes(each) >= size]

        for each in walk([tensor], as_large):
            self._declined.setdefault(each.node, "")


def _is_priced(node: Node) -> bool:
    """Whether the pass that made it has weighed its size. Splitting a module leaves that to us."""
    return bool(node.tagged(RequiredBy)) and node.role != ops.PURE_MODULE


def still_needed(workspace: Workspace, plan: CachePlan) -> set[str]:
    """The nodes that remain once the plan is carried out."""
    cached = {tensor.node for tensor in plan.cached}
    return workspace.graph.ancestors(workspace.graph.anchors, stop=cached) - cached
