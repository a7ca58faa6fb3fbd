"""Tables with typed columns, as Parquet files and DataFrames have. Their rows make batches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finalizer.base.casting import Misfit, cast
from finalizer.base.errors import InputError
from finalizer.inputs.fitting import (
    BATCH_ROWS,
    MAX_COLUMNS,
    MAX_REQUESTS,
    MAX_ROWS,
    RawRequest,
    Slot,
    Target,
    refuse_more,
    warn_of_unused,
)
from finalizer.inputs.formats.csv_header import column_of, columns_of, row_size
from finalizer.inputs.formats.csv_table import shaped

# The first axis counts rows. Rows that differ in shape or hold a null are Python values.
Column = NDArray[Any]


def column_requests(
    where: str,
    names: Sequence[str],
    rows: int,
    read: Callable[[list[int]], list[Column]],
    targets: Collection[Target],
    *,
    index: Collection[int] = (),
) -> list[RawRequest]:
    """`read` gives the columns at some positions. Those in `index` count only by their names."""
    refuse_more(where, rows, MAX_ROWS, "rows")
    refuse_more(where, len(names), MAX_COLUMNS, "columns")
    if not rows or not names:
        raise InputError(f"{where} holds no row. Put at least one in it.")
    names = [
        "" if at in index and not any(column_of(name, each) for each in targets) else name
        for at, name in enumerate(names)
    ]
    layouts = {id(target): _layout(names, target) for target in targets}
    fitting = [each for each in layouts.values() if not isinstance(each, Misfit)]
    used = sorted({at for layout in fitting for some in layout.values() for at in some})
    columns = dict(zip(used, read(used), strict=True)) if used else {}
    if used:
        warn_of_unused(where, [name for at, name in enumerate(names) if name and at not in columns])

    def values(batch: slice, target: Target) -> dict[str, Any]:
        if isinstance(layout := layouts[id(target)], Misfit):
            raise layout
        return {
            key: _value(key, target[key], [columns[at][batch] for at in some])
            for key, some in layout.items()
        }

    batches = list(itertools.islice(_batches(columns, rows), MAX_REQUESTS + 1))
    refuse_more(where, len(batches), MAX_REQUESTS, "requests")
    return [
        RawRequest(where, functools.partial(values, each), None, functools.partial(_row, each))
        for each in batches
    ]


def _row(batch: slice, row: int) -> str:
    return f"row {batch.start + row + 1}"


def _layout(names: list[str], target: Target) -> dict[str, list[int]] | Misfit:
    """The positions of each input's columns.

    A sole input also takes a sole column by any name, or those of `DataFrame(array)`.
    """
    named = [at for at, name in enumerate(names) if name]
    try:
        return columns_of(names, target)
    except Misfit as misfit:
        is_clear = len(named) == 1 or (named and all(names[at].isdecimal() for at in named))
        return dict.fromkeys(target, named) if len(target) == 1 and is_clear else misfit


def _batches(columns: Mapping[int, Column], rows: int) -> Iterator[slice]:
    """In the table's order. A batch also ends where lists change their length."""
    changes = np.zeros(rows, bool)
    for column in columns.values():
        if column.dtype == object and column.ndim == 1:
            lengths = np.array([len(each) if isinstance(each, list) else -1 for each in column])
            changes[1:] |= lengths[1:] != lengths[:-1]
    for first, end in itertools.pairwise([0, *np.flatnonzero(changes).tolist(), rows]):
        for start in range(first, end, BATCH_ROWS):
            yield slice(start, min(start + BATCH_ROWS, end))


def _value(key: str, slot: Slot, columns: list[Column]) -> Any:
    for column in columns if slot.dtype.kind in "iu" else ():
        _refuse_rounded_ids(key, column)
    # Each is cast alone: joined first, a 64-bit id beside a float would be rounded.
    parts = [
        cast(key, each.tolist() if each.dtype == object else each, slot.dtype) for each in columns
    ]
    if all(part.ndim == 1 for part in parts):
        return shaped(key, slot, np.stack(parts, axis=1))
    if len({part.shape for part in parts}) > 1:
        raise Misfit(f"the columns of input {key!r} differ in shape", row=0)
    value = parts[0] if len(parts) == 1 else np.stack(parts, axis=1)
    row_shape = (slot.shape or ())[1:]
    # Tables often hold an image as one flat list.
    if slot.shape and value.shape[1:] == (row_size(slot),):
        return value.reshape(len(value), *row_shape)
    if slot.shape and value.ndim == len(slot.shape):
        sizes = zip(row_shape, value.shape[1:], strict=True)
        if any(size not in (None, got) for size, got in sizes):
            wanted, got = list(row_shape), list(value.shape[1:])
            raise Misfit(f"input {key!r} has a row of shape {got}, but needs {wanted}", row=0)
    return value


def _refuse_rounded_ids(key: str, column: Column) -> None:
    """One missing value makes pandas hold a whole column of ids as floats."""
    if column.dtype.kind == "f":
        is_large = abs(column) >= 2.0 ** (np.finfo(column.dtype).nmant + 1)
        if len(found := np.argwhere(is_large & np.isfinite(column))):
            raise Misfit(
                f"input {key!r} has {column[tuple(found[0])]:.0f} in a {column.dtype} column, "
                "which may have rounded it, so store it as an integer",
                row=int(found[0][0]),
            )


def as_column(rows: Sequence[Any]) -> Column:
    column = np.empty(len(rows), object)
    for at, row in enumerate(rows):
        column[at] = row
    return column
