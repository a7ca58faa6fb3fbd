"""TensorFlow's own shape inference, on a tf.Graph that grows by one op for each new node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.graph import attributes, ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.runtime.private import create_op
from finalizer.runtime.session import error_text

Partial = tuple[int | None, ...] | None  # None for an unknown rank, and for each unknown size.
JOIN = "join"  # The role of an IdentityN whose first output may have the value of any input.


class StaticShapes:
    """The tensors in `inputs` get those shapes, whatever `graph_def` says. It is changed."""

    def __init__(self, graph: Graph, graph_def: Any, inputs: Mapping[Tensor, Partial]) -> None:
        self._graph, self._mirror = graph, tf.Graph()
        self._has_hints = not inputs
        names = [proto.name for proto in graph_def.node if proto.name in graph.nodes]
        stand_ins = _stand_in_for(graph, graph_def, inputs)
        for proto in (each for each in graph_def.node if each.op == "IdentityN"):
            if (node := graph[proto.name]).role == JOIN:
                merge = {"T": graph.dtype(node.tensor), "N": len(node.inputs)}
                proto.op = "Merge"
                proto.attr.clear()
                proto.MergeFrom(attributes.build("Merge", merge))
        with self._mirror.as_default():
            try:
                tf.graph_util.import_graph_def(graph_def, name="")
            except ValueError as error:
                raise InputError(
                    f"The model's graph is inconsistent: {error_text(error)} "
                    "Fix the model, and export it again."
                ) from error
        operation = self._mirror.get_operation_by_name
        self._outputs = {name: list(operation(name).outputs) for name in names}
        for tensor, name in stand_ins.items():
            self._outputs[tensor.node][tensor.output] = operation(name).outputs[0]

    def of(self, node: Node) -> list[Partial]:
        if node.name not in self._outputs:
            self._outputs[node.name] = self._mirrored(node, {})
        shapes = (output.shape for output in self._outputs[node.name])
        return [None if shape.rank is None else tuple(shape.as_list()) for shape in shapes]

    def refine(self, tensor: Tensor, shape: Partial) -> None:
        self._outputs[tensor.node][tensor.output].set_shape(shape)

    def refusals(self, tensor: Tensor, shape: Partial) -> set[str]:
        """The nodes that must fail if the tensor has this shape, less those after such a node."""
        graph, failed = self._graph, set[str]()
        with self._mirror.as_default():
            changed = {tensor: tf.compat.v1.placeholder(graph.dtype(tensor), shape)}
        skipped = set(graph.fed)
        for node in graph.order():
            if node.name in skipped or changed.keys().isdisjoint(node.inputs):
                continue
            try:
                outputs = self._mirrored(node, changed)
            except ValueError:
                failed.add(node.name)
                skipped |= graph.descendants([node.name])
            else:
                changed |= zip(graph.outputs(node), outputs, strict=True)
        return failed

    def _mirrored(self, node: Node, changed: Mapping[Tensor, Any]) -> list[Any]:
        is_opaque = ops.runs_functions(node.op, self._graph.functions) and not self._has_hints
        is_opaque |= node.role == JOIN or node.op.endswith("Merge")
        if is_opaque or node.op in self._graph.functions:
            with self._mirror.as_default():
                return [tf.compat.v1.placeholder(d.base_dtype) for d in self._graph.dtypes(node)]
        inputs = [changed.get(t, self._outputs[t.node][t.output]) for t in node.inputs]
        attrs = {key: value for key, value in node.proto.attr.items() if key[0] != "_"}
        name = self._mirror.unique_name("added")
        return list(create_op(self._mirror, node.op, inputs, name, attrs).outputs)


def _stand_in_for(
    graph: Graph, graph_def: Any, inputs: Mapping[Tensor, Partial]
) -> dict[Tensor, str]:
    """Has a new placeholder take the place of each input. Returns their names."""
    names = {tensor: f"input-{index}" for index, tensor in enumerate(inputs)}
    by_text = {str(tensor): name for tensor, name in names.items()}
    after = graph.descendants(tensor.node for tensor in inputs)
    for proto in (each for each in graph_def.node if each.name in after):
        proto.input[:] = [by_text.get(text, text) for text in proto.input]
        proto.attr.pop("_output_shapes", None)
        if proto.op in ops.LOOPS | ops.BRANCHES:
            unknown = [tf.TensorShape(None).as_proto()] * len(graph.dtypes(graph[proto.name]))
            proto.attr["output_shapes"].list.ClearField("shape")
            proto.attr["output_shapes"].list.shape.extend(unknown)
    for tensor, name in names.items():
        proto = graph_def.node.add(name=name, op="Placeholder")
        proto.attr["dtype"].type = graph.dtype(tensor).as_datatype_enum
        proto.attr["shape"].shape.CopyFrom(tf.TensorShape(inputs[tensor]).as_proto())
    return names
