"""Parquet files. Only the columns that some input takes are decoded."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from finalizer.base.errors import InputError
from finalizer.inputs.fitting import (
    BATCH_ROWS,
    MAX_BYTES,
    RawRequest,
    Target,
    refuse_larger,
)
from finalizer.inputs.formats.columns import Column, as_column, column_requests

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # Any other takes at least 8.


def is_parquet(content: bytes) -> bool:
    """A CSV header may start with the same letters, but text has no NUL."""
    return content.startswith(b"PAR1") and b"\0" in content


def parquet_requests(path: str, content: bytes, targets: Collection[Target]) -> list[RawRequest]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise InputError(
            f"{path} is a Parquet file, which needs pip install 'tf-finalizer[parquet]' ({error})."
        ) from None
    try:
        opened = functools.partial(
            pq.ParquetFile, pa.BufferReader(content), page_checksum_verification=True
        )
        schema = (file := opened()).schema_arrow
        # Repeated strings then stay stored once, until their full size is known.
        file = opened(read_dictionary=[each.name for each in schema if _is_text(each.type)])
        labels = (schema.pandas_metadata or {}).get("index_columns", ())
        # Of an evenly spaced index, pandas stores only the description.
        ranges = {each["name"]: each for each in labels if isinstance(each, dict) and each["name"]}
        ranges = {name: each for name, each in ranges.items() if name not in schema.names}
        names, rows = [*schema.names, *ranges], file.metadata.num_rows
        index = [at for at, name in enumerate(names) if name in labels or name in ranges]

        def read(positions: list[int]) -> list[Column]:
            wanted = [names[at] for at in positions]
            found = _read(path, file, [name for name in wanted if name not in ranges])
            for name in ranges.keys() & wanted:
                found[name] = ranges[name]["start"] + ranges[name]["step"] * np.arange(rows)
            return [found[name] for name in wanted]

        return column_requests(path, list(map(str, names)), rows, read, targets, index=index)
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is truncated or damaged ({cause}). Write it again.") from None


def _read(path: str, file: Any, names: list[str]) -> dict[str, Column]:
    counts = collections.Counter(file.schema_arrow.names)
    if twice := [name for name in names if counts[name] > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    refuse_larger(path, _stated_bytes(file, names), MAX_BYTES)
    parts: dict[str, list[Column]] = {name: [] for name in names}
    size = rows = 0
    for batch in file.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
        rows += len(batch)
        size += sum(map(_decoded_bytes, batch.columns))
        refuse_larger(path, size, MAX_BYTES)
        for name in names:
            parts[name].append(_values(batch.column(name)))
    if rows != file.metadata.num_rows:
        raise ValueError(f"it has {rows} of {file.metadata.num_rows} rows")
    return {name: _joined(parts.pop(name)) for name in names}


def _stated_bytes(file: Any, names: list[str]) -> int:
    """A few bytes can stand for any number of equal values."""
    if not names:
        return 0
    # This keeps no value, and raises on damage at which Arrow's metadata would end the process.
    file.scan_contents(names)
    leaves, wanted = [], set(names)
    for at in range(len(file.schema)):
        prefixes = itertools.accumulate(file.schema.column(at).path.split("."), "{}.{}".format)
        leaves += [] if wanted.isdisjoint(prefixes) else [at]
    return sum(
        max(each.num_values * _VALUE_BYTES.get(each.physical_type, 8), each.total_uncompressed_size)
        for group in map(file.metadata.row_group, range(file.num_row_groups))
        for each in map(group.column, leaves)
    )


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "binary", "large_binary")


def _decoded_bytes(array: Any) -> int:
    import pyarrow.compute as pc

    if not hasattr(array, "dictionary"):
        return array.nbytes
    if not _is_text(array.type.value_type):
        return 8 * len(array)
    return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0


def _values(array: Any) -> Column:
    """NumPy has no null, and Arrow would turn one into NaN. So it stays None, to be refused."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind, types = array.type, pa.types
    if isinstance(kind, pa.FixedShapeTensorType) and not array.null_count:
        order = kind.permutation or range(len(kind.shape))
        stored = _values(array.storage).reshape(len(array), *kind.shape)
        return stored.transpose(0, *(axis + 1 for axis in order))
    if isinstance(kind, pa.BaseExtensionType):
        return _values(array.storage)
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if not array.null_count:
        if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            return array.to_numpy(zero_copy_only=False)
        is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        if is_list and len(lengths := pc.list_value_length(array).unique()) == 1:
            items = _values(array.flatten())
            return items.reshape(len(array), lengths[0].as_py(), *items.shape[1:])
    return as_column(array.to_pylist())


def _joined(parts: list[Column]) -> Column:
    if len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
        return np.concatenate(parts)
    return as_column([row for part in parts for row in part.tolist()])
