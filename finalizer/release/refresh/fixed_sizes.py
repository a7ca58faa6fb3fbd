"""Finds an op that still counts on the old number of rows or ids.

Shape inference catches the ops that would fail. Those here would mostly answer wrongly instead,
and the check could not tell, since its reference has the same graph.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.ops.records import RECORDS
from finalizer.release.refresh.change import Change, SizeFixedError
from finalizer.release.refresh.id_spaces import ids
from finalizer.release.refresh.id_spaces.axes import Axis
from finalizer.release.refresh.id_spaces.members import Space
from finalizer.release.refresh.resizing import Resized
from finalizer.runtime.session import Array

_BOUNDS = frozenset(
    {"Minimum", "Maximum", "ClipByValue", "Less", "LessEqual", "Greater", "GreaterEqual"}
    | {"FloorMod", "Mod", "TruncateMod"}
)
_TAKES_A_COUNT = {"ScatterNd", "Range", *(op for op, record in RECORDS.items() if record.encodes)}
_DIVISIONS = frozenset({"RealDiv", "Div", "DivNoNan"})


def refuse_fixed_shapes(resized: Resized) -> None:
    """For the ops that take a tensor whose shape changes."""
    graph, shapes = resized.graph, resized.after
    for tensor, sizes in resized.changed.items():
        for user, _ in graph.uses(tensor):
            _refuse_in_functions(graph, user, sizes)
            if user.op == ops.MODULE:
                raise SizeFixedError(
                    user, "holds an XLA module that was compiled for the old shape"
                )
            for each in user.inputs:
                is_plain = graph.dtype(each).is_integer and each not in resized.changed
                value = ids.constant_behind(graph, each) if is_plain else None
                found = integers_in(resized.before, each) if value is None else value
                is_stale = value is not None or found == integers_in(shapes, each)
                if is_plain and is_stale and found is not None:
                    _refuse_any(user, np.asarray(found), np.isin(found, list(sizes)))
            if user.op in ops.REDUCTIONS:  # A mean, written out.
                for later, _ in graph.uses(user.tensor):
                    divisor = later.op in _DIVISIONS and ids.constant_behind(graph, later.inputs[1])
                    if isinstance(divisor, np.ndarray):
                        _refuse_any(later, divisor, np.isin(divisor, list(sizes)))


def refuse_fixed_ids(change: Change, space: Space) -> None:
    """For the ops that make, bound or test the ids of a space whose length changes."""
    if not (resized := change.resized_in(space)):
        return
    graph, held = change.catalogue.graph, _holders(change, space)
    following = {change.catalogue.buckets_after(space, member) for member in resized}
    for old, new in dict.fromkeys(resized.values()):
        _refuse_sized_inputs(graph, space, old)
        for tensor in held:
            if (buckets := ids.buckets_of(graph[tensor])) in {old - 1, old} - {1, *following}:
                verb = "sorts" if graph[tensor].op == "Bucketize" else "hashes"
                raise SizeFixedError(graph[tensor], f"{verb} into {buckets} buckets")
            for node, operand in _operands(graph, tensor, held):
                if (value := _unchanged(change, operand)) is not None:
                    # A bound anywhere in the upper half is taken to follow from the size.
                    is_bound = node.op in _BOUNDS and value.size == 1
                    low, high = (old / 2, max(old + 1, new)) if is_bound else (old - 1, old)
                    _refuse_any(node, value, (value >= max(low, 2)) & (value <= high))
            for node in (graph[tensor], *(user for user, _ in graph.uses(tensor))):
                _refuse_in_functions(graph, node, {old})
    if any(member.kind == "vocabulary" for member in resized):
        _refuse_offsets(graph, space)


def _holders(change: Change, space: Space) -> dict[Tensor, None]:
    """The tensors that hold the space's ids, or something that they are computed from."""
    graph, catalogue = change.catalogue.graph, change.catalogue
    finds = {n: catalogue.table_of(n) for n in graph.order() if n.op in ops.FINDS}
    made = [n.tensor for n, table in finds.items() if table in space.members and table.axis]
    found = [tensor for use in (*space.uses, *space.indirect) for tensor in use.trail]
    if space.indirect:  # The other operand of a cross holds another space's ids.
        own = {tensor for use in space.uses for tensor in use.trail}
        own |= set(ids.results_of(graph, [*made, *own]))
        found = [tensor for tensor in found if tensor in own]
    live = [each for each in (*found, *made, *space.rankings) if not change.before.is_fixed(each)]
    results = ids.results_of(graph, live)
    behind = (t for each in ids.results_of(graph, made) for t in ids.trail_of(graph, each))
    counts = (t for use in space.uses if use.node.op in _TAKES_A_COUNT for t in use.node.inputs)
    counted = (t for each in counts for t in ids.trail_of(graph, each))
    return dict.fromkeys([*found, *results, *space.rankings, *behind, *counted])


