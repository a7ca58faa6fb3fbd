"""Folds fixed per-channel scales and shifts, such as batch norm, into the kernel before them.

    (conv(x, K) + b) * s + t  =  conv(x, K * s) + (b * s + t)

The shift becomes a BiasAdd, which TensorFlow fuses with the product and its activation. Nothing
before a kernel is folded: padding would see the shift.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shape
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.output import constants
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.tags import HAD_CHANNELS_BROADCAST, HAD_CHANNELS_TESTED
from finalizer.rewrite.workspace import Workspace

_SCALES = frozenset({"Mul", "RealDiv", "Neg"}) | ops.BATCH_NORMS
_STEPS = _SCALES | ops.ADDS | {"Sub", "BiasAdd"}
_RESHAPES = frozenset({"Reshape", "Squeeze", "ExpandDims"})
_SLOW_TO_PACK_BYTES = 2 << 20


@dataclass
class _Chain:
    """A linear op and the steps after it.

    `channels` maps each output axis that the kernel alone decides, counted from the end, to its
    size. `kernel_axes` has the kernel's axis for each.
    """

    linear: Node
    kernel_shape: Shape
    channels: dict[int, int]
    kernel_axes: list[int]
    steps: list[Node] = field(default_factory=list)
    stop_reason: str | None = None

    @property
    def kernel(self) -> Tensor:
        return self.linear.inputs[1]

    @property
    def scales(self) -> bool:
        pairs = zip([self.linear, *self.steps], self.steps, strict=False)
        return any(step.op in _SCALES or _negates(step, last) for last, step in pairs)


def _negates(step: Node, last: Node) -> bool:
    return step.op == "Neg" or (step.op == "Sub" and step.inputs[1] == last.tensor)


def _run(editor: Editor) -> None:
    workspace = editor.workspace
    linear = workspace.live_nodes(MATMUL_SPELLINGS | ops.CONVOLUTIONS)
    chains = {node.name: chain for node in linear if (chain := _start(workspace, node))}
    for chain in chains.values():
        _extend(workspace, chain)
    recipes = {name: _recipe(workspace, chain) for name, chain in chains.items()}
    kernels = {chain.kernel for chain in chains.values() if chain.linear.op == "MatMul"}
    stay_variables = sum(map(workspace.shapes.bytes, kernels)) > constants.MOST_KERNEL_BYTES
    accepted = []
    for chain in chains.values():
        if chain.stop_reason and not chain.scales:
            editor.decline(chain.linear, chain.stop_reason)
        if not _gains(workspace, chain):
            continue
        is_repacked = stay_variables or _has_few_rows(workspace, chain)
        if is_repacked and _would_only_fuse_a_large_kernel(workspace, chain):
            editor.decline(chain.linear, "fused with its bias, it would repack a large kernel")
        elif editor.accepts(chain.linear, _objection(workspace, chain, recipes)):
            accepted.append(chain)
    for chain in accepted:
        _fold(editor, chain)


def _start(workspace: Workspace, node: Node) -> _Chain | None:
    if len(node.inputs) != 2 or not workspace.is_fixed(node.inputs[1]):
        return None
    if product := Matmul.match(workspace, node):
        size, axis = (product.rows, product.columns), 0 if product.is_transposed else 1
        return _Chain(node, size[::-1] if product.is_transposed else size, {-1: size[1]}, [axis])
    if node.op not in ops.CONVOLUTIONS | {"Einsum"}:
        return None
    if (shape := workspace.shapes.full(node.inputs[1])) is None:
        return None
    if node.op == "Einsum":
        (x, kernel), output = ops.einsum_terms(node)
        tail = output.rpartition(".")[2]
        owned = [label for label in tail if label in kernel and label not in x]
        if not owned or "." in kernel or len(set(kernel)) < len(kernel):
            return None
        channels = {tail.index(label) - len(tail): shape[kernel.index(label)] for label in owned}
        return _Chain(node, shape, channels, [kernel.index(label) for label in owned])
    axis = 1 - len(shape) if node.attr("data_format").startswith("NC") else -1
    if node.op == "DepthwiseConv2dNative":  # Its channels are the last two axes, flattened.
        return _Chain(node, (*shape[:2], shape[2] * shape[3]), {axis: shape[2] * shape[3]}, [2])
    return _Chain(node, shape, {axis: shape[-1]}, [len(shape) - 1])


def _extend(workspace: Workspace, chain: _Chain) -> None:
    last = chain.linear
    while True:
        users = workspace.graph.users(last.name)
        steps = [user for user in users if _is_step(workspace, user, last)]
        if not steps:
            break
        step = steps[0]
        if step.op in _RESHAPES:
            shapes = [workspace.shapes.partial(each.tensor) for each in (last, step)]
            size = chain.channels.get(-1) if len(chain.channels) == 1 else None
            if len(users) > 1 or not all(
                s and len(s) > 1 and size and s[-1] == size for s in shapes
            ):
                break
        elif len(users) > 1:
            other = next((user for user in users if user is not step), step)
            chain.stop_reason = f"{last.label} is also used by {other.label}"
            break
        elif reason := _why_not_per_channel(workspace, chain, step, last):
            chain.stop_reason = reason
            break
        chain.steps.append(last := step)
    while chain.steps and chain.steps[-1].op in _RESHAPES:
        chain.steps.pop()


def _is_step(workspace: Workspace, node: Node, last: Node) -> bool:
    if not workspace.is_replaceable(node):
        return False
    if node.op in _RESHAPES:
        return node.inputs[0] == last.tensor
    others = [tensor for tensor in node.inputs if tensor != last.tensor]
    return (
        node.op in _STEPS
        and len(others) == len(node.inputs) - 1
        and all(map(workspace.is_fixed, others))
        and (node.inputs[0] == last.tensor or node.op in ops.ADDS | {"Mul", "Sub"})
    )


def _why_not_per_channel(workspace: Workspace, chain: _Chain, step: Node, last: Node) -> str | None:
    rank = workspace.shapes.rank(last.tensor)
    if step.op in ops.BATCH_NORMS:
        if step.attr("is_training"):
            return f"{step.label} uses the statistics of each batch"
        uses = [tensor for user in workspace.graph.users(step.name) for tensor in user.inputs]
        if any(tensor.node == step.name and tensor.output for tensor in uses):
            return f"the statistics of {step.label} are used too"
    for operand in (tensor for tensor in step.inputs if tensor != last.tensor):
        shape = _aligned_shape(workspace, step, operand, rank)
        if shape is None or len(shape) > (rank or 1):
            return f"the shape of {step.label} is not known, or adds axes"
        sizes = {axis - len(shape): size for axis, size in enumerate(shape) if size != 1}
        if not sizes.items() <= chain.channels.items():
            return f"{step.label} does not run along the kernel's output channels"
    return None


def _aligned_shape(
    workspace: Workspace, step: Node, operand: Tensor, rank: int | None
) -> Shape | None:
    """The operand's shape as it broadcasts: ops with a data format line it up themselves."""
    shape = workspace.shapes.full(operand)
    if shape is not None and (step.attr("data_format") or "").startswith("NC"):
        return None if rank is None else shape + (1,) * (rank - 2)
    return shape


