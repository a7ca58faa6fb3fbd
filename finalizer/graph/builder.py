"""Adds nodes with little ceremony: dtype and count attributes follow from the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from finalizer.graph import attributes
from finalizer.graph.ir import Graph, Node, Tensor

Input = Tensor | int | list[int]  # Integers stand for an int32 constant, such as an axis.
Operand = Tensor | float | list[int]  # Numbers stand for a constant of the other operand's dtype.


def _binary(kind: str) -> Callable[..., Tensor]:
    def method(self: Builder, a: Operand, b: Operand, part: str = "folded") -> Tensor:
        return self.op(kind, self._alike(a, b), part)

    return method


class Builder:
    """New nodes are named `LABEL/PART` after `like`, the node that they stand in for."""

    add, sub, mul, div = _binary("AddV2"), _binary("Sub"), _binary("Mul"), _binary("RealDiv")
    floor_div, mod, both = _binary("FloorDiv"), _binary("FloorMod"), _binary("LogicalAnd")
    less, at_least, equal = _binary("Less"), _binary("GreaterEqual"), _binary("Equal")
    minimum, maximum = _binary("Minimum"), _binary("Maximum")

    def __init__(self, graph: Graph, like: Node) -> None:
        self._graph, self._like = graph, like

    @classmethod
    def sorting_after(cls, graph: Graph, tensor: Tensor) -> Builder:
        """Its nodes' names follow the tensor's. The runtime matches operands in that order."""
        return cls(graph, replace(graph[tensor], origin=("", tensor.node)))

    def op(self, op: str, inputs: Iterable[Input], part: str = "folded", **attrs: Any) -> Tensor:
        tensors = [each if isinstance(each, Tensor) else self.integers(each) for each in inputs]
        label = f"{self._like.label}/{part}"
        implied = attributes.implied_by_inputs(op, [self._graph.dtype(each) for each in tensors])
        node = self._graph.add(op, tensors, label, **(implied | attrs))
        node.origin = (self._like.origin[0], label)
        return node.tensor

    def copy(self, node: Node, inputs: Iterable[Tensor], **attrs: Any) -> Tensor:
        """The op of `node` on inputs of other shapes."""
        copy = self._graph.copy(node, inputs)
        copy.set_attrs(_output_shapes=None, **attrs)
        return copy.tensor

    def constant(self, value: Any, dtype: tf.DType) -> Tensor:
        return self._graph.constant(value, dtype, f"{self._like.label}/constant")

    def integers(self, values: int | Sequence[int]) -> Tensor:
        return self.constant(values, tf.int32)

    def number(self, value: float) -> Tensor:
        """A scalar of the dtype of `like`."""
        return self.constant(value, self._graph.dtype(self._like.tensor))

    def _alike(self, *operands: Operand) -> list[Tensor]:
        dtype = self._graph.dtype(next(each for each in operands if isinstance(each, Tensor)))
        return [e if isinstance(e, Tensor) else self.constant(e, dtype) for e in operands]

    def where(self, test: Tensor, a: Operand, b: Operand, part: str = "folded") -> Tensor:
        return self.op("SelectV2", [test, *self._alike(a, b)], part)

    def matmul(self, a: Tensor, b: Tensor, part: str = "folded", **attrs: Any) -> Tensor:
        return self.op("MatMul", [a, b], part, **attrs)

    def gather(self, table: Input, ids: Input, part: str = "folded") -> Tensor:
        return self.op("GatherV2", [table, ids, 0], part)

    def squeeze(self, tensor: Tensor, axes: Iterable[int], part: str = "folded") -> Tensor:
        return self.op("Squeeze", [tensor], part, squeeze_dims=list(axes))

    def cast(self, tensor: Tensor, dtype: tf.DType, part: str = "cast") -> Tensor:
        is_same = self._graph.dtype(tensor) == dtype
        return tensor if is_same else self.op("Cast", [tensor], part, DstT=dtype)

    def reshape(self, tensor: Tensor, shape: Sequence[int], part: str = "folded") -> Tensor:
        return self.op("Reshape", [tensor, self.integers(shape)], part)

    def broadcast(self, tensor: Tensor, shape: Sequence[int], part: str = "folded") -> Tensor:
        return self.op("BroadcastTo", [tensor, self.integers(shape)], part)

    def transpose(self, tensor: Tensor, axes: Sequence[int] = (1, 0)) -> Tensor:
        return self.op("Transpose", [tensor, self.integers(axes)], "kernel")

    def concat(self, tensors: Sequence[Tensor], axis: int, part: str = "folded") -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        return self.op("ConcatV2", [*tensors, self.integers(axis)], part)

    def index(
        self, tensor: Tensor, indices: Sequence[int | slice | None], part: str = "folded"
    ) -> Tensor:
        """`tensor[indices]`, as NumPy reads it."""
        spans = [
            each if isinstance(each, slice) else slice(each, None if each is None else each + 1)
            for each in indices
        ]
        flags = {
            "begin_mask": [span.start is None for span in spans],
            "end_mask": [span.stop is None for span in spans],
            "new_axis_mask": [each is None for each in indices],
            "shrink_axis_mask": [isinstance(each, int) for each in indices],
        }
        masks = {name: sum(bit << at for at, bit in enumerate(on)) for name, on in flags.items()}
        bounds = zip(*((s.start or 0, s.stop or 0, s.step or 1) for s in spans), strict=True)
        return self.op("StridedSlice", [tensor, *map(self.integers, bounds)], part, **masks)

    def add_if_any(
        self, first: Tensor | None, second: Tensor | None, *, negated: bool = False
    ) -> Tensor | None:
        """first + second, or first - second. None stands for zero."""
        second = self.op("Neg", [second]) if second and negated else second
        return self.add(first, second, "bias") if first and second else first or second
