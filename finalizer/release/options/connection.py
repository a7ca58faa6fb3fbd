"""The options of the commands that can call a running server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from finalizer.base.errors import InputError
from finalizer.base.options import Options, option
from finalizer.check.options import ServerOption

if TYPE_CHECKING:
    from finalizer.serving.protocol.channel import Pem


def _pem(help: str) -> Any:
    return option(help, default=None, in_python="Bytes work too.", metavar="PEM")


class ChannelOptions(Options):
    label: str | None = option(
        "Call the version that the server has under this label.", default=None
    )
    tls: bool = option("Connect with TLS. Each of the next four options implies it.", default=False)
    root_certificates: Pem = _pem("A file of certificates to trust in place of the public ones.")
    private_key: Pem = _pem("Your private key's file, for mutual TLS.")
    certificate_chain: Pem = _pem("Your certificate chain's file, for mutual TLS.")
    server_name: str | None = option(
        "The name in the server's certificate, if it is not HOST.", default=None
    )


class ClientOptions(ChannelOptions):
    """The keywords of `Client`. None leaves its default."""

    version: int | None = option(
        "The version to call on a running server. By default, the newest.", default=None
    )
    timeout: float | None = option("Seconds to allow each request to that server.", default=None)
    retries: int | None = option(
        "How often to repeat a request that ends in UNAVAILABLE. A benchmark never does.",
        default=None,
        flag=None,
    )


class RunningServerOptions(ClientOptions, ServerOption):
    """`server` may be the address of a server that is running already."""

    server: str = option(
        default="auto",
        kw_only=False,
        in_python='Or the "HOST:PORT" of a running server, after "http://" for REST.',
        in_command="Or the HOST:PORT of a running server, after http:// for REST.",
    )
    model_name: str | None = option("The model's name on a running server.", default=None)

    @property
    def is_running(self) -> bool:
        return isinstance(self.server, str) and ":" in self.server

    @property
    def connection(self) -> dict[str, Any]:
        return self.given(ClientOptions)

    def _require_folder(self, model: object, *only_for_running: str) -> None:
        """For a server that the command starts itself."""
        names = (*self.connection, "model_name", *only_for_running)
        if unused := [name for name in names if getattr(self, name) is not None]:
            raise InputError(
                f"{', '.join(unused)} has no effect unless the server is a HOST:PORT. "
                "Drop it, or name a running server with --server."
            )
        if model is None:
            raise InputError("Give the model's folder, or --server HOST:PORT and --model-name.")
