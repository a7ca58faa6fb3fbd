"""Takes a grouped convolution out of the XLA-compiled function that Keras wraps it in.

    conv(x, K, groups=channels)  =  depthwise_conv(x, reshape(K))
    conv(x, K, groups=g)         =  concat(conv(x_i, K_i) for each of the g parts)

XLA's convolution is slow on a CPU, and TF Serving runs it only with a flag. One grouped Conv2D will
not do: without oneDNN, TensorFlow fuses it with its bias into an op that rejects groups.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.functions import Body, is_plain
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shape
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass
from finalizer.runtime.meta_graph import CALL_OPS

_CONVOLUTIONS = frozenset({"Conv2D", "Conv3D"})
# What TensorFlow puts around a convolution that has one axis, or a dilation.
_WRAPPING = frozenset(
    {"Const", "Identity", "NoOp", "ExpandDims", "Squeeze", "Reshape", "Transpose", "Shape", "Pack"}
    | {"SpaceToBatchND", "BatchToSpaceND", "StridedSlice", "ConcatV2", "AddV2", "Sub", "FloorMod"}
    | {"ReadVariableOp"}
)
_MOST_PARTS = 64


class _Unsupported(Exception):
    """Carries the reason why the function stays compiled."""


def _run(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    calls = [node for node in graph.order() if _wraps_a_convolution(editor, node)]
    served = workspace.model.served() - ops.enclosed_nodes(graph) if calls else set()
    for call in calls:
        if call.name not in served or call.origin in workspace.selection.forbidden:
            continue
        if call.name in workspace.kept_exact:
            continue
        if editor.accepts(call):
            try:
                results = _inlined(editor, call)
            except _Unsupported as error:
                editor.decline(call, str(error))
            else:
                editor.replace(call, results, "it runs on plain ops, with no XLA")
    if editor.changed:
        workspace.forget_shapes()  # A call hides the shape of its result.


def _wraps_a_convolution(editor: Editor, node: Node) -> bool:
    graph = editor.graph
    if node.op not in CALL_OPS or not ops.is_compiled(node.proto, graph.functions):
        return False
    function = graph.functions[node.attr("f")]
    others = [proto.op for proto in function.node_def if proto.op not in _WRAPPING]
    is_convolution = len(others) == 1 and others[0] in _CONVOLUTIONS
    return is_convolution and is_plain(function) and node.name not in graph.anchors


def _inlined(editor: Editor, call: Node) -> dict[Tensor, Tensor]:
    graph = editor.graph
    body = Body.parse(graph.functions[call.attr("f")], graph.functions)
    body.graph.prune()
    copies = dict(zip((each.tensor for each in body.arguments), call.inputs, strict=True))
    for node in body.graph.order():
        if node.tensor in copies or node.op == "NoOp":
            continue
        inputs = [copies[each] for each in node.inputs]
        if node.op in _CONVOLUTIONS:
            copies[node.tensor] = _convolution(editor, editor.build(call), node, *inputs)
        else:
            copies[node.tensor] = editor.build(call).copy(node, inputs)
        if node.op == "ReadVariableOp":  # After any write that the call waited for.
            graph.connect(graph[copies[node.tensor]], controls=call.controls)
    results = (copies[result.inputs[0]] for result in body.results)
    return dict(zip(graph.outputs(call), results, strict=True))


def _convolution(editor: Editor, build: Builder, node: Node, x: Tensor, kernel: Tensor) -> Tensor:
    """Channels go last meanwhile, since a CPU without oneDNN supports no other order."""
    rank = len(node.attr("strides"))
    is_last = node.attr("data_format").endswith("C")
    axes = list(range(rank)) if is_last else [0, *range(2, rank), 1]
    attrs: dict[str, Any] = {
        name: [node.attr(name)[axis] for axis in axes] for name in ("strides", "dilations")
    }
    attrs["padding"] = node.attr("padding")
    shapes, dtype = editor.workspace.declared_shapes, editor.graph.dtype(x)
    shape, given = shapes.full(kernel), shapes.partial(x)
    if shape is None or not given or not (channels := given[axes[-1]]):
        raise _Unsupported("the number of channels is not known")
    if dtype not in (tf.float32, tf.float64):
        raise _Unsupported(f"{dtype.name} would round too differently")
    if node.op == "Conv3D" and max(attrs["dilations"]) > 1:
        raise _Unsupported("only XLA runs a dilated Conv3D on every CPU")
    is_one_row = editor.graph[x].op == "ExpandDims"  # As TensorFlow spells a Conv1D.
    if not is_last:
        x = build.op("Transpose", [x, build.integers(axes)], "channels_last")
    if attrs["padding"] == "EXPLICIT":  # As an attribute, it crashes oneDNN's depthwise op.
        amounts = [node.attr("explicit_paddings")[2 * axis : 2 * axis + 2] for axis in axes]
        x = build.op("Pad", [x, build.constant(amounts, tf.int32)], "padded")
        attrs["padding"] = "VALID"
    if is_one_row and given[axes[1]] == shape[0] == 1 and node.attr("padding") != "EXPLICIT":
        attrs["strides"][1] = attrs["strides"][2]  # Any stride will do over a single row.
    groups = channels // shape[-2]
    is_even = attrs["strides"][1] == attrs["strides"][2] and max(attrs["dilations"]) == 1
    if node.op == "Conv2D" and shape[2] == 1 and is_even:
        kernel = build.reshape(kernel, [*shape[:2], groups, shape[3] // groups], "kernel")
        result = build.op("DepthwiseConv2dNative", [x, kernel], "depthwise", **attrs)
    elif groups > _MOST_PARTS:
        raise _Unsupported(f"its {groups} groups would take a convolution each")
    else:
        pairs = zip(_split(build, x, groups), _split(build, kernel, groups), strict=True)
        parts = [build.op(node.op, pair, "group", **attrs) for pair in pairs]
        result = build.concat(parts, -1, "groups")
    if attrs["padding"] != "SAME" or max(attrs["strides"]) > 1 or shape[-1] != channels:
        # oneDNN gives an empty result the shape of its input, and XLA does not.
        sizes, zero = _sizes(build, x, shape, attrs), build.integers(0)
        test = build.op("Greater", [build.op("Min", [sizes, zero], "sizes"), zero], "has_pixels")
        empty = build.op("Fill", [sizes, build.constant(0, dtype)], "empty")
        result = guards.choose(editor.graph, build, test, result, empty)
    if is_last:
        return result
    axes = [0, rank - 1, *range(1, rank - 1)]
    return build.op("Transpose", [result, build.integers(axes)], "channels_first")


def _sizes(build: Builder, x: Tensor, kernel: Shape, attrs: dict[str, Any]) -> Tensor:
    """Those of the result."""
    windows = kernel[:-2] if attrs["padding"] == "VALID" else [1] * len(kernel[:-2])
    rest = zip(windows, attrs["dilations"][1:], attrs["strides"][1:], strict=False)
    offsets = [stride - 1 - (window - 1) * dilation for window, dilation, stride in rest]
    sizes = build.index(build.op("Shape", [x], "sizes"), [slice(len(kernel) - 1)], "sizes")
    sizes = build.op("AddV2", [sizes, build.integers([0, *offsets])], "sizes")
    sizes = build.op("FloorDiv", [sizes, build.integers(attrs["strides"][:-1])], "sizes")
    return build.concat([sizes, build.integers([kernel[-1]])], 0, "sizes")


def _split(build: Builder, tensor: Tensor, count: int) -> list[Tensor]:
    if count == 1:
        return [tensor]
    first = build.op("Split", [build.integers(-1), tensor], "parts", num_split=count)
    return [Tensor(first.node, index) for index in range(count)]


PASS = Pass("grouped convolution", Numerics.ROUNDING, _run)
