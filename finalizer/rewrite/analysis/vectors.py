"""What a graph makes of a vector that a request sends for a column, [n] for [n, 1].

It follows the missing axis from the input, until an op puts it back or nothing is known.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in, slice_indices
from finalizer.graph.ops.records import Kind
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.control_flow.regions import Regions


class Vector(enum.Enum):
    AS_A_COLUMN = enum.auto()
    ONLY_ONE_VALUE = enum.auto()  # It broadcasts to a row, which fits only where n is 1.
    REFUSED = enum.auto()


class _Form(enum.Enum):
    """How a tensor differs from what a column gives."""

    SAME = enum.auto()
    FLAT = enum.auto()  # It lacks axis 1.
    ROW = enum.auto()  # It is [1, n].
    SIZES = enum.auto()  # The shape of a FLAT tensor.
    PLACES = enum.auto()  # Indices into a FLAT tensor.


_SAME, _FLAT, _ROW, _SIZES, _PLACES = _Form
_PER_VALUE = ops.named(Kind.IN_PLACE) - {"AddN"} | {"StringLower"}  # AddN does not broadcast.
# By the op, and the forms of its inputs less those at the end that are the same.
_RESULTS = {
    ("Shape", _FLAT): _SIZES,
    ("Size", _FLAT): _SAME,
    ("Cast", _SIZES): _SIZES,
    ("Prod", _SIZES): _SAME,
    ("ConcatV2", _SIZES): _SIZES,
    ("Fill", _SIZES): _FLAT,
    ("Reshape", _FLAT): _SAME,
    ("Reshape", _FLAT, _SIZES): _FLAT,
    ("Reshape", _SAME, _SIZES): _FLAT,
    ("Where", _FLAT): _PLACES,
    ("GatherNd", _FLAT, _PLACES): _SAME,
    ("SparseReshape", _PLACES, _SIZES): _SAME,
    ("SparseToDense", _PLACES, _SIZES): _FLAT,
}


def vector_for(
    shapes: Shapes,
    column: Tensor,
    features: Mapping[Tensor, Collection[int]],
    is_fixed: Callable[[Tensor], bool],
    regions: Regions,
) -> Vector | None:
    """None if a vector may get an answer of its own."""
    graph, forms = shapes.graph, {column: _FLAT}
    joins, failures, is_known = list[str](), list[str](), True
    for node in graph.order():
        if forms.keys().isdisjoint(node.inputs):
            continue
        given = [forms.get(each, _SAME) for each in node.inputs]
        needs_a_matrix = node.op.startswith("SparseCross") and _FLAT in given
        if needs_a_matrix or _reads_a_missing_size(shapes, node, given):
            failures.append(node.name)
        elif _joins_features(shapes, node, features) and set(given) == {_ROW, _SAME}:
            joins.append(node.name)
        elif node.name in graph.anchors or not (form := _form(shapes, node, given, is_fixed)):
            is_known = False
        elif form is not _SAME:
            forms[node.tensor] = form
    if failures and always_runs_one_of(regions, column, failures):
        return Vector.REFUSED
    if failures or not is_known:
        return None
    if not joins:
        return Vector.AS_A_COLUMN
    return Vector.ONLY_ONE_VALUE if always_runs_one_of(regions, column, joins) else None


def always_runs_one_of(regions: Regions, given: Tensor, names: Collection[str]) -> bool:
    """Whether every output that depends on the input needs one of these nodes."""
    graph = regions.graph
    outputs = graph.descendants([given.node]) & graph.anchors - graph.fed
    return outputs <= graph.descendants(set(names) - regions.may_be_skipped(graph[given]))


def _reads_a_missing_size(shapes: Shapes, node: Node, given: list[_Form]) -> bool:
    if node.op not in ("GatherV2", "StridedSlice") or given[0] is not _SIZES:
        return False
    is_gather = node.op == "GatherV2"
    index = integers_in(shapes, node.inputs[1]) if is_gather else slice_indices(shapes, node, 1)
    return index == [(shapes.full(node.inputs[0]) or (0,))[0] - 1]


def _joins_features(shapes: Shapes, node: Node, features: Mapping[Tensor, Collection[int]]) -> bool:
    is_concat = node.op == "ConcatV2" and 1 in features[node.tensor]
    return is_concat and integers_in(shapes, node.inputs[-1]) in ([1], [-1])


def _form(
    shapes: Shapes, node: Node, given: list[_Form], is_fixed: Callable[[Tensor], bool]
) -> _Form | None:
    own = set(given) - {_SAME}
    if node.op in _PER_VALUE and own in ({_FLAT}, {_ROW}):
        return _after_broadcasting(shapes, node, given, is_fixed)
    if ops.gathers_rows(shapes.graph, node) and given[:2] == [_SAME, _FLAT]:
        return _FLAT
    if node.op == "OneHot" and given[0] is _FLAT and node.attr("axis") == -1:
        return _FLAT
    if node.op == "StridedSlice" and given == [_SIZES, _SAME, _SAME, _SAME]:
        return _SAME if slice_indices(shapes, node, 1) in ([0], [slice(0, 1, 1)]) else None
    while given[-1] is _SAME:
        given = given[:-1]
    return _RESULTS.get((node.op, *given))


def _after_broadcasting(
    shapes: Shapes, node: Node, given: list[_Form], is_fixed: Callable[[Tensor], bool]
) -> _Form | None:
    (form,), rank = set(given) - {_SAME}, shapes.rank(node.tensor) or 0
    for tensor, own in zip(node.inputs, given, strict=True):
        shape = shapes.full(tensor) if is_fixed(tensor) or shapes.rank(tensor) == 0 else None
        if own is not _SAME:
            if shapes.rank(tensor) != rank:
                return None
        elif shape == (1, 1) and rank == 2:
            form = _ROW
        elif shape is None or (len(shape) > rank - 2 and shape != (1,)):
            return None
    return form
