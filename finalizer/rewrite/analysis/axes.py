"""How an axis passes through an op.

An axis passes if each position along it is computed on its own, and in the same way. The op then
gives the same values on any choice of those positions: fewer, more, or in another order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from finalizer.graph import ops
from finalizer.graph.dimensions import Dim, product, quotient
from finalizer.graph.ir import Graph, Node
from finalizer.graph.shape_values import integers_in, slice_indices
from finalizer.graph.shapes import Shapes

# For each axis of one input, the axis of the output that it becomes, or None.
Route = Sequence[int | None]
_Rule = Callable[[Shapes, Node, list[int], int], Sequence[Route] | None]
_RULES: dict[str, _Rule] = {}

MIXES_ROWS = "it mixes rows"
WHOLE = (slice(None, None, 1), slice(0, None, 1))
_COMPARISONS = frozenset({"Equal", "NotEqual"})
# Where an axis of size 1 in one input stands for any size in another.
BROADCASTING = (
    ops.ELEMENTWISE | _COMPARISONS | {"BatchMatMulV2", "BatchMatMulV3", "Einsum", "ClipByValue"}
)


def routes(shapes: Shapes, node: Node) -> list[Route] | None:
    """One route for each input, to the first output. None for an op that is not understood.

    The route of an input that only sets the op up, such as a list of axes, is empty.
    """
    if node.op not in _RULES or (rank := shapes.rank(node.tensor)) is None:
        return None
    ranks = [each for each in map(shapes.rank, node.inputs) if each is not None]
    has_other_results = any(map(shapes.graph.uses, shapes.graph.outputs(node)[1:]))
    if len(ranks) < len(node.inputs) or has_other_results:
        return None
    found = _RULES[node.op](shapes, node, ranks, rank)
    return None if found is None else [*found, *[()] * (len(ranks) - len(found))]


def sources(found: Sequence[Route], axis: int) -> dict[int, int]:
    """For each input whose route ends at this axis of the output, its position and its own axis."""
    return {index: route.index(axis) for index, route in enumerate(found) if axis in route}


def can_fail(graph: Graph, node: Node) -> bool:
    """Whether one bad value, such as an id out of range, fails the whole request."""
    divides = node.op in ("FloorDiv", "FloorMod", "Pow", "RealDiv")
    return node.op == "GatherV2" or (divides and graph.dtype(node.tensor).is_integer)


class Place(NamedTuple):
    """A part of an axis, whose size is `before` times the part's own times `after`."""

    axis: int
    before: Dim = 1
    after: Dim = 1

    @property
    def is_whole(self) -> bool:
        return self.before == self.after == 1


def place_after_reshape(old: Sequence[Dim], place: Place, new: Sequence[Dim]) -> Place | None:
    """Where a part of an axis is once the shape is `new`. None if it is cut up, or may be."""
    outer = product([*old[: place.axis], place.before])
    inner = product([place.after, *old[place.axis + 1 :]])
    for axis in range(len(new)) if product(old) == product(new) else ():
        before = quotient(outer, product(new[:axis]))
        after = quotient(inner, product(new[axis + 1 :]))
        if before is not None and after is not None:
            return Place(axis, before, after)
    return None


def _rule(*kinds: str | Collection[str]) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        for kind in kinds:
            _RULES.update(dict.fromkeys([kind] if isinstance(kind, str) else kind, rule))
        return rule

    return register


def _all_but(rank: int, *axes: int) -> Route:
    return [None if axis in axes else axis for axis in range(rank)]


def _without(rank: int, axes: Collection[int]) -> Route:
    kept = [axis for axis in range(rank) if axis not in axes and axis - rank not in axes]
    return [kept.index(axis) if axis in kept else None for axis in range(rank)]


