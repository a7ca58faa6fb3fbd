"""Gives an empty result its true shape, for a convolution that XLA ran in the source.

oneDNN gives an empty result the shape of its input, and XLA does not. The guard for that comes
late, so that other rules see a plain convolution, and holds all that the runtime fuses with it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.shapes import Shape
from finalizer.inputs.guard_requests import LoweredGuard
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics, Site
from finalizer.rewrite.forms.layers import MAY_BE_FUSED
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.lower import keep_nan
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule, require
from finalizer.rewrite.passes.side_requests import empty_batch
from finalizer.rewrite.workspace import Workspace

_MOST_FUSED = 12


@dataclass(frozen=True)
class WasCompiled:
    """The tag of a convolution that the rewrite at `site` took from XLA, and has not guarded."""

    site: Site


def if_empty(
    workspace: Workspace, node: Node, x: Tensor, kernel: Shape, channels: int
) -> tuple[guards.Predicate, Tensor]:
    """Whether the channels-last convolution gives `x` any pixels, and its result if not."""
    graph, build, strides = workspace.graph, Builder(workspace.graph, node), node.attr("strides")
    windows = kernel[:-2] if node.attr("padding") == "VALID" else [1] * len(kernel[:-2])
    least = (np.array([1, *windows, 1]) - 1) * node.attr("dilations") + 1
    amounts = graph.constant_value(graph[x].inputs[1]) if graph[x].op == "Pad" else None
    if amounts is not None and x.node not in graph.fed:  # oneDNN fuses it, if nothing reads it.
        x, least = graph[x].inputs[0], least - amounts.sum(1)
    given = build.op("Shape", [x], "sizes")
    fits = build.op("All", [build.at_least(given, [*least[:-1].tolist(), 0], "fits"), 0], "fits")
    # The channels are multiplied away, and the result's are added.
    sizes = build.mul(given, [*[1] * len(least[:-1]), 0], "sizes")
    sizes = build.add(sizes, [*(strides - least)[:-1].tolist(), channels], "sizes")
    sizes = build.op("TruncateDiv", [sizes, strides], "sizes")
    empty = build.op("Fill", [sizes, build.number(0)], "empty")
    return guards.Predicate(fits, (), empty_batch(workspace, x)), empty


def _fused_with(workspace: Workspace, convolution: Node) -> list[Node]:
    """The ops after it, in order, as far as nothing else reads any but the last."""
    graph, nodes, count = workspace.graph, [convolution], 1

    def readers(among: list[Node]) -> list[Node]:
        return [user for node in among for user in graph.users(node.name) if user not in nodes]

    def is_ready(user: Node) -> bool:
        may_fuse = user.op in MAY_BE_FUSED or user.role == guards.OPAQUE
        is_early = any(graph[name] in readers(nodes) for name in user.sources())
        return may_fuse and workspace.is_replaceable(user) and not is_early

    while len(nodes) < _MOST_FUSED and (ready := next(filter(is_ready, readers(nodes)), None)):
        nodes.append(ready)
        count = count if readers(nodes[:-1]) else len(nodes)
    return nodes[1:count]


def _test_for_nan(graph: Graph, last: Node) -> Node | None:
    """The guard that has this node's value on both sides, fused and not."""
    user, *others = graph.users(last.name)
    keeps_nan = any(tag.rule == keep_nan.PASS.name for tag in user.tagged(LoweredGuard))
    return user if keeps_nan and not others else None


def _find(editor: Editor) -> Iterator[tuple[Node, list[Node]]]:
    workspace, graph, done = editor.workspace, editor.graph, set[str]()
    for node in [each for each in graph.order() if each.tagged(WasCompiled)]:
        if node.name in graph.nodes and node.name not in done:
            after = _fused_with(workspace, node)
            if guard := _test_for_nan(graph, [node, *after][-1]):
                done |= _both_sides(graph, guard)
            if not workspace.is_fixed(node.tensor):
                yield node, after


def _both_sides(graph: Graph, guard: Node) -> set[str]:
    return {node.name for side in guard.inputs[:2] for node in graph.freed_by([graph[side]])}


@region_rule(_find, always=True)
def _guard(at: Attempt, after: list[Node]) -> Replacement:
    graph, node, (x, kernel) = at.graph, at.node, at.node.inputs
    shape = require(at.workspace.declared_shapes.full(kernel))
    channels = shape[-1] * (shape[-2] if node.op == "DepthwiseConv2dNative" else 1)
    keeps_pixels = node.attr("padding") == "SAME" or max(shape[:-2]) == 1
    keeps_pixels &= max(node.attr("strides")) == 1 and graph[x].op != "Pad"
    require(not keeps_pixels or channels != shape[-2])
    test, empty = if_empty(at.workspace, node, x, shape, channels)
    last = [node, *after][-1]
    general = guards.copies(graph, after, {node.tensor: empty})[last.tensor]
    last = _test_for_nan(graph, last) or last
    quick = guards.copies(graph, [last])[last.tensor]
    site = min(tag.site for tag in node.tagged(WasCompiled))
    guard = guards.Guard(test, quick, general, shape_only=True)
    return Replacement({last.tensor: guards.add(graph, at.build, site, guard)})


PASS = Pass("barrier", Numerics.EXACT, _guard, Stage.PROTECT + 45)
