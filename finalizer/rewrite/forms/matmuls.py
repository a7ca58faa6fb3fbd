"""Recognises a matmul with a fixed matrix, in any of its spellings."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.workspace import Workspace

MATMUL_SPELLINGS = ops.MATMULS | {"Einsum"}


def why_not_regrouped(dtype: tf.DType) -> str | None:
    if dtype in (tf.float32, tf.float64):
        return None
    if dtype in (tf.float16, tf.bfloat16):
        return f"it reorders sums, which in {dtype.name} would round too differently"
    return f"it reorders sums, which is done only in float32 and float64, not {dtype.name}"


@dataclass(frozen=True)
class Matmul:
    """node = x @ kernel, with a fixed rows x columns kernel that may be stored transposed."""

    node: Node
    x: Tensor
    kernel: Tensor
    is_transposed: bool
    rows: int
    columns: int

    @classmethod
    def match(cls, workspace: Workspace, node: Node) -> Matmul | None:
        is_binary = node.op in MATMUL_SPELLINGS and len(node.inputs) == 2
        if not is_binary or not workspace.is_fixed(node.inputs[1]):
            return None
        if node.op in ops.MATMULS:
            if node.attr("transpose_a") or node.attr("adj_x") or node.attr("Ta") != node.attr("Tb"):
                return None
            is_transposed = bool(node.attr("transpose_b") or node.attr("adj_y"))
        elif (found := _einsum_transposes(node)) is not None:
            is_transposed = found
        else:
            return None
        shape = workspace.shapes.full(node.inputs[1])
        if shape is None or len(shape) != 2:
            return None
        rows, columns = reversed(shape) if is_transposed else shape
        if node.op == "Einsum" and (workspace.shapes.dims(node.inputs[0]) or ())[-1:] != (rows,):
            return None  # It answers a width of 0, which the other spellings refuse.
        return cls(node, node.inputs[0], node.inputs[1], is_transposed, rows, columns)

    @property
    def output_axis(self) -> int:
        """The kernel's axis that is not summed."""
        return 0 if self.is_transposed else 1

    def with_operands(
        self, build: Builder, x: Tensor, kernel: Tensor, *, transposed: bool = False
    ) -> Tensor:
        """A new matmul of the same kind."""
        if self.node.op != "Einsum":
            flag = "transpose_b" if self.node.op == "MatMul" else "adj_y"
            return build.copy(self.node, [x, kernel], **{flag: transposed})
        # With its own labels: an ellipsis makes TensorFlow's kernel much slower.
        (given, _), output = ops.einsum_terms(self.node)
        labels = output[-1] + given[-1] if transposed else given[-1] + output[-1]
        return build.copy(self.node, [x, kernel], equation=f"{given},{labels}->{output}")


def _einsum_transposes(node: Node) -> bool | None:
    """None unless the equation contracts the input's last axis with a matrix."""
    (x, kernel), output = ops.einsum_terms(node)
    labels = x.replace(".", "") + output[-1:]
    if not x or not output or x[:-1] != output[:-1] or len(set(labels)) != len(labels):
        return None
    return {x[-1] + output[-1]: False, output[-1] + x[-1]: True}.get(kernel)
