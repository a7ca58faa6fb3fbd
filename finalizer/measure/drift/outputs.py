"""One output of the reference: what it is computed from, and how far other answers are from it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from finalizer.base.walk import walk
from finalizer.check.compare.arrays import is_inexact
from finalizer.graph import ops
from finalizer.graph.dataflow import Dataflow, Value, stored_shape
from finalizer.graph.ir import Node
from finalizer.measure.drift.interface import changed_shape
from finalizer.measure.drift.kinds import Kind, RowMeasure, as_rows
from finalizer.measure.drift.measures import WORST, best_class, has_collapsed, has_new_non_finite
from finalizer.measure.drift.report import Measure, MovedRow, OutputComparison
from finalizer.runtime.meta_graph import VARIABLE_OPS
from finalizer.runtime.op_libraries import is_custom
from finalizer.runtime.session import Array, Arrays

_MOVED_ROWS, _SHOWN_VALUES, _SHOWN_CHARACTERS = 5, 5, 120
_TELLING_ROWS = 5
_OPAQUE_OPS = VARIABLE_OPS | {"XlaCallModule"}


@dataclass
class ReferenceOutput:
    """`answers` has one for each request, in rows, and `shapes` their shapes as they came.

    `limits` are its thresholds, by measure.
    """

    signature: str
    name: str
    kind: Kind
    ops_behind: set[str]
    has_weights: bool
    requests: Sequence[Arrays]
    answers: Sequence[Array]
    shapes: Sequence[tuple[int, ...]]
    limits: dict[str, float] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.signature}/{self.name}"

    def problems(self, answers: Sequence[Array], *, has_live_scores: bool) -> Iterator[str]:
        """What fails any gate."""
        others = list(map(as_rows, answers, self.requests))
        if change := changed_shape(self.shapes, answers, self.ops_behind):
            yield f"{self.label} {change}"
        if any(map(has_new_non_finite, self.answers, others)):
            yield f"{self.label} has NaN or infinity where the reference has none."
        elif self.has_collapsed(answers, has_live_scores=has_live_scores):
            yield f"{self.label} has collapsed: unlike the reference's, it barely varies."
        elif "agreement" in self.limits and is_inexact(others[0]) and self.kind.name != "labels":
            old, new = ([best_class(a) for a in side if a.size] for side in (self.answers, others))
            if len(old) == len(new) and has_collapsed(old, new, least_rows=_TELLING_ROWS):
                yield f"{self.label} has collapsed: nearly every row predicts the same class."

    def has_collapsed(self, answers: Sequence[Array], *, has_live_scores: bool = False) -> bool:
        """Beside scores that vary, a few rows may lose a rare label in any training."""
        others = list(map(as_rows, answers, self.requests))
        least_rows = _TELLING_ROWS if has_live_scores else 1
        return has_collapsed(self.answers, others, least_rows=least_rows)

    def compare(self, answers: Sequence[Array]) -> OutputComparison:
        others = list(map(as_rows, answers, self.requests))
        # An embedding's best class, or a cosine of scores, is of interest only to whoever gates it.
        derived = {
            name: measure
            for name, measure in self.kind.derived.items()
            if name in self.limits or (self.kind.name != "embedding" and name != "cosine")
        }
        by_row = {
            name: [_rows(name, measure, *pair) for pair in zip(self.answers, others, strict=True)]
            for name, measure in (self.kind.own | derived).items()
        }
        if "drift" in by_row and not any(map(np.any, (*self.answers, *others))):
            by_row["drift"] = list(map(np.nan_to_num, by_row["drift"]))  # Zeros alone: no change.
        found = {name: self._summary(name, np.concatenate(by_row[name])) for name in by_row}
        first = next(iter(by_row))
        moved = self._moved_most(first, by_row[first], others)
        rows = sum(map(len, by_row[first]))
        return OutputComparison(self.signature, self.name, self.kind.name, rows, found, moved)

    def _summary(self, name: str, values: Array) -> Measure:
        values, limit = values[~np.isnan(values)], self.limits.get(name)
        if not values.size:
            return Measure(math.nan, math.nan, limit, limit is None)
        mean = math.fsum(values) / values.size
        if name == "drift":
            return Measure(mean, float(values.max()), limit, limit is None or mean <= limit)
        # 9 ids of 10 in every row must pass 0.9, however the mean rounds.
        return Measure(mean, float(values.min()), limit, limit is None or mean >= limit - 1e-12)

    def _moved_most(self, name: str, values: list[Array], others: list[Array]) -> list[MovedRow]:
        places = [(index, row) for index, each in enumerate(values) for row in range(len(each))]
        flat = np.concatenate(values)
        distances = np.nan_to_num(flat if name == "drift" else 1 - flat)
        worst = np.argsort(-distances, kind="stable")[:_MOVED_ROWS]
        moved = []
        for index, row in (places[each] for each in worst if distances[each] > 0):
            old, new = _most_changed(
                self.answers[index][row : row + 1], others[index][row : row + 1]
            )
            inputs = _inputs_text(self.requests[index], row, len(values[index]))
            moved.append(MovedRow(index + 1, row + 1, float(values[index][row]), inputs, old, new))
        return moved


def _rows(name: str, measure: RowMeasure, old: Array, new: Array) -> Array:
    if old.shape != new.shape:
        return np.full(max(len(old), 1), WORST[name])
    return measure(old, new) if old.size else np.zeros(0)


def _most_changed(old: Array, new: Array) -> tuple[str, str]:
    """Both rows as text: from the first difference in ids, and around the largest in numbers."""
    if old.shape != new.shape:
        return f"{old.size} values", f"{new.size} values"
    first, second = old.ravel(), new.ravel()
    with np.errstate(invalid="ignore"):
        changes = np.abs(second - first) if first.dtype.kind == "f" else first != second
    start = int(np.argmax(np.where(first == second, 0, changes)))
    start = 0 if start < _SHOWN_VALUES else start
    return _values_text(first, start), _values_text(second, start)


def _inputs_text(request: Arrays, row: int, rows: int) -> str:
    own = {key: v[row : row + 1] if v.shape[:1] == (rows,) else v for key, v in request.items()}
    parts = (f"{key}={_values_text(value.ravel())}" for key, value in own.items())
    return textwrap.shorten(" ".join(parts), _SHOWN_CHARACTERS, placeholder=" ...")


def _values_text(values: Array, start: int = 0) -> str:
    shown = [_value_text(each) for each in values[start : start + _SHOWN_VALUES].tolist()]
    if values.size == 1:
        return shown[0]
    more = ["..."] if values.size > start + _SHOWN_VALUES else []
    return f"[{f'from {start}: ' if start else ''}{', '.join(shown + more)}]"


def _value_text(value: object) -> str:
    if isinstance(value, bytes):
        return repr(value[:40].decode(errors="replace"))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def sources_of(flow: Dataflow, tensor: str) -> tuple[set[str], bool]:
    """The ops behind it, and whether it reads weights. Lending a shape does not count as that."""

    def is_computed(value: Value) -> bool:
        return bool(value.stack) or value.tensor.node not in flow.graph.fed

    def sources(value: Value) -> Iterable[Value]:
        return filter(is_computed, flow.computed_from(value))

    output = list(filter(is_computed, [flow.value(tensor)]))
    read = walk(output, sources, stop=lambda value: not ops.of(flow.node(value).op).reads_values)
    behind = {flow.node(value).op for value in walk(output, sources)}
    return behind, any(_holds_weights(flow, value) for value in read)


def _holds_weights(flow: Dataflow, value: Value) -> bool:
    """A frozen or finalized model has constants for weights: floats, or a table of anything."""
    if (node := flow.node(value)).op == "Const":
        return node.attr("dtype").is_floating and _has_many_values(node)
    if node.op.startswith("Gather"):
        table = flow.node(flow.origin(Value(value.stack, node.inputs[0])))
        return table.op == "Const" and _has_many_values(table)
    return node.op in _OPAQUE_OPS or is_custom(node.op)


def _has_many_values(constant: Node) -> bool:
    return math.prod(stored_shape(constant.proto)) > 1
