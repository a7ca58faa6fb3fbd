"""Recognises a dense layer: a matmul with a fixed kernel, its bias and its activation."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import op
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.workspace import Workspace

_ACTIVATIONS = frozenset(
    {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Softplus", "Softsign"}
)
_ACTIVATION_PARTS = frozenset({"Relu", "Relu6", "Mul", "AddV2", "Erf", "Pow", "Tanh"})
MAY_BE_FUSED = ops.ELEMENTWISE - {"Identity"} | {"BiasAdd", "AddN"}

# A matmul or a convolution with its bias, as the runtime fuses them.
LINEAR = op({"MatMul", *ops.CONVOLUTIONS}, "x", "kernel", name="linear", sole_use=True)
FUSED_LAYER = op(ops.ADDS | {"BiasAdd"}, LINEAR, "bias", sole_use=True)


@dataclass(frozen=True)
class Layer:
    """`nodes` start with the matmul, and each is the only reader of the one before.

    The kernel's `kernel_axis` has `width` units. In the result they lie along `axis`, which counts
    from the end. `kind` is equal for layers that differ only in their units.
    """

    nodes: tuple[Node, ...]
    kernel_axis: int
    axis: int
    width: int
    kind: Hashable

    @property
    def result(self) -> Tensor:
        return self.nodes[-1].tensor

    @classmethod
    def match(cls, workspace: Workspace, node: Node) -> Layer | None:
        graph, shapes = workspace.graph, workspace.shapes
        if not (axes := _unit_axes(workspace, node)) or not (kernel := shapes.full(node.inputs[1])):
            return None
        kernel_axis, axis = axes
        nodes, others = [node], [kernel[:kernel_axis] + kernel[kernel_axis + 1 :]]

        def only_reader() -> Node | None:
            user, *more = graph.users(nodes[-1].name)
            is_next = not more and user.inputs[:1] == (nodes[-1].tensor,)
            return user if is_next and workspace.is_replaceable(user) else None

        user = only_reader()
        if user and (user.op in ops.ADDS or user.attr("data_format") == "NHWC"):
            is_bias = user.op in ops.ADDS | {"BiasAdd"} and workspace.is_fixed(user.inputs[1])
            bias = (shapes.full(user.inputs[1]) if is_bias else None) or ()
            if len(bias) == -axis and bias[0] == kernel[kernel_axis]:
                nodes.append(user)
                others.append(bias[1:])
                user = only_reader()
        if user and user.op in _ACTIVATIONS:
            nodes.append(user)
        kind = (node.inputs[0], *others, *((n.settings(), n.role, n.controls) for n in nodes))
        return cls(tuple(nodes), kernel_axis, axis, kernel[kernel_axis], kind)


def bias_after(workspace: Workspace, matmul: Matmul) -> tuple[Node, Tensor | None]:
    """The node that adds a bias to the matmul, and that bias. Otherwise, the matmul's node."""
    user, *others = workspace.graph.users(matmul.node.name)
    is_sum = user.op in ops.ADDS or (user.op == "BiasAdd" and user.attr("data_format") == "NHWC")
    if is_sum and not others and workspace.is_replaceable(user):
        term, bias = user.inputs
        if term == matmul.node.tensor and workspace.shapes.dims(bias) == (matmul.columns,):
            return user, bias
    return matmul.node, None


def bias_and_activation_after(workspace: Workspace, linear: Node) -> list[Node]:
    """What the runtime may fuse with the op, in order: a BiasAdd, and an activation's nodes."""
    graph = workspace.graph
    bias, *others = graph.users(linear.name)
    if bias.op != "BiasAdd" or others or not workspace.is_fixed(bias.inputs[1]):
        return []
    nodes = [bias] * workspace.is_replaceable(bias)

    def is_ready(user: Node) -> bool:
        values = [graph.constant_value(each) for each in user.inputs if graph[each] not in nodes]
        is_known = all(value is not None and not value.ndim for value in values)
        return is_known and user.op in _ACTIVATION_PARTS and workspace.is_replaceable(user)

    def readers(among: list[Node]) -> list[Node]:
        return [user for node in among for user in graph.users(node.name) if user not in nodes]

    while ready := next(filter(is_ready, readers(nodes)), None):
        nodes.append(ready)
        if not readers(nodes[:-1]):
            return nodes
    return nodes[:1]


def _unit_axes(workspace: Workspace, node: Node) -> tuple[int, int] | None:
    if matmul := Matmul.match(workspace, node):
        return matmul.output_axis, -1
    if node.op != "Einsum" or len(node.inputs) != 2 or not workspace.is_fixed(node.inputs[1]):
        return None
    (x, kernel), output = ops.einsum_terms(node)
    tail = output.rpartition(".")[2]
    own = [label for label in tail if kernel.count(label) == 1 and label not in x]
    if not own or "." in kernel:
        return None
    return kernel.index(own[0]), tail.index(own[0]) - len(tail)
