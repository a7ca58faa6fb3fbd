"""Shapes that are kept while the graph is edited.

A tensor's name always means the same value, so its shape is inferred once. TensorFlow's inference
gives the known sizes, and the op records say which of the unknown ones are equal.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.walk import post_order
from finalizer.graph import ops
from finalizer.graph.dimensions import Axis, Dim, Symbolic
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.records import sizes_of
from finalizer.graph.static_shapes import Partial, StaticShapes
from finalizer.runtime.session import Array

Shape = tuple[int, ...]
_BYTES_PER_STRING = 24  # What an empty one takes; the length of its text is not known.


class Shapes:
    """Starts from the nodes in `names`, or all, and takes `shapes` and `values` as given.

    With `inputs`, those tensors have these shapes and no others. What the exporter noted about the
    tensors after them is then ignored, since it followed from the signature.
    """

    def __init__(
        self,
        graph: Graph,
        versions: Any,
        names: Collection[str] | None = None,
        shapes: Mapping[str, list[Shape]] | None = None,
        values: Mapping[Tensor, Array] | None = None,
        inputs: Mapping[Tensor, Partial] | None = None,
    ) -> None:
        self.graph, graph_def = graph, graph.to_graph_def(versions, names)
        _take_as_given(graph_def, shapes or {}, values or {})
        self._static = StaticShapes(graph, graph_def, inputs or {})
        self._dims: dict[Tensor, tuple[Dim, ...] | None] = {}
        self._sizes: dict[Tensor, tuple[Dim | None, ...] | None] = {}
        self._inferred: set[str] = set()

    def dims(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        """None for an unknown rank. Two dims are equal only if they are so in every request."""
        self._infer(tensor.node)
        return self._dims.get(tensor)

    def sizes_in(self, tensor: Tensor) -> tuple[Dim | None, ...] | None:
        """The elements of an integer scalar or vector that is made of constants and shapes."""
        self._infer(tensor.node)
        return self._sizes.get(tensor)

    def partial(self, tensor: Tensor) -> Partial:
        dims = self.dims(tensor)
        return None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)

    def rank(self, tensor: Tensor) -> int | None:
        dims = self.dims(tensor)
        return None if dims is None else len(dims)

    def full(self, tensor: Tensor) -> Shape | None:
        return all_known(self.partial(tensor))

    def bytes(self, tensor: Tensor) -> int:
        """Counts an unknown dimension as 1."""
        sizes = (1 if size is None else size for size in self.partial(tensor) or ())
        return math.prod(sizes) * item_bytes(self.graph.dtype(tensor))

    def adopt(self, old: Tensor, new: Tensor) -> None:
        """`new`, which nothing reads yet, has the value of `old`, and so what is known of it."""
        if (dims := self.dims(old)) is not None:
            self.declare(new, dims)

    def declare(self, new: Tensor, dims: tuple[Dim, ...]) -> None:
        """For a tensor that nothing reads yet."""
        self._infer(new.node)
        self._dims[new] = dims
        self._static.refine(new, self.partial(new))

    def _infer(self, name: str) -> None:
        if name not in self._inferred:
            for each in post_order([name], self._sources, self._inferred):
                self._inferred.add(each)
                self._infer_node(self.graph[each])

    def _is_opaque(self, node: Node) -> bool:
        return node.name in self.graph.fed or node.op.endswith("Merge")

    def _sources(self, name: str) -> list[str]:
        node = self.graph[name]
        return [] if self._is_opaque(node) else [tensor.node for tensor in node.inputs]

    def _infer_node(self, node: Node) -> None:
        is_opaque = self._is_opaque(node)
        for index, static in enumerate(self._static.of(node)):
            tensor = Tensor(node.name, index)
            is_open = (static is None or None in static) and not is_opaque
            derived = ops.dims_of(self, node, index) if is_open else None
            if static is None:
                if derived is None:
                    continue
                static = (None,) * len(derived)
            if derived is None or len(derived) != len(static):
                derived = [None] * len(static)
            self._dims[tensor] = tuple(
                next(d for d in (*known, Symbolic.of(Axis(tensor, axis))) if d is not None)
                for axis, known in enumerate(zip(static, derived, strict=True))
            )
            if len(static) <= 1 and not is_opaque:
                sizes = sizes_of(self, node, index)
                self._sizes[tensor] = None if sizes is None else tuple(sizes)


def _take_as_given(
    graph_def: Any, shapes: Mapping[str, list[Shape]], values: Mapping[Tensor, Array]
) -> None:
    constants = {str(tensor): f"known-{index}" for index, tensor in enumerate(values)}
    for proto in graph_def.node if shapes or values else ():
        if proto.name in shapes:
            hints = proto.attr["_output_shapes"].list.shape
            del hints[:]
            hints.extend(tf.TensorShape(shape).as_proto() for shape in shapes[proto.name])
        proto.input[:] = [constants.get(text, text) for text in proto.input]
    for tensor, value in values.items():
        proto = graph_def.node.add(name=constants[str(tensor)], op="Const")
        proto.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
        proto.attr["dtype"].type = proto.attr["value"].tensor.dtype


def item_bytes(dtype: tf.DType) -> int:
    if dtype in (tf.resource, tf.variant):
        return 0
    return _BYTES_PER_STRING if dtype == tf.string else dtype.size


def all_known(shape: Partial) -> Shape | None:
    if shape is None or None in shape:
        return None
    return tuple(size for size in shape if size is not None)
