"""The places where a request decides which weights are read: table lookups and branches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from finalizer.graph import ops
from finalizer.graph.dataflow import Dataflow, Use, Value
from finalizer.graph.ir import Node
from finalizer.graph.ops.known import indices_of
from finalizer.inputs.synthetic.hints import HintFinder, indexed_axis
from finalizer.runtime.session import Array


@dataclass(eq=False)
class Choice:
    """Picks among the rows of a table, or the sides of a branch. `seen` marks those picked."""

    deciders: tuple[Value, ...]  # The tensors that say which. Several are stacked into one.
    picked_by: Callable[[Array], Array]
    count: int | None  # None where the graph does not tell.
    axis: int = 0
    seen: Array = field(init=False)

    def __post_init__(self) -> None:
        self.seen = np.zeros(self.count or 0, bool)

    @property
    def is_complete(self) -> bool:
        return bool(self.count and self.seen.all())

    def unseen_in(self, observed: Sequence[Array]) -> Array:
        """What these values of the deciders pick for the first time."""
        picks = [np.ravel(self.picked_by(each)).astype(np.int64) for each in observed]
        picked = np.concatenate([np.zeros(0, np.int64), *picks])
        picked = picked[(picked >= 0) & (picked < len(self.seen))]
        return picked[~self.seen[picked]]


def lookup_at(finder: HintFinder, use: Use) -> tuple[int, Choice] | None:
    """If the node reads some rows of one of its inputs: which input, and the choice of rows."""
    flow, node = finder.flow, use.node
    if node.op in ops.ROW_GATHERS:
        axis, rows = indexed_axis(flow, use)
        return 0, Choice((use.input(1),), np.asarray, rows, axis)
    if node.op in ops.ND_GATHERS:
        depth = flow.dimension(use.input(1), -1) or 1
        sizes = [flow.dimension(use.input(0), axis) or 0 for axis in range(depth)]
        return 0, Choice(
            (use.input(1),), functools.partial(_cells, sizes), math.prod(sizes) or None
        )
    if node.op in ops.SLICES:
        shape = flow.shape(use.input(0))
        axis = next((axis for axis, size in enumerate(shape) if size != 1), 0)
        rows = shape[axis] if shape and min(shape) > 0 else None
        bounds = tuple(map(use.input, range(1, len(node.inputs))))
        return 0, Choice(bounds, functools.partial(_sliced, node, shape, axis), rows, axis)
    if node.op in ops.FINDS and (vocabulary := finder.vocabularies.of(use)):
        positions = {key: position for position, key in enumerate(vocabulary.keys.tolist())}
        picked_by = functools.partial(_positions_of, positions)
        return 0, Choice((use.input(1),), picked_by, len(vocabulary.keys))
    if "MatMul" in node.op and (ids := _one_hot_ids(flow, use)):
        return 1, Choice((ids,), np.asarray, flow.dimension(use.input(1), 0))
    return None


def _cells(sizes: list[int], indices: Array) -> Array:
    if indices.shape[-1] != len(sizes) or not all(sizes):
        return np.zeros(0)
    return indices.reshape(-1, len(sizes)) @ np.cumprod([1, *sizes[:0:-1]])[::-1]


def _sliced(node: Node, shape: list[int], axis: int, bounds: Array) -> Array:
    """Applies the slice to a table of row numbers."""
    if not shape or min(shape) <= 0:
        return np.zeros(0)
    rows = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    if node.op == "Slice":
        index: Any = [slice(at, None if size < 0 else at + size) for at, size in bounds.T.tolist()]
    else:
        index = indices_of(node, len(shape), *bounds.tolist()) or [slice(0)]
    # A shrunk axis stays, so that an index out of range picks nothing.
    index = [slice(each, each + 1 or None) if isinstance(each, int) else each for each in index]
    return np.unique(np.broadcast_to(rows, shape)[tuple(index)])


def _positions_of(positions: dict[Any, int], keys: Array) -> Array:
    return np.array([positions.get(key, -1) for key in keys.ravel().tolist()])


def _one_hot_ids(flow: Dataflow, matmul: Use) -> Value | None:
    if any(map(matmul.node.attr, ("transpose_a", "transpose_b", "adj_x", "adj_y"))):
        return None
    value = flow.origin(matmul.input(0))
    while (node := flow.node(value)).op in ("Cast", "Reshape"):
        value = flow.origin(Value(value.stack, node.inputs[0]))
    return Value(value.stack, node.inputs[0]) if node.op == "OneHot" else None


def branch_at(flow: Dataflow, value: Value) -> tuple[Choice, list[Value | None]] | None:
    """If `value` is one of several, as a request decides: the choice, and each side's value."""
    use = Use(value.stack, flow.node(value), 0)
    node, sides = use.node, list[Value | None]()
    if node.op in ops.BRANCHES:
        sides += flow.copied_from(value)
        picked_by = functools.partial(_case, len(sides)) if "Case" in node.op else _if
        return (Choice((use.input(0),), picked_by, len(sides)), sides) if sides else None
    if node.op in ops.SELECTS:
        return Choice((use.input(0),), np.logical_not, 2), [use.input(1), use.input(2)]
    if node.op in ("Switch", "RefSwitch") and flow.node(use.input(1)).op != "LoopCond":
        sides += [use.input(0) if port == value.tensor.output else None for port in (0, 1)]
        return Choice((use.input(1),), np.asarray, 2), sides
    return None


def _if(condition: Array) -> Array:
    return np.array(not (condition.item() if condition.ndim == 0 else condition.size))


def _case(count: int, index: Array) -> Array:
    return np.where((index >= 0) & (index < count), index, count - 1)
