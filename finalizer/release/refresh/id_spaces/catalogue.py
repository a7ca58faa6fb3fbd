"""Finds a model's id spaces."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.inline import inline_calls
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.shapes import Shapes
from finalizer.release.refresh.evaluation import Evaluator, is_table
from finalizer.release.refresh.id_spaces import axes, ids
from finalizer.release.refresh.id_spaces.axes import Axis
from finalizer.release.refresh.id_spaces.ids import Step
from finalizer.release.refresh.id_spaces.members import (
    RESERVED_ROWS,
    Member,
    Space,
    Use,
    stored_members,
    table_behind,
    table_members,
)
from finalizer.rewrite.load import Model, load_model
from finalizer.runtime.session import variables_prefix
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.saved_model import SavedModel


class _Given(NamedTuple):
    """Ids that come from a request, or from an op that is not followed."""

    tensor: Tensor
    cuts: tuple[Hashable, ...]


class Catalogue:
    """The id spaces of a model."""

    def __init__(self, model: Model, evaluator: Evaluator) -> None:
        self.model, self.evaluator = model, evaluator
        self.graph = graph = model.graph
        self.shapes = Shapes(graph, model.versions)
        self._links: dict[Hashable, list[tuple[Hashable, int]]] = defaultdict(list)
        self._uses: dict[Hashable, list[Use]] = defaultdict(list)
        self._indirect: dict[Hashable, list[Use]] = defaultdict(list)
        self._rankings: dict[Hashable, list[Tensor]] = defaultdict(list)
        self._tables = table_members(model, evaluator)
        served = model.served()
        stored = list(stored_members(model, self.shapes, evaluator))
        for node in (each for each in graph.order() if each.name in served):
            self._read(node)
        self._link_parts_to_wholes()
        self._by_anchor = {each.anchor: each for each in (*stored, *self._tables.values())}
        suspects = {each.anchor: self._guess(each) for each in self._listed() if each.has_words}
        self.spaces = self._spaces(suspects)
        self._name_apart()

    def _listed(self) -> list[Member]:
        """What is tied to nothing has nothing to agree with."""
        tied = self._links.keys() | self._uses.keys()
        return [m for m in self._by_anchor.values() if is_table(m.node) or m.anchor in tied]

    def _link(self, first: Hashable, second: Hashable, shift: int) -> None:
        self._links[first].append((second, -shift))
        self._links[second].append((first, shift))

    def _read(self, node: Node) -> None:
        graph = self.graph
        for link in axes.links_at(self.shapes, node):
            self._link(*link)
        for lookup in axes.lookups_at(self.shapes, node):
            self._use(node, *lookup)
        if node.op in ops.FINDS and (table := self.table_of(node)) and table.axis == 0:
            self._use(node, table.anchor, node.inputs[1])
        for tensor in graph.outputs(node):
            if axis := axes.ranked_axis(self.shapes, tensor):
                self._rankings[axis].append(tensor)

    def _link_parts_to_wholes(self) -> None:
        """Two columns of an input may hold different ids, unless some op takes both as one kind."""
        for part in [each for each in self._links if isinstance(each, _Given) and each.cuts]:
            if (whole := _Given(part.tensor, ())) in self._links:
                self._link(part, whole, 0)

    def table_of(self, node: Node) -> Member | None:
        return self._tables.get(table_behind(self.graph, node.inputs[0]))

    def _use(self, node: Node, target: Hashable, tensor: Tensor) -> None:
        use = Use(node, target, tensor, ids.trail_of(self.graph, tensor))
        self._uses[target].append(use)
        for origin, shift in self._origins(use.trail):
            if shift is None:
                self._indirect[origin].append(use)
            else:
                self._link(origin, target, shift)

    def _origins(self, trail: dict[Tensor, Step]) -> Iterator[tuple[Hashable, int | None]]:
        graph, shapes = self.graph, self.shapes
        for tensor, (shift, cuts) in trail.items():
            node = graph[tensor]
            if node.op in ops.FINDS:
                table = self.table_of(node)
                yield table.anchor if table and table.axis else tensor, shift
            elif axis := axes.ranked_axis(shapes, tensor):
                yield axis, shift
            elif node.op == "Range" and integers_in(shapes, node.inputs[2]) == [1]:
                start = integers_in(shapes, node.inputs[0])
                yield Axis(tensor, 0), shift + start[0] if start and shift is not None else None
            elif node.op == "Const" or node.name in self.model.variables:
                if axes.sizes_of(shapes, tensor):
                    yield node, shift
            elif not ids.made_of(graph, tensor) and node.op not in ops.SHAPE_READERS:
                yield _Given(tensor, cuts), shift
                tables = map(self.table_of, ids.finds_behind(graph, tensor))
                yield from ((each.anchor, None) for each in tables if each and each.axis)

    def _places(self, anchor: Hashable) -> dict[Hashable, int]:
        places = {anchor: 0}
        for each in walk([anchor], lambda at: (other for other, _ in self._links.get(at, ()))):
            for other, shift in self._links.get(each, ()):
                places.setdefault(other, places[each] + shift)
        return places

    def _members(self, places: dict[Hashable, int]) -> dict[Member, int]:
        return {self._by_anchor[a]: start for a, start in places.items() if a in self._by_anchor}

    def _guess(self, member: Member) -> list[Member]:
        """Where the graph does not show which rows the words go with, their number has to.

        Links the variables of about that size. Returns all those that may be concerned.
        """
        graph, places = self.graph, self._places(member.anchor)
        if member.kind == "names" and not any(self._uses.get(anchor) for anchor in places):
            return []
        rows = [each for each in self._members(places) if each.kind == "rows"]
        targets = {use.target for anchor in places for use in self._indirect.get(anchor, ())}
        others = (m for target in targets for m in self._members(self._places(target)))
        is_followed = rows or any(each.kind == "rows" for each in others)
        roots = [member.node.name]
        if is_table(member.node):
            key = ops.resource_key(member.node)
            roots = [n.name for n in graph.order() if is_table(n) and ops.resource_key(n) == key]
        reached = ids.fed_by(graph, roots) & self.model.served()
        if is_followed and not any(self._hides(graph[name], member) for name in reached):
            return []
        near, end = ids.feeding(graph, reached), member.end(self.evaluator)
        variables = self.model.variables.keys() & near
        rows = [
            m for m in self._by_anchor.values() if m.kind == "rows" and m.node.name in variables
        ]
        for each in rows:
            is_close = 0 <= each.end(self.evaluator) - end <= RESERVED_ROWS
            if is_close and not is_followed:
                self._link(member.anchor, each.anchor, 0)
        if member.kind != "vocabulary":
            return []
        return [each for each in rows if each.end(self.evaluator) >= end] or rows

    def _hides(self, node: Node, member: Member) -> bool:
        """Whether a node that cannot be looked into takes the vocabulary, or its ids."""
        graph = self.graph
        for tensor in node.inputs if ids.is_opaque(graph, node) else ():
            origins = (origin for origin, _ in self._origins(ids.trail_of(graph, tensor)))
            if self._tables.get(table_behind(graph, tensor)) is member or member.anchor in origins:
                return True
        return False

    def _spaces(self, suspects: dict[Hashable, list[Member]]) -> list[Space]:
        spaces: dict[Hashable, Space] = {}
        for member in self._listed():
            if member.anchor not in spaces:
                places = self._places(member.anchor)
                uses = [use for anchor in places for use in self._uses.get(anchor, ())]
                rankings = [t for anchor in places for t in self._rankings.get(anchor, ())]
                space = Space(places, self._members(places), uses, rankings)
                spaces |= dict.fromkeys(places, space)
        for space in (found := list(dict.fromkeys(spaces.values()))):
            indirect = (use for anchor in space.places for use in self._indirect.get(anchor, ()))
            space.indirect = [use for use in indirect if use.target not in space.places]
            others = [spaces[use.target] for use in space.indirect if use.target in spaces]
            dependents = [m for other in others for m in other.members if m.kind != "vocabulary"]
            dependents += [m for anchor in space.places for m in suspects.get(anchor, ())]
            space.dependents = list(dict.fromkeys(dependents))
        return found

    def _name_apart(self) -> None:
        """A vocabulary inside the graph is replaced by its name, so two must not share one."""
        inline = [m for space in self.spaces for m in space.members if m.words and space.has_ids]
        names, counts = {}, Counter[str]()
        for member in inline:
            if member.words and member.words.origin not in names:
                counts[member.name] += 1
                suffix = f"#{counts[member.name]}" if counts[member.name] > 1 else ""
                names[member.words.origin] = member.name + suffix
        named = {
            each: replace(each, name=names[o], sources=frozenset([names[o]]))
            for each in inline
            if each.words and (o := each.words.origin)
        }
        self._tables = {key: named.get(each, each) for key, each in self._tables.items()}
        for space in self.spaces:
            space.members = {named.get(m, m): start for m, start in space.members.items()}
            space.dependents = [named.get(each, each) for each in space.dependents]

    def buckets_after(self, space: Space, member: Member) -> int:
        """How many ids for unknown words follow the vocabulary's own."""
        for use in space.uses if member.kind == "vocabulary" else ():
            nodes = [self.graph[tensor] for tensor in use.trail]
            sizes = (each for each in nodes if each.op.startswith("LookupTableSize"))
            if any(self.table_of(each) is member for each in sizes):
                return max((n.attr("num_buckets") for n in nodes if n.op in ops.HASHES), default=0)
        return 0


@contextlib.contextmanager
def catalogue_of(source: SavedModel) -> Iterator[Catalogue]:
    prefix = variables_prefix(source.folder)
    has_variables = tf.io.gfile.exists(f"{prefix}.index")
    model = load_model(source, CheckpointReader(prefix) if has_variables else None)
    inline_calls(model.graph, is_compiled=True)  # This graph is read, and never served.
    with contextlib.closing(Evaluator(model, model.graph, source.folder)) as evaluator:
        yield Catalogue(model, evaluator)
