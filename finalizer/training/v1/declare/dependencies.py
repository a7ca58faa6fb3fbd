"""What a tensor of a graph under construction depends on, and whether that is weights alone."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.runtime import effects
from finalizer.runtime.meta_graph import VARIABLE_OPS, called_functions, functions_of, nodes_called
from finalizer.runtime.private import op_definition

_TABLE_OPS = frozenset(
    f"{kind}{version}"
    for kind in (
        "HashTable",
        "MutableHashTable",
        "MutableHashTableOfTensors",
        "MutableDenseHashTable",
    )
    for version in ("", "V2")
)
_INPUT_WORDS = ("Placeholder", "Iterator", "Dequeue", "Dataset", "Reader", "Unstage")
# Stateful or handle-taking ops that change nothing. Called functions are judged by their bodies.
_PASSIVE = (
    VARIABLE_OPS
    | _TABLE_OPS
    | effects.VARIABLE_READS
    | effects.TABLE_READS
    | {"If", "While", "Case", "StatefulPartitionedCall", "DisableCopyOnRead"}
    | {"Assert", "Print", "PrintV2", "CheckNumerics", "CheckNumericsV2", "Empty"}
)


def ancestors(roots: Iterable[tf.Operation], stop_at: str = "") -> list[tf.Operation]:
    """The ops that running `roots` runs, nearest first, but none behind the op type `stop_at`."""
    return list(walk(roots, _sources, lambda op: op.type == stop_at))


def _sources(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def state_among(ops: Iterable[tf.Operation]) -> frozenset[tf.Operation]:
    """The variables and tables."""
    return frozenset(op for op in ops if op.type in VARIABLE_OPS or op.type in _TABLE_OPS)


def is_static_table(op: tf.Operation) -> bool:
    """Such a table is filled by an initializer, and not from a checkpoint."""
    return op.type.startswith("HashTable")


def variables_written_by_call(
    op: tf.Operation, among: Container[tf.Operation]
) -> list[tf.Operation]:
    """The variables in `among` that `op` hands to a function which may change them."""
    handles = {i: each.op for i, each in enumerate(op.inputs) if each.op in among}
    if not handles or not any(map(effects.writes_state, _kinds_inside(op))):
        return []
    read_only = op.node_def.attr["_read_only_resource_inputs"].list.i
    return [variable for index, variable in handles.items() if index not in read_only]


def written_variable(op: tf.Operation) -> tf.Operation | None:
    """The variable that `op` changes, if it changes one."""
    if not op.inputs or not effects.writes_state(op.type):
        return None
    source = op.inputs[0].op
    while source.type.removeprefix("Ref") in ("Identity", "Switch", "Enter"):
        source = source.inputs[0].op
    return source if source.type in VARIABLE_OPS else None


def table_initializers(state: Collection[tf.Operation]) -> list[tf.Operation]:
    """The ops that fill the tables in `state`. They may run twice."""
    tables = {op for op in state if op.type in _TABLE_OPS}
    if not tables:
        return []
    listed = next(iter(tables)).graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
    initializers = [each if isinstance(each, tf.Operation) else each.op for each in listed]
    return [op for op in initializers if tables.intersection(ancestors([op]))]


def why_not_weights_only(ops: Iterable[tf.Operation]) -> str | None:
    """Completes "it ...", or None if `ops` give the same result whenever the weights are equal."""
    ops = list(ops)
    local = {each.op for each in ops[0].graph.get_collection("local_variables")} if ops else set()
    for op in ops:
        if op in local:
            return f"reads the local variable {op.name!r}, which no checkpoint holds"
        for kind in (op.type, *_kinds_inside(op)):
            if cause := _objection(kind):
                return f"{cause} ({kind} in {op.name!r})"
    return None


def _kinds_inside(op: tf.Operation) -> list[str]:
    """The op types in every function that the op calls."""
    if op.type == "Const":  # Its NodeDef may be large, and calls nothing.
        return []
    if op_definition(op.type) and not called_functions(op.node_def):
        return []
    return [node.op for node in nodes_called([op.node_def], functions_of(op.graph.as_graph_def()))]


def _objection(kind: str) -> str | None:
    definition = op_definition(kind)
    if definition is None or kind in _PASSIVE or kind.startswith(("TensorArray", "Stack")):
        return None
    if any(word in kind for word in _INPUT_WORDS):
        return "depends on an input"
    if effects.is_random(kind) or kind.startswith("Rng"):
        return "depends on a random op"
    if kind in effects.PYTHON_OPS:
        return "calls Python, which a server cannot do"
    if kind in effects.FILE_READS:
        return "reads a file, which may change"
    if effects.writes_state(kind):
        return "changes a variable or other state"
    if definition.is_stateful and not kind.startswith("Stateless"):
        return "depends on an op with state of its own"
    return None