def _suits_bias_add(chain: _Chain) -> bool:
    """Fused with its bias, a product with a transposed kernel is many times slower on one row."""
    return list(chain.channels) == [-1] and not chain.linear.attr("transpose_b")


def _is_grouped(workspace: Workspace, chain: _Chain) -> bool:
    """Without oneDNN, TensorFlow fuses such a convolution and a BiasAdd into an op that fails."""
    (axis, *_), given = chain.channels, workspace.shapes.partial(chain.linear.inputs[0])
    channels = given[axis] if given and chain.linear.op == "Conv2D" else None
    return channels is not None and channels != chain.kernel_shape[-2]


def _gains(workspace: Workspace, chain: _Chain) -> bool:
    steps = [step for step in chain.steps if step.op not in _RESHAPES]
    if chain.scales or len(steps) > 1:
        return True
    fuses = chain.linear.op in ("MatMul", "Conv2D") and _suits_bias_add(chain)
    is_plain_sum = bool(steps) and chain.steps[0].op != "BiasAdd"
    return fuses and is_plain_sum and not _is_grouped(workspace, chain)


def _has_few_rows(workspace: Workspace, chain: _Chain) -> bool:
    """Too few for its kernel to become a constant."""
    rows = workspace.requests[0].shape(chain.linear.tensor)[:-1]
    return math.prod(rows) < constants.FEWEST_DENSE_ROWS


