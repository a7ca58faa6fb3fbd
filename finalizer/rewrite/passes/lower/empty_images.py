"""Keeps the source's test of channels, which a fold into a convolution's bias has removed.

For an empty image, oneDNN's convolution returns the shape of its input. A batch norm refuses that,
and a fused bias lets it pass. So the channels are tested after the last op that may be fused.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.static_shapes import Partial
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.channel_steps import MOVES
from finalizer.rewrite.forms.layers import MAY_BE_FUSED
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.images.empty_results import WasCompiled
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule
from finalizer.rewrite.workspace import Workspace

# The tags of a convolution into which an op was folded that had a value for each channel.
_TESTED, _BROADCAST = "had channels tested", "had channels broadcast"
_TAGS = {_TESTED, _BROADCAST}


def tags_after_folding(workspace: Workspace, node: Node, size: int, steps: list[Node]) -> set[str]:
    """What the steps would make of a convolution that gave its input's channels, not `size`."""
    shapes = workspace.shapes
    given = (shapes.partial(node.inputs[0]) or (None, None))[ops.channel_axis(node)]
    moves = [step.op for step in itertools.takewhile(lambda step: step.op in MOVES, steps)]
    steps = [step for step in steps if step.op not in MOVES]
    # Grappler fuses a batch norm and a tanh too, into an op that refuses every request.
    has_tanh = any(user.op == "Tanh" for user in workspace.graph.users(steps[0].name))
    fused = {"BiasAdd", *(ops.BATCH_NORMS if node.op == "Conv2D" and not has_tanh else ())}
    is_adjacent = not moves or (moves == ["Squeeze"] and node.op == "Conv2D")
    unfused = steps[is_adjacent and steps[0].op in fused :]
    operands = filter(workspace.is_fixed, (each for step in unfused for each in step.inputs))
    if given == size or all(math.prod(shapes.full(t) or ()) == 1 for t in operands):
        return set()
    broadcasts = given in (1, None) and all(step.op in ops.ELEMENTWISE for step in unfused)
    return {_BROADCAST if broadcasts else _TESTED}


def tags_after_joining(workspace: Workspace, node: Node) -> set[str]:
    """For a convolution that a transpose kept from fusing with the op that now reads it."""
    users = workspace.graph.users(node.name)
    users += [u for each in users if each.op == "Squeeze" for u in workspace.graph.users(each.name)]
    given, made = (_channels(workspace, each, -1) for each in (node.inputs[0], node.tensor))
    is_tested = any(user.op in {"BiasAdd", *ops.BATCH_NORMS} for user in users)
    return {_TESTED} if is_tested and given != made else set()


def _channels(workspace: Workspace, tensor: Tensor, axis: int) -> Partial:
    """Its shape, with every other size left open."""
    shape = workspace.shapes.partial(tensor)
    return shape and tuple(n if i == axis % len(shape) else None for i, n in enumerate(shape))


def _ends_after(workspace: Workspace, convolution: Node) -> Iterable[Tensor]:
    """The results of the last ops that may be fused with it."""
    shape = _channels(workspace, convolution.tensor, axis := ops.channel_axis(convolution))

    def is_end(tensor: Tensor) -> bool:
        return not all(
            user.op in MAY_BE_FUSED
            and user.name not in workspace.graph.anchors
            and _channels(workspace, user.tensor, axis) == shape
            for user in workspace.live_users(tensor)
        )

    after = walk(
        [convolution.tensor], lambda t: [u.tensor for u in workspace.live_users(t)], is_end
    )
    return filter(is_end, after) if shape else ()


def _find(editor: Editor) -> list[tuple[Node, Tensor]]:
    nodes = [n for n in editor.workspace.live_nodes(ops.CONVOLUTIONS) if n.tags & _TAGS]
    nodes = [node for node in nodes if not node.tagged(WasCompiled)]  # Their shapes are true.
    ends = {end: node for node in nodes for end in _ends_after(editor.workspace, node)}
    return [(node, end) for end, node in ends.items()]


@region_rule(_find, always=True)
def _test_channels(at: Attempt, end: Tensor) -> Replacement:
    shape = _channels(at.workspace, at.node.tensor, ops.channel_axis(at.node))
    users, build, x = at.graph.users(end), at.editor.build(at.graph[end]), end
    if _BROADCAST in at.node.tags:
        x, least = guards.opaque(at.graph, x), [n or 1 for n in shape or ()]
        sizes = build.op("BroadcastArgs", [build.op("Shape", [x]), least], "sizes")
        x = build.op("BroadcastTo", [x, sizes], "channels")
    return Replacement({end: build.op("EnsureShape", [x], "channels", shape=shape)}, readers=users)


PASS = Pass("barrier", Numerics.EXACT, _test_channels, Stage.PROTECT + 50)
