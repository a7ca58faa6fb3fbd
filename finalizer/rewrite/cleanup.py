"""Removes copies, needless control edges and repeated work. Changes no value."""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.rewrite.control_flow.regions import ENTRY
from finalizer.rewrite.tags import AWAITED


def drop_copies_and_idle_edges(graph: Graph, fixed: set[str]) -> None:
    """Fixed nodes, NoOps and copies hand their control inputs on to their users.

    An edge then stays only if it waits for a live node that the user does not wait for anyway.
    So an assertion or a write still runs first, and the fixed nodes wait for nothing.
    """
    order = graph.order()
    gated, waits, awaited = ops.gated_nodes(order), _Waits(), set[str]()
    for node in reversed(order):
        awaited.update(node.controls)
        if node.name in awaited and node.op in ops.COPIES:
            awaited.add(node.inputs[0].node)
        if node.name in awaited:
            node.tags |= {AWAITED}
    # Grappler breaks `a + b` in a branch if it finds out late that both are one tensor. A copy
    # on the way in keeps them as distinct as they were.
    branches = (n for n in order if n.op in ops.BRANCHES or n.op == "Switch" or n.role == ENTRY)
    kept = gated | ({tensor.node for node in branches for tensor in node.inputs} - fixed)
    # A function from a TF1 graph asserts on the way to a result, and only if that is read.
    copies = (graph[name] for name in awaited - fixed if graph[name].op in ops.COPIES)
    kept |= {n.name for n in copies if ops.runs_functions(graph[n.inputs[0]].op, graph.functions)}
    bypassed: dict[Tensor, Tensor] = {}
    for node in order:
        if node.op in ("Merge", "RefMerge") and not node.controls:
            continue
        needed = waits.needed_by(node, bypassed)
        graph.connect(node, [bypassed.get(tensor, tensor) for tensor in node.inputs])
        is_copy = node.name not in kept and _is_plain_copy(graph, node, fixed)
        is_free = node.name not in graph.anchors and node.name not in gated
        if is_copy:
            bypassed[node.tensor] = node.inputs[0]
        if is_copy or node.name in fixed or (is_free and node.op == "NoOp"):
            waits.handed_on[node.name] = needed
            graph.connect(node, controls=[])
            continue
        implied = 0
        if node.name not in gated:
            for tensor in node.inputs:
                implied |= waits.implied.get(tensor.node, 0)
        names = waits.names(needed & ~implied)
        graph.connect(node, controls=[n for n in names if not _is_argument(graph, graph[n])])
        if node.name not in gated and node.name not in graph.fed:  # Feeding skips what it needs.
            itself = waits.bit(node.name) if node.name in awaited else 0
            waits.implied[node.name] = needed | implied | itself
    graph.replace_uses(bypassed)
    graph.prune()


class _Waits:
    """Sets of nodes to wait for, as bit masks."""

    def __init__(self) -> None:
        self.handed_on: dict[str, int] = {}
        self.implied: dict[str, int] = {}
        self._positions: dict[str, int] = {}
        self._names: list[str] = []

    def bit(self, name: str) -> int:
        if name not in self._positions:
            self._positions[name] = len(self._names)
            self._names.append(name)
        return 1 << self._positions[name]

    def names(self, mask: int) -> list[str]:
        names = []
        while mask:
            position = mask.bit_length() - 1
            names.append(self._names[position])
            mask ^= 1 << position
        return names

    def needed_by(self, node: Node, bypassed: dict[Tensor, Tensor]) -> int:
        needed = 0
        for name in node.sources():
            needed |= self.handed_on.get(name, 0)
        for name in node.controls:
            source = bypassed.get(Tensor(name), Tensor(name)).node
            if source not in self.handed_on:
                needed |= self.bit(source)
        return needed


def _is_argument(graph: Graph, node: Node) -> bool:
    """There from the start, so there is nothing to wait for."""
    return node.op == "Placeholder" and node.name in graph.anchors


def _is_plain_copy(graph: Graph, node: Node, fixed: set[str]) -> bool:
    if node.op not in ops.COPIES or node.name in graph.anchors:
        return False
    tensor = node.inputs[0]
    if tensor.node in fixed:
        return True
    is_computed_or_fed = tensor.node in graph.fed and graph[tensor].op != "Placeholder"
    return not graph.is_reference(tensor) and not is_computed_or_fed


def read_gathered_variables(graph: Graph, fixed: set[str]) -> bool:
    """ResourceGather(handle, ids) = Gather(read(handle), ids), for a variable that is fixed.

    The passes then see values only. It is faster too: once an op has gathered through a handle,
    TensorFlow copies the whole variable on each plain read. Returns whether there was one.
    """
    count = len(graph.nodes)
    for handle in [node for node in graph.nodes.values() if node.op == "VarHandleOp"]:
        users = graph.users(handle.name)
        gathers = [user for user in users if user.op.startswith("ResourceGather")]
        if not gathers or handle.name not in fixed:
            continue
        if any(user.op not in ops.READS or user.attr("batch_dims") for user in users):
            continue
        dtype = handle.attr("dtype")
        read = graph.add("ReadVariableOp", [handle.tensor], f"{handle.name}/read", dtype=dtype)
        for gather in gathers:
            inputs = [read.tensor, gather.inputs[1]]
            types = {"Tparams": dtype, "Tindices": gather.attr("Tindices")}
            if gather.op == "ResourceGatherNd":
                graph.replace(gather, "GatherNd", inputs, **types)
            else:
                axis = graph.constant(0, tf.int32, f"{gather.name}/axis")
                graph.replace(gather, "GatherV2", [*inputs, axis], Taxis=tf.int32, **types)
    return len(graph.nodes) > count


def merge_repeats(graph: Graph, mergeable: set[str]) -> list[tuple[Node, Node]]:
    """Keeps one of each set of nodes with the same op and inputs. Returns (kept, gone) pairs."""
    first: dict[object, Node] = {}
    merged = []
    for node in graph.order():
        if node.name not in mergeable:
            continue
        kept = first.setdefault((node.settings(), node.role, node.proto.device, node.inputs), node)
        if kept is not node:
            outputs = dict(zip(graph.outputs(node), graph.outputs(kept), strict=True))
            graph.replace_uses(outputs, {node.name: kept.name})
            graph.remove([node])
            kept.tags |= node.tags
            merged.append((kept, node))
    return merged


def gather_through_handles(graph: Graph, changing: Collection[str]) -> None:
    """Undoes `read_gathered_variables` where nothing else reads the variable: one op, not three."""
    for handle in [node for node in graph.nodes.values() if node.op == "VarHandleOp"]:
        reads = graph.users(handle.name)
        gathers = [user for read in reads for user in graph.users(read.name)]
        if handle.name in changing or any(r.op != "ReadVariableOp" or r.controls for r in reads):
            continue
        if graph.anchors.intersection(each.name for each in (handle, *reads)):
            continue
        if all(_can_use_handle(graph, gather, reads) for gather in gathers):
            for gather in gathers:
                types = {"dtype": gather.attr("Tparams"), "Tindices": gather.attr("Tindices")}
                graph.replace(gather, "ResourceGather", [handle.tensor, gather.inputs[1]], **types)
    graph.prune()


def _can_use_handle(graph: Graph, node: Node, reads: list[Node]) -> bool:
    return (
        node.op == "GatherV2"
        and not any(graph[name] in reads for name in node.sources()[1:])
        and ops.gathers_rows(graph, node)
        and node.attr("Tindices") in (tf.int32, tf.int64)
    )
