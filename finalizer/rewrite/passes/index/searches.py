"""Recognises a brute-force search: the top k of `queries @ items`, and what lies in between."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import WHOLE, slice_indices
from finalizer.rewrite import guards
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.passes.rule import Attempt, require
from finalizer.rewrite.workspace import Workspace

SCALES, SHIFTS = frozenset({"Mul", "RealDiv"}), ops.ADDS | {"Sub", "BiasAdd"}
SCATTER = "TensorScatterUpdate"
_RISING = frozenset({"Sigmoid", "Tanh", "Exp"})
_VIEWS = frozenset({"Reshape", "Squeeze", "ExpandDims", "StridedSlice"})
_SHAPE_READERS = frozenset({"Shape", "ZerosLike", "OnesLike"})
_LEADING = _VIEWS | ops.COPIES | {SCATTER, "BiasAdd", "Softmax", "LogSoftmax"}
_LONGEST_PATH = 16


class Link(NamedTuple):
    """A node that takes the scores as its input at `position`."""

    node: Node
    position: int


class Step(NamedTuple):
    """An elementwise op on the scores. For a SelectV2, the first operand is true to keep them."""

    op: str
    operands: tuple[Tensor, ...] = ()

    def apply(self, build: Builder, scores: Tensor, operands: list[Tensor]) -> Tensor:
        if self.op == "SelectV2":
            return build.where(operands[0], scores, operands[1], "scores")
        return build.op(self.op, [scores, *operands], "scores")


@dataclass
class Search:
    """`items` is a fixed matrix with `count` items along `axis`.

    `steps` have operands that are fixed, or one number for each query. `exclusions` come after
    them, and mask items as the request says. `shape_readers` need the scores' shape alone.
    """

    queries: Tensor
    items: Tensor
    axis: int
    count: int
    width: int
    steps: list[Step] = field(default_factory=list)
    exclusions: list[Link] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)
    shape_readers: list[Node] = field(default_factory=list)


def path_to(workspace: Workspace, scores: Tensor) -> tuple[Node, list[Link]] | None:
    """The node that scores all items, and the way from it to `scores`. Found breadth first."""
    graph, paths = workspace.graph, {scores: list[Link]()}
    for tensor in (found := [scores]):
        node = graph[tensor]
        if not workspace.is_replaceable(node) or len(paths[tensor]) > _LONGEST_PATH:
            continue
        if Matmul.match(workspace, node) or _has_items_first(workspace, node):
            return node, paths[tensor]
        is_leading = node.op in _LEADING or node.role == guards.OPAQUE
        followed = node.inputs if node.op in ops.ELEMENTWISE | ops.SELECTS else ()
        for position, each in enumerate(node.inputs[:1] if is_leading else followed):
            if each not in paths and graph.dtype(each).is_floating:
                paths[each] = [Link(node, position), *paths[tensor]]
                found.append(each)
    return None


def scoring_nodes(workspace: Workspace) -> set[Node]:
    paths = (path_to(workspace, each.inputs[0]) for each in workspace.live_nodes({"TopKV2"}))
    return {path[0] for path in paths if path}


def _has_items_first(workspace: Workspace, node: Node) -> bool:
    """Whether it is `transpose(items @ queries)`, or the squeeze that ends a `matvec`."""
    graph = workspace.graph
    if node.op not in ("Transpose", "Squeeze"):
        return False
    product = graph[node.inputs[0]]
    if product.op not in ops.MATMULS or not workspace.is_fixed(product.inputs[0]):
        return False
    if node.op == "Squeeze":
        is_turned = list(node.attr("squeeze_dims")) == [-1]
    else:
        is_turned = workspace.shapes.sizes_in(node.inputs[1]) == (1, 0)
    is_matrix = len(workspace.shapes.full(product.inputs[0]) or ()) == 2
    return is_turned and is_matrix and graph.users(product.name) == [node]


def recognised(at: Attempt, product: Node, path: list[Link]) -> Search:
    """Declines unless only the top-k needs the scores, and each depends on its item alone."""
    search, shapes = _scored_by(at, product), at.shapes
    require(at.graph.dtype(search.items) == tf.float32, "the items are not float32")
    require(shapes.rank(search.queries), "the rank of the queries is unknown")
    for link in (*path, Link(at.node, 0)):
        scores = at.graph[link.node.inputs[link.position]]
        for user in (each for each in at.graph.users(scores.name) if each is not link.node):
            is_alike = shapes.dims(scores.tensor) == shapes.dims(product.tensor)
            is_reader = user.op in _SHAPE_READERS and scores.tensor in user.inputs
            require(is_alike and is_reader, f"{user.label} needs the scores of all items")
            search.shape_readers.append(user)
        require(link.node.inputs.count(scores.tensor) == 1, _unknown(link.node))
    for link in path:
        _take_in(at, search, link)
    return search


def _scored_by(at: Attempt, product: Node) -> Search:
    if found := Matmul.match(at.workspace, product):
        return Search(found.x, found.kernel, found.output_axis, found.columns, found.rows)
    matmul = at.graph[product.inputs[0]]
    items, queries = matmul.inputs
    axis = int(bool(matmul.attr("transpose_a") or matmul.attr("adj_x")))
    is_by_row = matmul.attr("transpose_b") or matmul.attr("adj_y")
    if product.op == "Squeeze":
        queries = at.build.squeeze(queries, [-2 if is_by_row else -1], "queries")
    elif not is_by_row:
        queries = at.build.transpose(queries)
    shape = require(at.shapes.full(items))
    return Search(queries, items, axis, shape[axis], shape[1 - axis])


def _take_in(at: Attempt, search: Search, link: Link) -> None:
    node, workspace, shapes = link.node, at.workspace, at.shapes
    before, after = shapes.dims(node.inputs[link.position]), shapes.dims(node.tensor)
    others = [each for index, each in enumerate(node.inputs) if index != link.position]
    if node.op in ops.COPIES or node.role == guards.OPAQUE:
        return
    if node.op in _VIEWS:
        require(after and after[-1] == search.count and _suits_any_k(at, node), _unknown(node))
        search.views.append(node)
        return
    require(node.op in SCALES | SHIFTS | _RISING | {"Neg", "SelectV2", SCATTER}, _unknown(node))
    require(before and after and len(before) == len(after), _unknown(node))
    require(node.op != "RealDiv" or link.position == 0, _unknown(node))
    require(node.attr("data_format") != "NCHW", _unknown(node))
    for each in (each for each in others if not workspace.is_fixed(each)):
        is_plain = len(after or ()) == 2 and shapes.rank(each) is not None
        is_plain &= all(view.op != "StridedSlice" for view in search.views)
        require(is_plain, f"{node.label} changes the scores as the request says, in no plain batch")
    steps = list(_steps(at, link, others))
    operands = [each for step in steps for each in step.operands]
    if node.op != SCATTER and all(_is_known_by_item(at, search, each) for each in operands):
        require(not search.exclusions, f"{node.label} changes the scores after a mask")
        search.steps += steps
        return
    is_mask = node.op != "RealDiv" and (node.op, link.position) != ("Sub", 1)
    is_mask &= not all(map(workspace.is_fixed, others))
    is_mask &= not any(path_to(workspace, each) for each in others)
    require(is_mask, f"{node.label} changes each score in a way that no index can know")
    search.exclusions.append(link)


def _suits_any_k(at: Attempt, view: Node) -> bool:
    """Whether the view, given k results in the place of all scores, would keep them too."""
    if view.op != "StridedSlice":
        return view.op != "Squeeze" or bool(view.attr("squeeze_dims"))
    indices = slice_indices(at.shapes, view, at.shapes.rank(view.inputs[0]) or 0)
    return bool(indices and indices[-1] == WHOLE[0])


def _steps(at: Attempt, link: Link, others: list[Tensor]) -> Iterator[Step]:
    node = link.node
    if node.op == "SelectV2":
        keeps = others[0] if link.position == 1 else at.build.op("LogicalNot", others[:1])
        yield Step(node.op, (keeps, others[1]))
    elif node.op in SCALES | SHIFTS:
        kind = node.op if node.op in SCALES else "AddV2"
        if node.op == "Sub":
            yield from [Step("Neg")] * link.position
            kind = "AddV2" if link.position else "Sub"
        # A cosine may divide by the query's length times the item's.
        whole, joins = at.graph[others[0]], {"Mul"} if kind in SCALES else ops.ADDS
        is_joined = whole.op in joins and not at.workspace.is_fixed(others[0])
        yield from (Step(kind, (each,)) for each in (whole.inputs if is_joined else others))
    else:
        yield Step(node.op)


def _is_known_by_item(at: Attempt, search: Search, operand: Tensor) -> bool:
    """Whether it is fixed and the same for all queries, or the same for all of a query's items."""
    if at.workspace.is_fixed(operand):
        shape = at.shapes.full(operand)
        return shape is not None and set(shape[:-1]) <= {1} and set(shape[-1:]) <= {1, search.count}
    declared = at.workspace.declared_shapes.partial(operand)
    is_number = at.graph.dtype(operand).is_floating
    return is_number and declared is not None and declared[-1:] in ((), (1,))


def _unknown(node: Node) -> str:
    return f"the scores pass through {node.op} at {node.label}, which no index can stand in for"
