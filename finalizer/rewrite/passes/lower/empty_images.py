"""Keeps the source's test of channels, which a fold into a convolution's bias has removed.

For an empty image, oneDNN's convolution returns the shape of its input. A batch norm refuses that,
and a fused bias lets it pass. So the channels are tested after the last op that may be fused.
"""

from __future__ import annotations

from collections.abc import Iterator

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.static_shapes import Partial
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.tags import HAD_CHANNELS_BROADCAST, HAD_CHANNELS_TESTED
from finalizer.rewrite.workspace import Workspace

_MAY_BE_FUSED = ops.ELEMENTWISE - {"Identity"} | {"BiasAdd", "AddN"}


def _run(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    ends: dict[Tensor, tuple[Node, Partial]] = {}
    for node in workspace.live_nodes(ops.CONVOLUTIONS):
        if node.tags & {HAD_CHANNELS_TESTED, HAD_CHANNELS_BROADCAST}:
            axis = 1 if node.attr("data_format").startswith("NC") else -1
            if shape := _channels(workspace, node.tensor, axis):
                ends |= dict.fromkeys(_ends(workspace, node.tensor, axis), (node, shape))
    for end, (convolution, shape) in ends.items():
        users, build, x = graph.users(end.node), editor.build(graph[end]), end
        if HAD_CHANNELS_BROADCAST in convolution.tags:
            x, least = guards.opaque(graph, x), build.integers([n or 1 for n in shape or ()])
            sizes = build.op("BroadcastArgs", [build.op("Shape", [x]), least], "sizes")
            x = build.op("BroadcastTo", [x, sizes], "channels")
        x = build.op("EnsureShape", [x], "channels", shape=shape)
        for user in users:
            graph.connect(user, [x if each == end else each for each in user.inputs])
        editor.record(convolution, None)


def _channels(workspace: Workspace, tensor: Tensor, axis: int) -> Partial:
    """Its shape, with every other size left open."""
    shape = workspace.shapes.partial(tensor)
    return shape and tuple(n if i == axis % len(shape) else None for i, n in enumerate(shape))


def _ends(workspace: Workspace, start: Tensor, axis: int) -> Iterator[Tensor]:
    pending, seen, shape = [start], {start}, _channels(workspace, start, axis)
    while pending:
        users = workspace.live_users(tensor := pending.pop())
        if all(
            user.op in _MAY_BE_FUSED
            and user.name not in workspace.graph.anchors
            and _channels(workspace, user.tensor, axis) == shape
            for user in users
        ):
            pending += (each.tensor for each in users if each.tensor not in seen)
            seen.update(each.tensor for each in users)
        else:
            yield tensor


PASS = Pass("barrier", Numerics.EXACT, _run, Stage.PROTECT + 50)
