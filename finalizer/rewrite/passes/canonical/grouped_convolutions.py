"""Takes a grouped convolution out of the XLA-compiled function that Keras wraps it in.

    conv(x, K, groups=channels)  =  depthwise_conv(x, reshape(K))
    conv(x, K, groups=g)         =  concat(conv(x_i, K_i) for each of the g parts)

XLA's convolution is slow on a CPU, and TF Serving runs it only with a flag. One grouped Conv2D will
not do: without oneDNN, TensorFlow fuses it with its bias into an op that rejects groups.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.functions import Body, is_plain
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.shapes import Shapes
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.images.empty_results import WasCompiled, if_empty
from finalizer.rewrite.passes.images.layouts import spares_first_channels
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    region_rule,
    require,
)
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
    reads = [each.node for each in copies.values() if graph[each].op == "ReadVariableOp"]
    then = functools.partial(_wait_only_for, graph, [*reads, *call.controls])
    return Replacement(dict(results), "it runs on plain ops, with no XLA", then=then)


def _wait_only_for(graph: Graph, effects: list[str], results: dict[Tensor, Tensor]) -> None:
    """Every output waits for a call that reads a variable. That would keep layers from fusing."""
    for name in (result.node for result in results.values() if graph.uses(result)):
        for user in graph.users(name):
            if name in user.controls and user.op in {"NoOp", *ops.COPIES}:
                others = (each for each in user.controls if each != name)
                graph.connect(user, controls=[*others, *effects])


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
    channels = require(_channels(shapes, x, axes[-1]), unknown)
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
    if groups == 1:
        result = build.op(node.op, [x, kernel], "convolution", **attrs)
    elif node.op == "Conv2D" and shape[2] == 1 and is_even:
        kernel = build.reshape(kernel, [*shape[:2], groups, shape[3] // groups], "kernel")
        result = build.op("DepthwiseConv2dNative", [x, kernel], "depthwise", **attrs)
    else:
        result = _in_parts(at, node.op, x, kernel, groups, attrs)
    if at.graph[result].op in ops.CONVOLUTIONS:
        at.graph[result].tags |= {WasCompiled(at.editor.site(at.node))}
    if is_last:
        return result
    return build.op("Transpose", [result, [0, rank - 1, *range(1, rank - 1)]], "channels_first")


def _channels(shapes: Shapes, x: Tensor, axis: int) -> int | None:
    """Shape inference loses first channels in a dilation of an image whose size is open."""
    graph, size = shapes.graph, (shapes.partial(x) or (None,) * (axis + 1))[axis]
    if graph[x].op == "ExpandDims" and integers_in(shapes, graph[x].inputs[1]) in ([2], [-2]):
        x = graph[x].inputs[0]
    is_dilation = graph[x].op == "SpaceToBatchND" and spares_first_channels(shapes, graph[x])
    return size or (_channels(shapes, graph[x].inputs[0], 1) if is_dilation and axis == 1 else None)


def _in_parts(
    at: Attempt, op: str, x: Tensor, kernel: Tensor, groups: int, attrs: dict[str, Any]
) -> Tensor:
    """Nothing fuses across the concatenation, so one guard for empty results serves all parts."""
    build, shape = at.build, require(at.workspace.declared_shapes.full(kernel))
    require(groups <= _MOST_PARTS, f"its {groups} groups would take a convolution each")
    pairs = zip(_split(build, x, groups), _split(build, kernel, groups), strict=True)
    parts = [build.op(op, pair, "group", **attrs) for pair in pairs]
    result = build.concat(parts, -1, "groups")
    keeps_pixels = attrs["padding"] == "SAME" and max(attrs["strides"]) == 1
    if keeps_pixels and shape[-1] == shape[-2] * groups:
        return result
    test, empty = if_empty(at.workspace, at.graph[parts[0]], x, shape, shape[-1])
    return at.editor.guard(at.node, guards.Guard(test, result, empty, shape_only=True))


def _split(build: Builder, tensor: Tensor, count: int) -> list[Tensor]:
    first = build.op("Split", [-1, tensor], "parts", num_split=count)
    return [Tensor(first.node, index) for index in range(count)]


def _run(editor: Editor) -> None:
    _inline(editor)
    if editor.changed:
        editor.workspace.forget_shapes()  # A call hides the shape of its result.


# Early, since its calls hide shapes from other rules.
PASS = Pass("grouped convolution", Numerics.ROUNDING, _run, Stage.CANONICAL + 20)
