"""Requests from Python values, or from a file, whose first bytes tell its format."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.inputs.fitting import (
    FORMATS,
    MAX_BYTES,
    MAX_TEXT_BYTES,
    RawRequest,
    Slot,
    Target,
    fit_requests,
    refuse_larger,
)
from finalizer.inputs.formats.arrays import read_npy, read_npz
from finalizer.inputs.formats.csv_table import table_request
from finalizer.inputs.formats.json_requests import json_requests
from finalizer.inputs.formats.parquet import is_parquet, parquet_requests
from finalizer.inputs.formats.tfrecord import is_records, record_requests
from finalizer.inputs.python_values import python_requests
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Arrays, error_text
from finalizer.storage import gfile
from finalizer.storage.files import as_path, is_local, list_folder, refuse_dangling_link

Requests = dict[str, list[Arrays]]
# Each reading so far: the inputs, the targets, and the requests that they made.
_readings: ContextVar[list[tuple[Any, Mapping[str, Target], Requests]] | None] = ContextVar(
    "readings", default=None
)


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """All steps of one call get the same requests, even from a shuffled dataset, and warn once."""
    outer = _readings.get()
    token = _readings.set([] if outer is None else outer)
    try:
        yield
    finally:
        _readings.reset(token)


def read_inputs(inputs: Any, signatures: Mapping[str, Signature]) -> Requests:
    """The requests in a file or in Python values, by signature name, cast to that signature.

    Requests that name no signature go to every signature that they fit.
    """
    if inputs is None:
        return {}
    targets = {name: _target(signature) for name, signature in signatures.items()}
    readings = _readings.get()
    found = next((made for i, t, made in readings or () if i is inputs and t == targets), None)
    if found is None:
        found = fit_requests(_read(inputs, targets), targets)
        if readings is not None:
            readings.append((inputs, targets, found))
    return {name: list(map(dict, requests)) for name, requests in found.items()}


def _read(inputs: Any, targets: Mapping[str, Target]) -> list[RawRequest]:
    if isinstance(inputs, str | os.PathLike):
        path = os.fsdecode(inputs)
        return _read_file(path if is_local(path) else as_path(path), targets)
    return python_requests(inputs, targets)


def _target(signature: Signature) -> Target:
    return {
        key: Slot(
            np.dtype(port.dtype.as_numpy_dtype), port.shape, key in signature.definition.defaults
        )
        for key, port in signature.inputs.items()
    }


def _read_file(path: str, targets: Mapping[str, Target]) -> list[RawRequest]:
    if parts := _parquet_parts(path):
        return parquet_requests(path, parts, targets.values())
    content = _decompressed(path, _content(path))
    name = path.lower().removesuffix(".gz")
    if not content.strip():
        raise InputError(f"{path} is empty. Put at least one request in it.")
    if is_records(content):
        return record_requests(path, content)
    if is_parquet(content):
        return parquet_requests(path, [content], targets.values())
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        return [RawRequest(path, read_npy(path, content))]
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return [RawRequest(path, read_npz(path, content))]
    if content.startswith(b"\x80") or name.endswith((".pkl", ".pickle")):
        raise InputError(f"{path} is a pickle, which is never loaded: it can run code. {FORMATS}")
    if name.endswith((".npy", ".npz", ".parquet", ".tfrecord", ".tfrecords")):
        raise InputError(f"{path} is damaged, or its extension is wrong. {FORMATS}")
    text = _text(path, content)
    is_table = name.endswith((".csv", ".tsv")) or not re.match(r"\s*[\[{]", text)
    if is_table and not name.endswith((".json", ".jsonl", ".ndjson")):
        return [table_request(path, text, targets)]
    return json_requests(path, text)


def _parquet_parts(folder: str) -> list[bytes]:
    """Spark, Dask and BigQuery write a table as a folder of files. Those with `_` hold no rows."""
    with _readable(folder):
        names = list_folder(folder) if gfile.isdir(folder) else []
    parts, size = [], 0
    for name in names:
        if name.endswith(".parquet") and not name.startswith(("_", ".")):
            parts.append(_content(os.path.join(folder, name)))
            refuse_larger(folder, size := size + len(parts[-1]), MAX_BYTES)
    return parts


def _content(path: str) -> bytes:
    with _readable(path), gfile.opened(path) as file:
        refuse_larger(path, gfile.size(path), MAX_BYTES)
        content = file.read(MAX_BYTES + 1)  # A pipe has no size, so the read is bounded too.
    refuse_larger(path, len(content), MAX_BYTES)
    return content


@contextlib.contextmanager
def _readable(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, tf.errors.OpError) as error:
        refuse_dangling_link(path)
        cause = getattr(error, "strerror", None) or error_text(error).rstrip(".")
        raise InputError(f"Cannot read the inputs {path}: {cause}. Pass a file's path.") from None


def _decompressed(path: str, content: bytes) -> bytes:
    """Any file may be gzipped, and TensorFlow also writes records as a zlib stream."""
    if is_records(content):
        return content
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
        elif _is_zlib_records(content):
            content = (stream := zlib.decompressobj()).decompress(content, MAX_BYTES + 1)
            if not stream.eof and len(content) <= MAX_BYTES:
                raise EOFError("it is truncated")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is compressed, and damaged ({error}). Write it again.") from None
    refuse_larger(path, len(content), MAX_BYTES)
    return content


def _is_zlib_records(content: bytes) -> bool:
    """The two bytes of a zlib header could also start a text, so the first record decides."""
    try:
        start = (stream := zlib.decompressobj()).decompress(content[:4096], 12)
    except zlib.error:
        return False
    return is_records(start) or (stream.eof and not start)


def _text(path: str, content: bytes) -> str:
    refuse_larger(path, len(content), MAX_TEXT_BYTES, "Give fewer requests, or use an .npz file.")
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, UTF-16 or UTF-32.
    except UnicodeDecodeError as error:
        # Code pages cannot be told apart, and a wrong guess would change words silently.
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not {error.encoding.upper()}. "
            f"Save it as UTF-8. {FORMATS}"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: it has a NUL byte, so it is not text. {FORMATS}")
    return text.lstrip("\ufeff").rstrip("\x1a")
