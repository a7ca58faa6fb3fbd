"""Folds fixed per-channel scales and shifts, such as batch norm, into the kernel before them.

    (conv(x, K) + b) * s + t  =  conv(x, K * s) + (b * s + t)

The shift becomes a BiasAdd, which TensorFlow fuses with the matmul and its activation. Both move
ahead of the BatchToSpaceND that ends a dilated convolution. Nothing before a kernel is folded:
padding would see the shift.
"""

from __future__ import annotations

import math

from finalizer.graph import ops
from finalizer.graph.ir import Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.channel_steps import MOVES, Chain, aligned_shape, negates
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, why_not_regrouped
from finalizer.rewrite.output import constants
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.lower.empty_images import tags_after_folding
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, region_rule, require
from finalizer.rewrite.workspace import Workspace

_CONVOLUTIONS = ops.CONVOLUTIONS | ops.TRANSPOSED_CONVOLUTIONS
_SLOW_TO_PACK_BYTES = 2 << 20


class _Chains:
    """All of them, as the pass begins."""

    def __init__(self, workspace: Workspace) -> None:
        linear = workspace.live_nodes(MATMUL_SPELLINGS | _CONVOLUTIONS)
        self.at = {node: chain for node in linear if (chain := Chain.match(workspace, node))}
        self.recipes = {node: _recipe(workspace, chain) for node, chain in self.at.items()}
        kernels = {chain.kernel for node, chain in self.at.items() if node.op == "MatMul"}
        size = sum(map(workspace.shapes.bytes, kernels))
        self.kernels_stay_variables = size > constants.MOST_KERNEL_BYTES


def _recipe(workspace: Workspace, chain: Chain) -> object:
    """Equal for two chains that make the same new kernel, as one layer does in two signatures."""
    steps = [
        (s.op, [t if workspace.is_fixed(t) else None for t in s.inputs]) for s in chain.arithmetic
    ]
    return chain.scales and (chain.kernel_axes, steps)


@region_rule(lambda editor: editor.once(_Chains).at.items())
def _fold(at: Attempt, chain: Chain) -> Replacement:
    workspace, linear, recipes = at.workspace, at.node, at.editor.once(_Chains).recipes
    if chain.stop_reason and not chain.scales:
        at.editor.decline(linear, chain.stop_reason)
    detail = "the bias is added so that it fuses with its layer"
    if chain.scales or len(chain.arithmetic) > 1:
        kinds = dict.fromkeys(step.op for step in chain.arithmetic)
        detail = f"{', '.join(kinds)} folded into the kernel and bias"
        axes = [2, 3] if linear.op == "DepthwiseConv2dNative" else chain.kernel_axes
        at.require_no_exact_cancellation(chain.kernel, axes)
    else:
        require(chain.steps and chain.steps[0].op != "BiasAdd" and _suits_bias_add(chain))
        require(linear.op in ("MatMul", "Conv2D") and not _is_grouped(at, chain))
    reason = "fused with its bias, the matmul would repack a large kernel on each request"
    require(not _would_only_repack(at, chain), reason)
    if chain.scales:
        decline_if(workspace.why_kept_as_is(chain.kernel))
        at.require_own_kernel(chain.kernel, lambda user: recipes.get(user) == recipes[linear])
    operands = (each for step in chain.steps for each in step.inputs if workspace.is_fixed(each))
    decline_if(*map(workspace.why_kept_as_is, operands))
    decline_if(why_not_regrouped(at.graph.dtype(chain.kernel)))

    scale, shift = _scale_and_shift(at, chain)
    kernel = _scaled_kernel(at, chain, scale) if scale else chain.kernel
    result = at.graph.copy(linear, [linear.inputs[0], kernel, *linear.inputs[2:]]).tensor
    if linear.op in ops.CONVOLUTIONS:
        (size,) = chain.channels.values()
        at.graph[result].tags |= tags_after_folding(workspace, linear, size, chain.steps)
    result = _with_bias(at, chain, result, shift) if shift else result
    for step in chain.steps:
        if step.op in MOVES:
            result = at.graph.copy(step, [result, *step.inputs[1:]]).tensor
    return Replacement({chain.steps[-1].tensor: result}, detail, [linear, *chain.steps])


