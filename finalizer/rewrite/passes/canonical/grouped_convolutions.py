"""Takes a grouped convolution out of the XLA-compiled function that Keras wraps it in.

    conv(x, K, groups=channels)  =  depthwise_conv(x, reshape(K))
    conv(x, K, groups=g)         =  concat(conv(x_i, K_i) for each of the g parts)

XLA's convolution is slow on a CPU, and TF Serving runs it only with a flag. One grouped Conv2D will
not do: without oneDNN, TensorFlow fuses it with its bias into an op that rejects groups.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.functions import Body, is_plain
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.shapes import Shape
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    region_rule,
    require,
)
from finalizer.rewrite.passes.side_requests import empty_batch
from finalizer.runtime.meta_graph import CALL_OPS

_CONVOLUTIONS = frozenset({"Conv2D", "Conv3D"})
# What TensorFlow puts around a convolution that has one axis, or a dilation.
_WRAPPING = frozenset(
    {"Const", "Identity", "NoOp", "ExpandDims", "Squeeze", "Reshape", "Transpose", "Shape", "Pack"}
    | {"SpaceToBatchND", "BatchToSpaceND", "StridedSlice", "ConcatV2", "AddV2", "Sub", "FloorMod"}
    | {"ReadVariableOp"}
)
_MOST_PARTS = 64


def _calls(editor: Editor) -> Iterator[tuple[Node, Body]]:
    workspace, graph = editor.workspace, editor.graph
    calls = [node for node in graph.order() if _wraps_a_convolution(graph, node)]
    served = workspace.model.served() - ops.enclosed_nodes(graph) if calls else set()
    for call in calls:
        is_kept = call.name in workspace.kept_exact or call.origin in workspace.selection.forbidden
        if call.name in served and not is_kept:
            yield call, Body.parse(graph.functions[call.attr("f")], graph.functions)


def _wraps_a_convolution(graph: Graph, node: Node) -> bool:
    if node.op not in CALL_OPS or not ops.is_compiled(node.proto, graph.functions):
        return False
    function = graph.functions[node.attr("f")]
    others = [each.op for each in Node.all_in(function) if each.op not in _WRAPPING]
    is_convolution = len(others) == 1 and others[0] in _CONVOLUTIONS
    return is_convolution and is_plain(function) and node.name not in graph.anchors


@region_rule(_calls)
def _inline(at: Attempt, body: Body) -> Replacement:
    graph, call = at.graph, at.node
    body.graph.prune()
    copies = dict(zip((each.tensor for each in body.arguments), call.inputs, strict=True))
    for node in body.graph.order():
        if node.tensor in copies or node.op == "NoOp":
            continue
        inputs = [copies[each] for each in node.inputs]
        if node.op in _CONVOLUTIONS:
            copies[node.tensor] = _convolution(at, node, *inputs)
        else:
            copies[node.tensor] = at.build.copy(node, inputs)
        if node.op == "ReadVariableOp":  # After any write that the call waited for.
            graph.connect(graph[copies[node.tensor]], controls=call.controls)
    results = zip(graph.outputs(call), (copies[r.inputs[0]] for r in body.results), strict=True)
    return Replacement(dict(results), "it runs on plain ops, with no XLA")


def _convolution(at: Attempt, node: Node, x: Tensor, kernel: Tensor) -> Tensor:
    """Channels go last meanwhile, since a CPU without oneDNN supports no other order."""
    build, rank = at.build, len(node.attr("strides"))
    is_last = node.attr("data_format").endswith("C")
    axes = list(range(rank)) if is_last else [0, *range(2, rank), 1]
    attrs: dict[str, Any] = {
        name: [node.attr(name)[axis] for axis in axes] for name in ("strides", "dilations")
    }
    attrs["padding"] = node.attr("padding")
    shapes, dtype = at.workspace.declared_shapes, at.graph.dtype(x)
    unknown = "the number of channels is not known"
    shape, given = require(shapes.full(kernel), unknown), require(shapes.partial(x), unknown)
    channels = require(given[axes[-1]], unknown)
    require(dtype in (tf.float32, tf.float64), f"{dtype.name} would round too differently")
    is_dilated = max(attrs["dilations"]) > 1
    require(node.op != "Conv3D" or not is_dilated, "only XLA runs a dilated Conv3D on every CPU")
    is_one_row = at.graph[x].op == "ExpandDims"  # As TensorFlow spells a Conv1D.
    if not is_last:
        x = build.op("Transpose", [x, axes], "channels_last")
    if attrs["padding"] == "EXPLICIT":  # As an attribute, it crashes oneDNN's depthwise op.
        amounts = [node.attr("explicit_paddings")[2 * axis : 2 * axis + 2] for axis in axes]
        x = build.op("Pad", [x, build.constant(amounts, tf.int32)], "padded")
        attrs["padding"] = "VALID"
    if is_one_row and given[axes[1]] == shape[0] == 1 and node.attr("padding") != "EXPLICIT":
        attrs["strides"][1] = attrs["strides"][2]  # Any stride will do over a single row.
    groups = channels // shape[-2]
    is_even = attrs["strides"][1] == attrs["strides"][2] and not is_dilated
    if node.op == "Conv2D" and shape[2] == 1 and is_even:
        kernel = build.reshape(kernel, [*shape[:2], groups, shape[3] // groups], "kernel")
        result = build.op("DepthwiseConv2dNative", [x, kernel], "depthwise", **attrs)
    else:
        require(groups <= _MOST_PARTS, f"its {groups} groups would take a convolution each")
        pairs = zip(_split(build, x, groups), _split(build, kernel, groups), strict=True)
        parts = [build.op(node.op, pair, "group", **attrs) for pair in pairs]
        result = build.concat(parts, -1, "groups")
    if attrs["padding"] != "SAME" or max(attrs["strides"]) > 1 or shape[-1] != channels:
        # oneDNN gives an empty result the shape of its input, and XLA does not.
        sizes, zero = _sizes(build, x, shape, attrs), build.integers(0)
        has_pixels = build.op(
            "Greater", [build.op("Min", [sizes, zero], "sizes"), zero], "has_pixels"
        )
        test = guards.Predicate(has_pixels, (), empty_batch(at.workspace, x))
        empty = build.op("Fill", [sizes, build.constant(0, dtype)], "empty")
        result = at.editor.guard(at.node, guards.Guard(test, result, empty, shape_only=True))
    if is_last:
        return result
    return build.op("Transpose", [result, [0, rank - 1, *range(1, rank - 1)]], "channels_first")


def _sizes(build: Builder, x: Tensor, kernel: Shape, attrs: dict[str, Any]) -> Tensor:
    """Those of the result."""
    windows = kernel[:-2] if attrs["padding"] == "VALID" else [1] * len(kernel[:-2])
    rest = zip(windows, attrs["dilations"][1:], attrs["strides"][1:], strict=False)
    offsets = [stride - 1 - (window - 1) * dilation for window, dilation, stride in rest]
    sizes = build.index(build.op("Shape", [x], "sizes"), [slice(len(kernel) - 1)], "sizes")
    sizes = build.floor_div(
        build.add(sizes, [0, *offsets], "sizes"), attrs["strides"][:-1], "sizes"
    )
    return build.concat([sizes, build.integers([kernel[-1]])], 0, "sizes")


def _split(build: Builder, tensor: Tensor, count: int) -> list[Tensor]:
    if count == 1:
        return [tensor]
    first = build.op("Split", [-1, tensor], "parts", num_split=count)
    return [Tensor(first.node, index) for index in range(count)]


def _run(editor: Editor) -> None:
    _inline(editor)
    if editor.changed:
        editor.workspace.forget_shapes()  # A call hides the shape of its result.


# Early, since its calls hide shapes from other rules.
PASS = Pass("grouped convolution", Numerics.ROUNDING, _run, Stage.CANONICAL + 20)