def _would_only_fuse_a_large_kernel(workspace: Workspace, chain: _Chain) -> bool:
    """On sequences, oneDNN's fused op is the slower one unless such a kernel is a constant."""
    *between, _ = chain.steps
    is_bias_alone = bool(between) and all(step.op in _RESHAPES for step in between)
    is_large = workspace.shapes.bytes(chain.kernel) >= _SLOW_TO_PACK_BYTES
    return chain.linear.op == "MatMul" and is_bias_alone and is_large and not chain.scales


def _recipe(workspace: Workspace, chain: _Chain) -> object:
    """Equal for two chains that make the same new kernel, as one layer does in two signatures."""
    steps = [step for step in chain.steps if step.op not in _RESHAPES]
    fixed = [[each if workspace.is_fixed(each) else None for each in step.inputs] for step in steps]
    return chain.scales and (chain.kernel_axes, [step.op for step in steps], fixed)


def _objection(workspace: Workspace, chain: _Chain, recipes: dict[str, object]) -> str | None:
    if chain.scales:
        if reason := workspace.why_kept_as_is(chain.kernel):
            return reason
        for user in workspace.live_users(chain.kernel):
            if recipes.get(user.name) != recipes[chain.linear.name]:
                return f"{user.label} shares the kernel, which would be stored twice"
    operands = [each for step in chain.steps for each in step.inputs if workspace.is_fixed(each)]
    reasons = (workspace.why_kept_as_is(operand) for operand in operands)
    return next(filter(None, reasons), None) or why_not_regrouped(
        workspace.graph.dtype(chain.kernel)
    )


def _tags_for_channels(workspace: Workspace, chain: _Chain) -> set[str]:
    """What the steps would make of a convolution that returned its input's channels."""
    ((axis, size),) = chain.channels.items()
    shape = workspace.shapes.partial(chain.linear.inputs[0])
    given = shape[axis] if shape else None
    steps = [step for step in chain.steps if step.op not in _RESHAPES]
    # Grappler fuses a batch norm and a tanh too, into an op that refuses every request.
    has_tanh = any(user.op == "Tanh" for user in workspace.graph.users(steps[0].name))
    fused = {"BiasAdd", *(ops.BATCH_NORMS if chain.linear.op == "Conv2D" and not has_tanh else ())}
    unfused = steps[steps[0].op in fused :]
    operands = filter(workspace.is_fixed, (each for step in unfused for each in step.inputs))
    if given == size or all(math.prod(workspace.shapes.full(t) or ()) == 1 for t in operands):
        return set()
    broadcasts = given in (1, None) and all(step.op in ops.ELEMENTWISE for step in unfused)
    return {HAD_CHANNELS_BROADCAST if broadcasts else HAD_CHANNELS_TESTED}


