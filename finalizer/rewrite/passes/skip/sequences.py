"""Finds the work on a batch of sequences in which padded positions affect nothing.

A member keeps rows and positions apart, or combines positions through a *gate*: a softmax or a
maximum after a mask's penalty, a sum of terms that a mask or such a softmax makes zero, or a read
of one position. A gate says which positions it needs. The values at all others reach no exit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.dimensions import Axis, Dim, Symbolic, product
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in, slice_indices
from finalizer.rewrite.forms.polynomials import is_filled_with
from finalizer.rewrite.passes.skip import peaks
from finalizer.rewrite.passes.skip.assumed import FIRST, LAST, AssumedShapes
from finalizer.rewrite.passes.skip.gates import Attended, Gate, Gated, Read, Weighted
from finalizer.rewrite.passes.skip.links import Links, keeps_rows_apart, operands, spreads
from finalizer.rewrite.passes.skip.masks import PRODUCTS, Masks
from finalizer.rewrite.passes.skip.region import reads_only_shape, without_cycles

_LAYOUT = ops.VIEWS | ops.SLICES | {"Transpose"}
_MASKING = ops.ADDS | ops.SELECTS | PRODUCTS | {"Sub", "Mul"}
_Sources = set[tuple[int, int]]


class _Leak(Exception):
    """Padded positions may affect what the node gives."""


@dataclass
class Sequences:
    """`axes` are all that run along the positions, as the mask's axis `start` does.

    `gates` has the gate of each member that mixes positions.
    `zeros` has, for the axes of members along which padding gives 0, the gate that sees to it.
    `penalised` are the members that hold scores and a mask's penalty. `leak` is a reason why some
    node is no member.
    """

    shapes: AssumedShapes
    masks: Masks
    links: Mapping[Node, Links]
    start: Axis
    rows: Symbolic
    length: Dim
    axes: frozenset[Axis]
    members: set[Node] = field(default_factory=set)
    gates: dict[Node, Gated] = field(default_factory=dict)
    zeros: dict[Axis, Gated] = field(default_factory=dict)
    penalised: dict[Tensor, dict[int, Gated]] = field(default_factory=dict)
    leak: str = ""

    def positions(self, tensor: Tensor) -> list[int]:
        return [i for i in range(len(self.shapes[tensor])) if Axis(tensor, i) in self.axes]

    def example(self) -> tuple[Axis, Axis]:
        """An axis of rows, and one of positions."""
        return Axis(self.start.tensor, 0), self.start

    def is_flat(self, tensor: Tensor) -> bool:
        """Whether its first axis has the positions of all rows."""
        is_first = self.positions(tensor) == [0]
        return is_first and self.shapes[tensor][0] == product([self.rows, self.length])

    def find_members(self) -> None:
        graph, excused = self.shapes.graph, peaks.inside_norms(self.shapes, self.links)
        heavy = [node for node in self.links if node.name in self.masks.heavy]
        members = {node for node in heavy if self._may_be_member(node, excused)}
        while members != self.members:
            self.members, self.gates, self.zeros, self.penalised = members, {}, {}, {}
            for node in filter(members.__contains__, heavy):
                try:
                    self._follow(node)
                except _Leak as leak:
                    self.leak = self.leak or str(leak)  # Later ones follow from the first.
                    members.remove(node)
            members = set(members)
            for node in filter(members.__contains__, reversed(heavy)):
                if user := self._needs_all_of(node, members):
                    is_end = user.name in graph.anchors
                    where = "an output" if is_end else f"{user.op} at {user.label}"
                    if user not in self.members and self._follows_a_mask(node):
                        self.leak = self.leak or f"padded positions reach {where}"
                    members.remove(node)
            own = [n.name for n in members if any(map(self.positions, (n.tensor, *n.inputs)))]
            between = graph.ancestors(own) & graph.descendants(own)
            members = without_cycles(self.shapes, [n for n in members if n.name in between])

    def _may_be_member(self, node: Node, excused: set[Node]) -> bool:
        shapes, links = self.shapes, self.links[node]
        tensors = [*links.results, *operands(node).values()]
        return (
            (node in excused or peaks.is_bounded(shapes, node))
            and all(shapes.graph.dtype(each) in (tf.float32, tf.float64) for each in links.results)
            and keeps_rows_apart(shapes, node, links, self.rows)
            and all(self.rows in shapes[each] or self.is_flat(each) for each in links.results)
            and all(map(self._has_plain_positions, tensors))
        )

    def _has_plain_positions(self, tensor: Tensor) -> bool:
        sizes = [self.shapes[tensor][axis] for axis in self.positions(tensor)]
        return self.is_flat(tensor) or sizes in ([], [self.length], [self.length] * 2)

    def _follows_a_mask(self, node: Node) -> bool:
        behind = self.shapes.graph.ancestors([node.name])
        return any(each.name in behind for each in self.gates)

    def _needs_all_of(self, node: Node, members: set[Node]) -> Node | None:
        """A node outside that reads padded positions of a result, which are not known to be 0."""
        for tensor in self.links[node].results:
            axes = self.positions(tensor)
            if axes and not (len(axes) == 1 and Axis(tensor, axes[0]) in self.zeros):
                for user, _ in self.shapes.graph.uses(tensor):
                    if user not in members and not reads_only_shape(self.shapes, user):
                        return user
        return None

    def _follow(self, node: Node) -> None:
        """Notes what holds for the node's results, from what holds for its inputs."""
        links = self.links[node]
        mixed = {(i, axis) for i, each in operands(node).items() for axis in self.positions(each)}
        for axis in self.axes.intersection(links.passed):
            if not links.passed[axis] and not spreads(node):
                raise _Leak(f"{node.op} at {node.label} treats positions differently")
            mixed -= set(links.passed[axis])
        flat = [each for each in (node.tensor, *operands(node).values()) if self.is_flat(each)]
        if flat and (
            mixed or not self.members.issuperset(map(self.shapes.graph.__getitem__, flat))
        ):
            raise _Leak(f"{node.op} at {node.label} needs every position")
        if mixed:
            self.gates[node] = self._gate(node, mixed)
        elif self.axes.intersection(links.mixed):
            raise _Leak(f"{node.op} at {node.label} mixes positions")
        elif not flat:
            self._note_penalty(node)
            for own in self.positions(node.tensor):
                if zero := next(self._zeros_along(node, own), None):
                    self.zeros[Axis(node.tensor, own)] = zero.through(node)

    def _gate(self, node: Node, mixed: _Sources) -> Gated:
        (position, axis), *others = sorted(mixed)
        gated = None
        if node.op in PRODUCTS and mixed in map(set, self.links[node].summed):
            found = [self._zero(node.inputs[i], own) for i, own in sorted(mixed)]
            gated = max(filter(None, found), key=lambda each: len(each.path), default=None)
        elif others or position:
            pass
        elif node.op in ("Sum", "Mean"):
            gated = self._zero(node.inputs[0], axis)
        elif node.op in ("Softmax", "Max"):
            gated = self.penalised.get(node.inputs[0], {}).get(axis)
            if not gated or not isinstance(gated.gate, Attended) or not gated.gate.masks:
                raise _Leak(f"no mask fully hides padded positions from {node.op} at {node.label}")
            if node.op == "Softmax":
                self.zeros[Axis(node.tensor, axis)] = gated.through(node)
        elif read := self._read(node, axis):
            gated = Gated(read)
        if not gated:
            raise _Leak(f"padded positions reach {node.op} at {node.label}")
        return gated

    def _read(self, node: Node, axis: int) -> Gate | None:
        shapes, source = self.shapes, node.inputs[0]
        if node.op == "GatherV2":
            ids = node.inputs[1]
            if node.attr("batch_dims") == 1 and axis == 1 and not self.positions(ids):
                return Read(ids)
            picked = integers_in(shapes, ids) if shapes[ids] == () else None
            return Read(picked[0]) if picked and picked[0] >= 0 else None
        if node.op != "StridedSlice" or not all(map(shapes.workspace.is_fixed, node.inputs[1:])):
            return None
        indices = slice_indices(shapes, node, len(shapes[source])) or ()
        index = [each for each in indices if each is not None][axis]
        if index in FIRST + LAST:
            return Read(0 if index in FIRST else -1)
        return Read(index) if isinstance(index, int) else None

    def _zero(self, tensor: Tensor, axis: int) -> Gated | None:
        if self.masks.is_mask(tensor) and self.rows in self.shapes[tensor]:
            return Gated(Weighted(tensor, axis))
        return self.zeros.get(Axis(tensor, axis))

    def _zeros_along(self, node: Node, axis: int) -> Iterator[Gated]:
        """Those that hold already come first, since they need no further mask."""
        sources = dict(self.links[node].passed[Axis(node.tensor, axis)])
        factors = {"Mul": [0, 1], "RealDiv": [0]}.get(node.op, [0] * (node.op in _LAYOUT))
        choices = node.inputs[1:] if node.op in ops.SELECTS else ()
        is_zero = [is_filled_with(self.shapes.graph, each, 0) for each in choices]
        factors += [1 if is_zero[1] else 2] if any(is_zero) else []
        found = (self._zero(node.inputs[i], sources[i]) for i in factors if i in sources)
        yield from sorted(filter(None, found), key=lambda each: not each.path)
        if any(is_zero) and 0 in sources and self._zero(node.inputs[0], sources[0]):
            yield Gated(Weighted(node.inputs[0], sources[0], is_inverted=not is_zero[1]))

    def _note_penalty(self, node: Node) -> None:
        shapes, masks, passed = self.shapes, self.masks, self.links[node].passed
        if node.op in _LAYOUT and (before := self.penalised.get(node.inputs[0])):
            sources = {axis.axis: own for axis, each in passed.items() for _, own in each}
            moved = {axis: before[own] for axis, own in sources.items() if own in before}
            self.penalised[node.tensor] = {a: each.through(node) for a, each in moved.items()}
            return
        is_scaled = node.op in ("Mul", "RealDiv") and any(
            shapes.workspace.is_fixed(each) and not shapes[each]
            for each in node.inputs[node.op == "RealDiv" :]
        )
        is_choice = node.op in ops.SELECTS
        is_aligned = node.op != "Select" or shapes[node.inputs[0]] == shapes[node.tensor]
        if not (is_scaled or node.op in ops.ADDS | {"Sub"} or (is_choice and is_aligned)):
            return
        earlier = [each for t in node.inputs if (each := self.scores_in(t))]
        entries = [t for t in node.inputs if shapes.graph[t] not in self.members]
        if earlier or (not is_scaled and any(map(masks.penalty, entries))):
            found = [t for t in entries if masks.is_mask(t) and self.positions(t)]
            found = [t for t in found if masks.penalty(t) or (is_choice and t == node.inputs[0])]
            found += (mask for each in earlier for mask in each.masks)
            self.penalised[node.tensor] = {
                axis: Gated(Attended(node.tensor, axis, tuple(found)), (node,))
                for axis in self.positions(node.tensor)
            }

    def scores_in(self, tensor: Tensor) -> Attended | None:
        """If it is a sum or a choice of scores and penalties, with no change of layout since."""
        gates = (each.gate for each in self.penalised.get(tensor, {}).values())
        return next((g for g in gates if isinstance(g, Attended) and g.scores == tensor), None)


