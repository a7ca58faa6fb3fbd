"""Hidden scratch folders, and how to tell that the process behind one is dead.

A name says on which running system it was made, and when. Its maker holds a lock on it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from finalizer.storage.locks import flocked

ABANDONED_AFTER_SECONDS = 24 * 60 * 60
_NAME = re.compile(r"\.finalizer-(?:([0-9a-f]{8})-([0-9]+)-)?[0-9a-f]{8,32}")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # Containers share it, as they share locks.


def new_name() -> str:
    return f".finalizer-{_this_system()}-{int(time.time())}-{uuid.uuid4().hex[:12]}"


def is_scratch(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_abandoned_by_name(name: str) -> bool:
    """For a store that has neither locks nor times of folders."""
    found = _NAME.fullmatch(name)
    return bool(found and found[2] and is_long_ago(int(found[2])))


def is_long_ago(seconds: float) -> bool:
    return time.time() - seconds > ABANDONED_AFTER_SECONDS


@contextlib.contextmanager
def claimed_folder(parent: str) -> Iterator[str]:
    """A new local folder, which `remove_dead` leaves alone until the block ends."""
    while True:
        os.makedirs(folder := os.path.join(parent, new_name()))
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(flocked(folder, wait=True))
            if os.path.isdir(folder):  # Else it was taken for dead, just before the lock.
                yield folder
                return


def remove_dead(parent: str) -> None:
    """Removes what killed processes left in a local folder. Failing to is no fault."""
    with contextlib.suppress(OSError):
        for name in filter(is_scratch, os.listdir(parent)):
            with contextlib.suppress(OSError):
                _remove_if_dead(os.path.join(parent, name))


def _remove_if_dead(path: str) -> None:
    if os.path.islink(path):
        return
    with flocked(path, wait=False) as is_free:
        # A lock may not reach another machine, so there only time tells.
        is_from_here = os.path.basename(path).startswith(f".finalizer-{_this_system()}-")
        if (is_free and is_from_here) or (is_free is not False and is_long_ago(_last_write(path))):
            # Renamed first: an owner that is alive after all must find nothing, and not a part.
            os.rename(path, doomed := os.path.join(os.path.dirname(path), new_name()))
            (shutil.rmtree if os.path.isdir(doomed) else os.remove)(doomed)


def _last_write(path: str) -> float:
    return max(each.lstat().st_mtime for each in (Path(path), *Path(path).rglob("*")))


def _this_system() -> str:
    identity = _BOOT_ID.read_text() if _BOOT_ID.exists() else platform.node()
    return hashlib.sha256(identity.encode()).hexdigest()[:8]