@_rule(ops.ELEMENTWISE, _COMPARISONS, "AddN", "ClipByValue", "ZerosLike", "OnesLike")
@_rule("Bucketize", "StringToHashBucketFast")
def _elementwise(_: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    if node.attr("incompatible_shape_error") is False:
        return None
    return [range(rank - each, rank) for each in ranks]


@_rule("BiasAdd")
def _bias(_: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route]:
    return [range(rank), [1 if node.attr("data_format") == "NCHW" else rank - 1]]


@_rule("Softmax", "LogSoftmax")
def _along_last_axis(_: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route]:
    return [_all_but(rank, rank - 1)]


@_rule(ops.CONVOLUTIONS, "MaxPool", "AvgPool")
def _per_image(_: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route]:
    return [_all_but(rank, *range(1, rank))]


@_rule(ops.BATCH_NORMS)
def _batch_norm(_: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route]:
    channels = 1 if node.attr("data_format").startswith("NC") else rank - 1
    if node.attr("is_training"):  # As Keras 2 spells a layer norm: each row is a channel.
        return [[axis if axis == channels else None for axis in range(rank)], *[[channels]] * 2]
    return [range(rank), *[[channels]] * 4]


@_rule(ops.MATMULS)
def _matrix_product(_: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route]:
    left = [rank - 2, None][:: -1 if node.attr("transpose_a") or node.attr("adj_x") else 1]
    right = [None, rank - 1][:: -1 if node.attr("transpose_b") or node.attr("adj_y") else 1]
    pairs = zip(ranks, (left, right), strict=True)
    return [[*range(rank - each, rank - 2), *last] for each, last in pairs]


@_rule("Einsum")
def _einsum(_: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    def labels(term: str, length: int) -> list[str | int]:
        before, _ellipsis, after = term.partition("...")
        return [*before, *range(len(before + after) - length, 0), *after]

    terms, output = ops.einsum_terms(node)
    inputs, result = list(map(labels, terms, ranks)), labels(output, rank)
    if any(len(set(each)) < len(each) for each in (*inputs, result)):
        return None
    return [[result.index(one) if one in result else None for one in each] for each in inputs]


@_rule(ops.REDUCTIONS, "ArgMax", "ArgMin", "Squeeze")
def _fewer_axes(shapes: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    is_squeeze = node.op == "Squeeze"
    axes = node.attr("squeeze_dims") if is_squeeze else integers_in(shapes, node.inputs[1])
    if not axes or not ranks[0]:
        return None
    if node.attr("keep_dims"):
        return [_all_but(rank, *(axis % rank for axis in axes))]
    return [_without(ranks[0], axes)]


@_rule("ExpandDims", "Pack", "OneHot")
def _one_more_axis(shapes: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    new = integers_in(shapes, node.inputs[1]) if node.op == "ExpandDims" else [node.attr("axis")]
    if not new:
        return None
    route = [axis for axis in range(rank) if axis != new[0] % rank]
    return [route] * (len(ranks) if node.op == "Pack" else 1)


@_rule("ConcatV2")
def _concat(shapes: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    axes = integers_in(shapes, node.inputs[-1])
    return [_all_but(rank, axes[0] % rank)] * (len(ranks) - 1) if axes and rank else None


@_rule("Transpose")
def _transpose(shapes: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    axes = [axis % rank for axis in integers_in(shapes, node.inputs[1]) or ()]
    return [[axes.index(axis) for axis in range(rank)]] if axes else None


@_rule("Tile")
def _tile(shapes: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route]:
    counts = shapes.sizes_in(node.inputs[1]) or ()
    return [[axis if count == 1 else None for axis, count in enumerate(counts)]]


@_rule("GatherV2")
def _gather(shapes: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    axes = integers_in(shapes, node.inputs[2])
    if not axes or node.attr("batch_dims"):
        return None
    start = axes[0] % ranks[0]
    end = start + ranks[1]
    return [[*range(start), None, *range(end, rank)], range(start, end)]


@_rule("StridedSlice")
def _strided_slice(shapes: Shapes, node: Node, ranks: list[int], rank: int) -> list[Route] | None:
    if (indices := slice_indices(shapes, node, ranks[0])) is None:
        return None
    route, axis = list[int | None](), 0
    for index in indices:
        if index is not None:
            route.append(axis if index in WHOLE else None)
        axis += index is None or isinstance(index, slice)
    return [route]
