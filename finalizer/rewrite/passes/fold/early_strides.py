"""Computes only the pixels that a strided 1x1 convolution reads.

    conv_1x1(f(conv(x)), stride=2)  =  conv_1x1(f(conv(x, stride=2)))    where f works per pixel

The last block of each stage of a ResNet is read in this way alone, so three quarters of its work
are thrown away.
"""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.workspace import Workspace

_MOST_STEPS = 32


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, graph = editor.workspace, editor.graph
    x, strides = node.inputs[0], node.attr("strides")
    if not strides[1] == strides[2] > 1 or workspace.is_fixed(x):
        return
    readers = graph.users(x)
    for each in readers:
        if _window(workspace, each) != (1, 1) or each.attr("strides") != strides:
            return
    region = _read_only_by(workspace, readers, x)
    if not any(each.op == "Conv2D" for each in region):
        return
    build, small = editor.build(node), dict[Tensor, Tensor]()

    def subsampled(tensor: Tensor) -> Tensor:
        if tensor not in small:
            small[tensor] = _subsample(workspace, build, tensor, strides)
        return small[tensor]

    for each in reversed(region):
        images = _images_read(workspace, each) or []
        if each.op == "Conv2D" and (not images or not _is_in(region, images[0])):
            small[each.tensor] = _strided(workspace, build, each, strides)
        else:
            inputs = [subsampled(t) if t in images else t for t in each.inputs]
            small[each.tensor] = build.copy(each, inputs)
    results = {
        each.tensor: build.copy(each, [small[x], each.inputs[1]], strides=[1] * 4)
        for each in readers
    }
    editor.replace_if_faster(node, results, "only the pixels that it reads are computed")


def _is_in(region: list[Node], tensor: Tensor) -> bool:
    return any(node.tensor == tensor for node in region)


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


def _read_only_by(workspace: Workspace, readers: list[Node], x: Tensor) -> list[Node]:
    """The nodes before `x` that can skip pixels which nobody reads, each before its inputs."""
    graph, region, pending = workspace.graph, list[Node](), [x]
    reads = {reader: [x] for reader in readers}
    for tensor in pending:  # Grows while it is read.
        node = graph[tensor]
        is_private = all(tensor in reads.get(user, ()) for user in graph.users(tensor))
        if not is_private or node in reads or len(region) == _MOST_STEPS:
            continue
        if (images := _images_read(workspace, node)) is not None:
            region.append(node)
            reads[node] = images
            pending += images
    return region


def _strided(workspace: Workspace, build: Builder, node: Node, strides: list[int]) -> Tensor:
    """SAME would pad otherwise with a stride, so the padding is spelled out."""
    x, kernel = node.inputs
    amounts = [[size // 2] * 2 for size in (1, *(_window(workspace, node) or ()), 1)]
    if any(map(any, amounts)):
        x = build.op("Pad", [x, build.constant(amounts, tf.int32)], "padded")
    return build.copy(node, [x, kernel], strides=strides, padding="VALID")


def _subsample(workspace: Workspace, build: Builder, x: Tensor, strides: list[int]) -> Tensor:
    """A convolution with ones is several times as fast as a strided slice."""
    channels = (workspace.shapes.partial(x) or ())[-1]
    ones = build.constant([[[[1]] * (channels or 0)]], workspace.graph.dtype(x))
    return build.op("DepthwiseConv2dNative", [x, ones], "pixels", strides=strides, padding="VALID")


PASS = Pass("early stride", Numerics.ROUNDING, at_each({"Conv2D"}, _rewrite), Stage.FUSE + 40)
