"""Keeps the loaded versions in step with the config and with the folders on disk."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from finalizer.base.errors import FinalizerError, InputError, RequestError
from finalizer.base.progress import log
from finalizer.serving.embedded.config import model_configs, server_config, session_config
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.servable import load_servable
from finalizer.serving.embedded.service import listening
from finalizer.serving.embedded.version_table import VersionTable
from finalizer.storage.saved_model import is_keras_file, is_saved_model

_TICK_SECONDS = 0.05


@contextlib.contextmanager
def serving(flags: Flags) -> Iterator[str]:
    """The whole server. Yields its gRPC address once every model in the config can answer."""
    if flags.rest_api_port:  # Before any load, since the extra may be missing.
        from finalizer.serving.embedded.rest_server import listening_for_rest
    manager = _Manager(flags)
    with contextlib.ExitStack() as stack:
        stack.callback(manager.versions.unload_all)
        manager.apply(server_config(flags), wait_for_versions=True)
        if flags.rest_api_port:
            stack.enter_context(listening_for_rest(manager.versions, flags))
        address = stack.enter_context(listening(manager.versions, flags, manager.apply))
        stack.enter_context(manager.polling())
        yield address


class _Manager:
    def __init__(self, flags: Flags) -> None:
        self.versions = VersionTable()
        self._flags, self._session_config = flags, session_config(flags)
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._models: dict[str, Any] = {}
        self._wanted: dict[str, dict[int, str]] = {}  # Folders, by model and version.
        # By model and version: the failures so far, and the time of the next try.
        self._retries: dict[tuple[str, int], tuple[int, float]] = {}
        self._last_warning: dict[str, str] = {}

    def apply(self, config: Any, *, wait_for_versions: bool = False) -> None:
        """Replaces the config, and returns once its new models can answer."""
        models = model_configs(config)
        with self._lock:
            labels = self._checked_labels(models)
            added = [name for name in models if name not in self._models]
            for name in added:
                _check_base_path(models[name], may_be_empty=wait_for_versions)
            self._models, self.versions.labels = models, labels
            self._scan()
            self._reconcile()
        while not all(self._has_started(name) for name in added):
            if self._stopped.wait(_TICK_SECONDS):
                raise RequestError("The server is stopping.", code="UNAVAILABLE")
            self._scan()
            self._reconcile()

    def _checked_labels(self, models: dict[str, Any]) -> dict[str, dict[str, int]]:
        for name, model in models.items():
            available = self.versions.numbers(name, "AVAILABLE")
            for label, number in model.version_labels.items():
                moves = self.versions.labels.get(name, {}).get(label, number) != number
                allowed = self._flags.allow_version_labels_for_unavailable_models and not moves
                if number not in available and not allowed:
                    raise RequestError(
                        f"The label {label!r} cannot point to version {number} of {name!r}, which "
                        "is not available yet. Load the version first or, if the label is new, "
                        "pass --allow_version_labels_for_unavailable_models.",
                        code="FAILED_PRECONDITION",
                    )
        return {name: dict(model.version_labels) for name, model in models.items()}

    def _has_started(self, name: str) -> bool:
        with self._lock:
            if name not in self._models:
                return True  # A later config has dropped it.
            wanted = self._wanted.get(name, {})
            for number, error in self.versions.failures(name).items():
                if number in wanted:
                    raise RequestError(
                        f"Version {number} of {name!r} failed to load. {error.code}: {error}"
                    )
            if not wanted:
                self._warn(name, f"Waiting for a version in {self._models[name].base_path}")
            return bool(wanted) and set(wanted) <= self.versions.numbers(name, "AVAILABLE")

    def _scan(self) -> None:
        with self._lock:
            wanted = {}
            for name, model in self._models.items():
                try:
                    wanted[name] = _by_policy(model, _versions_on_disk(model.base_path))
                except tf.errors.OpError as error:
                    wanted[name] = self._wanted.get(name, {})
                    self._warn(name, f"Cannot list {model.base_path}: {error.message}")
            self._wanted = wanted

    def _reconcile(self) -> None:
        with self._lock:
            for name in dict.fromkeys([*self._wanted, *self.versions.names()]):
                wanted = self._wanted.get(name, {})
                done = self.versions.numbers(name, "AVAILABLE") | set(self.versions.failures(name))
                for number in sorted(set(wanted) - done, reverse=True):
                    self._load(name, number, wanted[number])
                self._unload_unwanted(name, set(wanted))

    def _load(self, name: str, number: int, folder: str) -> None:
        """One attempt. The pause before a retry holds up no other version."""
        failures, not_before = self._retries.get((name, number), (0, 0.0))
        if time.monotonic() < not_before:
            return
        self._retries.pop((name, number), None)
        self.versions.put(name, number, None)
        try:
            servable = load_servable(folder, self._flags, self._session_config)
        except Exception as error:  # Whatever is in that folder, the other versions go on.
            failure = RequestError(str(error), code=getattr(error, "code", "UNKNOWN"))
            message = f"Version {number} of {name!r} failed to load. {failure.code}: {failure}"
            if failures < self._flags.max_num_load_retries:
                pause = self._flags.load_retry_interval_micros / 1e6
                self._retries[name, number] = (failures + 1, time.monotonic() + pause)
                log.warning("%s Trying again in %g s.", message, pause)
            else:
                self.versions.put(name, number, failure)
                log.warning("%s", message)
        else:
            self.versions.put(name, number, servable)
            log.info("Loaded version %d of %r from %s", number, name, folder)

    def _unload_unwanted(self, name: str, wanted: set[int]) -> None:
        for number in self.versions.numbers(name, "LOADING") - wanted:
            self._retries.pop((name, number), None)
            self.versions.unload(name, number)
        available = self.versions.numbers(name, "AVAILABLE")
        unwanted = sorted(available - wanted)
        if wanted and not available & wanted:
            unwanted = unwanted[:-1]  # The newest serves until its replacement can.
        for number in unwanted:
            self.versions.unload(name, number)
            log.info("Unloaded version %d of %r", number, name)

    def _warn(self, topic: str, message: str) -> None:
        if self._last_warning.get(topic) != message:
            self._last_warning[topic] = message
            log.warning("%s", message)

    def _reread_config(self) -> None:
        try:
            self.apply(server_config(self._flags))
            self._last_warning.pop("", None)
        except FinalizerError as error:
            self._warn("", f"Could not apply {self._flags.model_config_file}: {error}")

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        flags = self._flags
        reread = flags.model_config_file_poll_wait_seconds if flags.model_config_file else 0
        jobs = [
            (flags.file_system_poll_wait_seconds, self._scan),
            (_TICK_SECONDS, self._reconcile),
            (reread, self._reread_config),
        ]
        threads = [threading.Thread(target=self._repeat, args=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            for thread in threads:
                thread.join()

    def _repeat(self, seconds: float, job: Callable[[], None]) -> None:
        while seconds and not self._stopped.wait(min(seconds, threading.TIMEOUT_MAX)):
            try:
                job()
            except Exception as error:  # A dead poller would serve a stale version for ever.
                self._warn(job.__name__, f"Polling failed: {error}")


def _versions_on_disk(base_path: str) -> dict[int, str]:
    """Folders by version number. Of two for one number, such as `007` and `7`, the last counts."""
    children = {child.strip("/").partition("/")[0] for child in tf.io.gfile.listdir(base_path)}
    return {
        int(child): os.path.join(base_path, child)
        for child in sorted(children)
        if re.fullmatch(r"-?[0-9]+", child) and abs(int(child)) < 2**63
    }


def _by_policy(model: Any, folders: dict[int, str]) -> dict[int, str]:
    policy, numbers = model.model_version_policy, sorted(folders)
    if policy.HasField("specific"):
        numbers = [number for number in numbers if number in policy.specific.versions]
    elif not policy.HasField("all"):
        numbers = numbers[-max(1, policy.latest.num_versions) :]
    return {number: folders[number] for number in numbers}


def _check_base_path(model: Any, *, may_be_empty: bool) -> None:
    """Where TF Serving would wait for ever, this says why."""
    if is_keras_file(path := model.base_path):
        raise InputError(
            f"{path} is a Keras file, but a base path holds numbered versions. "
            "Make one with `finalizer publish FILE BASE_PATH`."
        )
    try:
        folders = _versions_on_disk(path)
    except tf.errors.OpError as error:
        raise InputError(
            f"The base path {path} is not a readable folder. Make it, or correct the path."
        ) from error
    if not folders and is_saved_model(path):
        raise InputError(
            f"{path} is a SavedModel, but a base path holds numbered versions. "
            "Give its parent folder, or make one with `finalizer publish`."
        )
    if not _by_policy(model, folders) and (folders or not may_be_empty):
        which = f"that its version policy allows, only {sorted(folders)}" if folders else "yet"
        raise InputError(f"{path} has no version of {model.name!r} {which}.")
