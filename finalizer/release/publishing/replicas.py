"""Waits for the servers that poll a model config file to follow it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from finalizer.base.errors import CheckError, InputError, RequestError
from finalizer.base.imports import import_tensorflow
from finalizer.base.progress import log
from finalizer.release.options.labels import PAUSE_SECONDS, TIMEOUT_SECONDS, ModelConfigOptions

if TYPE_CHECKING:
    from finalizer.serving.client import Client

_ADVICE = (
    "See its log. It must have --model_config_file_poll_wait_seconds, and a container must mount "
    "the file's folder, not the file."
)


class Replicas:
    """Without addresses, time stands in for them."""

    def __init__(self, model: str, options: ModelConfigOptions) -> None:
        self._model, self._addresses = model, tuple(options.wait_for or ())
        self._pause = PAUSE_SECONDS if options.wait is None else options.wait
        self._timeout = TIMEOUT_SECONDS if options.wait is None else max(options.wait, 1)

    def require_reachable(self) -> None:
        for address in self._addresses:
            try:
                with self._client(address) as client:
                    client.status()
            except RequestError as error:
                if error.code != "NOT_FOUND":
                    raise InputError(f"Nothing was changed. --wait-for: {error}") from None

    def wait_for_version(self, number: int) -> None:
        """One poll is enough: a server that refuses a label tries again at each later one."""
        if not self._addresses:
            self.pause(f"to load version {number}. With --wait-for, they are asked")
        for address in self._addresses:
            log.info("Waiting for %s to load version %d", address, number)
            try:
                with self._client(address, version=number) as client:
                    client.wait_until_ready(self._timeout)
            except RequestError as error:
                advice = f" {_ADVICE}" if error.code == "DEADLINE_EXCEEDED" else ""
                raise CheckError(
                    f"{address} did not load version {number}, so no label moved. {error}{advice}"
                ) from None

    def wait_for_labels(self, labels: Mapping[str, int]) -> None:
        for address in self._addresses:
            log.info("Waiting for %s to follow the labels", address)
            deadline = time.monotonic() + self._timeout
            for label, number in labels.items():
                with self._client(address, label=label) as client:
                    while (found := _version_at(client)) != f"version {number}":
                        if time.monotonic() > deadline:
                            raise CheckError(
                                f"The config file gives {label!r} version {number}, but {address} "
                                f"still answers with {found}. {_ADVICE}"
                            )
                        time.sleep(0.1)

    def wait_for_poll(self, new_labels: Mapping[str, int]) -> None:
        """Only a new label shows that a server has read the file."""
        if self._addresses and new_labels:
            self.wait_for_labels(new_labels)
        else:
            self.pause("to read the config file")

    def pause(self, why: str) -> None:
        if self._pause:
            log.info("Giving servers %g s (--wait) %s.", self._pause, why)
            time.sleep(self._pause)

    def _client(self, address: str, **which: Any) -> Client:
        import_tensorflow()
        from finalizer.serving.client import Client

        return Client(address, self._model, **which)


def _version_at(client: Client) -> str:
    try:
        return f"version {client.metadata().version}"
    except RequestError as error:
        return str(error).rstrip(".")
