"""Replaces a state file so that a reader finds the old text or the new, and never a part."""

from __future__ import annotations

import contextlib
import os
import shutil

from finalizer.storage import gfile, scratch
from finalizer.storage.files import flush


def write_atomically(path: str, text: str, *, keeps_access: bool = False) -> None:
    """With `keeps_access`, whoever could read the old file, or a link to it, finds the new one."""
    is_kept = keeps_access and os.path.exists(path)
    path = os.path.realpath(path) if is_kept else path
    temporary = os.path.join(os.path.dirname(path), scratch.new_name())
    try:
        with gfile.opened(temporary, "wb") as file:
            file.write(text.encode())
        flush(temporary)
        if is_kept:
            _copy_access(path, temporary)
        gfile.replace(temporary, path)
    finally:
        gfile.remove(temporary)


def _copy_access(source: str, destination: str) -> None:
    shutil.copymode(source, destination)
    old = os.stat(source)
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(PermissionError):
            os.chown(destination, owner, group)
