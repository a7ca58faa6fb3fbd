"""Parquet files. Only the columns that some input takes are decoded."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Sequence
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


def parquet_requests(
    path: str, contents: Sequence[bytes], targets: Collection[Target]
) -> list[RawRequest]:
    """`contents` are the files of one table."""
    try:
        import pyarrow as pa
    except ImportError as error:
        raise InputError(
            f"{path} is a Parquet file, which needs pip install 'tf-finalizer[parquet]' ({error})."
        ) from None
    try:
        files = list(map(_opened, contents))
        schema = files[0].schema_arrow
        if any(each.schema_arrow.names != schema.names for each in files):
            raise InputError(f"The files in {path} have different columns. Pass one of them.")
        labels = (schema.pandas_metadata or {}).get("index_columns", ())
        ranges = _ranges(files[0])
        names, rows = [*schema.names, *ranges], sum(each.metadata.num_rows for each in files)
        index = [at for at, name in enumerate(names) if name in labels or name in ranges]

        def read(positions: list[int]) -> list[Column]:
            wanted = [names[at] for at in positions]
            found = _read(path, files, [name for name in wanted if name not in ranges])
            for name in ranges.keys() & wanted:
                found[name] = np.concatenate([_range_values(each, name) for each in files])
            return [found[name] for name in wanted]

        return column_requests(path, list(map(str, names)), rows, read, targets, index=index)
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is truncated or damaged ({cause}). Write it again.") from None


def _opened(content: bytes) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    opened = functools.partial(
        pq.ParquetFile, pa.BufferReader(content), page_checksum_verification=True
    )
    # Repeated strings then stay stored once, until their full size is known.
    texts = [each.name for each in opened().schema_arrow if _is_text(each.type)]
    return opened(read_dictionary=texts)


def _ranges(file: Any) -> dict[str, dict[str, Any]]:
    """Of an evenly spaced index, pandas stores only the description."""
    schema = file.schema_arrow
    labels = (schema.pandas_metadata or {}).get("index_columns", ())
    named = {each["name"]: each for each in labels if isinstance(each, dict) and each["name"]}
    return {name: each for name, each in named.items() if name not in schema.names}


def _range_values(file: Any, name: str) -> Column:
    described = _ranges(file)[name]
    return described["start"] + described["step"] * np.arange(file.metadata.num_rows)


def _read(path: str, files: list[Any], names: list[str]) -> dict[str, Column]:
    counts = collections.Counter(files[0].schema_arrow.names)
    if twice := [name for name in names if counts[name] > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    for stated in itertools.accumulate(_stated_bytes(each, names) for each in files):
        refuse_larger(path, stated, MAX_BYTES)
    parts: dict[str, list[Column]] = {name: [] for name in names}
    size = 0
    for file in files:
        rows = 0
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
