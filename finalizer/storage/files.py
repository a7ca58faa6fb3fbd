"""Paths and folders, local or behind `tf.io.gfile`."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from finalizer.base.errors import InputError
from finalizer.storage import gfile, scratch
from finalizer.storage.gfile import is_local as is_local
from finalizer.storage.write_errors import naming_a_full_disk, shown_as, writing_in

PathLike = str | os.PathLike[str]

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
PATTERN_CHARACTERS = {"[", "\\"} - {os.sep}  # A path with * or ? still matches itself.
_NAME_BYTES, _PATH_BYTES = 255, 4095


def as_path(path: PathLike | bytes) -> str:
    """A `str` that TensorFlow can take, without a trailing slash. Estimator hands out `bytes`."""
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise InputError(f"Expected a path, got {path!r}. Pass a str or an os.PathLike.")
    text = _plain(os.fsdecode(path))
    _check_name(text)
    if not is_local(text):
        scheme = text.partition("://")[0]
        if scheme not in gfile.remote().get_registered_schemes():
            raise InputError(
                f"{text}: this TensorFlow has no file system for {scheme}://. Use a local path, "
                "or first import a package that adds one, such as tensorflow_io."
            )
    return text


def _plain(path: str) -> str:
    text = path.removeprefix("file://")
    if not is_local(text):
        return text if text.endswith("://") else text.rstrip("/")
    drive, rest = os.path.splitdrive(text)
    return drive + (rest.rstrip(f"/{os.sep}") or rest[:1])


def _check_name(path: str) -> None:
    try:
        encoded = path.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"The name {path!r} is not UTF-8, as TensorFlow needs. Rename it."
        ) from None
    if is_local(path) and os.fsdecode(encoded) != path:
        raise InputError(f"This locale cannot spell {path!r}. Set PYTHONUTF8=1.")
    if b"\0" in encoded:
        raise InputError(f"The name {path!r} has a NUL character. Remove it.")
    longest = max(map(len, encoded.replace(os.sep.encode(), b"/").split(b"/")))
    if is_local(path) and (longest > _NAME_BYTES or len(encoded) > _PATH_BYTES):
        raise InputError(
            f"The path {path[:60]}... is too long: a name has at most {_NAME_BYTES} bytes, and a "
            f"path {_PATH_BYTES}. Use a shorter one."
        )


def has_graph(folder: str) -> bool:
    return any(gfile.exists(os.path.join(folder, name)) for name in GRAPH_FILES)


def refuse_dangling_link(path: str) -> None:
    """Names the link, if one that leads nowhere is why `path` is not there."""
    for step in (path, *map(str, PurePath(path).parents)) if is_local(path) else ():
        if os.path.islink(step) and not os.path.exists(step):
            raise InputError(
                f"{step} is a dangling link: it points to {os.readlink(step)!r}, which does not "
                "exist. Repair the link or remove it."
            )


def check_destination(path: str) -> None:
    """Refuses a place that cannot be written, or from which no weights could be loaded."""
    whole = os.path.abspath(path) if is_local(path) else path
    _check_name(whole)
    refuse_dangling_link(path)
    if found := PATTERN_CHARACTERS.intersection(whole):
        raise InputError(
            f"A model in {whole} could not be loaded: TensorFlow reads the {min(found)} in its "
            "path as a glob pattern. Choose a path without one."
        )


def list_folder(folder: str) -> list[str]:
    """The names in a folder, sorted. `tf.io.gfile` fails if any is not UTF-8."""
    entries = os.listdir(folder) if is_local(folder) else gfile.remote().listdir(folder)
    return sorted({entry.strip("/").partition("/")[0] for entry in entries} - {""})


def list_files(folder: str) -> list[str]:
    """Every file below `folder`, relative to it, with a SavedModel's graph file last."""
    found = [path.removeprefix(folder).lstrip(f"/{os.sep}") for path in _files_below(folder, ())]
    return sorted(found, key=lambda name: (name in GRAPH_FILES, name))


