"""File operations that import TensorFlow, which takes seconds, only for a path with a scheme."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import Any

from finalizer.base.imports import import_tensorflow

_CHUNK_BYTES = 16 << 20


def is_local(path: str) -> bool:
    return "://" not in path


def remote() -> Any:
    return import_tensorflow().io.gfile


def errors(*names: str) -> tuple[type[Exception], ...]:
    """These of `tf.errors`, if TensorFlow is there to raise them. Call it in the `except`."""
    tf = sys.modules.get("tensorflow")
    return tuple(getattr(tf.errors, name) for name in names) if tf else ()


def failures(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """All that a file operation raises, and `others`."""
    return (OSError, *errors("OpError"), *others)


def cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(getattr(error, "message", error)).rstrip(".")


def exists(path: str) -> bool:
    return os.path.exists(path) if is_local(path) else remote().exists(path)


def isdir(path: str) -> bool:
    return os.path.isdir(path) if is_local(path) else remote().isdir(path)


def size(path: str) -> int:
    return os.path.getsize(path) if is_local(path) else remote().stat(path).length


def modified(path: str) -> float:
    return os.path.getmtime(path) if is_local(path) else remote().stat(path).mtime_nsec / 1e9


def makedirs(path: str) -> None:
    if is_local(path):
        os.makedirs(path, exist_ok=True)
    else:
        remote().makedirs(path)


def opened(path: str, mode: str = "rb") -> Any:
    return open(path, mode) if is_local(path) else remote().GFile(path, mode)


def chunks(path: str) -> Iterator[bytes]:
    with opened(path) as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def read(path: str) -> bytes:
    return b"".join(chunks(path))


def copy(source: str, destination: str) -> None:
    """Never overwrites. A local copy is writable, or Windows could neither flush nor delete it."""
    if is_local(source) and is_local(destination):
        mode = os.stat(source).st_mode & 0o777 | stat.S_IWUSR
        os.close(os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
        shutil.copyfile(source, destination)
    else:
        remote().copy(source, destination)


def replace(source: str, destination: str) -> None:
    if is_local(source):
        os.replace(source, destination)
    else:
        remote().rename(source, destination, overwrite=True)


def remove(path: str) -> None:
    """Removes a file, if it is there."""
    action = os.remove if is_local(path) else remote().remove
    with contextlib.suppress(FileNotFoundError, *errors("NotFoundError")):
        action(path)
