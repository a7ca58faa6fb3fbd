"""Which variables and tables never change once the model has loaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.dataflow import Flow, Use, Value
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.load import Model, resources_made_in_functions
from finalizer.runtime.meta_graph import VARIABLE_OPS, assets_of
from finalizer.runtime.private import op_definition

_MUTABLE_TABLES = ("MutableHashTable", "MutableDenseHashTable")
_READERS = ops.READS | {"IsVariableInitialized", "DisableCopyOnRead"}
_CARRIERS = ops.COPIES | ops.TF1_CONTROL_FLOW | {"IdentityN", "RefIdentity"}


@dataclass
class Resources:
    fixed: set[str] = field(default_factory=set)
    reasons: dict[str, str] = field(default_factory=dict)  # Why each of the others may change.


def classify_resources(model: Model) -> Resources:
    graph, resources = model.graph, Resources()
    flow, hidden = Flow(graph), resources_made_in_functions(graph)
    run_by = {name: graph.ancestors(outputs) for name, outputs in model.outputs.items()}
    for node in graph.nodes.values():
        is_table = node.op in ops.STATIC_TABLES or node.op.startswith(_MUTABLE_TABLES)
        if node.op not in VARIABLE_OPS and not is_table:
            continue
        writers = _writers(flow, node)
        signature = next((name for name, nodes in run_by.items() if writers & nodes), None)
        if node.name in graph.fed:
            reason = "a caller feeds it"
        elif is_table and node.op not in ops.STATIC_TABLES:
            reason = "it is a mutable table"
        elif signature is not None:
            reason = f"the signature {signature} may write it"
        elif ops.resource_key(node) in hidden:
            reason = "a function refers to it by its shared_name, and may write it"
        elif is_table:
            reason = _why_table_may_differ(model, writers)
        elif writers:
            reason = "it is written while the model loads"
        else:
            reason = "" if node.name in model.variables else "the checkpoint does not hold it"
        if reason:
            resources.reasons[node.name] = reason
        else:
            resources.fixed.add(node.name)
    return resources


def _why_table_may_differ(model: Model, writers: set[str]) -> str:
    """A static table is the same at every load if it is filled from constants or from assets."""
    graph = model.graph
    assets = {Tensor.parse(name).node for name in assets_of(model.source.meta_graph)}
    for writer in map(graph.__getitem__, writers):
        sources = graph.ancestors(tensor.node for tensor in writer.inputs[1:])
        # TF2 passes an asset's path through a variable that the checkpoint does not hold.
        paths = {
            name
            for name in sources
            if name in assets or (graph[name].op in VARIABLE_OPS and name not in model.variables)
        }
        if writer.op.startswith("InitializeTableFromTextFile"):
            if not paths:
                return "it is read from a file outside the model"
        elif not writer.op.startswith(("LookupTableImport", "InitializeTable")) or not all(
            ops.is_pure(graph[name].op) or graph[name].op in ops.STATIC_TABLES for name in sources
        ):
            return "it is computed while the model loads"
    is_filled = writers and model.init_op and writers <= graph.ancestors([model.init_op])
    return "" if is_filled else "the model's init op does not fill it"


def _writers(flow: Flow, resource: Node) -> set[str]:
    """The top-level nodes that may write the resource, or let its handle out of sight."""
    is_reference = flow.graph.dtypes(resource)[0] != tf.resource
    writers = set()

    def onward(handle: Value) -> Iterator[Value]:
        for use in flow.direct_uses(handle):
            if is_reference and not _takes_reference(use.node, use.position):
                continue
            if (handles := _handed_to(flow, use)) is None:
                writers.add(use.stack[0][0] if use.stack else use.node.name)
            yield from handles or ()

    list(walk([Value((), resource.tensor)], onward))
    return writers


def _handed_to(flow: Flow, use: Use) -> list[Value] | None:
    """Where the handle goes from this use. Only a known read gives [], and None is a write."""
    stack, node, _ = use
    if node.op in _READERS:
        return []
    if node.op in _CARRIERS and not stack and node.name in flow.graph.anchors:
        return None
    if node.op in _CARRIERS - {"Identity", "IdentityN"}:
        outputs = flow.graph_at(stack).outputs(node)
        carried = outputs if "Switch" in node.op else outputs[:1]  # A Merge also gives an index.
        return [Value(stack, each) for each in carried] or None
    if "Dataset" in node.op:
        # Each dataset op hands on what it captures in an order of its own, so all handles count.
        arguments = (each for inner in flow.entered(stack, node) for each in flow.arguments(inner))
        return [each for each in arguments if flow.node(each).attr("dtype") == tf.resource] or None
    return flow.handed_to(use) or None


def _takes_reference(node: Node, position: int) -> bool:
    """Any other input gets the variable's value, and cannot write it."""
    definition = op_definition(node.op)
    arguments = definition.input_arg if definition else []
    if any(each.number_attr or each.type_list_attr for each in arguments):
        return any(each.is_ref for each in arguments)
    return bool(arguments) and arguments[position].is_ref
