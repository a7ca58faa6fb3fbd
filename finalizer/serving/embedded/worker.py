"""The embedded server in a child process: for another oneDNN setting, or a request that may crash.

TensorFlow reads that setting once in a process. Importing it takes seconds, so one child for each
serves model after model. It ends when idle, or when its input closes, however the parent ends.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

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
# Unlike multiprocessing, this never imports the user's script. Replies get a descriptor of their
# own, since an imported package may print.
_START = (
    "import os, sys; sys.path[:] = sys.argv[1:]; replies = os.dup(1); os.dup2(2, 1); "
    f"from {__name__} import answer_jobs; answer_jobs(replies)"
)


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
    versions.set_available("model", 1, servable)
    try:
        with listening(versions, flags) as address:
            yield address, servable.session
    finally:
        versions.unload_all()


def answer_jobs(reply_descriptor: int) -> None:
    """The child's main loop: a line of JSON in, a line of JSON out. Each job unloads the last."""
    with contextlib.ExitStack() as served, open(reply_descriptor, "w") as replies:
        for line in sys.stdin:
            served.close()
            print(json.dumps(_answer(json.loads(line), served)), file=replies, flush=True)


def _answer(job: dict[str, Any], served: contextlib.ExitStack) -> dict[str, Any]:
    if not job:
        return {}
    if onednn_is_on() != job["onednn"]:
        return {"unavailable": "This build of TensorFlow has no such setting."}
    load_op_sources(*job["op_sources"])
    load = Load(*job["load"])
    try:
        address, _ = served.enter_context(serving_here(load))
    except CheckError as error:
        if ops := unregistered_ops(open_saved_model(load.folder, load.tags, check=False)):
            return {"unavailable": f"A second process could not load {', '.join(ops)}."}
        return {"error": str(error)}
    return {"address": address}


class _Worker:
    """The parent's side. Threads take turns."""

    def __init__(self, onednn: bool) -> None:
        self._onednn = onednn
        self._process: subprocess.Popen[str] | None = None
        self._idle: threading.Timer | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        """Returns at once, so that the child can import TensorFlow while the caller works."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env=os.environ | server_environment(self._onednn),
                    text=True,
                    start_new_session=True,
                )
            if self._idle:
                self._idle.cancel()
            self._idle = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
            self._idle.daemon = True
            self._idle.start()

    @contextlib.contextmanager
    def serving(self, load: Load) -> Iterator[str]:
        """As `serving_here`, but yields only the address."""
        sources = op_sources(open_saved_model(load.folder, load.tags, check=False).meta_graph)
        with self._lock:
            self.start()
            reply = self._ask({"load": load, "onednn": self._onednn, "op_sources": sources})
            if "unavailable" in reply:
                raise SettingUnavailableError(reply["unavailable"])
            if "error" in reply:
                raise CheckError(reply["error"], blames_model=True)
            try:
                yield reply["address"]
            except RequestError as error:
                raise self._stopped(blames_model=True) from error
            except BaseException:
                self._stop()
                raise
            self._ask({})
            self.start()  # The idle time counts from here.

    def _ask(self, job: dict[str, Any]) -> dict[str, Any]:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())
        except (OSError, ValueError):
            raise self._stopped(blames_model=False) from None
        except BaseException:
            self._stop()  # Or its late reply would be taken for the next job's.
            raise

    def _stopped(self, *, blames_model: bool) -> CheckError:
        self._log.seek(0)
        cause = cause_in(self._log.read().decode(errors="replace"))
        self._stop()
        message = f"The embedded server's second process stopped. Its log says:\n{cause}"
        return CheckError(message, blames_model=blames_model)

    def _stop_if_idle(self) -> None:
        with self._lock:
            if threading.current_thread() is self._idle:
                self._stop()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), self._log, process:
                process.kill()


# By process id too: a forked child must not share its parent's.
_workers: dict[tuple[int, bool], _Worker] = {}


def worker(onednn: bool) -> _Worker:
    return _workers.setdefault((os.getpid(), onednn), _Worker(onednn))


@atexit.register
def _stop_workers() -> None:
    for onednn in (True, False):
        worker(onednn)._stop()