def find_sequences(shapes: AssumedShapes, links: Mapping[Node, Links]) -> Iterator[Sequences]:
    """One for each axis of a mask that meets heavy values, with no members yet."""
    masks, linked, seen = Masks(shapes, links), defaultdict(list), set[tuple[Dim, Axis]]()
    for node, own in links.items():
        inputs = list(operands(node).values())
        groups = [([a], s) for a, s in (*own.passed.items(), *own.mixed.items())]
        for results, sources in [*groups, *(([], each) for each in own.summed)]:
            group = [*results, *(Axis(inputs[i], axis) for i, axis in sources)]
            for other in group[1:]:
                linked[group[0]].append(other)
                linked[other].append(group[0])
    for mask in sorted(_masks_at_work(shapes, masks, links), key=masks.is_surely_one, reverse=True):
        for axis, length in list(enumerate(shapes[mask]))[1:]:
            rows, start = shapes[mask][0], Axis(mask, axis)
            if isinstance(rows, Symbolic) and length != 1 and (rows, start) not in seen:
                axes = frozenset(walk([start], linked.__getitem__))
                seen |= {(rows, each) for each in axes}
                yield Sequences(shapes, masks, links, start, rows, length, axes)


def _masks_at_work(shapes: AssumedShapes, masks: Masks, nodes: Iterable[Node]) -> Iterator[Tensor]:
    """Beside a matrix, a float from the request is likelier to be a row of features."""
    for node in (each for each in nodes if each.op in _MASKING):
        ranks = [len(shapes[each]) for each in node.inputs if each.node in masks.heavy]
        for mask in filter(masks.is_mask, node.inputs) if ranks else ():
            yield from [masks.narrowest(mask)] * (max(ranks) > 2 or masks.is_surely_one(mask))
