"""A part of the graph that a guard runs on fewer rows or positions than the request has.

Its *members* run on fewer. They read *entries*, which are computed in full, and others read their
*exits*. A *follower* lies between members and needs only their shapes, as a mask may that is
broadcast to them. The quick side computes followers from the sizes that the members would have had.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from finalizer.base.walk import post_order, walk
from finalizer.graph import ops
from finalizer.graph.dimensions import Dim, product
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.inputs.guard_requests import RequestChanges, Resized
from finalizer.rewrite import guards
from finalizer.rewrite.passes.rates.draft import why_left_alone
from finalizer.rewrite.passes.rule import Attempt, Replacement, require
from finalizer.rewrite.passes.side_requests import input_name, inputs_behind
from finalizer.rewrite.passes.skip.assumed import AssumedShapes, Sizes
from finalizer.rewrite.passes.skip.links import Links, links_of, operands

SHAPE_READERS = frozenset({"Shape", "Size", "ZerosLike", "OnesLike"})


class OnlyWhen(NamedTuple):
    """Tags a node that runs on a `growth`-th of the `rows`, in requests with these changes."""

    changes: RequestChanges = ()
    rows: Dim = 0
    growth: int = 1


def reads_only_shape(shapes: AssumedShapes, node: Node) -> bool:
    return node.op in SHAPE_READERS and shapes.workspace.is_replaceable(node)


def without_cycles(shapes: AssumedShapes, members: Collection[Node]) -> set[Node]:
    """Fewer members, so that all between them are followers that can be computed again."""
    graph, names = shapes.graph, {node.name for node in members}
    origins = {axis.tensor.node for axis in shapes.origins}
    while True:
        between = [graph[n] for n in (graph.descendants(names) & graph.ancestors(names)) - names]
        needs_values = [
            node.name
            for node in between
            if not reads_only_shape(shapes, node) and not names.isdisjoint(node.sources())
        ]
        unrepeatable = [
            node.name
            for node in between
            if node.name in origins
            or not shapes.workspace.is_replaceable(node)
            or not (ops.is_pure(node.op) or node.op == "Assert")
        ]
        gone = graph.descendants(needs_values) if needs_values else graph.ancestors(unrepeatable)
        if names.isdisjoint(gone):
            return set(map(graph.__getitem__, names))
        names -= gone


def components(graph: Graph, members: Collection[Node]) -> list[set[Node]]:
    """The sets of members that are connected, in the graph's order."""
    inside, found = set(members), list[set[Node]]()

    def neighbours(node: Node) -> Iterable[Node]:
        return inside.intersection([*graph.users(node.name), *map(graph.__getitem__, node.inputs)])

    for node in graph.order():
        if node in inside and not any(node in each for each in found):
            found.append(set(walk([node], neighbours)))
    return found


def candidates(shapes: AssumedShapes, rule: str) -> dict[Node, Links]:
    """The nodes that may be members, in order. None is one twice, for the same rule."""
    workspace = shapes.workspace
    origins = {axis.tensor.node for axis in shapes.origins}  # A guard's test reads those.
    nodes = (n for n in workspace.live_nodes() if rule not in n.tags and n.name not in origins)
    found = {n: links_of(shapes, n) for n in nodes if why_left_alone(workspace, n) is None}
    return {node: links for node, links in found.items() if links}


