"""The REST API's addresses, paths and status codes."""

from __future__ import annotations

import re
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote

from tensorflow_serving.apis import model_pb2

from finalizer.base.errors import InputError

_ADDRESS = re.compile(
    r"(?i:https?)://(?:\[[\w:.]+\]|[\w.-]+)(?::(?P<port>\d{1,5}))?(?P<prefix>(?:/[\w.~%-]+)*)/?",
    re.ASCII,
)
_MODEL = r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>\d+)|/labels/(?P<label>[^/:]+))?"
_PATHS = {
    "GET": re.compile(rf"(?i:{_MODEL})(?:/(?P<action>metadata))?", re.ASCII),
    "POST": re.compile(rf"(?i:{_MODEL}):(?P<action>predict|classify|regress)", re.ASCII),
}
# Of the codes that share a status, a client takes the first.
_CODES = {
    HTTPStatus.BAD_REQUEST: ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"),
    HTTPStatus.UNAUTHORIZED: ("UNAUTHENTICATED",),
    HTTPStatus.FORBIDDEN: ("PERMISSION_DENIED",),
    HTTPStatus.NOT_FOUND: ("NOT_FOUND",),
    HTTPStatus.CONFLICT: ("ABORTED", "ALREADY_EXISTS"),
    HTTPStatus.TOO_MANY_REQUESTS: ("RESOURCE_EXHAUSTED",),
    HTTPStatus.INTERNAL_SERVER_ERROR: ("INTERNAL",),
    HTTPStatus.NOT_IMPLEMENTED: ("UNIMPLEMENTED",),
    HTTPStatus.SERVICE_UNAVAILABLE: ("UNAVAILABLE",),
    HTTPStatus.GATEWAY_TIMEOUT: ("DEADLINE_EXCEEDED",),
}
_STATUSES = {code: status for status, codes in _CODES.items() for code in codes}
_CODE_OF: dict[int, str] = {
    **{status.value: codes[0] for status, codes in _CODES.items()},
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "RESOURCE_EXHAUSTED",
    HTTPStatus.BAD_GATEWAY: "UNAVAILABLE",  # From a proxy.
}


def status_of(code: str) -> HTTPStatus:
    return _STATUSES.get(code, HTTPStatus.INTERNAL_SERVER_ERROR)


def code_of(status: int) -> str:
    return _CODE_OF.get(status, "UNKNOWN")


def is_rest(address: object) -> bool:
    return isinstance(address, str) and address.lower().startswith(("http://", "https://"))


def base_url(address: str) -> str:
    """It may end in the path under which a proxy has the server."""
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found["port"] or 1) < 65536 or "/v1/models" in found["prefix"]:
        without_password = re.sub(r"//[^/]*@", "//...@", address)
        raise InputError(
            f"{without_password!r} is not a REST address. Give http://HOST:PORT without "
            "/v1/models, such as http://localhost:8501."
        )
    return address.rstrip("/")


def model_path(spec: Any) -> str:
    """The path of a ModelSpec's status, to which the other calls add."""
    path = f"/v1/models/{quote(spec.name, safe='')}"
    if spec.HasField("version"):
        return f"{path}/versions/{spec.version.value}"
    return f"{path}/labels/{quote(spec.version_label, safe='')}" if spec.version_label else path


def parse_path(method: str, path: str) -> tuple[str, Any]:
    """The action and its ModelSpec."""
    if not (found := _PATHS[method].fullmatch(path) if method in _PATHS else None):
        raise InputError(
            f"Malformed request: {method} {path[:200]}. GET /v1/models/NAME[/metadata], or POST "
            "to /v1/models/NAME:predict, :classify or :regress. /versions/N or /labels/LABEL may "
            "follow NAME."
        )
    spec = model_pb2.ModelSpec(name=unquote(found["name"]))
    if found["label"]:
        spec.version_label = unquote(found["label"])
    if found["version"]:
        try:
            spec.version.value = int(found["version"])
        except ValueError:
            raise InputError("The version must be a 64-bit integer.") from None
    return found["action"] or "status", spec
