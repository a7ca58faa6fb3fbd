"""JSON as TF Serving reads and writes it: with NaN, Infinity, and strings of any bytes."""

from __future__ import annotations

import base64
import json
import re
import reprlib
from typing import Any

from finalizer.base.casting import TOO_DEEP
from finalizer.base.errors import InputError

# A string comes first, so that nothing inside one is taken for a number.
_SPELLINGS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|-NaN|Inf\b', re.DOTALL)
_IN_PYTHON = {"-NaN": "NaN", "Inf": "Infinity"}


class NonFinite(float):
    """Spelled out as such. Any other infinity was a number too large for a double."""


def loads(body: bytes) -> dict[str, Any]:
    """The object that a body starts with. What follows it is ignored, as in TF Serving."""
    text = body.decode(errors="surrogateescape").lstrip("\ufeff \t\r\n")
    if "-NaN" in text or re.search(r"Inf\b", text):
        text = _SPELLINGS.sub(lambda found: _IN_PYTHON.get(found[0], found[0]), text)
    try:
        decoder = json.JSONDecoder(parse_constant=NonFinite, object_pairs_hook=_object)
        document, _ = decoder.raw_decode(text)
    except RecursionError:
        raise InputError(f"The JSON {TOO_DEEP}.") from None
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InputError(f"The body must be a JSON object, not {shown(document)}.")
    return document


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"a key appears twice among {shown([key for key, _ in pairs])}")
    return found


def dumps(document: Any) -> bytes:
    return json.dumps(document, ensure_ascii=False).encode(errors="surrogateescape")


def shown(value: Any) -> str:
    """Short enough for a message."""
    return "null" if value is None else reprlib.repr(value)[:200]


def is_b64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def read_bytes(value: Any) -> bytes:
    """Those of a string, or of {"b64": ...}."""
    try:
        if isinstance(value, str):
            return value.encode(errors="surrogateescape")
        if is_b64(value):
            return _from_base64("".join(value["b64"].split()))
    except ValueError:
        raise InputError(f"{shown(value)} is not valid Unicode or base64.") from None
    raise InputError(f'{shown(value)} is not a string or {{"b64": "..."}}.')


def _from_base64(text: str) -> bytes:
    """Padding is "=" or ".", and either complete or absent."""
    digits = text.rstrip("=.")
    padding = -len(digits) % 4
    if len(text) - len(digits) not in (0, padding):
        raise ValueError("wrong padding")
    return base64.b64decode(digits + "=" * padding, validate=True)


def as_b64(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def as_raw_text(value: bytes) -> str:
    """`dumps` writes the very bytes, even if they are not UTF-8."""
    return value.decode(errors="surrogateescape")


def as_text_or_b64(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return as_b64(value)
