"""JSON and JSON Lines in the forms of TF Serving's REST API: instances, inputs and examples."""

from __future__ import annotations

import base64
import binascii
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.casting import MAX_DEPTH, TOO_DEEP, Misfit
from finalizer.base.errors import InputError
from finalizer.inputs.fitting import (
    MAX_REQUESTS,
    MAX_ROWS,
    RawRequest,
    Target,
    matching_name,
    refuse_more,
)

_SPACE = re.compile(r"[\s\ufeff]*")
_FORMS = ("instances", "inputs", "examples")
_ENVELOPE = (*_FORMS, "signature_name", "context")
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_OTHER_BYTES = bytes(set(range(256)) - set(b"[]{},\n"))
_ENVELOPE_DEPTH = 4  # A list of requests, a request, a row, and {"b64": ...}.


def json_requests(path: str, text: str) -> list[RawRequest]:
    """Each document is a request, or, if it is in none of the REST forms, one row of a batch."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    refuse_more(path, text.count("\n{") + 1, MAX_ROWS, "rows")
    _refuse_outline(path, text)
    found = _documents(path, text)
    documents = list(itertools.islice(found, 1))
    has_requests = bool(documents) and _is_request(documents[0][1])
    limit, what = (MAX_REQUESTS, "requests") if has_requests else (MAX_ROWS, "rows")
    documents += itertools.islice(found, limit)
    refuse_more(path, len(documents), limit, what)
    if len(documents) == 1:
        document = documents[0][1]
        if _is_request(document):
            return [_request(path, document)]
        if isinstance(document, list) and document and all(map(_is_request, document)):
            refuse_more(path, len(document), MAX_REQUESTS, "requests")
            return [_request(f"{path}, request {n}", each) for n, each in enumerate(document, 1)]
        is_rows = isinstance(document, list) and any(isinstance(row, dict) for row in document)
        if path.lower().endswith((".jsonl", ".ndjson")) and not is_rows:
            return [_rows(path, [document], None, [documents[0][0]])]
        return [_rows(path, document) if isinstance(document, list) else RawRequest(path, document)]
    if not documents:
        raise InputError(f"{path} is empty. Put at least one request in it.")
    if has_requests:
        return [_request(f"{path}, line {line}", document) for line, document in documents]
    lines = [line for line, _ in documents]
    return [_rows(path, [document for _, document in documents], None, lines)]


def _refuse_outline(path: str, text: str) -> None:
    """Too deep, or too long a list, as the brackets show before the parser builds anything."""
    marks = np.frombuffer(_STRING.sub("", text).encode().translate(None, _OTHER_BYTES), np.uint8)
    steps = np.zeros(256, np.int8)
    steps[list(b"[{")], steps[list(b"]}")] = 1, -1
    depths = np.cumsum(steps[marks], dtype=np.int32)
    if np.count_nonzero(marks[depths == 0] != ord("\n")) == 1:  # One document.
        refuse_more(path, int((marks[depths == 1] == ord(",")).sum()) + 1, MAX_ROWS, "rows")
    if (is_deep := depths > MAX_DEPTH + _ENVELOPE_DEPTH).any():
        line = np.count_nonzero(marks[: is_deep.argmax()] == ord("\n")) + 1
        raise InputError(f"{path}, line {line}: it {TOO_DEEP}.")


def _documents(path: str, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)
    position, counted, line = 0, 0, 1
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. JSON has "
                "double quotes, no comments and no comma before a closing bracket."
            ) from None
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}. Correct the file.") from None
        yield line, document


def _float(text: str) -> float | Decimal:
    """Large ones stay exact, so that casting can tell whether anything would be lost."""
    value = float(text)
    if abs(value) < 2**53:
        return value
    if abs(value) == float("inf"):
        raise ValueError(f"{text[:40]} is too large for a float")
    return Decimal(text)


def _object(pairs: list[tuple[str, Any]]) -> Any:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    if list(found) != ["b64"] or not isinstance(found["b64"], str):
        return found
    text = "".join(found["b64"].split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except binascii.Error:
        raise ValueError(f"{text[:40]!r} is not base64") from None


def _is_request(document: Any) -> bool:
    return isinstance(document, dict) and any(matching_name(key, _FORMS) for key in document)


def _request(where: str, document: Any) -> RawRequest:
    keys = document if isinstance(document, dict) else ()
    fields = {matching_name(key, _ENVELOPE) or key: document[key] for key in keys}
    forms = [form for form in _FORMS if form in fields]
    if len(forms) != 1 or len(fields) < len(keys):
        raise InputError(f"{where}: a request needs exactly one of {', '.join(map(repr, _FORMS))}.")
    if unknown := [key for key in fields if key not in _ENVELOPE]:
        raise InputError(
            f"{where}: a request has no field {unknown[0]!r}. "
            'Write {"inputs": {NAME: VALUES, ...}} or {"instances": [{NAME: VALUE, ...}, ...]}.'
        )
    signature, values = fields.get("signature_name") or None, fields[forms[0]]
    if not isinstance(signature, str | None):
        raise InputError(f"{where}: signature_name must be a string.")
    if forms == ["inputs"]:
        return RawRequest(where, values, signature)
    if not isinstance(values, list) or not values:
        raise InputError(f"{where}: {forms[0]!r} must be a list with at least one entry.")
    refuse_more(where, len(values), MAX_ROWS, "rows")
    if forms == ["examples"] and not isinstance(values[0], bytes | str):
        context = fields.get("context") or {}
        if not all(isinstance(each, dict) for each in (context, *values)):
            raise InputError(f"{where}: each example, and the context, must be a JSON object.")
        values = [
            _serialized(f"{where}, example {n}", context | e) for n, e in enumerate(values, 1)
        ]
    return _rows(where, values, signature)


def _rows(
    where: str, rows: list[Any], signature: str | None = None, lines: list[int] | None = None
) -> RawRequest:
    if not rows:
        raise InputError(f"{where} holds no request. Put at least one in it.")
    refuse_more(where, len(rows), MAX_ROWS, "rows")

    def columns(target: Target) -> Any:
        if not isinstance(rows[0], dict):
            return rows
        keys = {key for row in rows if isinstance(row, dict) for key in row}
        inputs = {key: matching_name(key, target) or key for key in keys}
        named = [{inputs[k]: row[k] for k in row} if isinstance(row, dict) else {} for row in rows]
        for index, row in enumerate(named):
            if row.keys() != named[0].keys() or len(row) != len(rows[index]):
                message = f"its keys are {sorted(row)}, but the first row's are {sorted(named[0])}"
                raise Misfit(message, row=index)
        return {key: [row[key] for row in named] for key in named[0]}

    return RawRequest(
        where, columns, signature, (lambda row: f"line {lines[row]}") if lines else None
    )


def _serialized(where: str, features: dict[str, Any]) -> bytes:
    """As in the REST API, a feature is a float if it is written with a point or an exponent."""
    example = tf.train.Example()
    for key, value in features.items():
        items = value if isinstance(value, list) else [value]
        feature = example.features.feature[key]
        if not items:
            continue  # With no kind, it suits a parser of any dtype.
        try:
            if all(isinstance(item, str | bytes) for item in items):
                feature.bytes_list.value.extend(list(map(tf.compat.as_bytes, items)))
            elif all(isinstance(item, int) for item in items):
                feature.int64_list.value.extend(map(int, items))
            else:
                feature.float_list.value.extend(items)
        except (TypeError, ValueError):
            raise InputError(
                f"{where}: feature {key!r} must be numbers or strings, in a flat list."
            ) from None
    return example.SerializeToString(deterministic=True)
