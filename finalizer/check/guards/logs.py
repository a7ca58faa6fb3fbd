"""A copy of a model that logs which side each guard takes, and can force tests false.

A guard may be in a function, where nothing can be fetched or fed, so each writes to a hash table.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from finalizer.graph import attributes
from finalizer.inputs.guard_requests import LoweredGuard
from finalizer.runtime.meta_graph import nodes_of
from finalizer.runtime.private import op_definition
from finalizer.runtime.session import SessionModel
from finalizer.storage.saved_model import SavedModel

Side = tuple[LoweredGuard, int]
Log = dict[Side, set[str]]  # With the shapes of its results: in a loop, there may be several.
_LOG = "finalizer_guard_log"


def with_log(
    model: SavedModel,
    guards: Sequence[LoweredGuard],
    forced: Collection[LoweredGuard],
    *,
    shares: bool = False,
) -> SavedModel:
    """With `shares`, the log has each guard's needed share in place of its result's shape."""
    meta_graph = copy.deepcopy(model.meta_graph)
    numbers = {guard.merge: number for number, guard in enumerate(guards)}
    switches = {name for guard in forced for name in guard.switches}
    top = _Scope(meta_graph.graph_def.node, is_function=False)
    functions = meta_graph.graph_def.library.function
    for scope in (top, *(_Scope(nodes_of(each), is_function=True) for each in functions)):
        for node in list(scope.nodes):
            if node.op == "Merge" and node.name in numbers:
                number = numbers[node.name]
                scope.log_side(node, number, guards[number].needed_share if shares else "")
            elif node.op == "Switch" and node.name in switches:
                # Grappler would fold a constant, and then fuse ops that a real guard keeps apart.
                node.input[1] = scope.add("NotEqual", [node.input[1]] * 2, T=tf.bool)[0]
    info = meta_graph.signature_def[_LOG].outputs[_LOG]
    info.name, info.dtype = top.add_reader(), tf.string.as_datatype_enum
    return dataclasses.replace(model, meta_graph=meta_graph)


def read_log(session: SessionModel, guards: Sequence[LoweredGuard]) -> Log:
    """The sides that ran since the log was last read."""
    log: Log = defaultdict(set)
    for line in session.run(_LOG, {})[_LOG]:
        number, side, shape = line.decode().split(maxsplit=2)
        log[guards[int(number)], int(side)].add(shape)
    return dict(log)


@dataclasses.dataclass
class _Scope:
    """The nodes of the graph or of one function, which spell a tensor's name differently."""

    nodes: Any
    is_function: bool

    def add(self, op: str, inputs: Sequence[str], **attrs: Any) -> list[str]:
        """Returns the node's outputs, and last the control input that waits for it."""
        node = attributes.build(op, attrs)
        node.name, node.input[:] = f"{_LOG}/{len(self.nodes)}", inputs
        self.nodes.append(node)
        return self._outputs(node)

    def _outputs(self, node: Any) -> list[str]:
        outputs = enumerate(op_definition(node.op).output_arg)
        ports = [f"{each.name}:0" if self.is_function else index for index, each in outputs]
        return [*(f"{node.name}:{port}" for port in ports), f"^{node.name}"]

    def log_side(self, merge: Any, number: int, share: str) -> None:
        """The Merge becomes an Identity, which waits for the log."""
        dtype = tf.as_dtype(merge.attr["T"].type)
        result, side, _ = self.add("Merge", merge.input, T=dtype, N=2)
        if share:
            noted = next(self._outputs(node)[0] for node in self.nodes if node.name == share)
        else:
            noted = self.add("Shape", [result], T=dtype)[0]
        form = {"template": f"{number} %s %s", "summarize": -1}
        types = [tf.int32, tf.float32 if share else tf.int32]
        line = self.add("StringFormat", [side, noted], T=types, **form)[0]
        entry = [self._table(), line, side]
        logged = self.add("LookupTableInsertV2", entry, Tin=tf.string, Tout=tf.int32)
        merge.op, merge.input[:] = "Identity", [result, *logged]
        del merge.attr["N"]

    def add_reader(self) -> str:
        """A tensor that gives the log's lines, and empties it."""
        table = self._table()
        lines = self.add("LookupTableExportV2", [table], Tkeys=tf.string, Tvalues=tf.int32)[0]
        emptied = self.add("LookupTableRemoveV2", [table, lines], Tin=tf.string)
        return self.add("Identity", [lines, *emptied], T=tf.string)[0]

    def _table(self) -> str:
        types = {"key_dtype": tf.string, "value_dtype": tf.int32}
        return self.add("MutableHashTableV2", [], shared_name=_LOG, **types)[0]