def _operands(
    graph: Graph, tensor: Tensor, held: Collection[Tensor]
) -> Iterator[tuple[Node, Tensor]]:
    """What may be a number that the ids in `tensor` are made with, or measured against."""
    maker = graph[tensor]
    if (
        maker.op in ids.POINTWISE - ops.COPIES - {"Cast"}
        or maker.op in _TAKES_A_COUNT | ids.CROSSES
    ):
        inputs = maker.inputs[2:] if maker.op in ops.FINDS else maker.inputs
        yield from ((maker, each) for each in inputs)
    is_number = ids.constant_behind(graph, tensor) is not None
    for user, index in graph.uses(tensor):
        if is_number:
            is_moved = any(tensor in ids.moved_into(graph, t) for t in graph.outputs(user))
            is_used = "Gather" in user.op and index == 1
            if is_used or (is_moved and user.tensor in held and user.op not in ops.COPIES):
                yield user, tensor
        elif user.op in (ids.POINTWISE - ops.FINDS) | _TAKES_A_COUNT:
            yield from ((user, each) for each in user.inputs if each != tensor)


def _unchanged(change: Change, tensor: Tensor) -> Array | None:
    """The numbers in a constant, or in a scalar that is computed or stored, if they stay."""
    graph, dtype = change.catalogue.graph, change.catalogue.graph.dtype(tensor)
    while len(sources := ids.moved_into(graph, tensor)) == 1 and not change.before.is_fixed(tensor):
        tensor = sources[0]
    if not (dtype.is_integer or dtype.is_floating) or not change.before.is_fixed(tensor):
        return None
    if ids.constant_behind(graph, tensor) is not None:
        tensor = ids.behind_casts(graph, tensor).tensor
    elif change.catalogue.shapes.full(tensor) not in ((), (1,)):
        return None
    old, new = (each.value(tensor) for each in (change.before, change.after))
    is_number = old.dtype.kind in "iu" or (old.dtype != object and old.size == 1)
    return old.astype(float) if is_number and np.array_equal(old, new) else None


def _refuse_any(node: Node, value: Array, is_stale: Array) -> None:
    if is_stale.any():
        number = f"{float(value[is_stale].max()):.15g}"
        raise SizeFixedError(node, f"takes the constant {number}, from the old size")


def _refuse_sized_inputs(graph: Graph, space: Space, count: int) -> None:
    for axis in space.places:
        if isinstance(axis, Axis) and axis.tensor.node in graph.fed:
            shape = graph[axis.tensor].attr("shape")
            if shape and axis.number < len(shape.dim) and shape.dim[axis.number].size == count:
                raise SizeFixedError(graph[axis.tensor], f"is an input with {count} values a row")


def _refuse_offsets(graph: Graph, space: Space) -> None:
    """Several vocabularies may share one table, each from an offset of its own."""
    for node in (graph[tensor] for use in space.indirect for tensor in use.trail):
        values = [ids.constant_behind(graph, each) for each in node.inputs]
        if node.op in ops.ADDS and any(each is not None and each.size > 1 for each in values):
            raise SizeFixedError(node, "adds offsets that were computed from the old sizes")


def _refuse_in_functions(graph: Graph, call: Node, sizes: Collection[int]) -> None:
    """A loop or a branch is not followed, so any such number in it counts."""
    stale = [number for size in sizes for number in (size - 1, size) if number > 1]
    for node in (each for each in graph.nodes_inside(call) if each.op == "Const"):
        dtype, proto = node.attr("dtype"), node.attr("value")
        is_number = dtype.is_integer or (dtype.is_floating and not proto.tensor_shape.dim)
        if is_number and np.isin(stale, tf.make_ndarray(proto).astype(float)).any():
            raise SizeFixedError(node, f"holds the old size, inside {call.label}")
