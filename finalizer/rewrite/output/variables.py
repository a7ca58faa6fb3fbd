"""Puts the cached values into the graph, and writes the checkpoint that it now needs."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from finalizer.base.progress import track
from finalizer.graph import ops
from finalizer.graph.ir import Tensor
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES
from finalizer.rewrite.load import Stored
from finalizer.rewrite.output.constants import large_constants, suits_a_constant
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.meta_graph import VARIABLE_OPS
from finalizer.runtime.session import Array
from finalizer.storage.checkpoints import CheckpointReader, write_checkpoint


class Weights:
    """After `write`, `stored` says where the new checkpoint holds what each node is restored to."""

    def __init__(self, workspace: Workspace, source: CheckpointReader | None) -> None:
        self._workspace, self._graph, self._source = workspace, workspace.graph, source
        variables = (node for node in self._graph.nodes.values() if node.op in VARIABLE_OPS)
        self._taken = {ops.resource_key(node)[2] for node in variables}
        self._taken.update(source.dtypes if source else ())
        self._large = large_constants(workspace)
        self._computed: dict[str, Array] = {}
        self.stored: dict[str, Stored] = {}

    def write(self, prefix: str, values: dict[Tensor, Array]) -> None:
        """Takes the arrays out of `values`, so that each is freed once it is on disk."""
        model, graph = self._workspace.model, self._graph
        held = {tensor: self._hold(tensor, values.pop(tensor)) for tensor in list(values)}
        graph.replace_uses(held)
        graph.prune()
        declared = self._workspace.options.declared
        kept = {name for name, each in model.variables.items() if each.key in declared}
        graph.anchors |= kept & graph.nodes.keys()
        self._turn_variables_into_constants()
        old = model.variables | model.restored
        self.stored |= {name: old[name] for name in graph.nodes if name in old}
        tensors = self._tensors()
        if first := next(tensors, None):
            tensors = itertools.chain([first], tensors)
            del first
            write_checkpoint(prefix, tensors)

    def _hold(self, tensor: Tensor, value: Array) -> Tensor:
        graph = self._graph
        dtype, wanted = graph.dtype(tensor), f"cached/{graph[tensor].label}"
        is_allowed = value.nbytes <= SMALL_BYTES or tensor in self._large
        if is_allowed and suits_a_constant(self._workspace, [tensor], value):
            return graph.constant(value, dtype, wanted)
        while (name := graph.fresh_name(wanted)) in self._taken:
            pass  # A model that was finalized before has such names already.
        attrs = {"dtype": dtype, "shape": value.shape, "shared_name": name}
        handle = graph.add("VarHandleOp", [], f"{name}/handle", **attrs)
        self._computed[handle.name] = value
        self.stored[handle.name] = Stored(name, "", dtype, value.shape)
        return graph.add("ReadVariableOp", [handle.tensor], f"{name}/read", dtype=dtype).tensor

    def _is_interchangeable(self, name: str) -> bool:
        """Whether anything with the same value can stand in for this variable."""
        is_fixed = name in self._computed or name in self._workspace.fixed
        return is_fixed and name not in self._graph.anchors

    def _turn_variables_into_constants(self) -> None:
        """Each read of a variable is one more op per request, which a bias is not worth."""
        graph = self._graph
        for name, stored in self._workspace.model.variables.items():
            if name not in graph.nodes or not self._is_interchangeable(name):
                continue
            reads = graph.users(name)
            if stored.bytes > SMALL_BYTES and self._large.isdisjoint(r.tensor for r in reads):
                continue
            if stored.dtype == tf.variant or stored.dtype.is_quantized:
                continue
            if any(read.op != "ReadVariableOp" for read in reads):
                continue
            value = self._read(stored)
            if suits_a_constant(self._workspace, [read.tensor for read in reads], value):
                proto = tf.make_tensor_proto(value, stored.dtype)
                for read in reads:
                    graph.replace(read, "Const", [], dtype=stored.dtype, value=proto)
        graph.prune()

    def _read(self, stored: Stored, *, whole: bool = False) -> Array:
        assert self._source is not None
        return self._source.read(stored.key, "" if whole else stored.part)

    def _tensors(self) -> Iterator[tuple[str, tf.DType, Array]]:
        graph, taken = self._graph, {stored.key for stored in self.stored.values()}
        kinds = Counter((stored.dtype, stored.shape) for stored in self.stored.values())
        first_with: dict[object, str] = {}
        duplicates, written = {}, set()
        for name, stored in track(list(self.stored.items()), "Writing variables"):
            if stored.key in written:
                continue  # Another part of a partitioned variable.
            computed = self._computed.get(name)
            value = self._read(stored, whole=True) if computed is None else computed
            kind = (stored.dtype, stored.shape)
            may_repeat = kinds[kind] > 1 and not stored.part and stored.dtype != tf.string
            if may_repeat and self._is_interchangeable(name):
                digest = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
                twin = first_with.setdefault((graph[name].op, kind, digest.digest()), name)
                if twin != name and self._is_only_read(name) and self._is_only_read(twin):
                    duplicates[Tensor(name)] = Tensor(twin)
                    del self.stored[name]
                    continue
            written.add(stored.key)
            self._computed.pop(name, None)
            yield stored.key, stored.dtype, value
            del value, computed
        graph.replace_uses(duplicates)
        graph.prune()
        if self._source is not None:
            for key in sorted(set(self._workspace.options.declared) - taken):
                if key in self._source.dtypes:  # No signature reads it, but the user asked for it.
                    yield key, self._source.dtypes[key], self._source.read(key)

    def _is_only_read(self, name: str) -> bool:
        """A gather through a shared handle would make each plain read copy the variable."""
        is_handle, users = self._graph[name].op == "VarHandleOp", self._graph.users(name)
        return not is_handle or all(user.op == "ReadVariableOp" for user in users)