def _suits_bias_add(chain: Chain) -> bool:
    """Fused with its bias, a matmul with a transposed kernel is many times slower on one row."""
    return list(chain.channels) == [-1] and not chain.linear.attr("transpose_b")


def _is_grouped(at: Attempt, chain: Chain) -> bool:
    """Without oneDNN, TensorFlow fuses such a convolution and a BiasAdd into an op that fails."""
    (axis, *_), given = chain.channels, at.shapes.partial(chain.linear.inputs[0])
    channels = given[axis] if given and chain.linear.op == "Conv2D" else None
    return channels is not None and channels != chain.kernel_shape[-2]


def _would_only_repack(at: Attempt, chain: Chain) -> bool:
    """On sequences, oneDNN's fused op is the slower one unless a large kernel is a constant."""
    is_bias_alone = len(chain.steps) > len(chain.arithmetic) == 1 and not chain.scales
    is_large = at.node.op == "MatMul" and at.shapes.bytes(chain.kernel) >= _SLOW_TO_PACK_BYTES
    if not (is_bias_alone and is_large):
        return False
    rows = math.prod(at.workspace.requests[0].shape(at.node.tensor)[:-1])
    return rows < constants.FEWEST_DENSE_ROWS or at.editor.once(_Chains).kernels_stay_variables


def _scale_and_shift(at: Attempt, chain: Chain) -> tuple[Tensor | None, Tensor | None]:
    """The whole chain as value * scale + shift. Both have one axis for each channel axis."""
    build, scale, shift = at.build, None, None

    def multiply(kind: str, factor: Tensor) -> None:
        nonlocal scale, shift
        scale = build.op(kind, [scale or build.number(1), factor])
        shift = shift and build.op(kind, [shift, factor])

    for step, x in chain.arithmetic.items():
        operands = []
        for tensor in (each for each in step.inputs if each != x):
            shape = aligned_shape(at.workspace, step, x, tensor) or ()
            sizes = [shape[axis] if -axis <= len(shape) else 1 for axis in chain.channels]
            operands.append(build.reshape(tensor, sizes))
        if step.op in ops.BATCH_NORMS:
            gamma, beta, mean, variance = operands
            spread = build.add(variance, build.number(step.attr("epsilon")))
            shift = build.add_if_any(shift, mean, negated=True)
            multiply("Mul", build.mul(gamma, build.op("Rsqrt", [spread])))
            shift = build.add_if_any(shift, beta)
        elif step.op in ("Mul", "RealDiv"):
            multiply(step.op, operands[0])
        elif negates(step, x):
            multiply("Mul", build.number(-1))
            shift = build.add_if_any(shift, operands[0] if operands else None)
        else:
            shift = build.add_if_any(shift, operands[0], negated=step.op == "Sub")
    return scale, shift


def _scaled_kernel(at: Attempt, chain: Chain, scale: Tensor) -> Tensor:
    build, axes = at.build, chain.kernel_axes
    order = sorted(range(len(axes)), key=axes.__getitem__)
    scale = build.transpose(build.broadcast(scale, [*chain.channels.values()]), order)
    lined_up = [n if axis in axes else 1 for axis, n in enumerate(chain.kernel_shape)]
    if at.node.op == "DepthwiseConv2dNative":
        lined_up = list(at.shapes.full(chain.kernel) or ())[2:]
    return build.mul(chain.kernel, build.reshape(scale, lined_up), "kernel")


def _with_bias(at: Attempt, chain: Chain, x: Tensor, shift: Tensor) -> Tensor:
    bias = at.build.broadcast(shift, [*chain.channels.values()], "bias")
    if not _is_grouped(at, chain):
        if _suits_bias_add(chain) and (at.shapes.rank(at.node.tensor) or 0) >= 2:
            return at.build.op("BiasAdd", [x, bias], "BiasAdd")
        if at.node.op in _CONVOLUTIONS:
            return at.build.op("BiasAdd", [x, bias], "BiasAdd", data_format="NCHW")
    lined_up = [chain.channels.get(axis, 1) for axis in range(min(chain.channels), 0)]
    return at.build.add(x, at.build.reshape(bias, lined_up, "bias"), "add")


_PLACES = Stage.ALGEBRA + 70, Stage.LOWER + 50  # While a matmul is whole, and once it is flat.
PASS = Pass("scale and shift", Numerics.ROUNDING, _fold, _PLACES, needs_finite=True)
