"""A proposed replacement of tensors by new nodes, and what it would save and store."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property

from finalizer.base.units import size_text
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite import guards
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.weights_only import is_stored
from finalizer.rewrite.workspace import Workspace

# A rewrite that helps a large request may cost a small one this much of its time.
_TOLERATED_LOSS = 0.05
_CLOSE_SHARE = 0.1  # What the memory of a close call may be worth, as a share of the time.


class Change:
    """The new nodes are in the graph already, and nothing reads them yet.

    `existing` names the nodes that were there before the pass. `added` and `removed` are what a
    usual request gains and loses, so the fallback branch of a new guard counts as gone.
    """

    def __init__(
        self, workspace: Workspace, results: Mapping[Tensor, Tensor], existing: Collection[str]
    ) -> None:
        self._workspace, self._existing, graph = workspace, existing, workspace.graph
        self.results = results
        unread = [graph[new] for new in results.values() if not graph.users(new)]
        self.unattached = graph.freed_by(n for n in unread if n.name not in graph.anchors)
        replaced = [
            node
            for node in dict.fromkeys(graph[old] for old in results)
            if all(each in results or not graph.uses(each) for each in graph.outputs(node))
        ]
        keep = {new.node for new in results.values()}
        ends = [end for node in self.unattached for end in guards.unpriced_ends(graph, node)]
        freed, skipped = (graph.freed_by([*replaced, *each], keep) for each in ([], ends))
        new = dict.fromkeys(self._live(self.unattached))
        rare = dict.fromkeys(self._live(skipped)).keys() - set(freed)
        self.built = list(new)
        self.added = [node for node in new if node not in rare]
        self.removed = [node for node in self._live(skipped) if node not in new]
        self._run_after = [*new, *(node for node in self.removed if node in rare)]

    def _live(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if not self._workspace.is_fixed(node.tensor)]

    @cached_property
    def weights(self) -> list[Tensor]:
        """The new fixed tensors that requests will read, and that must therefore be cached."""
        graph = self._workspace.graph
        return [
            tensor
            for tensor in self._read_after
            if tensor.node not in self._existing and not is_stored(graph[tensor])
        ]

    @cached_property
    def _read_after(self) -> list[Tensor]:
        read = [*self.results.values(), *(each for n in self._run_after for each in n.inputs)]
        return list(filter(self._workspace.is_fixed, dict.fromkeys(read)))

    @cached_property
    def released(self) -> list[Tensor]:
        """The fixed tensors that requests will no longer read."""
        workspace = self._workspace
        # By origin, since each signature that runs a layer has its own copy of the nodes.
        origins = {node.origin for node in self.removed}
        read = dict.fromkeys(each for node in self.removed for each in node.inputs)
        return [
            tensor
            for tensor in filter(workspace.is_fixed, read)
            if tensor not in self._read_after
            and all(user.origin in origins for user in workspace.live_users(tensor))
        ]

    @cached_property
    def saved(self) -> list[cost.Work]:
        """For each of the workspace's requests."""
        return [r.work(self.removed) - r.work(self.added) for r in self._workspace.requests]

    @cached_property
    def _growth(self) -> int:
        size = self._workspace.shapes.bytes
        return sum(map(size, self.weights)) - sum(map(size, self.released))

    def is_close_call(self) -> bool:
        """Whether a measurement may well come out the other way, with little memory at stake."""
        workspace = self._workspace
        works = [(r.work(self.removed), r.work(self.added)) for r in workspace.requests]
        is_small = cost.share_needed(self._growth, workspace.weight_bytes) <= _CLOSE_SHARE
        depends_on_size = len({each.seconds > 0 for each in self.saved}) > 1
        return is_small and (depends_on_size or any(cost.is_near(*pair) for pair in works))

    def why_kept(self) -> str | None:
        workspace = self._workspace
        read = (tensor for node in self.removed for tensor in node.inputs)
        for tensor in filter(workspace.is_fixed, read):
            if tensor not in self._read_after and (reason := workspace.why_kept_as_is(tensor)):
                return reason
        return None

    def why_not_worth_it(self, least_share: float) -> str | None:
        workspace, growth = self._workspace, self._growth
        shares = list(map(cost.share_of_request, self.saved, workspace.request_work))
        if max(shares) <= 0:
            return "it would not be faster"
        if max(shares) < least_share:
            return "it would save too little of a request's time"
        if min(shares) < -_TOLERATED_LOSS:
            return "it would speed up one batch size and slow down another"
        if max(shares) < cost.share_needed(growth, workspace.weight_bytes):
            return f"it saves too little time to be worth {size_text(growth)} more of weights"
        return None

    def apply(self, bypassed: Collection[Node]) -> dict[Tensor, Tensor]:
        """Each result waits for all that its removed and `bypassed` nodes waited for."""
        workspace, graph = self._workspace, self._workspace.graph
        olds = list(dict.fromkeys(graph[old] for old in self.results))
        workspace.rely_on_inputs_of(olds)
        gone = dict.fromkeys([*olds, *self.removed, *bypassed])
        names = {node.name for node in gone}
        waiting = [node for node in gone if not names.issuperset(node.controls)]
        results, controls = dict(self.results), {}
        for old, new in self.results.items():
            # Another result may be in another signature, or in another side of a branch.
            others = graph.nodes.keys() - graph.ancestors([old.node]) if waiting else set()
            own = (node for node in waiting if node.name not in others)
            waits = [name for node in own for name in node.controls if name not in names]
            is_awaited = any(old.node in user.controls for user in graph.users(old))
            if waits or is_awaited:
                copy = graph.add("Identity", [new], graph[old].label, T=graph.dtype(new))
                graph.connect(copy, controls=waits)
                results[old], controls[old.node] = copy.tensor, copy.name
            if not graph.users(results[old]) and results[old].node not in self._existing:
                workspace.shapes.adopt(old, results[old])
                workspace.declared_shapes.adopt(old, results[old])
        graph.replace_uses(results, controls)
        unused = [node for node in olds if not graph.users(node.name)]
        # Fixed nodes stay until the pass ends, since it may hold them for a later rewrite.
        graph.remove(graph.freed_by(unused, keep=workspace.fixed))
        return results
