"""Computes the declared tensors from a checkpoint on disk, in a session of their own.

The training session will not do: other workers go on writing its variables.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.walk import walk
from finalizer.runtime.meta_graph import all_nodes
from finalizer.runtime.session import plain_config
from finalizer.storage.checkpoint_state import CachedKeys
from finalizer.training.v1.declare.declared import Declaration, declarations_of
from finalizer.training.v1.declare.dependencies import ancestors, is_static_table, state_among
from finalizer.training.v1.variables import slice_spec


@dataclass(frozen=True)
class _Restore:
    """One step of a saver's restore op: what it fills, and from which outputs of RestoreV2."""

    op: tf.Operation
    fills: frozenset[tf.Operation]
    sources: list[tf.Tensor]


class SnapshotComputation:
    """Reads the model's saver to learn each variable's key, whatever its scheme of names."""

    def __init__(self, graph: tf.Graph, saver: tf.compat.v1.train.Saver) -> None:
        self._graph = graph
        self._declarations = declarations_of(graph)
        self._restores = _restores_of(graph.get_operation_by_name(saver.saver_def.restore_op_name))
        self._keys = {
            variable: _key_and_slice(restore.sources[0])[0]
            for restore in self._restores
            for variable in restore.fills
            if len(restore.sources) == 1
        }
        with graph.as_default():
            self._declarations.validate(set(self._keys.values()))
        known = {op for each in self._restores for op in each.fills}.union(
            self._declarations.targets
        )
        for each in self._declarations.entries:
            if missing := [op.name for op in each.reads - known if not is_static_table(op)]:
                raise InputError(
                    f"{each.name!r} is computed from {', '.join(sorted(missing))}, which the "
                    "model's saver leaves out of checkpoints. Add that to the saver's var_list."
                )

    @property
    def cached_keys(self) -> CachedKeys:
        owned = {self._key(each) for each in self._declarations.stored if each.owned_by_model}
        return CachedKeys(self._declarations.keys().precompute, tuple(sorted(owned)))

    def key_of(self, variable: tf.Variable) -> str | None:
        return self._keys.get(getattr(variable, "values", [variable])[0].op)

    def _key(self, declaration: Declaration) -> str:
        saved_as = None if declaration.variable is None else self.key_of(declaration.variable)
        return saved_as or declaration.name

    def write(self, snapshot: str, prefix: str) -> None:
        """Writes a checkpoint at `prefix` of the declared tensors alone, and their list."""
        steps, stored = self._declarations.refresh_steps(), self._declarations.stored
        needed = self._declarations.reads.difference(self._declarations.targets)
        restores = [each for each in self._restores if each.fills & needed]
        sources = {tensor for each in restores for tensor in each.sources}
        roots = [*steps, *(each.op for each in restores), *(each.value.op for each in stored)]
        graph_def = self._local_graph_def(ancestors(roots))

        with tf.Graph().as_default() as graph:
            # A saver reads all its tensors in one op. Optimizer slots need not be in memory twice.
            reads = {tensor.name: _read(snapshot, tensor) for tensor in sources}
            tf.graph_util.import_graph_def(graph_def, reads, name="model")
            list_key, _, listed = self.cached_keys.as_tensor()
            results = [_result(graph, each) for each in stored]
            save = tf.raw_ops.SaveV2(
                prefix=prefix,
                tensor_names=[list_key, *map(self._key, stored)],
                shape_and_slices=["", *(slice_spec(each.variable) for each in stored)],
                tensors=[tf.constant(listed), *results],
            )
            with tf.compat.v1.Session(config=plain_config()) as session:
                session.run([f"model/{each.op.name}" for each in restores])
                for step in steps:
                    session.run(f"model/{step.name}")
                session.run(save)

    def _local_graph_def(self, ops: Collection[tf.Operation]) -> Any:
        """`ops`, free of the cluster's devices."""
        graph_def = self._graph.as_graph_def()
        names = {op.name for op in ops}
        local = tf.compat.v1.GraphDef(versions=graph_def.versions, library=graph_def.library)
        local.node.extend(node for node in graph_def.node if node.name in names)
        for node in all_nodes(local):
            node.device = ""
            node.attr.pop("_class", None)
        return local


def _result(graph: tf.Graph, declaration: Declaration) -> tf.Tensor:
    """In the imported graph, the declared value: read from its variable if it has one."""
    if declaration.variable is None:
        return graph.get_tensor_by_name(f"model/{declaration.value.name}")
    variable = graph.get_tensor_by_name(f"model/{declaration.variable.op.name}:0")
    if variable.dtype != tf.resource:
        return variable
    return tf.raw_ops.ReadVariableOp(resource=variable, dtype=declaration.value.dtype.base_dtype)


def _restores_of(restore_all: tf.Operation) -> list[_Restore]:
    restores = []
    grouped = walk([restore_all], lambda op: op.control_inputs if op.type == "NoOp" else ())
    for step in (op for op in grouped if op.type != "NoOp"):
        ops = ancestors([step], stop_at="RestoreV2")
        sources = [t for op in ops for t in op.inputs if t.op.type == "RestoreV2"]
        restores.append(_Restore(step, state_among(ops), sources))
    return restores


def _key_and_slice(source: tf.Tensor) -> tuple[str, str]:
    keys, slices = (tf.get_static_value(each) for each in source.op.inputs[1:])
    return keys[source.value_index].decode(), slices[source.value_index].decode()


def _read(snapshot: str, source: tf.Tensor) -> tf.Tensor:
    key, part = _key_and_slice(source)
    return tf.raw_ops.RestoreV2(
        prefix=snapshot, tensor_names=[key], shape_and_slices=[part], dtypes=[source.dtype]
    )[0]
