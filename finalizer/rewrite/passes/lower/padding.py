"""Leaves zero padding to the depthwise convolution after it, which saves a copy of the image.

    depthwise_conv(pad(x), K, "VALID")  =  depthwise_conv(x, K, "SAME")    where the amounts agree

With a stride, the amounts of SAME depend on the image's size, so each request chooses. oneDNN does
as much by itself for Conv2D. Explicit amounts on the depthwise op crash it.
"""

from __future__ import annotations

from finalizer.graph.ir import Node
from finalizer.graph.patterns import match, op
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layers import bias_and_activation_after
from finalizer.rewrite.passes.base import Editor, Pass, at_each

_PADDED = op(
    "DepthwiseConv2dNative",
    op("Pad", "x", "amounts", name="pad", sole_use=True),
    "kernel",
    where=lambda node: (node.attr("padding"), node.attr("data_format")) == ("VALID", "NHWC"),
)


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, graph = editor.workspace, editor.graph
    found = match(graph, _PADDED, node.tensor)
    if not found or max(node.attr("dilations")) > 1:
        return
    x, stride, pad = found["x"], node.attr("strides")[1], found.node("pad")
    window, amounts = workspace.shapes.full(found["kernel"]), graph.constant_value(found["amounts"])
    if not window or amounts is None or not workspace.is_replaceable(pad):
        return
    batch, *pixels, channels = amounts.tolist()
    rests = [_rest(pair, size, stride) for pair, size in zip(pixels, window, strict=False)]
    usual = (workspace.declared_shapes.partial(x) or (None,) * 4)[1:3]
    if any(batch + channels) or any(
        rest is None or (size is not None and size % stride != rest)
        for rest, size in zip(rests, usual, strict=True)
    ):
        return
    if not editor.accepts(node):
        return
    build, after = editor.build(node), bias_and_activation_after(workspace, node)
    shape = build.op("Shape", [x], "sizes")
    left = build.op("FloorMod", [shape, build.integers([1, stride, stride, 1])], "rests")
    fits = build.op("Equal", [left, build.integers([0, *(each or 0 for each in rests), 0])], "fits")
    # oneDNN gives an empty result the shape of its input, which the padding is part of.
    fits = build.op("LogicalAnd", [fits, build.op("Greater", [shape, build.integers(0)])], "fits")
    test, last = build.op("All", [fits, build.integers(0)], "fits"), [node, *after][-1]
    same = build.copy(node, [x, found["kernel"]], padding="SAME")
    quick = guards.copies(graph, after, {node.tensor: same})[last.tensor]
    general = guards.copies(graph, [pad, node, *after])[last.tensor]
    results = {last.tensor: guards.choose(graph, build, test, quick, general)}
    editor.replace(node, results, "the convolution pads its own input", [pad, node, *after])


def _rest(amounts: list[int], window: int, stride: int) -> int | None:
    """What a size leaves over the stride, if SAME pads it by these amounts."""
    for rest in range(stride):
        total = max(window - (rest or stride), 0)
        if amounts == [total // 2, total - total // 2]:
            return rest
    return None


PASS = Pass("padding", Numerics.ROUNDING, at_each({"DepthwiseConv2dNative"}, _rewrite))
