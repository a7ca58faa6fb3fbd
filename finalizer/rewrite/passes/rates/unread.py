"""Finds the ops whose results are read only through one slice or gather."""

from __future__ import annotations

from dataclasses import dataclass

from finalizer.graph import ops
from finalizer.graph.dimensions import covers, product
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.analysis import axes
from finalizer.rewrite.analysis.axes import Place
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.passes.rates.draft import reads_shape, why_left_alone
from finalizer.rewrite.passes.rates.selections import Selection, Sliced
from finalizer.rewrite.workspace import Workspace

_UNSURE = "whose inputs may broadcast: their sizes are not known to be equal"


@dataclass(frozen=True)
class Step:
    """Where the selected axis is in an op's result, and in those of its inputs that have it.

    `shared` are the inputs that all rows of the batch share, though each row has ids of its own.
    `may_join_batch` marks a Reshape whose batch size comes from another input of the model.
    """

    place: Place
    sources: dict[int, Place]
    shared: tuple[int, ...] = ()
    may_join_batch: bool = False


def steps_before(workspace: Workspace, selection: Selection) -> tuple[dict[Node, Step], str]:
    """The steps, last first, and why the first op that is none of them must stay whole."""
    graph, start = workspace.graph, selection.node
    steps, reasons = dict[Node, Step](), list[str]()
    # For each tensor, the place at which each use so far reads it.
    reads: dict[Tensor, dict[tuple[Node, int], Place]] = {
        start.inputs[0]: {(start, 0): Place(selection.axis)}
    }
    for node in reversed(graph.order()):
        if (uses := reads.get(node.tensor)) is None or workspace.is_fixed(node.tensor):
            continue
        place, *other_places = set(uses.values())
        others = [
            user
            for user, index in graph.uses(node.tensor)
            if (user, index) not in uses and not reads_shape(workspace, user)
        ]
        reason = "" if other_places else why_left_alone(workspace, node)
        step = _step(workspace, selection, node, place) if reason is None else reason
        if isinstance(step, Step) and others:
            step = _stopped(node, f"whose whole result is also used by {others[0].label}")
        if isinstance(step, str):
            reasons.append(step)
            continue
        steps[node] = step
        for index in step.sources.keys() - step.shared:
            reads.setdefault(node.inputs[index], {})[node, index] = step.sources[index]
    return steps, next(iter(reasons), "")


def _stopped(node: Node, why: str) -> str:
    return f"it cannot move ahead of {node.label} ({node.op}), {why}"


def _step(workspace: Workspace, selection: Selection, node: Node, place: Place) -> Step | str:
    shapes = workspace.shapes
    if node.op == "Reshape":
        return _through_reshape(shapes, selection, node, place)
    if (routes := axes.routes(shapes, node)) is None:
        return ""
    if ops.of(node.op).can_fail(node):
        return _stopped(node, "which must still fail on a bad value at a position that is not read")
    whole, sources = (shapes.dims(node.tensor) or ())[place.axis], {}
    broadcasts = node.op in axes.BROADCASTING
    for index, axis in axes.sources(routes, place.axis).items():
        size = (shapes.dims(node.inputs[index]) or ())[axis]
        if broadcasts and size == 1:
            continue
        if size != whole and not (place.is_whole and (selection.is_an_end or not broadcasts)):
            return _stopped(node, _UNSURE)
        sources[index] = place._replace(axis=axis)
    if not sources:
        return _stopped(node, "which combines values along the selected axis")
    step = Step(place, sources)
    if not place.is_whole and 1 in sources and Matmul.match(workspace, node):
        return ""
    return _for_each_row(workspace, node, step) if selection.per_row else step


def _for_each_row(workspace: Workspace, node: Node, step: Step) -> Step | str:
    """With ids for each row, the batch must be the first axis wherever the selection goes."""
    shapes, shared = workspace.shapes, []
    dims = shapes.dims(node.tensor) or ()
    batch = axes.sources(axes.routes(shapes, node) or (), 0)
    for index in step.sources:
        own = shapes.dims(node.inputs[index]) or ()
        is_vector = len(own) == 1 and (node.op in ops.ELEMENTWISE or node.op == "BiasAdd")
        if len(dims) == 2 and (is_vector or (index == 1 and Matmul.match(workspace, node))):
            shared.append(index)
        elif batch.get(index) != 0 or own[0] != dims[0]:
            return _stopped(node, _UNSURE)
    return Step(step.place, step.sources, tuple(shared))


def _through_reshape(shapes: Shapes, selection: Selection, node: Node, place: Place) -> Step | str:
    before, after = shapes.dims(node.inputs[0]), shapes.dims(node.tensor)
    if not before or not after or shapes.rank(node.inputs[1]) != 1:
        return ""
    if inner := axes.place_after_reshape(after, place, before):
        keeps_batch = inner.is_whole and inner.axis and before[0] == after[0]
        return Step(place, {0: inner}) if keeps_batch or not selection.per_row else ""
    # Models size a reshape by one input, though the tensor was broadcast with others.
    end = place.axis + 1
    is_alike = len(before) >= end and product(before[end:]) == product(after[end:])
    if is_alike and place.is_whole and not selection.per_row:
        if all(map(covers, before[:end], after[:end])):
            return Step(place, {0: place})
        is_open = place.axis == 1 and (shapes.sizes_in(node.inputs[1]) or ())[1:2] == (-1,)
        is_one_end = isinstance(selection, Sliced) and selection.index in (0, -1)
        if is_open and is_one_end and covers(before[0], after[0]):
            return Step(place, {0: place}, may_join_batch=True)
    return _stopped(node, "which may split the selected axis or merge it with another")
