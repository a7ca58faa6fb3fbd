"""Recognises a matmul or a convolution, and the fixed per-channel scales and shifts after it."""

from __future__ import annotations

from dataclasses import dataclass, field

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shape
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.workspace import Workspace

_SCALES = frozenset({"Mul", "RealDiv", "Neg"}) | ops.BATCH_NORMS
_STEPS = _SCALES | ops.ADDS | {"Sub", "BiasAdd"}
# They move values, and may leave the last axis as it is. The last ends a dilated convolution.
MOVES = frozenset({"Reshape", "Squeeze", "ExpandDims", "BatchToSpaceND"})


@dataclass
class Chain:
    """A linear op and the `steps` after it. `stop_reason` says why no further step belongs to it.

    `channels` maps each output axis that the kernel alone decides, counted from the end, to its
    size. `kernel_axes` has the kernel's axis for each.
    """

    linear: Node
    kernel_shape: Shape
    channels: dict[int, int]
    kernel_axes: list[int]
    steps: list[Node] = field(default_factory=list)
    stop_reason: str | None = None

    @classmethod
    def match(cls, workspace: Workspace, node: Node) -> Chain | None:
        if chain := _start(workspace, node):
            _extend(workspace, chain)
        return chain

    @property
    def kernel(self) -> Tensor:
        return self.linear.inputs[1]

    @property
    def arithmetic(self) -> dict[Node, Tensor]:
        """The steps that are no moves, each with the value that it works on."""
        pairs = zip(self.steps, [self.linear, *self.steps], strict=False)
        return {step: last.tensor for step, last in pairs if step.op not in MOVES}

    @property
    def scales(self) -> bool:
        return any(step.op in _SCALES or negates(step, x) for step, x in self.arithmetic.items())


def negates(step: Node, x: Tensor) -> bool:
    return step.op == "Neg" or (step.op == "Sub" and step.inputs[1] == x)


def aligned_shape(workspace: Workspace, step: Node, x: Tensor, operand: Tensor) -> Shape | None:
    """The operand's shape as it broadcasts with x: ops with a data format line it up themselves."""
    shape, rank = workspace.shapes.full(operand), workspace.shapes.rank(x)
    if shape is not None and (step.attr("data_format") or "").startswith("NC"):
        return None if rank is None else shape + (1,) * (rank - 2)
    return shape


def _start(workspace: Workspace, node: Node) -> Chain | None:
    is_transposed = node.op in ops.TRANSPOSED_CONVOLUTIONS  # It has the result's sizes too.
    if len(node.inputs) != 2 + is_transposed or not workspace.is_fixed(node.inputs[1]):
        return None
    if (shape := workspace.shapes.full(node.inputs[1])) is None:
        return None
    if matmul := Matmul.match(workspace, node):
        return Chain(node, shape, {-1: matmul.columns}, [matmul.output_axis])
    if node.op in ops.MATMULS:
        return None
    if node.op == "Einsum":
        (x, kernel), output = ops.einsum_terms(node)
        tail = output.rpartition(".")[2]
        owned = [label for label in tail if label in kernel and label not in x]
        if not owned or "." in kernel or len(set(kernel)) < len(kernel):
            return None
        channels = {tail.index(label) - len(tail): shape[kernel.index(label)] for label in owned}
        return Chain(node, shape, channels, [kernel.index(label) for label in owned])
    axis = 1 - len(shape) if node.attr("data_format").startswith("NC") else -1
    if node.op == "DepthwiseConv2dNative":  # Its channels are the last two axes, flattened.
        return Chain(node, (*shape[:2], shape[2] * shape[3]), {axis: shape[2] * shape[3]}, [2])
    if is_transposed:
        # The sizes may ask for a multiple of the kernel's channels, which then has groups.
        sizes = workspace.shapes.partial(node.tensor)
        is_plain = sizes is not None and sizes[axis] == shape[-2]
        return Chain(node, shape, {axis: shape[-2]}, [len(shape) - 2]) if is_plain else None
    return Chain(node, shape, {axis: shape[-1]}, [len(shape) - 1])


def _extend(workspace: Workspace, chain: Chain) -> None:
    graph, last = workspace.graph, chain.linear
    while step := next((u for u in graph.users(last.name) if _is_step(workspace, u, last)), None):
        users = graph.users(last.name)
        if step.op in MOVES:
            shapes = [workspace.shapes.partial(each.tensor) or () for each in (last, step)]
            size = chain.channels.get(-1) if len(chain.channels) == 1 else None
            if len(users) > 1 or not size or not all(s[1:][-1:] == (size,) for s in shapes):
                break
            if step.op == "BatchToSpaceND" and not _spares_the_last_axis(workspace, step):
                break
        elif len(users) > 1:
            other = next((user for user in users if user is not step), step)
            chain.stop_reason = f"{last.label} is also used by {other.label}"
            break
        elif reason := _why_not_per_channel(workspace, chain, step, last.tensor):
            chain.stop_reason = reason
            break
        chain.steps.append(last := step)
    while chain.steps and chain.steps[-1].op in MOVES:
        chain.steps.pop()


def _spares_the_last_axis(workspace: Workspace, node: Node) -> bool:
    blocks, rank = workspace.shapes.full(node.inputs[1]), workspace.shapes.rank(node.tensor)
    return bool(blocks and rank and blocks[0] < rank - 1)


def _is_step(workspace: Workspace, node: Node, last: Node) -> bool:
    if not workspace.is_replaceable(node):
        return False
    if node.op in MOVES:
        return node.inputs[0] == last.tensor
    others = [tensor for tensor in node.inputs if tensor != last.tensor]
    return (
        node.op in _STEPS
        and len(others) == len(node.inputs) - 1
        and all(map(workspace.is_fixed, others))
        and (node.inputs[0] == last.tensor or node.op in ops.ADDS | {"Mul", "Sub"})
    )


def _why_not_per_channel(workspace: Workspace, chain: Chain, step: Node, x: Tensor) -> str | None:
    if step.op in ops.BATCH_NORMS:
        if step.attr("is_training"):
            return f"{step.label} uses the statistics of each batch"
        if any(map(workspace.graph.uses, workspace.graph.outputs(step)[1:])):
            return f"the statistics of {step.label} are used too"
    for operand in (tensor for tensor in step.inputs if tensor != x):
        shape = aligned_shape(workspace, step, x, operand)
        if shape is None or len(shape) > (workspace.shapes.rank(x) or 1):
            return f"the shape of {step.label} is not known, or adds axes"
        sizes = {axis - len(shape): size for axis, size in enumerate(shape) if size != 1}
        if not sizes.items() <= chain.channels.items():
            return f"{step.label} does not run along the kernel's output channels"
    return None
