"""TFRecord files of tf.Example, or of PredictionLog as in a warmup file."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import google_crc32c
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import prediction_log_pb2

from finalizer.base.casting import Misfit
from finalizer.base.errors import InputError
from finalizer.inputs.fitting import (
    BATCH_ROWS,
    MAX_BYTES,
    MAX_REQUESTS,
    MAX_ROWS,
    RawRequest,
    Target,
    matching_name,
    refuse_larger,
    refuse_more,
)
from finalizer.serving.protocol.codec import decode


def is_records(content: bytes) -> bool:
    """A TFRecord starts with its length, and the checksum of that length."""
    return content[8:12] == _checksum(content[:8])


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the TFRecord format says."""
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def record_requests(path: str, content: bytes) -> list[RawRequest]:
    records = _records(path, content)
    if _logged_request(records[0]) is not None:
        refuse_more(path, len(records), MAX_REQUESTS, "requests")
        refuse_larger(path, sum(map(_decoded_bytes, records)), MAX_BYTES)
        return [_from_log(f"{path}, record {n}", record) for n, record in enumerate(records, 1)]
    examples = [_example(f"{path}, record {n}", record) for n, record in enumerate(records, 1)]
    requests = []
    for start in range(0, len(records), BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        rows = [f"record {number + 1}" for number in range(len(records))[batch]]
        values = functools.partial(_example_batch, records[batch], examples[batch])
        requests.append(RawRequest(path, values, None, rows.__getitem__))
    return requests


def _records(path: str, content: bytes) -> list[bytes]:
    """TensorFlow's reader needs a file, and would allocate whatever length a record claims."""
    records: list[bytes] = []
    start = 0
    while start < len(content):
        refuse_more(path, number := len(records) + 1, MAX_ROWS, "records")
        header = content[start : start + 12]
        end = start + 12 + int.from_bytes(header[:8], "little")
        if end + 4 > len(content):
            raise InputError(f"{path}, record {number}: it is truncated. Write the file again.")
        records.append(content[start + 12 : end])
        if not is_records(header) or content[end : end + 4] != _checksum(records[-1]):
            raise InputError(
                f"{path}, record {number}: its checksum is wrong. Write the file again."
            )
        start = end + 4
    return records


def _logged_request(record: bytes) -> Any:
    try:
        log = prediction_log_pb2.PredictionLog.FromString(record)
    except DecodeError:
        return None
    kind = log.WhichOneof("log_type")
    if kind not in ("predict_log", "classify_log", "regress_log"):
        return None
    request = getattr(log, kind).request
    # The feature lists of a SequenceExample have the field number of a classify log.
    return request if kind != "classify_log" or request.input.WhichOneof("kind") else None


def _decoded_bytes(record: bytes) -> int:
    """One value in a request can stand for a tensor of any size."""
    total = 0
    for proto in getattr(_logged_request(record), "inputs", {}).values():
        with contextlib.suppress(TypeError):  # Decoding says what is wrong with the dtype.
            count = math.prod(max(dim.size, 1) for dim in proto.tensor_shape.dim)
            total += count * tf.as_dtype(proto.dtype).size
    return total


def _from_log(where: str, record: bytes) -> RawRequest:
    if (request := _logged_request(record)) is None:
        raise InputError(f"{where}: it is not a Predict, Classify or Regress log. Remove it.")
    signature = request.model_spec.signature_name or "serving_default"
    if hasattr(request, "inputs"):
        return RawRequest(where, {k: decode(v) for k, v in request.inputs.items()}, signature)
    listed = getattr(request.input, request.input.WhichOneof("kind") or "example_list")
    context = listed.context.SerializeToString() if hasattr(listed, "context") else b""
    return RawRequest(where, [context + e.SerializeToString() for e in listed.examples], signature)


def _example(where: str, record: bytes) -> Any:
    try:
        example = tf.train.SequenceExample.FromString(record)
    except DecodeError:
        example = None
    if example is None or (record and not example.ListFields()):
        raise InputError(f"{where}: it is neither a tf.Example nor a PredictionLog. Remove it.")
    return example.context.feature


def _example_batch(records: list[bytes], examples: list[Any], target: Target) -> Any:
    """Serialized for a signature that parses them; by feature for one whose inputs they name."""
    required = [key for key, slot in target.items() if not slot.has_default]
    is_text = all(slot.dtype == object for slot in target.values())
    # A sole string input may be meant for the serialized examples, so it needs the exact name.
    names = [name for name in examples[0] if name in target or len(target) > 1 or not is_text]
    features = {key: matching_name(key, names) for key in required}
    absent = [key for key, name in features.items() if name is None]
    if required and not absent:
        return {
            key: _column(examples, name, target[key].shape)
            for key, name in features.items()
            if name
        }
    if not is_text:
        raise Misfit(f"the examples lack the features {absent}", names_fit=False)
    return records


def _column(examples: list[Any], key: str, shape: tuple[int | None, ...] | None) -> Any:
    rows = []
    for row, features in enumerate(examples):
        kind = features[key].WhichOneof("kind") if key in features else None
        values = np.array(list(getattr(features[key], kind).value) if kind else [], object)
        try:
            rows.append(values.reshape([s or -1 for s in shape[1:]] if shape else -1).tolist())
        except ValueError:
            problem = f"feature {key!r} has {values.size} values, but the input's shape is {shape}"
            raise Misfit(problem, row=row) from None
    return rows
