"""Turns a channels-first network into a channels-last one, which runs on any CPU.

    f_first(x)  =  to_first(f_last(to_last(x)))          to_last(to_first(x))  =  x

All the ops that hand images to each other turn together, so transposes remain only at their border.
There they merge with those that the source had, as Keras writes around each convolution and pool.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.images.layouts import (
    BLOCKS,
    LEAST_RANK,
    NEED_CHANNELS_LAST,
    Respelling,
    is_channels_first,
    reordered,
    respelling,
    to_first,
    to_last,
)
from finalizer.rewrite.passes.lower.empty_images import tags_after_joining
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, region_rule, require
from finalizer.rewrite.workspace import Workspace

# What may stand between a channels-last op and the transposes that the source has around it.
_WRAPPING = BLOCKS | {"ExpandDims", "Squeeze", "Pad", "IdentityN", "ConcatV2", "Split"}


@dataclass(frozen=True)
class _Region:
    """The live `images` that turn, and the nodes that change for it, in order.

    A node without a respelling is at the border, and takes or gives either layout at no cost.
    """

    images: frozenset[Tensor]
    nodes: dict[Node, Respelling | None]


def _regions(editor: Editor) -> Iterator[tuple[Node, _Region]]:
    workspace, graph, seen = editor.workspace, editor.graph, set[Tensor]()
    starts = list(workspace.live_nodes(NEED_CHANNELS_LAST))
    kept = graph.nodes.keys() - {node.name for node in workspace.live_nodes()} if starts else set()
    for node in starts:
        for named, image in list(_seeds(workspace, node)) if node.name in graph.nodes else ():
            if image not in seen and named.name in graph.nodes:
                region = _region(workspace, image, kept)
                seen |= region.images
                yield named, region


def _seeds(workspace: Workspace, node: Node) -> Iterator[tuple[Node, Tensor]]:
    """The channels-first images at a convolution or a pool, each with the node to report."""
    graph, shapes = workspace.graph, workspace.shapes
    if is_channels_first(node):
        yield node, node.tensor
        return

    def sources(each: Node) -> list[Node]:
        return [graph[tensor] for tensor in each.inputs if not workspace.is_fixed(tensor)]

    for step, turn in ((sources, to_last), (lambda each: graph.users(each.name), to_first)):
        for each in walk(step(node), step, lambda n: n.op not in _WRAPPING):
            order = integers_in(shapes, each.inputs[1]) if each.op == "Transpose" else None
            if order and len(order) >= LEAST_RANK and order == turn(range(len(order))):
                yield each, each.inputs[0] if turn is to_last else each.tensor


def _region(workspace: Workspace, seed: Tensor, kept: set[str]) -> _Region:
    graph, shapes, nodes = workspace.graph, workspace.shapes, dict[Node, Respelling | None]()
    version = workspace.model.versions.producer

    def linked(image: Tensor) -> Iterator[Tensor]:
        for node, position in [(graph[image], None), *graph.uses(image)]:
            if node.name in kept:
                continue
            if _is_border(workspace, node, image, position):
                nodes[node] = None
                continue
            new = None if node in nodes else respelling(shapes, node, version)
            if new and (new.gives_images if position is None else position in new.images):
                nodes[node] = new
                given = (node.inputs[each] for each in new.images)
                yield from (t for t in given if _is_whole_image(workspace, t, new.rank))
                yield from _results(workspace, node) if new.gives_images else ()

    images = frozenset(walk([seed], linked))
    return _Region(images, {node: nodes[node] for node in graph.order() if node in nodes})


def _results(workspace: Workspace, node: Node) -> list[Tensor]:
    return [node.tensor, *filter(workspace.graph.uses, workspace.graph.outputs(node)[1:])]


def _is_whole_image(workspace: Workspace, tensor: Tensor, rank: int) -> bool:
    return not workspace.is_fixed(tensor) and workspace.shapes.rank(tensor) in (rank, None)


def _is_border(workspace: Workspace, node: Node, image: Tensor, position: int | None) -> bool:
    shapes = workspace.shapes
    if position or not (rank := shapes.rank(image)):
        return False
    if node.op == "Transpose":
        return sorted(integers_in(shapes, node.inputs[1]) or ()) == list(range(rank))
    return node.op in ("Shape", "Size") or (node.op == "Reshape" and _is_one_pixel(shapes, image))


def _is_one_pixel(shapes: Shapes, image: Tensor) -> bool:
    """Both layouts then have their elements in one order."""
    return set((shapes.dims(image) or ())[2:]) == {1}


class _Turner:
    """Builds a region anew. `results` will replace the old tensors that something else reads."""

    def __init__(self, at: Attempt, region: _Region) -> None:
        self._at, self._region = at, region
        self._turned = list[Tensor]()
        self.twins = dict[Tensor, Tensor]()  # Each image with its channels last.
        self.results = dict[Tensor, Tensor]()
        self.added_transposes = 0
        for node, new in region.nodes.items():
            self._turn(node, new)
        for image in filter(self._is_read_as_it_is, self._turned):
            self.results[image] = self._channels_first(image)

    def _turn(self, node: Node, new: Respelling | None) -> None:
        build, shapes = self._at.editor.build(node), self._at.shapes
        if new:
            inputs = [
                self._twin(build, each, new.rank) if position in new.images else each
                for position, each in enumerate(node.inputs)
            ]
            result, is_twin = new.make(build, inputs), new.gives_images
        else:
            is_twin = node.tensor in self._region.images
            is_twin &= node.op == "Transpose" or _is_one_pixel(shapes, node.tensor)
            result = self._at_the_border(build, node, is_twin)
        for old in _results(self._at.workspace, node):
            made = self.twins if is_twin else self.results
            made[old] = Tensor(result.node, old.output) if old.output else result
            self._turned += [old] * is_twin

    def _at_the_border(self, build: Builder, node: Node, gives_twin: bool) -> Tensor:
        graph, shapes, (x, *rest) = self._at.graph, self._at.shapes, node.inputs
        if node.op == "Transpose":
            self.added_transposes -= 1
            order = require(integers_in(shapes, rest[0]))
            axes = range(len(order))
            if x in self.twins or (x in self._region.images and order == to_last(axes)):
                x, order = self._twin(build, x, len(order)), [to_first(axes)[i] for i in order]
            return self._transposed(build, x, to_last(order) if gives_twin else order, "layout")
        if node.op == "Reshape":
            if gives_twin:
                order = to_last(range(require(shapes.rank(node.tensor))))
                rest = [reordered(graph, build, rest[0], order)]
            x = self.twins.get(x, x) if _is_one_pixel(shapes, x) else x
            return build.copy(node, [x, *rest])
        result = build.copy(node, [self.twins.get(x, x)])
        if node.op == "Size" or x not in self.twins:
            return result
        return reordered(graph, build, result, to_first(range(require(shapes.rank(x)))))

    def _twin(self, build: Builder, x: Tensor, rank: int) -> Tensor:
        workspace, order = self._at.workspace, to_last(range(rank))
        decline_if(workspace.why_kept_as_is(x) if workspace.is_fixed(x) else None)
        if (given := workspace.shapes.rank(x)) is not None and given < rank:
            x = build.index(x, [None] * (rank - given), "lined_up")
        if x not in self.twins:
            self.twins[x] = self._transposed(build, x, order, "channels_last")
        return self.twins[x]

    def _is_read_as_it_is(self, image: Tensor) -> bool:
        """By a node outside the region, by a new one, or through a control edge."""
        graph, nodes = self._at.graph, self._region.nodes
        is_awaited = any(image.node in user.controls for user in graph.users(image))
        return is_awaited or any(user not in nodes for user, _ in graph.uses(image))

    def _channels_first(self, image: Tensor) -> Tensor:
        at, twin = self._at, self.twins[image]
        order, made = to_first(range(require(at.shapes.rank(image)))), at.graph[twin]
        if made.op == "Transpose" and made.name not in at.editor.existing:
            inner = require(integers_in(at.shapes, made.inputs[1]))
            twin, order = made.inputs[0], [inner[axis] for axis in order]
        return self._transposed(at.editor.build(at.graph[image]), twin, order, "channels_first")

    def _transposed(self, build: Builder, x: Tensor, order: list[int], part: str) -> Tensor:
        if order == sorted(order):
            return self.results.get(x, x)
        self.added_transposes += not self._at.workspace.is_fixed(x)
        return build.op("Transpose", [x, order], part)


@region_rule(_regions)
def _turn(at: Attempt, region: _Region) -> Replacement:
    graph, nodes = at.graph, region.nodes
    is_stuck = is_channels_first(at.node) and at.node not in nodes
    require(not is_stuck, "it has no channels-last form that every server answers alike")
    require(any(nodes.values()) or sum(node.op == "Transpose" for node in nodes) > 1)
    decline_if(*map(at.editor.objection, nodes))
    turned = _Turner(at, region)
    require(turned.added_transposes <= 0 or any(node.op in NEED_CHANNELS_LAST for node in nodes))

    def keep_tests_of_channels(_: object) -> None:
        for made in (graph[each] for each in turned.twins.values() if each.node in graph.nodes):
            made = graph[made.inputs[0]] if made.op == "Squeeze" else made
            if made.op in ops.CONVOLUTIONS and made.origin not in origins:
                made.tags |= tags_after_joining(at.workspace, made)

    origins, count = {node.origin for node in nodes}, sum(map(bool, nodes.values()))
    detail = f"{count} op{' runs' if count == 1 else 's run'} with channels last"
    detail = detail if count else "its transposes cancel"
    return Replacement(turned.results, detail, list(nodes), then=keep_tests_of_channels)


def _run(editor: Editor) -> None:
    _turn(editor)
    if editor.changed:
        editor.workspace.forget_shapes()  # More is known of a last axis.


# After the passes that bring hidden convolutions and activations to light.
PASS = Pass("channels last", Numerics.ROUNDING, _run, Stage.CANONICAL + 45)
