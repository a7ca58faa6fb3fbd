"""A model folder's `checkpoint` file, and the list of cached keys that a checkpoint carries."""

from __future__ import annotations

import contextlib
import json
import os
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.runtime.protos import checkpoint_state_pb2
from finalizer.runtime.session import Array
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.files import (
    PathLike,
    as_path,
    flush,
    is_local,
    list_folder,
    refuse_dangling_link,
)
from finalizer.storage.links import holds, places_behind
from finalizer.storage.small_files import write_atomically

# A tensor and not a file beside the checkpoint, so that it is copied and deleted with it.
CACHED_KEYS = "_FINALIZER_CACHED_KEYS"
_FORMAT_VERSION = 1
_STATE_FILE = "checkpoint"


class MissingCheckpointError(InputError):
    """There is no checkpoint at the path, or there is none any more."""


@dataclass(frozen=True)
class CachedKeys:
    """The keys that were computed from the weights beside them.

    `precompute` keys belong to no variable of the training graph. `run_at_end` keys do.
    """

    precompute: tuple[str, ...] = ()
    run_at_end: tuple[str, ...] = ()

    def as_tensor(self) -> tuple[str, tf.DType, Array]:
        """The (key, dtype, value) item that `write_checkpoint` takes."""
        record = {
            "format_version": _FORMAT_VERSION,
            "precompute": sorted(self.precompute),
            "run_at_end": sorted(self.run_at_end),
        }
        return CACHED_KEYS, tf.string, np.array(json.dumps(record).encode(), dtype=object)


def read_cached_keys(reader: CheckpointReader) -> CachedKeys:
    """Empty for an ordinary checkpoint."""
    if CACHED_KEYS not in reader.dtypes:
        return CachedKeys()
    try:
        record = json.loads(reader.read(CACHED_KEYS).item())
        if record["format_version"] == _FORMAT_VERSION:
            return CachedKeys(tuple(record["precompute"]), tuple(record["run_at_end"]))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The list of cached keys in {reader.prefix} is damaged. Use another checkpoint."
        ) from error
    raise InputError(
        f"{reader.prefix} lists its cached keys in format {record['format_version']}, and this "
        f"release reads format {_FORMAT_VERSION}. Upgrade tf-finalizer."
    )


def latest_checkpoint(model_dir: PathLike) -> str | None:
    """The prefix that training would resume from, or None if the folder names none."""
    folder = as_path(model_dir)
    name = _read_state(folder).model_checkpoint_path
    return _full_path(folder, name) if name else None


def resolve_checkpoint(path: PathLike) -> str:
    """The prefix that `path` means: a prefix, its index file, or a model folder's latest."""
    given = as_path(path)
    if _is_file(index := f"{given.removesuffix('.index')}.index"):
        return given.removesuffix(".index")
    prefix = latest_checkpoint(given) if tf.io.gfile.isdir(given) else None
    if prefix is None:
        refuse_dangling_link(index)
        refuse_dangling_link(given)
        raise MissingCheckpointError(
            f"There is no checkpoint at {given}. Train the model first, or pass a model folder "
            "or a checkpoint prefix such as model_dir/model.ckpt-100."
        )
    if not _is_file(f"{prefix}.index"):
        refuse_dangling_link(f"{prefix}.index")
        raise InputError(
            f"{given} names {prefix} as its latest checkpoint, but {prefix}.index is missing. "
            "If the folder was moved, correct the paths in its file `checkpoint`."
        )
    return prefix


def new_prefix(model_dir: PathLike, stem: str, step: int | None) -> str:
    """A prefix that was never used, not even by a deleted checkpoint: `final-1f0c9a2e.ckpt-12`.

    Evaluators tell checkpoints apart by path, and many tools read the step from its end.
    """
    suffix = "" if step is None else f"-{step}"
    return os.path.join(as_path(model_dir), f"{stem}-{uuid.uuid4().hex[:8]}.ckpt{suffix}")


def checkpoint_files(prefix: str) -> list[str]:
    """The data files of a prefix, then its index."""
    folder, name = os.path.split(prefix)
    entries = list_folder(folder or ".") if tf.io.gfile.isdir(folder or ".") else []
    data = [each for each in entries if each.startswith(f"{name}.data-") and ".temp" not in each]
    index = [each for each in entries if each == f"{name}.index"]
    return [os.path.join(folder, each) for each in data + index]


def remove_checkpoint(prefix: str) -> None:
    """Removes what there is of a prefix that the state file does not list."""
    for path in [f"{prefix}.meta", *reversed(checkpoint_files(prefix))]:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(path)


def remove_expired(prefix: str) -> None:
    """Retention. A checkpoint stays while a listed one links to its files."""
    folder = os.path.dirname(prefix) or "."
    listed = [_full_path(folder, name) for name in _read_state(folder).all_model_checkpoint_paths]
    needed = [p for each in listed for file in checkpoint_files(each) for p in places_behind(file)]
    if any(holds(file, place) for file in checkpoint_files(prefix) for place in needed):
        return
    try:
        remove_checkpoint(prefix)
    except tf.errors.OpError as error:
        log.warning("The old checkpoint %s was not removed: %s", prefix, error.message)


def make_latest(model_dir: PathLike, prefix: str, *, forget: Collection[str] = ()) -> None:
    """Appends `prefix`, which lies in `model_dir`, to the history, in one rename.

    Other entries stay as they are written, but for the prefixes in `forget`. No file is deleted.
    """
    folder = as_path(model_dir)
    old = _read_state(folder)
    names = list(old.all_model_checkpoint_paths)
    if old.model_checkpoint_path and old.model_checkpoint_path not in names:
        names.append(old.model_checkpoint_path)
    dropped = {canonical_path(each) for each in (*forget, prefix)}
    kept = [canonical_path(_full_path(folder, name)) not in dropped for name in names]

    new = checkpoint_state_pb2.CheckpointState()
    new.model_checkpoint_path = os.path.basename(prefix)
    new.last_preserved_timestamp = old.last_preserved_timestamp
    new.all_model_checkpoint_paths.extend(n for n, keep in zip(names, kept, strict=True) if keep)
    new.all_model_checkpoint_paths.append(new.model_checkpoint_path)
    if names and len(times := old.all_model_checkpoint_timestamps) == len(names):
        # A CheckpointManager pairs these with the paths.
        new.all_model_checkpoint_timestamps.extend(t for t, k in zip(times, kept, strict=True) if k)
        new.all_model_checkpoint_timestamps.append(time.time())

    for path in checkpoint_files(prefix):
        flush(path)
    write_atomically(os.path.join(folder, _STATE_FILE), text_format.MessageToString(new))


def canonical_path(path: PathLike) -> str:
    """One spelling for each place, for comparisons."""
    text = as_path(path)
    return os.path.realpath(text) if is_local(text) else text


def _full_path(folder: str, name: str) -> str:
    return os.path.join(folder, name) if is_local(name) else name


def _is_file(path: str) -> bool:
    # Some stores answer `exists` for any prefix of a name.
    try:
        return not tf.io.gfile.stat(path).is_directory
    except tf.errors.OpError:
        return False


def _read_state(folder: str) -> Any:
    state = checkpoint_state_pb2.CheckpointState()
    path = os.path.join(folder, _STATE_FILE)
    if not _is_file(path):
        return state
    try:
        with tf.io.gfile.GFile(path, "r") as file:
            return text_format.Merge(file.read(), state)
    except (text_format.ParseError, UnicodeError, tf.errors.OpError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Repair it: it needs a line such as "
            'model_checkpoint_path: "model.ckpt-100".'
        ) from error