def _files_below(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        raise InputError(f"{folder} is a link to a folder that holds it. Remove the link.")
    try:
        names = list_folder(folder)
    except OSError as error:
        raise InputError(
            f"Cannot read {folder}: {error.strerror}. Check its permissions."
        ) from error
    for path in (os.path.join(folder, name) for name in names):
        _check_name(path)
        if gfile.isdir(path):
            yield from _files_below(path, (*above, real))
        elif gfile.exists(path):  # Some stores list by prefix.
            yield path
        else:
            refuse_dangling_link(path)


def folder_bytes(folder: str) -> int:
    return sum(gfile.size(os.path.join(folder, name)) for name in list_files(folder))


def copy_folder(source: str, destination: str, names: Iterable[str] | None = None) -> None:
    """Copies with the graph file last: until then, no loader takes the folder for a model."""
    gfile.makedirs(destination)
    for name in list_files(source) if names is None else names:
        original, copy = os.path.join(source, name), os.path.join(destination, name)
        gfile.makedirs(os.path.dirname(copy))
        gfile.copy(original, copy)
        if not is_local(destination) and not _same_bytes(original, copy):
            raise InputError(f"{copy} did not read back as written. Check that store and retry.")


def _same_bytes(first: str, second: str) -> bool:
    with gfile.opened(second) as other:
        is_start = all(chunk == other.read(len(chunk)) for chunk in gfile.chunks(first))
    return is_start and gfile.size(first) == gfile.size(second)


def remove_tree(folder: str) -> None:
    """Removes a folder, if it is there. A link goes, and what it points to stays.

    `tf.io.gfile.rmtree` follows links, and would empty their targets.
    """
    folder = _plain(folder)  # With a trailing slash, a link would stand for its target.
    if not is_local(folder):
        store = gfile.remote()
        with contextlib.suppress(*gfile.errors("NotFoundError")):
            store.rmtree(folder)
    elif os.path.isdir(folder) and not os.path.islink(folder):
        shutil.rmtree(folder)
    elif os.path.lexists(folder):
        os.unlink(folder)


@contextlib.contextmanager
def temporary_folder(label: str) -> Iterator[str]:
    """A new, empty local folder, removed on exit. Errors call a folder in it `label`."""
    with (
        tempfile.TemporaryDirectory(prefix="finalizer-") as folder,
        shown_as(folder, label),
        naming_a_full_disk(tempfile.gettempdir()),
    ):
        yield folder


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """`folder` itself if it is local, else a temporary local copy."""
    if is_local(folder):
        yield folder
        return
    with temporary_folder(folder) as temporary:
        copy_folder(folder, copy := os.path.join(temporary, "model"))
        yield copy


@contextlib.contextmanager
def staging_folder(parent: str, label: str | None = None) -> Iterator[str]:
    """A new, empty local folder for building what will go into `parent`. Removed on exit.

    For a local `parent` it lies inside, so that a rename is atomic, under a name that servers
    ignore. Folders made on the way to `parent` go too, unless something was put in them.
    A failed write raises InputError, and errors call a folder in it `label`.
    """
    label = label or os.path.join(parent, "<new version>")
    if not is_local(parent):
        with temporary_folder(label) as staging, writing_in(parent):
            yield staging
        return
    check_destination(parent)
    scratch.remove_dead(whole := os.path.abspath(parent))
    steps = (PurePath(whole), *PurePath(whole).parents)
    missing = [step for step in steps if not os.path.lexists(step)]
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, missing)
        try:
            staging = stack.enter_context(scratch.claimed_folder(whole))
        except OSError as error:
            raise InputError(
                f"Cannot write in {parent}: {error.strerror}. Choose a writable folder."
            ) from error
        stack.callback(remove_tree, staging)
        with shown_as(staging, label), writing_in(parent):
            yield staging


def _remove_if_empty(folders: Iterable[PathLike]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def move_into_place(staged: str, destination: str) -> None:
    """Moves a finished local folder to `destination`. Raises FileExistsError if that is taken."""
    if gfile.exists(destination):
        raise FileExistsError(destination)
    if not is_local(destination):
        try:
            with writing_in(destination):
                copy_folder(staged, destination)
        except BaseException:
            with contextlib.suppress(*gfile.failures()):
                remove_tree(destination)
            raise
        return
    for name in list_files(staged):
        flush(os.path.join(staged, name))
    try:
        os.rename(staged, destination)  # Fails, and replaces nothing, if a rival's files are there.
    except OSError as error:
        if os.path.lexists(destination):
            raise FileExistsError(destination) from error
        raise


def flush(path: str) -> None:
    """Without this, a power cut after the rename could leave a visible folder of empty files."""
    if not is_local(path):
        return
    # Windows flushes only what is open for writing.
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
