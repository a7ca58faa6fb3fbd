"""Follows ids through a graph: where they come from, and where they go."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.runtime.session import Array

FINDS = frozenset({"LookupTableFind", "LookupTableFindV2"})
SELECTS = frozenset({"Select", "SelectV2"})
CLIPS = frozenset({"Minimum", "Maximum", "ClipByValue"})
HASHES = frozenset({"StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong"})
CROSSES = frozenset({"SparseCross", "SparseCrossHashed"})
POINTWISE = ops.ELEMENTWISE | SELECTS | CLIPS | FINDS | HASHES
POINTWISE |= {"Equal", "NotEqual", "Mod", "TruncateMod", "Div", "TruncateDiv", "Rint", "AddN"}
POINTWISE |= {"AsString", "StringToNumber", "Bucketize", "ZerosLike", "OnesLike", "BitwiseAnd"}
# They may cut one feature out of several.
_CUTS = frozenset({"StridedSlice", "Slice", "Unpack", "Split", "SplitV"})
_MOVERS = ops.VIEWS | _CUTS | ops.GATES | {"Exit", "NextIteration", "ReadVariableOp"}
_MOVERS |= {"Tile", "Transpose", "BroadcastTo", "Pad", "PadV2", "EnsureShape", "ReverseV2"}
_MOVERS |= {"Gather", "GatherV2", "GatherNd", "ResourceGather", "DynamicPartition"}
# By op and output, the inputs whose values it hands on, where that is not the first alone.
_MOVED_INPUTS = {
    ("ConcatV2", 0): slice(-1),
    ("Pack", 0): slice(None),
    ("Merge", 0): slice(None),
    ("Fill", 0): slice(1, 2),
    ("Unique", 0): slice(1),
    ("UniqueWithCounts", 0): slice(1),
    ("SparseToDense", 0): slice(2, 4),
    ("SparseReorder", 1): slice(1, 2),
    ("SparseSlice", 1): slice(1, 2),
    ("SparseFillEmptyRows", 1): slice(1, None, 2),
    ("RaggedTensorToTensor", 0): slice(1, 3),
    ("RaggedTensorToSparse", 1): slice(-1, None),
}
_KEEPS_IDS = SELECTS | CLIPS | FINDS | {"Cast", "Round", "Rint", "Floor", "Ceil", "Abs", "Relu"}
_KEEPS_IDS |= {"AsString", "StringToNumber"}


class Step(NamedTuple):
    """An id here, plus `shift`, is the id at the end of a trail. None if it is not that simple.

    `cuts` says which part of the tensor that goes for.
    """

    shift: int | None
    cuts: tuple[Hashable, ...] = ()


def is_opaque(graph: Graph, node: Node) -> bool:
    """Whether the graph does not show what the node does: a loop, a branch, JAX, a custom op."""
    is_call = ops.runs_functions(node.op, graph.functions)
    return is_call or node.op == ops.MODULE or not ops.is_stock(node.op)


def moved_into(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The inputs whose values the tensor holds, in other places."""
    node = graph[tensor]
    if node.name in graph.fed:
        return []
    if node.op == "IdentityN":
        return [node.inputs[tensor.output]]
    if node.op == "Split":
        return [node.inputs[1]]
    first = slice(int(node.op in _MOVERS))
    return list(node.inputs[_MOVED_INPUTS.get((node.op, tensor.output), first)])


