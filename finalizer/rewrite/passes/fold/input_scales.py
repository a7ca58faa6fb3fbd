"""Folds fixed per-channel scales before a convolution into its kernel.

    conv(x * s + t, K)  =  conv(x + t / s, K * s)

The shift stays before the kernel, where padding does not see it and it still centres the input.
"""

from __future__ import annotations

import numpy as np

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import Array

_SCALES = frozenset({"Mul", "RealDiv"})
_STEPS = _SCALES | ops.ADDS | {"Sub", "BiasAdd"}
_SCALE_RANGE = 1e-12, 1e12  # Far from where the kernel would underflow, or the shift overflow.


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, graph = editor.workspace, editor.graph
    x, kernel = node.inputs
    if not workspace.is_fixed(kernel) or not (shape := workspace.shapes.full(kernel)):
        return
    if node.attr("data_format") == "NCHW" or (workspace.shapes.dims(x) or [0])[-1] != shape[-2]:
        return
    pad = graph[x] if _is_private(workspace, x) and _pads_pixels(workspace, graph[x]) else None
    x, steps = _steps_before(workspace, pad.inputs[0] if pad else x, shape[-2])
    if not any(step.op in _SCALES for step, _ in steps):
        return
    sharers = (user for user in workspace.live_users(kernel) if user.origin != node.origin)
    reason = next(
        (f"{u.label} shares the kernel, which would be stored twice" for u in sharers), ""
    )
    if not editor.accepts(node, reason or why_not_regrouped(graph.dtype(kernel))):
        return
    build = editor.build(node)
    scale, shift = _scale_and_shift(build, steps)
    if shift:  # Adding one number is much faster than adding a few channels.
        is_one_number = workspace.shapes.full(shift) == (1,)
        x = build.op("AddV2" if is_one_number else "BiasAdd", [x, shift], "shifted")
    x = build.copy(pad, [x, pad.inputs[1]]) if pad else x
    scaled = build.op("Mul", [kernel, build.reshape(scale, [-1, 1])], "kernel")
    detail = "the scale before it is folded into the kernel"
    if editor.replace_if_faster(node, build.copy(node, [x, scaled]), detail):
        editor.require(node, scale, _why_out_of_range)
        editor.require_no_exact_cancellation(node, kernel, [len(shape) - 1])


def _is_private(workspace: Workspace, tensor: Tensor) -> bool:
    graph = workspace.graph
    return len(graph.users(tensor)) == 1 and workspace.is_replaceable(graph[tensor])


def _pads_pixels(workspace: Workspace, node: Node) -> bool:
    amounts = workspace.graph.constant_value(node.inputs[1]) if node.op == "Pad" else None
    return amounts is not None and not amounts[-1].any()


def _steps_before(
    workspace: Workspace, x: Tensor, channels: int
) -> tuple[Tensor, list[tuple[Node, Tensor]]]:
    """The start of the per-channel steps that end in `x`, and each step with its fixed operand."""
    shapes, steps = workspace.shapes, list[tuple[Node, Tensor]]()
    while _is_private(workspace, x) and (step := workspace.graph[x]).op in _STEPS:
        is_swapped = step.op in ops.COMMUTATIVE and workspace.is_fixed(step.inputs[0])
        source, operand = step.inputs[::-1] if is_swapped else step.inputs
        if not workspace.is_fixed(operand) or step.attr("data_format") == "NCHW":
            break
        shape, given = shapes.full(operand), shapes.dims(source)
        if shape is None or any(size != 1 for size in shape[:-1]):
            break
        if not given or given[-1] != channels or len(given) < len(shape):
            break
        x, steps = source, [(step, operand), *steps]
    return x, steps


def _scale_and_shift(
    build: Builder, steps: list[tuple[Node, Tensor]]
) -> tuple[Tensor, Tensor | None]:
    """The steps as (x + shift) * scale."""
    scale, shift = build.number(1), None
    for step, operand in steps:
        vector = build.reshape(operand, [-1])
        if step.op in _SCALES:
            scale = build.op(step.op, [scale, vector], "scale")
        else:
            term = build.op("RealDiv", [vector, scale], "shift")
            shift = build.add_if_any(shift, build.op("Neg", [term]) if step.op == "Sub" else term)
    return scale, shift


def _why_out_of_range(scale: Array) -> str | None:
    low, high = _SCALE_RANGE
    is_inside = np.all((np.abs(scale) >= low) & (np.abs(scale) <= high))
    return None if is_inside else "a scale before the kernel is zero, or extreme"


PASS = Pass(
    "input scale",
    Numerics.ROUNDING,
    at_each({"Conv2D"}, _rewrite),
    Stage.LOWER + 60,
    needs_finite=True,
)
