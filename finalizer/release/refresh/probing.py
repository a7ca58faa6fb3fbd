"""Runs old and new ids through the refreshed model, as far as the rows that they reach."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Tensor
from finalizer.release.refresh.change import Change, SizeFixedError
from finalizer.release.refresh.id_spaces import ids
from finalizer.release.refresh.id_spaces.axes import Axis, size_of
from finalizer.release.refresh.id_spaces.members import Member, Space, Use, shown
from finalizer.runtime.session import Array

_UNKNOWN_WORDS = 256
_MARGIN = 64  # Ids beyond the last row, which show whether the model bounds them.


def refuse_wrong_rows(change: Change, space: Space) -> None:
    graph, resized = change.catalogue.graph, change.resized_in(space)
    for use in space.uses:
        if (rows := _rows(change, space, use)) is None:
            continue
        for tensor, (shift, _) in use.trail.items():
            node = graph[tensor]
            table = change.catalogue.table_of(node) if node.op in ops.FINDS else None
            if table and table in space.members and table.kind == "vocabulary":
                if resized or change.is_replaced(table):
                    _run_words(change, table, _behind_moves(graph, node.inputs[1]), use, rows)
            elif rows[0] != rows[1] and _is_given(change, tensor, use):
                _run_numbers(change, tensor, shift or 0, use, rows)


def _rows(change: Change, space: Space, use: Use) -> tuple[int, int] | None:
    """The old and the new length of what the use indexes."""
    size = size_of(change.catalogue.shapes, use.target) if isinstance(use.target, Axis) else None
    start = space.places[use.target]
    for member, own_start in space.members.items():
        if member.kind in ("rows", "names"):
            old, new = (end + own_start - start for end in change.ends(member))
            if old == size or member.anchor is use.target:
                return old, new
    return None


def _behind_moves(graph: Graph, tensor: Tensor) -> Tensor:
    """Hash buckets for unknown words take the words from there too."""
    while len(sources := ids.moved_into(graph, tensor)) == 1:
        if graph[tensor].op == "ReadVariableOp" or graph.dtype(sources[0]) != graph.dtype(tensor):
            break
        tensor = sources[0]
    return tensor


def _is_given(change: Change, tensor: Tensor, use: Use) -> bool:
    """Whether ids enter here, from a request or from a ranking."""
    graph, dtype = change.catalogue.graph, change.catalogue.graph.dtype(tensor)
    if any(graph[each].op in ops.FINDS for each in use.trail) or ids.made_of(graph, tensor):
        return False
    return (dtype.is_integer or dtype.is_floating) and not change.before.is_fixed(tensor)


def _run_words(
    change: Change, table: Member, start: Tensor, use: Use, rows: tuple[int, int]
) -> None:
    """Each word must reach the row of its line, and an unknown word no word's row."""
    results = []
    for evaluator in (change.before, change.after):
        entries = table.entries(evaluator)
        words = np.concatenate([entries.values, _unknown_words(entries.values)])
        if (reached := evaluator.carry(words, start, use.ids)) is None:
            return
        known, unknown = np.split(reached.astype(np.int64), [len(entries.ids)])
        results.append((entries, known, unknown))
    (old, old_rows, old_unknown), (new, new_rows, new_unknown) = results
    if not old.ids.size or not new.ids.size:
        return
    # A word for padding may be masked, so the offset is the one that most words have.
    offset = int(np.median(old_rows - old.ids))
    is_odd = (old_rows != old.ids + offset) | (old_rows >= rows[0])
    if is_odd.mean() < 0.5:
        new_offset = int(np.median(new_rows - new.ids))
        is_wrong = (new_rows != new.ids + new_offset) | (new_rows >= rows[1])
        for at in np.flatnonzero(is_wrong & ~np.isin(new.values, old.values[is_odd]))[:1]:
            word = f"{shown(new.values[at])} of {table.name}"
            raise SizeFixedError(use.node, f"would take row {new_rows[at]} of {rows[1]} for {word}")
    if old_unknown.max() < rows[0] and new_unknown.max() >= rows[1]:
        what = f"would take row {new_unknown.max()} of {rows[1]} for an unknown word"
        raise SizeFixedError(use.node, what)
    if not np.isin(old_unknown, old_rows).any() and (taken := np.isin(new_rows, new_unknown)).any():
        what = f"would give unknown words the row of {shown(new.values[taken][0])}"
        raise SizeFixedError(use.node, what)


def _unknown_words(known: Array) -> Array:
    if known.dtype == object:
        return np.array([b"\x1funknown %d" % number for number in range(_UNKNOWN_WORDS)], object)
    highest = np.iinfo(known.dtype).max
    return np.setdiff1d(highest - np.arange(_UNKNOWN_WORDS), known).astype(known.dtype)


def _run_numbers(
    change: Change, start: Tensor, shift: int, use: Use, rows: tuple[int, int]
) -> None:
    """Each new row must be reached, and a bound that kept ids inside the table must still."""
    (old, new), dtype = rows, change.catalogue.graph.dtype(start)
    numbers = np.arange(max(rows) + _MARGIN) - min(shift, 0)
    numbers = numbers[numbers <= dtype.max]
    if (count := ids.buckets_of(change.catalogue.graph[start])) is not None:
        numbers = np.minimum(numbers, count - 1)
    given = numbers.astype(dtype.as_numpy_dtype)
    try:
        reached = [each.carry(given, start, use.ids) for each in (change.before, change.after)]
    except tf.errors.InvalidArgumentError:
        return  # The numbers are no ids: a divisor, for one.
    if reached[0] is None or reached[1] is None:
        return
    before, after = (each.astype(np.int64) for each in reached if each is not None)
    is_bounded = before.max() < old
    if is_bounded and after.max() >= new:
        what = f"would take row {after.max()} of {new}, where the old model kept every id in range"
        raise SizeFixedError(use.node, what)
    is_dense = np.isin(np.arange(old // 2, old), before).all()
    missed = np.setdiff1d(np.arange(old, new), after)
    is_stopped = after[-_MARGIN // 2 :].max() <= after[: -_MARGIN // 2].max(initial=-1)
    if missed.size and (is_dense or is_stopped) and len(np.unique(before)) > 1:
        what = f"would never reach row {missed[0]}: no {dtype.name} id leads there"
        raise SizeFixedError(use.node, what)
