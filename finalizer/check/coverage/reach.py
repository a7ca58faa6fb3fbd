"""Walks back from a signature's outputs to the weights that they are computed from."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from finalizer.base.walk import walk
from finalizer.check.coverage.choices import Choice, branch_at, lookup_at
from finalizer.graph import ops
from finalizer.graph.dataflow import Use, Value, stored_shape
from finalizer.graph.ir import Node
from finalizer.graph.ops.records import Change, Kind, handed_on
from finalizer.inputs.synthetic.hints import HintFinder
from finalizer.runtime.meta_graph import VARIABLE_OPS, Signature

_SMALLEST_CONSTANT = 8  # Elements. Smaller ones are shapes, axes and the like.
_KEEP_ROWS = ops.named(Kind.IN_PLACE | Kind.RELAY | Kind.VIEW) - {"Reshape"}


class Weight(NamedTuple):
    """A variable, a large constant or a vocabulary."""

    name: str
    shape: tuple[int, ...]


class Read(NamedTuple):
    """One way in which a weight reaches an output: whole, or through the rows of a lookup."""

    weight: Weight
    lookup: Choice | None
    keeps_rows: bool  # Whether the lookup's row n is computed from the weight's row n.


@dataclass(frozen=True)
class _Edge:
    source: Value
    lookup: Choice | None = None
    side: tuple[Choice, int] | None = None


_State = tuple[Value, Choice | None, bool]  # A value, and the fields of a Read that leads to it.


def _moves_rows(node: Node) -> bool:
    rearranges = node.op not in _KEEP_ROWS and handed_on(node, 0, Change.NONE, Change.PADDED)
    return bool(rearranges or node.op == "Einsum" or node.attr("transpose_a"))


class Reach:
    """`lookups` are by the op's output. They and `branches` are those with weights behind them."""

    def __init__(self, finder: HintFinder, signature: Signature) -> None:
        self._finder = finder
        flow = self._flow = finder.flow
        self._outputs = {k: flow.value(p.tensor) for k, p in signature.outputs.items()}
        self._fed = {flow.value(port.tensor) for port in signature.inputs.values()}
        self._edges: dict[Value, list[_Edge]] = {}
        self._weights: dict[Value, Weight] = {}
        self._branches: dict[tuple[object, ...], Choice] = {}
        starts = [each for each in self._outputs.values() if each.tensor.node in flow.graph.nodes]
        for value in walk(starts, lambda each: (edge.source for edge in self._edges[each])):
            self._edges[value] = [] if value in self._fed else self._edges_into(value)
        self._from_request = self._computed_from(self._fed, by_shape_too=True)
        self._from_weights = self._computed_from(self._weights, by_shape_too=False)
        self.lookups = dict(self._mark_lookups())
        guarded = (
            e for edges in self._edges.values() for e in edges if e.source in self._from_weights
        )
        self.branches = list(dict.fromkeys(edge.side[0] for edge in guarded if edge.side))

    def depends_on_request(self, output: str) -> bool:
        return self._outputs[output] in self._from_request

    def reads(self, outputs: Iterable[str], *, as_seen: bool) -> set[Read]:
        """With `as_seen`, only through the sides of branches that a request has taken."""

        def behind(state: _State) -> Iterator[_State]:
            value, lookup, keeps_rows = state
            node = self._flow.node(value)
            for position, edge in enumerate(self._edges[value]):
                if as_seen and edge.side and not edge.side[0].seen[edge.side[1]]:
                    continue
                if lookup is None:
                    yield edge.source, edge.lookup, True
                elif "MatMul" in node.op and position == 1:  # Each row is multiplied by all of it.
                    yield edge.source, None, True
                else:
                    yield edge.source, lookup, keeps_rows and not _moves_rows(node)

        starts: list[_State] = [(self._outputs[key], None, True) for key in outputs]
        states = walk(starts, behind, lambda state: state[0] not in self._from_weights)
        return {Read(self._weights[s[0]], *s[1:]) for s in states if s[0] in self._weights}

    def _edges_into(self, value: Value) -> list[_Edge]:
        flow, node = self._flow, self._flow.node(value)
        if branch := branch_at(flow, value):
            # The outputs of one op, and the switches of one TF1 cond, share their choice.
            choice = self._branches.setdefault((node.op, *branch[0].deciders), branch[0])
            sides = [_Edge(each, side=(choice, i)) for i, each in enumerate(branch[1]) if each]
            return [*sides, *map(_Edge, choice.deciders)]
        if copied := flow.copied_from(value):
            return list(map(_Edge, copied))
        use = Use(value.stack, node, 0)
        if node.op in VARIABLE_OPS:
            self._weights[value] = Weight(
                ops.resource_key(node)[2], tuple(stored_shape(node.proto))
            )
        elif (
            node.op == "Const"
            and math.prod(shape := stored_shape(node.proto)) >= _SMALLEST_CONSTANT
        ):
            self._weights[value] = Weight(node.name, tuple(shape))
        elif node.op in ops.FINDS and (found := self._finder.vocabularies.of(use)):
            self._weights[flow.origin(use.input(0))] = Weight(found.name, found.keys.shape)
        return [_Edge(Value(value.stack, tensor)) for tensor in node.inputs]

    def _computed_from(self, roots: Iterable[Value], *, by_shape_too: bool) -> set[Value]:
        users = defaultdict(list)
        for value, edges in self._edges.items():
            if by_shape_too or ops.of(self._flow.node(value).op).reads_values:
                for edge in edges:
                    users[edge.source].append(value)
        return set(walk(roots, users.__getitem__))

    def _mark_lookups(self) -> Iterator[tuple[Value, Choice]]:
        """Those in a table that no request changes, by rows that are not always the same."""
        flow = self._flow
        for value, edges in self._edges.items():
            if value not in self._from_weights or len(edges) < 2:
                continue
            if not (found := lookup_at(self._finder, Use(value.stack, flow.node(value), 0))):
                continue
            position, choice = found
            table = edges[position].source
            # In a loop, a counter may pick the rows.
            varies = any(
                each in self._from_request or (each.stack and flow.constant(each) is None)
                for each in choice.deciders
            )
            if (
                varies
                and table in self._from_weights
                and flow.origin(table) not in self._from_request
            ):
                edges[position] = _Edge(table, lookup=choice)
                yield value, choice
