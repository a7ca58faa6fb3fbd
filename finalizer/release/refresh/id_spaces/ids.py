"""Follows ids through a graph: where they come from, and where they go."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from finalizer.base.walk import post_order, walk
from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.records import Change, Kind, handed_on
from finalizer.runtime.session import Array

CROSSES = frozenset({"SparseCross", "SparseCrossHashed"})
POINTWISE = ops.named(Kind.IN_PLACE)
_CUTS = ops.named(Kind.SLICE | Kind.SPLIT)  # They may cut one feature out of several.


class Step(NamedTuple):
    """An id here, plus `shift`, is the id at the end of a trail. None if it is not that simple.

    `cuts` says which part of the tensor that goes for.
    """

    shift: int | None
    cuts: tuple[Hashable, ...] = ()


def is_opaque(graph: Graph, node: Node) -> bool:
    """Whether the graph does not show what the node does: a loop, a branch, JAX, a custom op."""
    is_call = ops.runs_functions(node.op, graph.functions)
    return is_call or node.op == ops.MODULE or not ops.is_stock(node.op)


def moved_into(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The inputs whose values the tensor holds, in other places."""
    node = graph[tensor]
    positions = handed_on(node, tensor.output, Change.NONE, Change.PADDED)
    return [] if node.name in graph.fed else [node.inputs[each] for each in positions]


def made_of(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The inputs whose values are moved or computed into the tensor's, one by one."""
    node = graph[tensor]
    if node.op in ops.FINDS:
        return [node.inputs[2]]
    if node.op in ops.HASHES | {"Bucketize"} or not ops.of(node.op).reads_values:
        return []
    is_computed = node.op in POINTWISE and node.op not in ops.COPIES
    if is_computed or (node.op in CROSSES and tensor.output == 1):
        return [each for each in node.inputs if not graph.dtype(each).is_bool]
    return moved_into(graph, tensor)


def trail_of(graph: Graph, ids: Tensor) -> dict[Tensor, Step]:
    """`ids`, and all that they are made of. Of two ways to a tensor, the plainer one counts."""
    found, changes = {ids: Step(0)}, {ids: 0}  # How often a way changes the ids.
    for tensor in reversed(list(post_order([ids], lambda each: made_of(graph, each)))):
        step = found[tensor]
        cuts = (*step.cuts, _cut(graph, tensor)) if _is_cut(graph, graph[tensor]) else step.cuts
        for source in made_of(graph, tensor):
            added = _added(graph, tensor, source)
            if (count := changes[tensor] + (added != 0)) < changes.get(source, count + 1):
                shift = None if step.shift is None or added is None else step.shift + added
                found[source], changes[source] = Step(shift, cuts), count
    return found


def _is_cut(graph: Graph, node: Node) -> bool:
    """`ids[:, None]` is none."""
    if node.op != "StridedSlice" or (steps := constant_behind(graph, node.inputs[3])) is None:
        return node.op in _CUTS
    begin, end, *others = (node.attr(f"{m}_mask") for m in ("begin", "end", "new_axis", "ellipsis"))
    return ((begin & end) | others[0] | others[1]) != (1 << steps.size) - 1


def _cut(graph: Graph, tensor: Tensor) -> Hashable:
    """Equal for two ops that cut out the same part."""
    node = graph[tensor]
    return node.op, tensor.output, tuple(str(constant_behind(graph, t)) for t in node.inputs)


def _added(graph: Graph, result: Tensor, source: Tensor) -> int | None:
    node = graph[result]
    if (
        node.op in ops.FINDS
        or moved_into(graph, result)
        or ops.of(node.op).change is Change.CONVERTED
    ):
        return 0
    is_first = source == node.inputs[0]
    if node.op in ops.ADDS or (node.op == "Sub" and is_first):
        other = constant_behind(graph, node.inputs[int(is_first)])
        if other is not None and other.size == 1 and other.dtype.kind in "iuf":
            amount = float(other.item()) * (-1 if node.op == "Sub" else 1)
            return int(amount) if amount.is_integer() else None
    return None


def results_of(graph: Graph, ids: Iterable[Tensor]) -> list[Tensor]:
    """`ids`, and the ids that are made of them, short of where features are cut or joined."""

    def made_from(tensor: Tensor) -> Iterator[Tensor]:
        for user, _ in graph.uses(tensor):
            is_regrouped = _is_cut(graph, user) or user.op in ("ConcatV2", "Pack")
            for result in () if is_regrouped else graph.outputs(user):
                is_id = graph.dtype(result).is_integer or _added(graph, result, tensor) is not None
                if is_id and tensor in made_of(graph, result):
                    yield result

    return list(walk(ids, made_from))


def buckets_of(node: Node) -> int | None:
    """How many different ids the op gives, if it hashes or sorts into buckets."""
    if node.op == "Bucketize":
        return len(node.attr("boundaries")) + 1
    return (node.attr("num_buckets") or None) if node.op in ops.HASHES | CROSSES else None


def finds_behind(graph: Graph, tensor: Tensor) -> list[Node]:
    """The look-ups whose results reach the tensor as integers, through whichever ops."""
    found = walk(
        [graph[tensor]],
        lambda node: (graph[each] for each in node.inputs if graph.dtype(each).is_integer),
        lambda node: node.op in ops.FINDS | ops.SHAPE_READERS or node.name in graph.fed,
    )
    return [node for node in found if node.op in ops.FINDS]


def constant_behind(graph: Graph, tensor: Tensor) -> Array | None:
    return graph.constant_value(behind_casts(graph, tensor).tensor)


def behind_casts(graph: Graph, tensor: Tensor) -> Node:
    node = graph[tensor]
    while node.op in ops.COPIES | ops.GATES | {"Cast"} and node.name not in graph.fed:
        node = graph[node.inputs[0]]
    return node


def fed_by(graph: Graph, roots: Iterable[str]) -> set[str]:
    """`roots`, and the nodes that take their values, at any distance. To wait is not to take."""

    def takers(name: str) -> Iterator[str]:
        return (u.name for u in graph.users(name) if any(each.node == name for each in u.inputs))

    return set(walk(roots, takers))


def feeding(graph: Graph, roots: Iterable[str]) -> set[str]:
    """`roots`, and the nodes whose values they take."""
    return set(walk(roots, lambda name: (each.node for each in graph[name].inputs)))
