"""Finds the tensors that a user forces or forbids by name."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass

from finalizer.base.errors import InputError
from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Origin, Tensor
from finalizer.rewrite.load import Model
from finalizer.rewrite.options import RewriteOptions


@dataclass
class Selection:
    """`unknown` are the names that the source lacks. A pass may yet make such a node."""

    forced: set[Origin]
    forbidden: set[Origin]
    unknown: set[str]
    _options: RewriteOptions
    _known: dict[str, set[Origin]]

    @classmethod
    def resolve(cls, model: Model, options: RewriteOptions) -> Selection:
        names = [*(options.force or ()), *(options.forbid or ())]
        selection = cls(set(), set(), set(names), options, {})
        if names:
            selection._select(_origins_by_name(model))
        return selection

    def select_new_nodes(self, graph: Graph) -> list[Node]:
        """Extends the selection to the nodes that passes made. Returns the newly forbidden."""
        if not self._known:
            return []
        before, known = set(self.forbidden), dict[str, set[Origin]]()
        for node in graph.nodes.values():
            if node.label not in self._known:
                known.setdefault(node.label, set()).add(node.origin)
        self._select(known)
        forbidden = self.forbidden - before
        return [node for node in graph.nodes.values() if node.origin in forbidden]

    def _select(self, known: dict[str, set[Origin]]) -> None:
        self._known |= known
        options = self._options
        for names, chosen in ((options.forbid, self.forbidden), (options.force, self.forced)):
            for name in names or ():
                if origins := _matches(name, known):
                    self.unknown.discard(name)
                if chosen is self.forced and origins & self.forbidden:
                    raise InputError(f"{name} is both forced and forbidden. Remove one.")
                chosen |= origins

    def refusal(self, name: str) -> InputError:
        close = difflib.get_close_matches(name, self._known, cutoff=0.5)
        hint = f"The closest are: {', '.join(close)}. " if close else ""
        return InputError(
            f"The model has no tensor named {name}. {hint}`finalizer inspect` lists the names."
        )

    def check_forced(self, model: Model, fixed: set[str], reasons: Mapping[str, str]) -> None:
        """No option may bake an input, a random draw or a written variable into the model."""
        graph = model.graph
        for name in self._options.force or ():
            origins = _matches(name, self._known)
            nodes = [node for node in graph.nodes.values() if node.origin in origins]
            if not nodes or any(node.name in fixed for node in nodes):
                continue
            live = graph.ancestors([nodes[-1].name]) - fixed
            roots = [
                graph[each]
                for each in sorted(live)
                if each in graph.fed or not any(t.node in live for t in graph[each].inputs)
            ]
            root = min(roots, key=lambda node: (node.name not in graph.fed, node.op == "NoOp"))
            if root.op in ops.TF1_CONTROL_FLOW or root.op == "Const":
                continue  # Inside TF1 control flow, where hoisting decides.
            cause = reasons.get(root.name, "it is an input" if root.name in graph.fed else root.op)
            raise InputError(
                f"Cannot force {name}: it depends on {root.label} ({cause}), so a cached copy "
                "could be wrong. Force a tensor that depends on weights alone."
            )


def _origins_by_name(model: Model) -> dict[str, set[Origin]]:
    graph = model.graph
    known: dict[str, set[Origin]] = {}
    for node in graph.nodes.values():
        names = {node.name, node.label, model.variable_name(node.name)}
        for name in names:  # People name a tensor with `tf.identity`, and mean the op behind it.
            known.setdefault(name, set()).add(ops.behind_copies(graph, node).origin)
    for node in graph.nodes_inside(*graph.nodes.values()):
        known.setdefault(node.name, set()).add(node.origin)
    return known


def _matches(pattern: str, known: Mapping[str, set[Origin]]) -> set[Origin]:
    name, _, output = pattern.rpartition(":")
    name = Tensor.parse(pattern).node if output.isdecimal() and name else pattern
    names = [name] if name in known else fnmatch.filter(known, name)
    return set[Origin]().union(*(known[each] for each in names))
