"""The smallest and the largest value that an integer or boolean tensor can hold in any request."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.ops.records import Change, handed_on
from finalizer.rewrite.workspace import Workspace

_FROM_FILE = "InitializeTableFromTextFileV2"
_FILLERS = frozenset({_FROM_FILE, "LookupTableImportV2", "InitializeTableV2"})
_LINE_NUMBER = -1  # The `value_index` of a vocabulary file whose ids are its line numbers.
_MOST_LINES = 2**48
_DEEPEST = 32


class Bounds(NamedTuple):
    """Both ends are included. False is 0, and True is 1."""

    low: float
    high: float

    @property
    def value(self) -> int | None:
        """The only value, if there is just one."""
        return int(self.low) if self.low == self.high else None

    def fits(self, rows: int) -> bool:
        """Whether each value is the id of one of this many rows."""
        return self.low >= 0 and self.high < rows


def filler_of(workspace: Workspace, table: Node) -> Node | None:
    """The one op that gives the table its entries, if they never change."""
    fillers = [user for user in workspace.graph.users(table.name) if user.op not in ops.READS]
    is_plain = table.name in workspace.resources.fixed and len(fillers) == 1
    return fillers[0] if is_plain and fillers[0].op in _FILLERS else None


def _union(*parts: Bounds) -> Bounds:
    return Bounds(min(each.low for each in parts), max(each.high for each in parts))


class IdRanges:
    """Knows hashes, buckets and vocabularies, and follows them through arithmetic and choices."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._graph = workspace, workspace.graph
        self._known: dict[Tensor, Bounds] = {}
        self._depth = 0

    def of(self, tensor: Tensor) -> Bounds:
        """The whole range of the dtype where nothing is known, and for a float no bounds at all."""
        dtype = self._graph.dtype(tensor)
        if not dtype.is_integer and dtype != tf.bool:
            return Bounds(-math.inf, math.inf)
        whole = Bounds(0, 1) if dtype == tf.bool else Bounds(int(dtype.min), int(dtype.max))
        if tensor.node in self._graph.fed or self._depth > _DEEPEST:
            return whole
        if tensor not in self._known:
            self._depth += 1
            found = self._derive(self._graph[tensor], tensor) or whole
            self._depth -= 1
            wraps_around = not whole.low <= found.low <= found.high <= whole.high
            self._known[tensor] = whole if wraps_around else found
        return self._known[tensor]

    def _derive(self, node: Node, tensor: Tensor) -> Bounds | None:
        if (value := self._graph.constant_value(tensor)) is not None:
            return Bounds(int(value.min()), int(value.max())) if value.size else None
        if node.op in ops.HASHES or (node.op == "SparseCross" and tensor.output == 1):
            return Bounds(0, node.attr("num_buckets") - 1)
        if node.op == "Bucketize":
            return Bounds(0, len(node.attr("boundaries")))
        if node.op == "Cast" and node.attr("DstT") != tf.bool:
            return self.of(node.inputs[0])
        if node.op in ops.SELECTS:
            condition, yes, no = node.inputs
            return _union(self._given(yes, condition, True), self._given(no, condition, False))
        if node.op in ("LookupTableFindV2", "LookupTableSizeV2"):
            return self._from_vocabulary(node)
        if ops.of(node.op).at_extremes or node.op in ("FloorMod", "FloorDiv", "Range"):
            return self._from_arithmetic(node)
        if sizes := integers_in(self._workspace.shapes, tensor):
            return Bounds(min(sizes), max(sizes))
        moved = handed_on(node, tensor.output, Change.NONE) if ops.is_pure(node.op) else ()
        return _union(*(self.of(node.inputs[each]) for each in moved)) if moved else None

    def _from_arithmetic(self, node: Node) -> Bounds | None:
        first, second, *step = map(self.of, node.inputs)
        if math.isinf(first.high):
            return None
        if node.op == "Range":
            return Bounds(first.low, second.high - 1) if step[0].low > 0 else None
        if apply := ops.of(node.op).at_extremes:
            ends = [int(apply(*pair)) for pair in itertools.product(first, second)]
            return Bounds(min(ends), max(ends))
        if (divisor := second.value) is None or divisor <= 0:
            return None
        if node.op == "FloorDiv":
            return Bounds(first.low // divisor, first.high // divisor)
        rest = first.low % divisor
        return Bounds(0, divisor - 1) if first.value is None else Bounds(rest, rest)

    def _given(self, tensor: Tensor, condition: Tensor, holds: bool) -> Bounds:
        """The bounds of those elements for which the condition holds, or fails."""
        low, high = self.of(tensor)
        tests = [self._graph[condition]]
        if tests[0].op == ("LogicalAnd" if holds else "LogicalOr"):
            tests = [self._graph[each] for each in tests[0].inputs]
        for test in tests:
            if len(test.inputs) != 2 or test.inputs[0] != tensor or test.name in self._graph.fed:
                continue
            other = self.of(test.inputs[1])
            if test.op == ("GreaterEqual" if holds else "Less"):
                low = max(low, other.low)
            elif test.op == ("Less" if holds else "GreaterEqual"):
                high = min(high, other.high - 1)
            elif test.op == ("NotEqual" if holds else "Equal") and other.value == low:
                low += 1
        return Bounds(low, high) if low <= high else self.of(tensor)

    def _from_vocabulary(self, node: Node) -> Bounds | None:
        if not (filler := filler_of(self._workspace, self._graph[node.inputs[0]])):
            return None
        if filler.op == _FROM_FILE:
            count, first = filler.attr("vocab_size"), filler.attr("offset")
            count = count if count > 0 else _MOST_LINES
            is_numbered = filler.attr("value_index") == _LINE_NUMBER
            ids = Bounds(first, first + count - 1) if is_numbered else None
        else:
            shape = self._workspace.shapes.full(filler.inputs[1])
            count, ids = math.prod(shape) if shape else _MOST_LINES, self.of(filler.inputs[2])
        if node.op == "LookupTableSizeV2":
            return Bounds(0, count)
        return ids and _union(ids, self.of(node.inputs[2]))
