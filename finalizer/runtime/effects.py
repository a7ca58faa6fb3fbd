"""What an op does besides computing its outputs.

`is_stateful` alone proves nothing: it is false for file reads and for writes to reference
variables, and true for plain reads of resource variables.
"""

from __future__ import annotations

import functools
from typing import Any

from finalizer.runtime.meta_graph import reachable_nodes, signatures_of
from finalizer.runtime.private import op_definition
from finalizer.runtime.protos import types_pb2

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
FILE_READS = frozenset({"ReadFile", "MatchingFiles", "ImmutableConst", "GenerateVocabRemapping"})
VARIABLE_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
)
TABLE_READS = frozenset(
    f"LookupTable{action}{version}"
    for action in ("Find", "Size", "Export")
    for version in ("", "V2")
)
_HARMLESS = (
    VARIABLE_READS
    | TABLE_READS
    | {"IsVariableInitialized", "DisableCopyOnRead"}
    | {f"Ref{op}" for op in ("Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration")}
)
_PER_REQUEST_RESOURCES = ("TensorArray", "Stack")
_FILE_WRITES = frozenset({"WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints"})
_RANDOM_WORDS = (
    *("Random", "TruncatedNormal", "Multinomial", "CandidateSampler", "SampleDistorted"),
    *("ShuffleDataset", "ShuffleAndRepeat", "FractionalMaxPool", "FractionalAvgPool"),
)


@functools.cache
def is_random(op: str) -> bool:
    """Whether two runs on equal inputs may differ."""
    if op in ("Timestamp", "NonDeterministicInts"):
        return True
    return not op.startswith("Stateless") and any(word in op for word in _RANDOM_WORDS)


def needs_xla(node: Any) -> bool:
    """Whether a server runs the node only with --xla_cpu_compilation_enabled."""
    return node.op.startswith("Xla") or is_compiled(node)


def is_compiled(node_or_function: Any) -> bool:
    attributes = node_or_function.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def writes_state(op: str) -> bool:
    """Whether the op itself may change something that outlives the request."""
    if op in _HARMLESS or op.startswith(_PER_REQUEST_RESOURCES):
        return False
    definition = op_definition(op)
    if definition is None:
        return False  # A call by function name: the function's own nodes decide.
    return op in _FILE_WRITES or any(
        argument.is_ref or argument.type == types_pb2.DT_RESOURCE
        for argument in definition.input_arg
    )


def writing_signatures(meta_graph: Any) -> set[str]:
    """The signatures whose requests may change the model's state."""
    return {
        name
        for name, signature in signatures_of(meta_graph).items()
        if any(writes_state(node.op) for node in reachable_nodes(meta_graph.graph_def, signature))
    }
