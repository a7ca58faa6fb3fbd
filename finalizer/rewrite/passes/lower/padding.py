"""Leaves zero padding to the depthwise convolution after it, which saves a copy of the image.

    depthwise_conv(pad(x), K, "VALID")  =  depthwise_conv(x, K, "SAME")    where the amounts agree

With a stride, the amounts of SAME depend on the image's size, so a guard tests that. oneDNN does
as much by itself for Conv2D. Explicit amounts on the depthwise op crash it.
"""

from __future__ import annotations

from finalizer.graph.ir import Tensor
from finalizer.graph.patterns import Match, op
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layers import bias_and_activation_after
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.images.empty_results import WasCompiled
from finalizer.rewrite.passes.rule import (
    Attempt,
    Decline,
    Replacement,
    require,
    rule,
)
from finalizer.rewrite.passes.side_requests import at_least, empty_batch

_PADDED = op(
    "DepthwiseConv2dNative",
    op("Pad", "x", "amounts", name="pad", sole_use=True),
    "kernel",
    where=lambda node: (node.attr("padding"), node.attr("data_format")) == ("VALID", "NHWC"),
)


@rule(_PADDED)
def _pad_implicitly(at: Attempt, found: Match) -> Replacement:
    node, x, pad, stride = at.node, found["x"], found.node("pad"), at.node.attr("strides")[1]
    window, amounts = at.shapes.full(found["kernel"]), at.graph.constant_value(found["amounts"])
    require(max(node.attr("dilations")) == 1 and at.workspace.is_replaceable(pad))
    require(not node.tagged(WasCompiled))  # No request would take both guards' other sides.
    batch, *pixels, channels = require(None if amounts is None else amounts.tolist())
    require(not any(batch + channels))
    rests = [_rest(pair, size, stride) for pair, size in zip(pixels, require(window), strict=False)]
    usual = (at.workspace.declared_shapes.partial(x) or (None,) * 4)[1:3]
    require(all(n is None or n % stride == rest for n, rest in zip(usual, rests, strict=True)))
    test, after = _pads_alike(at, x, rests, stride), bias_and_activation_after(at.workspace, node)
    same, last = at.build.copy(node, [x, found["kernel"]], padding="SAME"), [node, *after][-1]
    quick = guards.copies(at.graph, after, {node.tensor: same})[last.tensor]
    general = guards.copies(at.graph, [pad, node, *after])[last.tensor]
    results = {last.tensor: at.editor.guard(node, guards.Guard(test, quick, general))}
    return Replacement(results, "the convolution pads its own input", [pad, node, *after])


def _pads_alike(at: Attempt, x: Tensor, rests: list[int], stride: int) -> guards.Predicate:
    build, shape = at.build, at.build.op("Shape", [x], "sizes")
    fits = build.equal(build.mod(shape, [1, stride, stride, 1], "rests"), [0, *rests, 0], "fits")
    # oneDNN gives an empty result the shape of its input, which the padding is part of.
    fits = build.both(fits, build.op("Greater", [shape, 0]), "fits")
    height, width = (at.shapes.dims(x) or (0,) * 4)[1:3]
    true_on = at_least(at.workspace, height, rests[0] + stride, stride)
    true_on += at_least(at.workspace, width, rests[1] + stride, stride)
    other = at_least(at.workspace, height, rests[0] + 1, stride)
    false_on = other if stride > 1 else empty_batch(at.workspace, x)
    return guards.Predicate(build.op("All", [fits, 0], "fits"), true_on, false_on)


def _rest(amounts: list[int], window: int, stride: int) -> int:
    """The size modulo the stride at which SAME pads by these amounts."""
    for rest in range(stride):
        total = max(window - (rest or stride), 0)
        if amounts == [total // 2, total - total // 2]:
            return rest
    raise Decline


PASS = Pass("padding", Numerics.ROUNDING, _pad_implicitly, Stage.FUSE + 60)