def _fold(editor: Editor, chain: _Chain) -> None:
    workspace, graph, linear = editor.workspace, editor.graph, chain.linear
    build = editor.build(linear)
    scale, shift = _scale_and_shift(workspace, chain, build)
    sizes, kernel = list(chain.channels.values()), chain.kernel
    if scale:
        order = sorted(range(len(sizes)), key=chain.kernel_axes.__getitem__)
        scale = build.transpose(build.broadcast(scale, sizes), order)
        lined_up = [
            n if axis in chain.kernel_axes else 1 for axis, n in enumerate(chain.kernel_shape)
        ]
        if linear.op == "DepthwiseConv2dNative":
            lined_up = list(workspace.shapes.full(kernel) or ())[2:]
        kernel = build.op("Mul", [kernel, build.reshape(scale, lined_up)], "kernel")
    result = graph.copy(linear, [linear.inputs[0], kernel]).tensor
    if linear.op in ops.CONVOLUTIONS:
        graph[result].tags |= _tags_for_channels(workspace, chain)
    if shift:
        shift = build.broadcast(shift, sizes, "bias")
        fuses = not _is_grouped(workspace, chain)
        if fuses and _suits_bias_add(chain) and (workspace.shapes.rank(linear.tensor) or 0) >= 2:
            result = build.op("BiasAdd", [result, shift], "BiasAdd")
        elif fuses and len(sizes) == 1 and linear.op in ops.CONVOLUTIONS:
            result = build.op("BiasAdd", [result, shift], "BiasAdd", data_format="NCHW")
        else:
            lined_up = [chain.channels.get(axis, 1) for axis in range(min(chain.channels), 0)]
            shift = build.reshape(shift, lined_up, "bias")
            result = build.op("AddV2", [result, shift], "add")
    for step in chain.steps:
        if step.op in _RESHAPES:
            result = graph.copy(step, [result, *step.inputs[1:]]).tensor
    names = [step.op for step in chain.steps if step.op not in _RESHAPES]
    detail = "the bias is added so that it fuses with the product"
    if chain.scales or len(names) > 1:
        detail = f"{', '.join(dict.fromkeys(names))} folded into the kernel and bias"
        axes = [2, 3] if linear.op == "DepthwiseConv2dNative" else chain.kernel_axes
        editor.require_no_exact_cancellation(linear, chain.kernel, axes)
    editor.replace(linear, {chain.steps[-1].tensor: result}, detail, [linear, *chain.steps])


def _scale_and_shift(
    workspace: Workspace, chain: _Chain, build: Builder
) -> tuple[Tensor | None, Tensor | None]:
    """The whole chain as value * scale + shift. Both have one axis for each channel axis."""
    scale = shift = None

    def multiply(op: str, factor: Tensor) -> None:
        nonlocal scale, shift
        scale = build.op(op, [scale or build.number(1), factor])
        shift = shift and build.op(op, [shift, factor])

    for last, step in zip([chain.linear, *chain.steps], chain.steps, strict=False):
        if step.op in _RESHAPES:
            continue
        operands, rank = [], workspace.shapes.rank(last.tensor)
        for tensor in (each for each in step.inputs if each != last.tensor):
            shape = _aligned_shape(workspace, step, tensor, rank) or ()
            sizes = [shape[axis] if -axis <= len(shape) else 1 for axis in chain.channels]
            operands.append(build.reshape(tensor, sizes))
        if step.op in ops.BATCH_NORMS:
            gamma, beta, mean, variance = operands
            spread = build.op("AddV2", [variance, build.number(step.attr("epsilon"))])
            shift = build.add_if_any(shift, build.op("Neg", [mean]))
            multiply("Mul", build.op("Mul", [gamma, build.op("Rsqrt", [spread])]))
            shift = build.add_if_any(shift, beta)
        elif step.op in ("Mul", "RealDiv"):
            multiply(step.op, operands[0])
        elif _negates(step, last):
            multiply("Mul", build.number(-1))
            shift = build.add_if_any(shift, operands[0] if operands else None)
        else:
            term = build.op("Neg", operands) if step.op == "Sub" else operands[0]
            shift = build.add_if_any(shift, term)
    return scale, shift


PASS = Pass(
    "scale and shift",
    Numerics.ROUNDING,
    _run,
    (Stage.ALGEBRA + 70, Stage.LOWER + 50),
    needs_finite=True,
)
