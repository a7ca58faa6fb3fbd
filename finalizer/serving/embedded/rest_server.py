"""The REST API on waitress: its socket, its limits and its headers."""

from __future__ import annotations

import contextlib
import gzip
import logging
import re
import socket
import threading
import zlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from finalizer.base.cpus import schedulable_cpus
from finalizer.base.errors import InputError, RequestError
from finalizer.base.progress import log
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.rest_api import Document, answer
from finalizer.serving.embedded.version_table import VersionTable
from finalizer.serving.protocol.channel import EMBEDDED_HEADER
from finalizer.serving.rest.routes import parse_path, status_of
from finalizer.serving.rest.text import dumps

try:
    import waitress
    from waitress import wasyncore
except ImportError as error:
    raise InputError("--rest_api_port needs waitress: pip install 'tf-finalizer[rest]'.") from error

_CORS_HEADERS = [
    ("Access-Control-Allow-Origin", "*"),
    ("Access-Control-Allow-Methods", "POST, GET"),
    ("Access-Control-Allow-Headers", "Content-Type"),
]
_MAX_CONNECTIONS = 1000


class _Application:
    def __init__(self, versions: VersionTable, flags: Flags) -> None:
        self._versions, self._limit = versions, flags.rest_api_max_body_bytes
        self._timeout = flags.rest_api_timeout_in_ms / 1000 or None
        self._headers = [("Content-Type", "application/json"), EMBEDDED_HEADER]
        self._headers += _CORS_HEADERS if flags.rest_api_enable_cors_support else []

    def __call__(self, request: dict[str, Any], respond: Callable[..., Any]) -> list[bytes]:
        try:
            status, document = self._answer(request)
        except (InputError, RequestError) as error:
            status = status_of(getattr(error, "code", "INVALID_ARGUMENT"))
            document = {"error": str(error).encode(errors="backslashreplace").decode()}
        body = b"" if document is None else dumps(document) + b"\n"
        headers = [*self._headers, ("Content-Length", str(len(body)))]
        respond(f"{status.value} {status.phrase}", headers)
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    def _answer(self, request: dict[str, Any]) -> tuple[HTTPStatus, Document | None]:
        # As it was sent, since a name may hold an escaped "/" or ":".
        method, path = request["REQUEST_METHOD"], request["REQUEST_URI"]
        path = re.sub(r"^https?://[^/]*", "", path)
        if not path.lower().startswith("/v1/"):
            raise RequestError("The API is under /v1/models/NAME.", code="NOT_FOUND")
        if method == "OPTIONS":
            if not re.search("https?://", request.get("HTTP_ORIGIN", "")):
                raise InputError("A CORS preflight needs an Origin header.")
            return HTTPStatus.OK, None
        action, spec = parse_path(method, path)
        if len(body := self._body(request)) > self._limit:
            message = f"The body exceeds --rest_api_max_body_bytes={self._limit} once unzipped."
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, {"error": message}
        return HTTPStatus.OK, answer(self._versions, action, spec, body, self._timeout)

    def _body(self, request: dict[str, Any]) -> bytes:
        if "gzip" not in request.get("HTTP_CONTENT_ENCODING", ""):
            return request["wsgi.input"].read()
        try:
            return gzip.GzipFile(fileobj=request["wsgi.input"], mode="rb").read(self._limit + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"The body is not gzip, as its header says: {error}.") from None


@contextlib.contextmanager
def listening_for_rest(versions: VersionTable, flags: Flags) -> Iterator[None]:
    """Serves until the block ends."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of each waiting request.
    channels: dict[int, Any] = {}
    server = waitress.create_server(
        _Application(versions, flags),
        map=channels,
        sockets=[_bound(flags)],
        threads=flags.rest_api_num_threads or 4 * schedulable_cpus(),
        max_request_body_size=flags.rest_api_max_body_bytes + 1,  # The least that it refuses.
        connection_limit=_MAX_CONNECTIONS,
        asyncore_use_poll=True,  # select() fails on a descriptor above 1023.
    )
    loop = threading.Thread(target=server.run, name="finalizer-rest", daemon=True)
    loop.start()
    try:
        log.info("The REST API is at http://%s:%d", flags.url_host, flags.rest_api_port)
        if flags.ssl_config_file:
            log.warning("As in TF Serving, the REST port has no TLS and asks for no certificate.")
        yield
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))  # In the loop's thread.
        loop.join()


def _bound(flags: Flags) -> socket.socket:
    host, port = flags.host.strip("[]"), flags.rest_api_port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot listen on {flags.url_host}:{port}: it is in use or is not this machine's. "
            "Try another --rest_api_port."
        ) from error
