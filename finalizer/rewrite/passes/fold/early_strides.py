"""Computes only the pixels that a strided 1x1 convolution reads.

    conv_1x1(f(conv(x)), stride=2)  =  conv_1x1(f(conv(x, stride=2)))    where f works per pixel

The last block of each stage of a ResNet is read in this way alone, so three quarters of its work
are thrown away.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.images.empty_results import WasCompiled
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule
from finalizer.rewrite.workspace import Workspace

_MOST_STEPS = 32


@rule(op("Conv2D", "x", "kernel"))
def _stride_earlier(at: Attempt, found: Match) -> Replacement:
    workspace, build, x, strides = at.workspace, at.build, found["x"], at.node.attr("strides")
    require(strides[1] == strides[2] > 1 and not workspace.is_fixed(x))
    readers = at.graph.users(x)
    require(all(_window(workspace, n) == (1, 1) and n.attr("strides") == strides for n in readers))
    region = _read_only_by(workspace, readers, x)
    convolutions = require([each for each in region if each.op == "Conv2D"])
    # Those from XLA give an empty result another shape than the others do.
    require(len({bool(each.tagged(WasCompiled)) for each in (*readers, *convolutions)}) == 1)
    small: dict[Tensor, Tensor] = {}
    for each, images in reversed(region.items()):
        if each.op == "Conv2D" and (not images or at.graph[images[0]] not in region):
            small[each.tensor] = _strided(at, each, strides)
        else:
            small |= {
                t: _subsampled(at, t, strides) for t in dict.fromkeys(images) if t not in small
            }
            inputs = [small[t] if t in images else t for t in each.inputs]
            small[each.tensor] = build.copy(each, inputs)
    results = {n.tensor: build.copy(n, [small[x], n.inputs[1]], strides=[1] * 4) for n in readers}
    return Replacement(results, "only the pixels that it reads are computed", if_faster=True)


def _window(workspace: Workspace, node: Node) -> tuple[int, ...] | None:
    """The kernel's height and width, if the node is a plain convolution with a fixed kernel."""
    if node.op != "Conv2D" or not workspace.is_replaceable(node):
        return None
    is_plain = node.attr("data_format") == "NHWC" and max(node.attr("dilations")) == 1
    if not is_plain or node.attr("padding") == "EXPLICIT" or not workspace.is_fixed(node.inputs[1]):
        return None
    shape = workspace.shapes.full(node.inputs[1])
    return shape and shape[:2]


def _images_read(workspace: Workspace, node: Node) -> list[Tensor] | None:
    """The inputs of which it needs only the pixels that it gives. None if it cannot skip pixels."""
    if (window := _window(workspace, node)) and max(node.attr("strides")) == 1:
        is_centred = node.attr("padding") == "SAME" and all(size % 2 for size in window)
        return [node.inputs[0]] if window == (1, 1) else [] if is_centred else None
    is_bias = node.op == "BiasAdd" and node.attr("data_format") == "NHWC"
    if not (is_bias or node.op in ops.ELEMENTWISE) or not workspace.is_replaceable(node):
        return None
    shapes, images = workspace.shapes, []
    for tensor in node.inputs:
        dims, is_float = shapes.dims(tensor), workspace.graph.dtype(tensor).is_floating
        if dims and dims == shapes.dims(node.tensor) and isinstance(dims[-1], int) and is_float:
            images.append(tensor)
        elif dims is None or any(size != 1 for size in dims[-3:-1]):
            return None
    return images or None


def _read_only_by(workspace: Workspace, readers: list[Node], x: Tensor) -> dict[Node, list[Tensor]]:
    """The nodes before `x` that can skip unread pixels, with their images. Readers come first."""
    graph, reads = workspace.graph, {reader: [x] for reader in readers}

    def private_images(tensor: Tensor) -> list[Tensor]:
        images = reads.get(graph[tensor], ())
        return [t for t in images if all(t in reads.get(user, ()) for user in graph.users(t))]

    for tensor in walk([x], private_images):
        images = _images_read(workspace, graph[tensor])
        if images is not None and len(reads) < len(readers) + _MOST_STEPS:
            reads[graph[tensor]] = images
    return {node: images for node, images in reads.items() if node not in readers}


def _strided(at: Attempt, node: Node, strides: list[int]) -> Tensor:
    """SAME would pad otherwise with a stride, so the padding is spelled out."""
    x, kernel = node.inputs
    amounts = [[size // 2] * 2 for size in (1, *(_window(at.workspace, node) or ()), 1)]
    if any(map(any, amounts)):
        x = at.build.op("Pad", [x, at.build.constant(amounts, tf.int32)], "padded")
    return at.build.copy(node, [x, kernel], strides=strides, padding="VALID")


def _subsampled(at: Attempt, x: Tensor, strides: list[int]) -> Tensor:
    """A convolution with ones is several times as fast as a strided slice."""
    channels = (at.shapes.partial(x) or ())[-1]
    inputs = [x, at.build.constant([[[[1]] * (channels or 0)]], at.graph.dtype(x))]
    made = at.build.op("DepthwiseConv2dNative", inputs, "pixels", strides=strides, padding="VALID")
    at.graph[made].tags |= set(at.node.tagged(WasCompiled))
    return made


PASS = Pass("early stride", Numerics.ROUNDING, _stride_earlier, Stage.FUSE + 40)
