"""Which versions exist, in which state, and which one a request gets."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorflow_serving.apis import get_model_status_pb2

from finalizer.base.errors import RequestError
from finalizer.serving.embedded.servable import Servable, invalid


@dataclass
class _Version:
    state: str
    servable: Servable | None = None
    error: RequestError | None = None
    requests: int = 0


class VersionTable:
    """Safe to use from several threads. A version is unloaded only after its last request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._models: dict[str, dict[int, _Version]] = {}
        self.labels: Mapping[str, Mapping[str, int]] = {}

    def put(self, name: str, number: int, loaded: Servable | RequestError | None) -> None:
        """Takes the result of a version's load, or None while it is loading."""
        if isinstance(loaded, RequestError):
            version = _Version("END", error=loaded)
        else:
            version = _Version("AVAILABLE" if loaded else "LOADING", loaded)
        with self._lock:
            self._models.setdefault(name, {})[number] = version

    def unload(self, name: str, number: int) -> None:
        with self._lock:
            version = self._models[name][number]
            version.state = "UNLOADING"
            _end_if_idle(version)

    def unload_all(self) -> None:
        for name in self.names():
            for number in self.numbers(name, "AVAILABLE"):
                self.unload(name, number)

    def names(self) -> list[str]:
        with self._lock:
            return list(self._models)

    def numbers(self, name: str, state: str) -> set[int]:
        with self._lock:
            return {n for n, each in self._models.get(name, {}).items() if each.state == state}

    def failures(self, name: str) -> dict[int, RequestError]:
        with self._lock:
            return {n: each.error for n, each in self._models.get(name, {}).items() if each.error}

    @contextlib.contextmanager
    def lease(self, spec: Any) -> Iterator[tuple[int, Servable]]:
        """The version that a ModelSpec means, kept loaded until the block ends."""
        with self._lock:
            number = self._resolve(spec)
            version = self._models[spec.name][number]
            version.requests += 1
        try:
            assert version.servable is not None
            yield number, version.servable
        finally:
            with self._lock:
                version.requests -= 1
                _end_if_idle(version)

    def _resolve(self, spec: Any) -> int:
        if not spec.name:
            raise invalid("The ModelSpec is missing, or has no name.")
        versions = self._models.get(spec.name, {})
        available = [number for number, each in versions.items() if each.state == "AVAILABLE"]
        choice = spec.WhichOneof("version_choice")
        if choice is None:
            if not available:
                raise _not_found(f"No version of the model is available: Latest({spec.name}).")
            return max(available)
        number = spec.version.value
        if choice == "version_label":
            number = self.labels.get(spec.name, {}).get(spec.version_label)
            if number is None:
                raise invalid(f"The model {spec.name!r} has no label {spec.version_label!r}.")
        if number not in available:
            raise _not_found(f"That version is not available: Specific({spec.name}, {number}).")
        return number

    def status(self, spec: Any) -> Any:
        """A GetModelStatusResponse. As in TF Serving, a label is ignored."""
        response = get_model_status_pb2.GetModelStatusResponse()
        pinned = spec.HasField("version")
        with self._lock:
            for number, version in sorted(self._models.get(spec.name, {}).items(), reverse=True):
                if not pinned or number == spec.version.value:
                    error = version.error
                    status = (
                        {"error_code": error.code, "error_message": str(error)} if error else {}
                    )
                    entry = response.model_version_status.add(
                        version=number, state=version.state, status=status
                    )
                    entry.status.SetInParent()
        if not response.model_version_status:
            which = f"version {spec.version.value}" if pinned else "any versions"
            raise _not_found(f"Could not find {which} of the model {spec.name!r}.")
        return response


def _end_if_idle(version: _Version) -> None:
    if version.state == "UNLOADING" and not version.requests:
        if version.servable is not None:
            version.servable.close()
        version.state, version.servable = "END", None


def _not_found(message: str) -> RequestError:
    return RequestError(message, code="NOT_FOUND")
