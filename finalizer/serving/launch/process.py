"""A server in another process: start it, wait for the model, and always clean up."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from finalizer.base.child import Child
from finalizer.base.errors import CheckError, RequestError
from finalizer.base.progress import QUIET_LOGS
from finalizer.serving.client import Client

CHECK_TIMEOUT_SECONDS = 600.0

_NEVER_LOADS = re.compile("No versions of servable|Could not find base path|Waiting for a version")
_LOAD_FAILED = re.compile("Loading servable.* failed|did not become available|failed to load")
_CAUSE = re.compile(r"\berror\b|\bfailed\b|\bfail:|^F\d{4} |: [EF] |illegal instr", re.IGNORECASE)
_NOISE = re.compile(r"cuda|cudnn|cufft|cublas|cuInit", re.IGNORECASE)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def socket_parent() -> str:
    """Where a scratch folder can hold a Unix socket, whose path is a URI of 103 bytes at most."""
    folder = tempfile.gettempdir()
    return folder if re.fullmatch(r"[\w./-]{1,70}", folder, re.ASCII) else "/tmp"


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    """A private folder. While it exists, SIGTERM unwinds the stack instead of killing at once."""
    unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with contextlib.ExitStack() as stack:
        if unhandled and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield stack.enter_context(tempfile.TemporaryDirectory(prefix="finalizer-", dir=parent))


class ServerProcess:
    """Runs `start`. On exit it runs `remove`, ends the process and deletes `folder`."""

    def __init__(
        self,
        start: Sequence[str],
        folder: str,
        remove: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        variables = {**os.environ, **(environment or {})}
        # With the command's log settings, a server would not say why it failed.
        self._environment = {k: v for k, v in variables.items() if k not in QUIET_LOGS}
        self._job = (start, remove, folder)

    def __enter__(self) -> ServerProcess:
        self._guard = Child("finalizer.serving.launch.guard:main", self._environment)
        self._guard.send(self._job)
        return self

    def __exit__(self, *_: object) -> None:
        self._guard.close(kill=False)

    def log(self) -> str:
        return self._guard.log()

    def has_ended(self) -> bool:
        return self._guard.status is not None

    def wait_for(self, client: Client, description: str) -> None:
        """Returns once the model answers. Raises with the log's cause as soon as it never will."""
        deadline = time.monotonic() + CHECK_TIMEOUT_SECONDS
        while True:
            try:
                return client.wait_until_ready(0.5)
            except RequestError as error:
                if self.has_ended():
                    what = f"ended with status {self._guard.status} before serving the model"
                elif error.code != "DEADLINE_EXCEEDED":
                    what = f"could not serve the model ({error})"
                elif _NEVER_LOADS.search(self.log()):
                    what = (
                        "cannot see the model's temporary copy. Set TMPDIR to a folder it can read"
                    )
                elif time.monotonic() > deadline:
                    what = f"did not serve the model within {CHECK_TIMEOUT_SECONDS:g} s"
                else:
                    continue
            raise CheckError(
                f"{description} {what}. Its log says:\n{cause_in(self.log())}",
                blames_model=bool(_LOAD_FAILED.search(self.log())),
            )


def cause_in(log: str) -> str:
    """The last lines that report a failure, or else the last lines."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    causes = [line for line in lines if _CAUSE.search(line) and not _NOISE.search(line)]
    return "\n".join(f"  {line[:1500]}" for line in (causes or lines)[-5:]) or "  (nothing)"
