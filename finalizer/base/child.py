"""The one way to run our own code in another process.

A crash there is an error that the parent can catch. The child ends when its input closes, so it
never outlives the parent, however that ends. Unlike with multiprocessing, it shares no threads or
settings with the parent, and does not import the user's `__main__` again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from finalizer.base.imports import quick_imports

# Replies get a descriptor of their own, since an imported package may print.
_START = (
    "import os, sys; main, *sys.path[:] = sys.argv[1:]; replies = os.dup(1); os.dup2(2, 1); "
    f"from {__name__} import _run; _run(main, replies)"
)
_LOG_BYTES = 1 << 18


class ChildEnded(Exception):
    """The child ended instead of replying. Its `status` and its `log` say why."""


class Child:
    """Starts `main`, named as "module:function", and returns at once. For one thread at a time.

    `main` takes an iterator of the jobs that are sent, and yields a reply to each that `ask` sent.
    """

    def __init__(self, main: str, environment: Mapping[str, str] | None = None) -> None:
        # Appending keeps the child's writes apart from our reads, which move the shared offset.
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, main, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        """The exit status, or minus the signal that ended it. None while it runs."""
        return self._process.poll()

    def log(self) -> str:
        """The end of what it has printed."""
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES))
        return self._log.read().decode(errors="replace")

    def send(self, job: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # It has ended, which `status` and `ask` show.
            self._process.stdin.write(pickle.dumps(job))
            self._process.stdin.flush()

    def ask(self, job: object, timeout: float = 1e6) -> Any:
        """Sends a job and returns its reply. Raises ChildEnded, or TimeoutError after a kill."""
        assert self._process.stdout
        deadline, timer = time.monotonic() + timeout, threading.Timer(timeout, self._process.kill)
        timer.daemon = True
        try:
            timer.start()
            self.send(job)
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._process.wait()
            raise (ChildEnded if time.monotonic() < deadline else TimeoutError) from None
        except BaseException:
            self._process.kill()  # Or its late reply would be taken for the next job's.
            raise
        finally:
            timer.cancel()

    def close(self, *, kill: bool = True) -> None:
        """Returns once it has ended. Without `kill`, it gets a SIGTERM that it may handle."""
        with contextlib.suppress(OSError), self._log, self._process:
            if kill:
                self._process.kill()
            else:
                self.send(None)  # Closing its input is not enough if we have forked since.


def _run(main: str, reply_descriptor: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The parent may have ignored it.
    try:
        with quick_imports():
            function = pkgutil.resolve_name(main)
        with open(reply_descriptor, "wb", closefd=False) as replies:
            for reply in function(_jobs()):
                pickle.dump(reply, replies)
                replies.flush()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # An orderly exit would wait for the threads that a job has left.


def _jobs() -> Iterator[Any]:
    """A thread reads them, so that the end of the input also ends a job that hangs."""
    jobs = queue.SimpleQueue[Any]()

    def read() -> None:
        try:
            with contextlib.suppress(EOFError), open(0, "rb", closefd=False) as file:
                while (job := pickle.load(file)) is not None:
                    jobs.put(job)
        finally:
            signal.raise_signal(signal.SIGTERM)
            jobs.put(None)

    threading.Thread(target=read, daemon=True).start()
    yield from iter(jobs.get, None)
