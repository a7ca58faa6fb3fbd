"""Describes a piece of graph as a tree, and finds it.

    swish = op("Mul", "x", op("Sigmoid", "x", sole_use=True))
    if found := match(graph, swish, node.tensor):
        found["x"], found.nodes

A string stands for any tensor, and for the same tensor wherever it appears. The operands of a
commutative op match in either order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType

import numpy as np

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor


@dataclass(frozen=True)
class Match:
    """`nodes` are the ops that the pattern spelled out, outermost first."""

    graph: Graph
    is_fixed: Callable[[Tensor], bool] | None = None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def node(self, name: str) -> Node:
        return self.graph[self.tensors[name]]

    def outside_user(self) -> Node | None:
        """A node that needs one of the intermediate values, which would then be computed twice."""
        users = (user for node in self.nodes[1:] for user in self.graph.users(node.name))
        return next((user for user in users if user not in self.nodes), None)


Matcher = Callable[[Match, Tensor], Iterator[Match]]
Pattern = Matcher | str


def match(
    graph: Graph, pattern: Pattern, tensor: Tensor, is_fixed: Callable[[Tensor], bool] | None = None
) -> Match | None:
    """Only a pattern that uses `fixed` needs `is_fixed`."""
    return next(_matches(pattern, Match(graph, is_fixed), tensor), None)


@dataclass(frozen=True)
class Op:
    """A matcher that tells which ops it can match."""

    kinds: Collection[str]
    matcher: Matcher

    def __call__(self, found: Match, tensor: Tensor) -> Iterator[Match]:
        return self.matcher(found, tensor)


def op(
    kinds: str | Collection[str],
    *operands: Pattern | EllipsisType,
    name: str | None = None,
    sole_use: bool = False,
    where: Callable[[Node], object] | None = None,
) -> Op:
    """The first output of one of these ops. A last operand of `...` stands for any others."""
    allowed = {kinds} if isinstance(kinds, str) else kinds
    patterns = [each for each in operands if not isinstance(each, EllipsisType)]

    def matcher(found: Match, tensor: Tensor) -> Iterator[Match]:
        graph, node = found.graph, found.graph[tensor]
        inputs = node.inputs[: len(patterns)] if ... in operands else node.inputs
        if node.op not in allowed or tensor.output or len(inputs) != len(patterns):
            return
        if node.name in graph.fed or (where and not where(node)):
            return
        if sole_use and len(graph.users(tensor)) > 1:
            return
        if node not in found.nodes:
            found = Match(graph, found.is_fixed, found.tensors, (*found.nodes, node))
        swapped = [inputs[::-1]] if node.op in ops.COMMUTATIVE and len(inputs) == 2 else []
        for ordered in [inputs, *swapped]:
            yield from _all_match(patterns, found, ordered)

    return Op(allowed, capture(name, matcher) if name else matcher)


def capture(name: str, pattern: Pattern) -> Matcher:
    """`pattern`, with a name for its tensor."""
    return lambda found, tensor: _all_match([name, pattern], found, [tensor, tensor])


def either(*alternatives: Pattern) -> Matcher:
    return lambda found, tensor: (m for p in alternatives for m in _matches(p, found, tensor))


def tensor_where(test: Callable[[Tensor], object]) -> Matcher:
    return lambda found, tensor: iter([found] if test(tensor) else [])


def fixed(name: str) -> Matcher:
    """A tensor that depends on weights alone."""

    def matcher(found: Match, tensor: Tensor) -> Iterator[Match]:
        assert found.is_fixed, "Pass is_fixed to match."
        return _matches(name, found, tensor) if found.is_fixed(tensor) else iter([])

    return matcher


def constant(value: float | Sequence[float] | None = None, *, tolerance: float = 1e-6) -> Matcher:
    """A constant, of this shape and, within a relative tolerance, of this value."""

    def matcher(found: Match, tensor: Tensor) -> Iterator[Match]:
        actual = found.graph.constant_value(tensor)
        if actual is None or value is None:
            return iter([] if actual is None else [found])
        is_comparable = actual.dtype != object and actual.shape == np.shape(value)
        is_near = is_comparable and np.allclose(actual.astype(float), value, tolerance, 0)
        return iter([found] if is_near else [])

    return matcher


def _matches(pattern: Pattern, found: Match, tensor: Tensor) -> Iterator[Match]:
    if not isinstance(pattern, str):
        yield from pattern(found, tensor)
    elif found.tensors.get(pattern, tensor) == tensor:
        yield Match(found.graph, found.is_fixed, {**found.tensors, pattern: tensor}, found.nodes)


def _all_match(
    patterns: Sequence[Pattern], found: Match, tensors: Sequence[Tensor]
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for partial in _matches(patterns[0], found, tensors[0]):
        yield from _all_match(patterns[1:], partial, tensors[1:])
