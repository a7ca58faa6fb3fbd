"""What finalizer may assume about an op.

Each op that it understands has a record (`records.Op`), in the file of its family. Any other is
opaque. Whether an op has state follows from its definition in TensorFlow, record or not.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops import creation, elementwise, indexing, layout, linear, reductions, state  # noqa: F401
from finalizer.graph.ops.images import TRANSPOSED_CONVOLUTIONS as TRANSPOSED_CONVOLUTIONS
from finalizer.graph.ops.linear import einsum_terms as einsum_terms
from finalizer.graph.ops.records import Kind
from finalizer.graph.ops.records import dims_of as dims_of
from finalizer.graph.ops.records import named as named
from finalizer.graph.ops.records import of as of
from finalizer.runtime import effects
from finalizer.runtime.meta_graph import CALL_OPS, called_functions
from finalizer.runtime.private import op_definition
from finalizer.runtime.protos import types_pb2

STATIC_TABLES = frozenset({"HashTable", "HashTableV2"})
READS = effects.VARIABLE_READS | effects.TABLE_READS
LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
GATES = frozenset({"Switch", "RefSwitch", "Enter", "RefEnter"})
TF1_CONTROL_FLOW = GATES | {
    *("Merge", "RefMerge", "Exit", "RefExit", "NextIteration", "RefNextIteration"),
    *("LoopCond", "ControlTrigger", "_SwitchN"),
}
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
MODULE = "XlaCallModule"
PURE_MODULE = "pure module"  # The role of such a node, where its module is known only to compute.

ADDS = frozenset({"Add", "AddV2"})
COPIES, VIEWS = named(Kind.COPY), named(Kind.VIEW)
ELEMENTWISE, COMMUTATIVE = named(Kind.ELEMENTWISE), named(Kind.COMMUTATIVE)
SELECTS, HASHES = named(Kind.SELECT), named(Kind.HASH)
MATMULS, CONVOLUTIONS = named(Kind.MATMUL), named(Kind.CONVOLUTION)
BATCH_NORMS, REDUCTIONS = named(Kind.BATCH_NORM), named(Kind.REDUCTION)
REPEATERS, SHAPE_READERS = named(Kind.REPEATER), named(Kind.SHAPE_READER)
FINDS = named(Kind.TABLE_LOOKUP)
# Their second input holds ids along one axis of their first.
ROW_GATHERS = named(Kind.GATHER | Kind.SEGMENT_GATHER)
ND_GATHERS, SLICES = named(Kind.ND_GATHER), named(Kind.SLICE)

_IMPURE_THOUGH_STATELESS = (
    effects.PYTHON_OPS
    | effects.FILE_READS
    | TF1_CONTROL_FLOW
    | PLACEHOLDERS
    | {"Abort", "Batch", "Unbatch", "UnbatchGrad", "FakeParam", "DeviceIndex", "Fact"}
)
_IMPURE_WORDS = (
    "Debug",
    "Xla",
    "TPU",
    "Dataset",
    "Collective",
    "Nccl",
    "Replica",
    "Session",
    "Inplace",
)
_COMPILED_ATTRS = ("_XlaMustCompile", "_XlaCompile")
_COMPILED_SCOPE_ATTRS = ("_xla_compile_id", "_tpu_replicate")


def is_stock(op: str) -> bool:
    return hasattr(tf.raw_ops, op)


@functools.cache
def is_pure(op: str) -> bool:
    """Whether the outputs follow from the input values alone. A custom op never counts."""
    if not is_stock(op) or op in _IMPURE_THOUGH_STATELESS or effects.is_random(op):
        return False
    definition = op_definition(op)
    arguments = [*definition.input_arg, *definition.output_arg]
    return not (
        definition.is_stateful
        or any(word in op for word in _IMPURE_WORDS)
        or any(each.is_ref or each.type == types_pb2.DT_RESOURCE for each in arguments)
        or any("func" in attr.type or attr.name == "seed" for attr in definition.attr)
    )


def functions_called(proto: Any, functions: Mapping[str, Any]) -> list[str]:
    return [proto.op] if proto.op in functions else called_functions(proto)


def is_compiled(proto: Any, functions: Mapping[str, Any]) -> bool:
    """Whether XLA compiles the node, or the function that it calls."""
    maps = [proto.attr]
    if proto.op in CALL_OPS or proto.op in functions:
        maps += [functions[name].attr for name in functions_called(proto, functions)]
    return any(
        any(name in attrs and attrs[name].b for name in _COMPILED_ATTRS)
        or any(name in attrs for name in _COMPILED_SCOPE_ATTRS)
        for attrs in maps
    )


def runs_functions(op: str, functions: Mapping[str, Any]) -> bool:
    """Whether the op does nothing but hand its inputs to the functions that it names."""
    return op in CALL_OPS or op in LOOPS or op in BRANCHES or op in functions


def only_computes(graph: Graph, node: Node) -> bool:
    """Whether the node, given inputs and resources that never change, always gives the same."""
    if node.role == PURE_MODULE:
        return True
    functions = graph.functions
    inside = graph.nodes_inside(node) if runs_functions(node.op, functions) else []
    return all(
        (is_pure(each.op) or each.op in READS or runs_functions(each.op, functions))
        and not is_compiled(each.proto, functions)
        for each in (node, *inside)
    )


def gathers_rows(graph: Graph, node: Node) -> bool:
    """Whether the node picks whole rows of its first input, by the ids in its second."""
    if node.op not in ("GatherV2", "Gather") or node.attr("batch_dims"):
        return False
    return all(graph.constant_value(axis) == 0 for axis in node.inputs[2:])


def source(graph: Graph, tensor: Tensor) -> Tensor:
    """The tensor that this one is only a copy of, or else itself."""
    while graph[tensor].op in COPIES and tensor.node not in graph.fed:
        tensor = graph[tensor].inputs[0]
    return tensor


def behind_copies(graph: Graph, node: Node) -> Node:
    return graph[source(graph, node.tensor)]


def channel_axis(node: Node) -> int:
    return 1 if node.attr("data_format").startswith("NC") else -1


def first_argument(node: Node) -> int:
    """Which input is the first argument of the node's functions: a branch has a selector first."""
    return 1 if node.op in BRANCHES else 0


def gated_nodes(order: list[Node]) -> set[str]:
    """Nodes behind TF1 control flow, where an edge also says in which frame, and if, they run."""
    gated: set[str] = set()
    for node in order:
        if node.op in TF1_CONTROL_FLOW or (gated and not gated.isdisjoint(node.sources())):
            gated.add(node.name)
    return gated


def enclosed_nodes(graph: Graph) -> set[str]:
    """The nodes inside a TF1 loop or conditional. Unlike gated nodes, none that comes after it."""
    depths: dict[str, int] = {}
    for node in graph.order():
        depth = max((depths.get(name, 0) for name in node.sources()), default=0) if depths else 0
        op = node.op.removeprefix("Ref")
        if op in ("Enter", "Switch", "_SwitchN"):
            depth += 1
        elif op == "Exit":
            depth -= 2  # It leaves both the loop's Switch and its Enter.
        elif op == "Merge" and not any(graph[t].op.endswith("NextIteration") for t in node.inputs):
            depth -= 1
        if depth > 0:
            depths[node.name] = depth
    return set(depths)


def resource_key(node: Node) -> tuple[str, str, str]:
    """Nodes with equal keys make handles to one resource."""
    return node.op, node.attr("container") or "", node.attr("shared_name") or node.label