class Region:
    """For members that `without_cycles` gave."""

    def __init__(self, shapes: AssumedShapes, members: Collection[Node]) -> None:
        self.shapes, self.graph, self.workspace = shapes, shapes.graph, shapes.workspace
        graph, names = self.graph, {node.name for node in members}
        inside = graph.descendants(names) & graph.ancestors(names)
        self.members = {node.name: node for node in shapes.nodes if node.name in names}
        self._nodes = [node for node in shapes.nodes if node.name in inside]
        self._followers = {n.name: n for n in self._nodes if n.name not in names}
        # Followers stay where others read them, and then get the members' shapes from the guard.
        read = (n for n in self._followers if any(u.name not in inside for u in graph.users(n)))
        staying = graph.ancestors(read, stop=names) - names
        self.exits: list[Tensor] = []
        self._readers: dict[Node, None] = {}
        for tensor in (each for node in self.members.values() for each in graph.outputs(node)):
            users = [u for u, _ in graph.uses(tensor) if u.name not in inside or u.name in staying]
            self._readers |= dict.fromkeys(u for u in users if reads_only_shape(shapes, u))
            self.exits += [tensor] * any(user not in self._readers for user in users)
        behind = graph.ancestors(names, stop=shapes.starts)
        self._origins = [axis for axis in shapes.origins if axis.tensor.node in behind]

    def sizes(self, at: Attempt) -> Sizes:
        """Each side of a guard needs its own, or they would be read whichever side runs."""
        return Sizes(at.build, self.shapes, self._origins)

    def require_own_signature(self) -> None:
        """One guard gives all the exits, and must not need an input that a request lacks."""
        ends = self.workspace.model.outputs.values()
        reached = (self.graph.descendants([each.node]) for each in self.exits)
        users = {tuple(not names.isdisjoint(outputs) for outputs in ends) for names in reached}
        require(len(users) == 1, "signatures share only a part of its work")

    def at_least(self, least: Mapping[Dim, int]) -> RequestChanges:
        """Makes a request whose inputs have these sizes or more."""
        workspace, changes = self.workspace, list[Resized]()
        inputs = inputs_behind(workspace, self.exits)
        for position, (dim, size) in enumerate(least.items()):
            axes = [(t, i) for t in inputs for i, own in enumerate(self.shapes[t]) if own == dim]
            if not axes and not position:  # The rows are parsed from records.
                axes = [(tensor, 0) for tensor in inputs]
            if not isinstance(dim, int) and dim not in self.shapes.pinned:
                sizes = range(size, tf.int32.max)
                changes += (Resized(input_name(workspace, t), i, sizes) for t, i in axes)
        return tuple(changes)

    def only_when(self) -> OnlyWhen:
        tags = (tag for node in self.members.values() for tag in node.tagged(OnlyWhen))
        return next(tags, OnlyWhen())

    def guarded(
        self, at: Attempt, test: guards.Predicate, quick: Entries, exits: list[Tensor], detail: str
    ) -> Replacement:
        """`exits` are those of the quick side, at their full size."""
        graph, build = self.graph, at.build
        olds = [*self.exits, *(node.tensor for node in self._readers)]
        checks = [n for n in self._followers.values() if self._is_awaited(n)]
        results = [*exits, *(quick.shape_read_by(node) for node in self._readers)]
        quick_end = graph[build.op("IdentityN", results, "quick")]
        graph.connect(quick_end, controls=[quick[node.tensor].node for node in checks])
        site, copies = at.editor.site(at.node), dict[str, str]()
        for node in dict.fromkeys([*self._nodes, *self._readers]):
            copies[node.name] = _copied(graph, node, copies).name
        for name in graph.nodes.keys() - at.editor.existing:
            graph[name].tags |= {site.rule}
        for node in checks:
            for name in (copies[node.name], quick[node.tensor].node):
                graph[name].tags |= {guards.OWN_CHECK}
        general = [Tensor(copies[each.node], each.output) for each in olds]
        general_end = graph[build.op("IdentityN", general, "general")]
        news = guards.add_speculative(graph, build, site, test, general_end, quick_end)
        return Replacement(dict(zip(olds, news, strict=True)), detail, self._nodes)

    def _is_awaited(self, node: Node) -> bool:
        return any(node.name in user.controls for user in self.graph.users(node.name))

    def entries(self) -> list[Tensor]:
        inputs = (each for node in self.members.values() for each in operands(node).values())
        return [each for each in dict.fromkeys(inputs) if each.node not in self.members]

    def follows(self, name: str) -> bool:
        return name in self._followers


class Entries:
    """The tensors outside a region, for one side of a guard: with no need of any member."""

    def __init__(self, at: Attempt, region: Region) -> None:
        self._region, self._graph, self._build = region, region.graph, at.build
        self.sizes = region.sizes(at)
        self._copies: dict[str, str] = {}

    def __getitem__(self, tensor: Tensor) -> Tensor:
        region, graph = self._region, self._graph

        def sources(name: str) -> Iterable[str]:
            return filter(region.follows, graph[name].sources())

        for name in post_order(filter(region.follows, [tensor.node]), sources, self._copies):
            node = graph[name]
            if node.inputs and node.inputs[0].node in region.members:
                self._copies[name] = self.shape_read_by(node).node
            else:
                self._copies[name] = _copied(graph, node, self._copies).name
        return Tensor(self._copies.get(tensor.node, tensor.node), tensor.output)

    def shape_read_by(self, reader: Node) -> Tensor:
        build, dtype = self._build, self._graph.dtype(reader.tensor)
        dims = self._region.shapes[reader.inputs[0]]
        if reader.op == "Size":
            return build.cast(self.sizes.of(product(dims)), dtype)
        if reader.op == "Shape":
            return build.cast(self.sizes.vector(dims), dtype)
        value = b"" if dtype == tf.string else int(reader.op == "OnesLike")
        return build.op("Fill", [self.sizes.vector(dims), build.constant(value, dtype)], "filled")


def _copied(graph: Graph, node: Node, copies: Mapping[str, str]) -> Node:
    inputs = [Tensor(copies.get(each.node, each.node), each.output) for each in node.inputs]
    copy = graph.copy(node, inputs, node.name)
    graph.connect(copy, controls=[copies.get(name, name) for name in node.controls])
    return copy


def is_share_below(at: Attempt, share: Tensor, most: float) -> Tensor:
    """Whether some of the work is needed, but little enough."""
    build, at.graph[share].role = at.build, guards.NEEDED_SHARE
    return build.both(build.less(0, share), build.less(share, most), "is_worth_it")


def prefiltered(
    at: Attempt, test: guards.Predicate, result: Tensor, otherwise: list[Any]
) -> Tensor:
    """`result`, which a second guard will test, only where it can be computed and may pay."""
    graph, build = at.graph, at.build
    default = build.constant(otherwise, graph.dtype(result))
    hidden = guards.opaque(graph, default, (None,) * np.ndim(otherwise))
    general, quick = (graph[build.op("IdentityN", [each], "test")] for each in (hidden, result))
    return guards.add_speculative(graph, build, at.editor.site(at.node), test, general, quick)[0]
