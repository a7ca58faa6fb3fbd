"""Opens a gRPC channel to a model server, in plain text or with TLS."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from finalizer.base.errors import InputError
from finalizer.serving.protocol.codec import MAX_MESSAGE_BYTES
from finalizer.storage.files import PathLike

Pem = PathLike | bytes | None

MESSAGE_LIMITS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
# The embedded server names itself in this header, so that nothing takes it for TF Serving.
EMBEDDED_HEADER = ("finalizer-server", "embedded")

_HOST_AND_PORT = re.compile(r"(?:dns:///)?(\[[\w:.%]+\]|[\w.-]+):(\d{1,5})")


@dataclass(frozen=True)
class Tls:
    """A client's PEM data, and the name that it expects. Without `roots` it trusts public ones."""

    roots: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    chain: bytes | None = None
    server_name: str | None = None

    @classmethod
    def read(cls, roots: Pem, key: Pem, chain: Pem, server_name: str | None) -> Tls:
        if (key is None) != (chain is None):
            raise InputError("A client certificate needs both its private key and its chain.")
        return cls(
            _read_pem(roots, "CERTIFICATE"),
            _read_pem(key, "PRIVATE KEY"),
            _read_pem(chain, "CERTIFICATE"),
            server_name or None,
        )


def open_channel(address: str, tls: Tls | None) -> Any:
    options: list[tuple[str, int | str]] = [
        *MESSAGE_LIMITS,
        # By default a channel inherits others' failures, and waits up to 2 minutes to reconnect.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    if _host(address) in ("localhost", "127.0.0.1", "[::1]"):
        options.append(("grpc.enable_http_proxy", 0))
    if tls is None:
        return grpc.insecure_channel(address, options)
    if tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    credentials = grpc.ssl_channel_credentials(tls.roots, tls.key, tls.chain)
    return grpc.secure_channel(address, credentials, options)


def _host(address: str) -> str:
    if isinstance(address, str):
        if address.startswith("unix:"):
            return "localhost"
        if (match := _HOST_AND_PORT.fullmatch(address)) and 0 < int(match[2]) < 65536:
            return match[1]
    raise InputError(
        f"{address!r} is not a server's address. Give HOST:PORT, such as localhost:8500, or "
        "unix:PATH for gRPC, or http://HOST:PORT for REST."
    )


def _read_pem(source: Pem, kind: str) -> bytes | None:
    if source is None:
        return None
    if isinstance(source, str) and "-----BEGIN" in source:
        source = source.encode()  # As a path, a key would end up in the error below.
    try:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {source!s}: {error.strerror}.") from error
    if f"{kind}-----".encode() not in content:
        where = "the given data" if isinstance(source, bytes) else source
        raise InputError(f"There is no {kind.lower()} in {where}. Give one in PEM form.")
    return content
