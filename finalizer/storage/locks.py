"""Locks on local folders, which end with the process that holds them."""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Waits for its turn. An object store has no locks, nor have some file systems."""
    if "://" in folder:
        yield
    elif sys.platform == "win32":
        with _locked_through_a_file(folder):
            yield
    else:
        with flocked(folder, wait=True):
            yield


@contextlib.contextmanager
def flocked(folder: str, *, wait: bool) -> Iterator[bool | None]:
    """Gives whether it has the lock, or None where there are no such locks."""
    if sys.platform == "win32":
        yield None
        return
    import fcntl

    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        is_ours: bool | None = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork shares the lock.
        except OSError as error:
            is_ours = False if isinstance(error, BlockingIOError) else None
        yield is_ours


@contextlib.contextmanager
def _locked_through_a_file(folder: str) -> Iterator[None]:
    """Windows cannot open a folder."""
    crt: Any = importlib.import_module("msvcrt")
    with open(os.path.join(folder, ".finalizer.lock"), "ab") as file:
        while True:
            try:
                crt.locking(file.fileno(), crt.LK_LOCK, 1)
                break
            except OSError as error:
                if error.errno != errno.EDEADLK:  # That only says that ten seconds have passed.
                    raise
        try:
            yield
        finally:
            crt.locking(file.fileno(), crt.LK_UNLCK, 1)
