"""Folds fixed per-channel scales before a convolution into its kernel.

    conv(x * s + t, K)  =  conv(x + t / s, K * s)

The shift stays before the kernel, where padding does not see it and it still centres the input.
"""

from __future__ import annotations

import numpy as np

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.patterns import Match, fixed, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import why_not_regrouped
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, require, rule
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import Array

_SCALES = frozenset({"Mul", "RealDiv"})
_STEPS = _SCALES | ops.ADDS | {"Sub", "BiasAdd"}
_SCALE_RANGE = 1e-12, 1e12  # Far from where the kernel would underflow, or the shift overflow.


@rule(op("Conv2D", "x", fixed("kernel"), where=lambda node: node.attr("data_format") != "NCHW"))
def _fold(at: Attempt, found: Match) -> Replacement:
    workspace, build, x, kernel = at.workspace, at.build, found["x"], found["kernel"]
    shape = require(at.shapes.full(kernel))
    require(require(at.shapes.dims(x))[-1] == shape[-2])
    pad = at.graph[x] if _is_private(workspace, x) and _pads_pixels(at.graph, x) else None
    x, steps = _steps_before(workspace, pad.inputs[0] if pad else x, shape[-2])
    require(any(step.op in _SCALES for step, _ in steps))
    at.require_own_kernel(kernel, lambda user: user.origin == at.node.origin)
    decline_if(why_not_regrouped(at.graph.dtype(kernel)), at.editor.objection(at.node))
    scale, shift = _scale_and_shift(build, steps)
    at.require_of_weight(scale, _why_out_of_range)
    at.require_no_exact_cancellation(kernel, [len(shape) - 1])
    if shift:  # Adding one number is much faster than adding a few channels.
        x = build.op("AddV2" if at.shapes.full(shift) == (1,) else "BiasAdd", [x, shift], "shifted")
    x = build.copy(pad, [x, pad.inputs[1]]) if pad else x
    result = build.copy(at.node, [x, build.mul(kernel, build.reshape(scale, [-1, 1]), "kernel")])
    return Replacement(result, "the scale before it is folded into the kernel", if_faster=True)


def _is_private(workspace: Workspace, tensor: Tensor) -> bool:
    graph = workspace.graph
    return len(graph.users(tensor)) == 1 and workspace.is_replaceable(graph[tensor])


def _pads_pixels(graph: Graph, x: Tensor) -> bool:
    amounts = graph.constant_value(graph[x].inputs[1]) if graph[x].op == "Pad" else None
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
            term = build.div(vector, scale, "shift")
            shift = build.add_if_any(shift, term, negated=step.op == "Sub")
    return scale, shift


def _why_out_of_range(scale: Array) -> str | None:
    low, high = _SCALE_RANGE
    is_inside = np.all((np.abs(scale) >= low) & (np.abs(scale) <= high))
    return None if is_inside else "a scale before it is zero, or too small or large to fold"


PASS = Pass("input scale", Numerics.ROUNDING, _fold, Stage.LOWER + 60, needs_finite=True)
