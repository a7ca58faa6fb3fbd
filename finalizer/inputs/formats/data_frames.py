"""A pandas DataFrame, which is read without importing pandas."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from finalizer.base.casting import MAX_DEPTH
from finalizer.inputs.fitting import RawRequest, Target
from finalizer.inputs.formats.columns import Column, as_column, column_requests


def is_data_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def frame_requests(where: str, frame: Any, targets: Collection[Target]) -> list[RawRequest]:
    width = len(frame.columns)
    levels = ["" if name is None or name in frame.columns else name for name in frame.index.names]
    names = [str(name) for name in (*frame.columns, *levels)]

    def read(positions: list[int]) -> list[Column]:
        return [
            _column(frame.iloc[:, at] if at < width else frame.index.get_level_values(at - width))
            for at in positions
        ]

    return column_requests(where, names, len(frame), read, targets, index=range(width, len(names)))


def _column(series: Any) -> Column:
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return series.to_numpy()
    if series.dtype.kind in "iufb" and not series.hasnans:  # Nullable, or in Arrow.
        return np.asarray(series.array.to_numpy(getattr(series.dtype, "numpy_dtype", None)))
    # As objects: beside a missing value, pandas would turn integers into floats, and that into NaN.
    rows = series.tolist()
    if all(isinstance(row, np.ndarray) and row.dtype != object for row in rows) and (
        len({(row.dtype, row.shape) for row in rows}) == 1
    ):
        return np.stack(rows)
    return as_column([_as_lists(row) for row in rows])


def _as_lists(value: Any, depth: int = 0) -> Any:
    """`read_parquet` gives nested lists as arrays of arrays."""
    if isinstance(value, np.ndarray):
        is_nested, value = value.dtype == object and depth < MAX_DEPTH, value.tolist()
        if is_nested and isinstance(value, list):
            return [_as_lists(each, depth + 1) for each in value]
    return list(value) if isinstance(value, tuple) else value
