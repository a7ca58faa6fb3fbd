"""Makes a version in an object store, where no folder can be renamed in one step.

A server gives up on a numbered folder that stays incomplete for about five minutes, so the slow
upload goes to a hidden name. TensorFlow would rename that folder object by object, the graph before
the weights, and a server would load it without them. So each file is moved, and the graph last.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from finalizer.base.progress import log
from finalizer.storage import gfile, scratch
from finalizer.storage.files import (
    GRAPH_FILES,
    copy_folder,
    is_local,
    list_files,
    move_into_place,
    remove_tree,
)
from finalizer.storage.write_errors import writing_in

_SERVER_PATIENCE_SECONDS = 5 * 60  # --max_num_load_retries=5, a minute apart.


@contextlib.contextmanager
def uploaded(staged: str, export_base: str) -> Iterator[str]:
    """A staged folder, in the file system of the base. For a local base it is there already."""
    if is_local(export_base):
        yield staged
        return
    hidden = os.path.join(export_base, scratch.new_name())
    try:
        with writing_in(export_base):
            copy_folder(staged, hidden)
        yield hidden
    finally:
        with contextlib.suppress(*gfile.failures()):
            remove_tree(hidden)


def reveal(hidden: str, destination: str) -> None:
    """Moves what `uploaded` gave. Raises FileExistsError if `destination` is taken."""
    if is_local(destination):
        move_into_place(hidden, destination)
        return
    if gfile.exists(destination):
        raise FileExistsError(destination)
    started = time.monotonic()
    try:
        with writing_in(destination):
            for name in list_files(hidden):
                gfile.makedirs(os.path.dirname(target := os.path.join(destination, name)))
                gfile.remote().rename(os.path.join(hidden, name), target)
    except BaseException:
        with contextlib.suppress(*gfile.failures()):
            remove_from_store(destination)
        raise
    if time.monotonic() - started > _SERVER_PATIENCE_SECONDS:
        log.warning(
            "%s was incomplete for over five minutes, so a server may have given up on it. "
            "If it does not load, restart the server, and raise --max_num_load_retries.",
            destination,
        )


def remove_from_store(folder: str) -> None:
    """The graph goes first: a server must never find one whose variables are gone."""
    for name in GRAPH_FILES:
        gfile.remove(os.path.join(folder, name))
    remove_tree(folder)