def made_of(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The inputs whose values are moved or computed into the tensor's, one by one."""
    node = graph[tensor]
    if node.op in FINDS:
        return [node.inputs[2]]
    if node.op in HASHES | {"Bucketize", "ZerosLike", "OnesLike"}:
        return []
    if node.op in POINTWISE - ops.COPIES or (node.op in CROSSES and tensor.output == 1):
        return [each for each in node.inputs if not graph.dtype(each).is_bool]
    return moved_into(graph, tensor)


def trail_of(graph: Graph, ids: Tensor) -> dict[Tensor, Step]:
    """`ids`, and all that they are made of. Of two ways to a tensor, the plainer one counts."""
    found: dict[Tensor, Step] = {}
    pending = deque([(ids, Step(0))])
    while pending:
        tensor, step = pending.popleft()
        if tensor in found:
            continue
        found[tensor], node = step, graph[tensor]
        cuts = (*step.cuts, _cut(graph, tensor)) if _is_cut(graph, node) else step.cuts
        for source in made_of(graph, tensor):
            added = _added(graph, tensor, source)
            shift = None if step.shift is None or added is None else step.shift + added
            (pending.appendleft if added == 0 else pending.append)((source, Step(shift, cuts)))
    return found


def _is_cut(graph: Graph, node: Node) -> bool:
    """`ids[:, None]` is none."""
    if node.op != "StridedSlice" or (steps := constant_behind(graph, node.inputs[3])) is None:
        return node.op in _CUTS
    begin, end, *others = (node.attr(f"{m}_mask") for m in ("begin", "end", "new_axis", "ellipsis"))
    return ((begin & end) | others[0] | others[1]) != (1 << steps.size) - 1


def _cut(graph: Graph, tensor: Tensor) -> Hashable:
    """Equal for two ops that cut out the same part."""
    node = graph[tensor]
    return node.op, tensor.output, tuple(str(constant_behind(graph, t)) for t in node.inputs)


def _added(graph: Graph, result: Tensor, source: Tensor) -> int | None:
    node = graph[result]
    if node.op in _KEEPS_IDS or moved_into(graph, result):
        return 0
    is_first = source == node.inputs[0]
    if node.op in ops.ADDS or (node.op == "Sub" and is_first):
        other = constant_behind(graph, node.inputs[int(is_first)])
        if other is not None and other.size == 1 and other.dtype.kind in "iuf":
            amount = float(other.item()) * (-1 if node.op == "Sub" else 1)
            return int(amount) if amount.is_integer() else None
    return None


def results_of(graph: Graph, ids: Iterable[Tensor]) -> list[Tensor]:
    """`ids`, and the ids that are made of them, short of where features are cut or joined."""
    found = list(ids)
    seen = set(found)
    for tensor in found:  # Grows while it is read.
        for user, _ in graph.uses(tensor):
            is_regrouped = _is_cut(graph, user) or user.op in ("ConcatV2", "Pack")
            for result in () if is_regrouped else graph.outputs(user):
                is_id = graph.dtype(result).is_integer or _added(graph, result, tensor) is not None
                if is_id and result not in seen and tensor in made_of(graph, result):
                    seen.add(result)
                    found.append(result)
    return found


def buckets_of(node: Node) -> int | None:
    """How many different ids the op gives, if it hashes or sorts into buckets."""
    if node.op == "Bucketize":
        return len(node.attr("boundaries")) + 1
    return (node.attr("num_buckets") or None) if node.op in HASHES | CROSSES else None


def finds_behind(graph: Graph, tensor: Tensor) -> list[Node]:
    """The look-ups whose results reach the tensor as integers, through whichever ops."""
    found, seen = [graph[tensor]], {tensor.node}
    for node in found:  # Grows while it is read.
        is_end = node.op in FINDS | ops.SHAPE_READERS or node.name in graph.fed
        for each in () if is_end else node.inputs:
            if graph.dtype(each).is_integer and each.node not in seen:
                seen.add(each.node)
                found.append(graph[each])
    return [node for node in found if node.op in FINDS]


def constant_behind(graph: Graph, tensor: Tensor) -> Array | None:
    return graph.constant_value(behind_casts(graph, tensor).tensor)


def behind_casts(graph: Graph, tensor: Tensor) -> Node:
    node = graph[tensor]
    while node.op in ops.COPIES | ops.GATES | {"Cast"} and node.name not in graph.fed:
        node = graph[node.inputs[0]]
    return node


def fed_by(graph: Graph, roots: Iterable[str]) -> set[str]:
    """`roots`, and the nodes that take their values, at any distance. To wait is not to take."""
    found = set(roots)
    for node in graph.order():
        if any(each.node in found for each in node.inputs):
            found.add(node.name)
    return found


def feeding(graph: Graph, roots: Iterable[str]) -> set[str]:
    """`roots`, and the nodes whose values they take."""
    found = set(roots)
    for node in reversed(graph.order()):
        if node.name in found:
            found.update(each.node for each in node.inputs)
    return found
