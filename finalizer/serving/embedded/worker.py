"""The embedded server in a child process: for another oneDNN setting, or a request that may crash.

TensorFlow reads that setting once in a process. Importing it takes seconds, so one child for each
serves model after model. It ends when idle, or when its input closes, however the parent ends.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from finalizer.base.child import Child, ChildEnded
from finalizer.base.errors import CheckError, RequestError
from finalizer.runtime.op_libraries import load_op_sources, op_sources
from finalizer.runtime.private import onednn_is_on
from finalizer.runtime.session import SessionModel, server_environment, without_grappler
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.servable import load_servable
from finalizer.serving.embedded.service import listening
from finalizer.serving.embedded.version_table import VersionTable
from finalizer.serving.launch.process import cause_in
from finalizer.storage.saved_model import open_saved_model, unregistered_ops

_IDLE_SECONDS = 120.0


class SettingUnavailableError(CheckError):
    """No model of this kind can be served with the other oneDNN setting."""


class Load(NamedTuple):
    """A model, and how a server is to load it."""

    folder: str
    tags: str
    xla: bool
    grappler: bool = True


@contextlib.contextmanager
def serving_here(load: Load) -> Iterator[tuple[str, SessionModel]]:
    """Serves one model, named "model", in this process. Yields its address and its session."""
    flags = Flags(port=0, saved_model_tags=load.tags, xla_cpu_compilation_enabled=load.xla)
    versions = VersionTable()
    try:
        servable = load_servable(load.folder, flags, None if load.grappler else without_grappler())
    except RequestError as error:
        message = f"The embedded server cannot load the model. {error}"
        raise CheckError(message, blames_model=True) from error
    versions.put("model", 1, servable)
    try:
        with listening(versions, flags) as address:
            yield address, servable.session
    finally:
        versions.unload_all()


def answer_jobs(jobs: Iterator[tuple[Any, ...]]) -> Iterator[str | CheckError | None]:
    """The child's main loop. Each job unloads the last model, and an empty one does no more."""
    with contextlib.ExitStack() as served:
        for job in jobs:
            served.close()
            yield _address(served, *job) if job else None


def _address(
    served: contextlib.ExitStack, load: Load, onednn: bool, sources: tuple[list[str], list[str]]
) -> str | CheckError:
    if onednn_is_on() != onednn:
        return SettingUnavailableError("This build of TensorFlow cannot switch oneDNN.")
    load_op_sources(*sources)
    try:
        return served.enter_context(serving_here(load))[0]
    except CheckError as error:
        if ops := unregistered_ops(open_saved_model(load.folder, load.tags, check=False)):
            return SettingUnavailableError(
                f"That needs a child process, which could not load the ops {', '.join(ops)}."
            )
        return error


class _Worker:
    """The parent's side. Threads take turns."""

    def __init__(self, onednn: bool) -> None:
        self._onednn = onednn
        self._child: Child | None = None
        self._idle: threading.Timer | None = None
        self._lock = threading.RLock()

    def start(self) -> Child:
        """Returns at once, so that the child can import TensorFlow while the caller works."""
        with self._lock:
            if self._child is None or self._child.status is not None:
                self._stop()
                environment = os.environ | server_environment(self._onednn)
                self._child = Child(f"{__name__}:answer_jobs", environment)
            if self._idle:
                self._idle.cancel()
            self._idle = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
            self._idle.daemon = True
            self._idle.start()
            return self._child

    @contextlib.contextmanager
    def serving(self, load: Load) -> Iterator[str]:
        """As `serving_here`, but yields only the address."""
        sources = op_sources(open_saved_model(load.folder, load.tags, check=False).meta_graph)
        with self._lock:
            child = self.start()
            try:
                if isinstance(reply := child.ask((load, self._onednn, sources)), str):
                    yield reply
                    child.ask(())
            except (ChildEnded, RequestError) as error:
                cause = cause_in(child.log())
                self._stop()
                message = f"The embedded server's process stopped. Its log says:\n{cause}"
                raise CheckError(message, blames_model=isinstance(error, RequestError)) from error
            except BaseException:
                self._stop()
                raise
            self.start()  # The idle time counts from here.
            if isinstance(reply, CheckError):
                raise reply

    def _stop_if_idle(self) -> None:
        with self._lock:
            if threading.current_thread() is self._idle:
                self._stop()

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            child.close()


# By process id too: a forked child must not share its parent's.
_workers: dict[tuple[int, bool], _Worker] = {}


def worker(onednn: bool) -> _Worker:
    return _workers.setdefault((os.getpid(), onednn), _Worker(onednn))


@atexit.register
def _stop_workers() -> None:
    for onednn in (True, False):
        worker(onednn)._stop()
