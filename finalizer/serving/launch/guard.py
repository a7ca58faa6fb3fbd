"""Runs a server, and removes every trace of it when the program that asked for it is done.

It runs in a child process, which gets a SIGTERM however that program ends, even by SIGKILL. It
imports only the standard library, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NoReturn


def main(jobs: Iterator[tuple[list[str], list[str], str]]) -> NoReturn:
    """Takes one job, the arguments of a ServerProcess, and exits with the server's status."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    start, remove, folder = next(jobs)
    try:
        server = subprocess.Popen(start, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"error: cannot run {start[0]}: {error.strerror}", flush=True)
        status = 127
    else:
        while server.poll() is None and not signals:
            time.sleep(0.01)
        status = server.poll() or 0
        if remove:
            _remove_container(server, remove)
        if server.poll() is None:
            _kill(server)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(status if status >= 0 else 128 - status)


def _remove_container(client: subprocess.Popen[bytes], remove: list[str]) -> None:
    """The engine may still be creating the container, so repeat until its client has ended."""
    deadline = time.monotonic() + 30
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(remove, capture_output=True, timeout=30, check=False)
        try:
            client.wait(0.5)
        except subprocess.TimeoutExpired:
            if time.monotonic() < deadline:
                continue
        return


def _kill(server: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        server.kill()
    else:
        os.killpg(server.pid, signal.SIGKILL)  # The command may be a script around the server.
    server.wait()
