"""Runs small pieces of a model, with its own weights and files."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.release.refresh.id_spaces.ids import POINTWISE, feeding, moved_into
from finalizer.rewrite.load import Model, Stored
from finalizer.runtime.meta_graph import VARIABLE_OPS
from finalizer.runtime.private import create_op
from finalizer.runtime.session import Array, as_array, asset_paths, plain_config, variables_prefix


def is_table(node: Node) -> bool:
    return "HashTable" in node.op and "key_dtype" in node.proto.attr


class Evaluator:
    """`graph` is the model's, or an edited copy, and `folder` has the files that go with it.

    A variable is loaded only when a piece reads it. Failures are `tf.errors.OpError`.
    """

    def __init__(self, model: Model, graph: Graph, folder: str) -> None:
        self.graph, self._model, self._folder = graph, model, folder
        self._loaded: set[str] = set()
        self._copies: dict[str, Any] = {}
        self._entries: dict[str, tuple[Array, Array]] = {}

    def close(self) -> None:
        if "_session" in vars(self):
            self._session.close()

    @cached_property
    def _session(self) -> Any:
        model, graph = self._model, self.graph
        steps = [model.other_restores, [model.init_op] if model.init_op else []]
        steps.append(model.table_initializers)
        loading = graph.ancestors(name for step in steps for name in step)
        names = loading | graph.ancestors(filter(self._is_resource, graph.nodes))
        with tf.Graph().as_default():
            tf.graph_util.import_graph_def(graph.to_graph_def(model.versions, names), name="")
            session = vars(self)["_session"] = tf.compat.v1.Session(config=plain_config())
        paths = asset_paths(self._folder, model.source.meta_graph)
        feeds: dict[str, Any] = {k: v for k, v in paths.items() if Tensor.parse(k).node in names}
        for name in loading:
            self._load(name)
            if name in model.restored:
                feeds[f"{name}:0"] = self._stored(model.restored[name])
        for step in filter(None, steps):
            session.run(step, feeds)
        return session

    def _is_resource(self, name: str) -> bool:
        return self.graph[name].op in VARIABLE_OPS or is_table(self.graph[name])

    def _restored(self, stored: Stored) -> Any:
        with self._session.graph.as_default():
            return tf.raw_ops.RestoreV2(
                prefix=variables_prefix(self._folder),
                tensor_names=[stored.key],
                shape_and_slices=[stored.part],
                dtypes=[stored.dtype],
            )[0]

    def _stored(self, stored: Stored) -> Array:
        return as_array(self._session.run(self._restored(stored)))

    def _load(self, name: str) -> None:
        if name in self._model.variables and name not in self._loaded:
            self._loaded.add(name)
            value = self._restored(self._model.variables[name])
            op = "AssignVariableOp" if self.graph[name].op == "VarHandleOp" else "Assign"
            handle = self._session.graph.get_operation_by_name(name).outputs[0]
            self._session.run(create_op(self._session.graph, op, [handle, value], "load", {}))

    def content(self, node: Node) -> Array:
        """Of a stored variable or a constant."""
        if node.op == "Const":
            return as_array(self.graph.constant_value(node.tensor))
        return self._stored(self._model.variables[node.name])

    def entries(self, table: Node) -> tuple[Array, Array]:
        """The keys and the values of a lookup table."""
        if table.name not in self._entries:
            with self._session.graph.as_default():
                handle = self._copy(table.tensor)
                is_old = handle.dtype != tf.resource
                export = tf.raw_ops.LookupTableExport if is_old else tf.raw_ops.LookupTableExportV2
                both = export(
                    table_handle=handle,
                    Tkeys=table.attr("key_dtype"),
                    Tvalues=table.attr("value_dtype"),
                )
            keys, values = self._session.run(list(both))
            self._entries[table.name] = keys.reshape(-1), values
        return self._entries[table.name]

    @cached_property
    def _fixed(self) -> set[str]:
        graph, found = self.graph, set[str]()
        for node in graph.order():
            is_read = node.op in ops.READS or node.op.startswith("LookupTable")
            is_source = node.name in self._model.variables or is_table(node)
            may_run = (ops.is_pure(node.op) or is_read) and node.name not in graph.fed
            if is_source or (may_run and all(each.node in found for each in node.inputs)):
                found.add(node.name)
        return found

    def is_fixed(self, tensor: Tensor) -> bool:
        """Whether it is the same in every request."""
        return tensor.node in self._fixed

    def value(self, tensor: Tensor) -> Array:
        """Of a tensor that is fixed."""
        if self.graph[tensor].op == "Const" or tensor.node in self._model.variables:
            return self.content(self.graph[tensor])
        return as_array(self._session.run(self._copy(tensor)))

    def _copy(self, tensor: Tensor) -> Any:
        """Without the control inputs, which may wait for a request."""
        if tensor.node not in self._copies:
            needed = feeding(self.graph, [tensor.node]) - self._copies.keys()
            for node in (each for each in self.graph.order() if each.name in needed):
                if self._is_resource(node.name):
                    copy = self._session.graph.get_operation_by_name(node.name)
                    self._load(node.name)
                else:
                    inputs = [self._copies[t.node].outputs[t.output] for t in node.inputs]
                    copy = self._add(node, inputs)
                self._copies[node.name] = copy
        return self._copies[tensor.node].outputs[tensor.output]

    def _add(self, node: Node, inputs: list[Any]) -> Any:
        attrs = {key: value for key, value in node.proto.attr.items() if key[0] != "_"}
        op = "SelectV2" if node.op in ops.SELECTS else node.op  # The older one does not broadcast.
        return create_op(self._session.graph, op, inputs, "copy", attrs)

    def carry(self, values: Array, start: Tensor, end: Tensor) -> Array | None:
        """What each of `values` at `start` becomes at `end`. None if more than it decides that.

        Only the ops that compute are run. Those that arrange a batch are passed by.
        """
        graph, needed = self.graph, feeding(self.graph, [end.node])
        with self._session.graph.as_default():
            fed = tf.compat.v1.placeholder(graph.dtype(start), [None])
        reached = {start: fed}
        for node in graph.order():
            if node.name in needed and any(each in reached for each in node.inputs):
                for tensor in graph.outputs(node):
                    if (result := self._carried(tensor, reached)) is not None:
                        reached[tensor] = result
        return self._session.run(reached[end], {fed: values}) if end in reached else None

    def _carried(self, tensor: Tensor, reached: Mapping[Tensor, Any]) -> Any:
        node, sources = self.graph[tensor], moved_into(self.graph, tensor)
        if node.op in ops.SELECTS or (not sources and node.op in POINTWISE):
            inputs = [reached[t] if t in reached else self._uniform(t) for t in node.inputs]
            if all(each is not None for each in inputs):
                return self._add(node, inputs).outputs[0]
        return next((reached[each] for each in sources if each in reached), None)

    def _uniform(self, tensor: Tensor) -> Any:
        """A table's handle, or the one value that the tensor holds throughout."""
        graph = self.graph
        while not self.is_fixed(tensor):
            if len(sources := moved_into(graph, tensor)) != 1:
                return None
            tensor = sources[0]
        if graph.dtype(tensor) == tf.resource or any(
            user.op in ops.FINDS and index == 0 for user, index in graph.uses(tensor)
        ):
            return self._copy(tensor)
        if (value := self.value(tensor)).size != 1:
            return None
        with self._session.graph.as_default():
            return tf.constant(value.reshape(()), graph.dtype(tensor))
