"""The final checkpoint of a Keras model or a tf.Module, in the format that it loads from."""

from __future__ import annotations

import contextlib
import os
import uuid
from datetime import datetime, timezone
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.storage.checkpoint_copies import read_back
from finalizer.storage.checkpoint_state import make_latest, new_prefix, remove_checkpoint
from finalizer.storage.files import is_local, list_folder, staging_folder, temporary_folder
from finalizer.storage.write_errors import writing_in
from finalizer.training.failed_checkpoints import FAILED_FOLDER
from finalizer.training.keras.internals import IS_KERAS_3, variables_as_arrays
from finalizer.training.keras.parts import is_keras_model, parts_of, plain

_KERAS_3_SUFFIX = ".weights.h5"


def save_final_checkpoint(model: Any, folder: str, *, is_accepted: bool) -> str:
    """Returns a path that was never used before. The names sort by time.

    One that is not accepted yet is set apart, where no restore of the latest finds it.
    """
    path, saved = _save(model, folder if is_accepted else os.path.join(folder, FAILED_FOLDER))
    _warn_of_missing(model, saved, path)
    return _as_latest(path) if is_accepted else path


def accept_checkpoint(path: str) -> str:
    """Moves one that was set apart to the others, and makes it the latest. Returns its new path."""
    apart, name = os.path.split(path)
    folder = os.path.dirname(apart)
    with writing_in(folder):
        for each in list_folder(apart):
            if each == name or each.startswith(f"{name}."):
                tf.io.gfile.rename(os.path.join(apart, each), os.path.join(folder, each))
    if is_local(apart):
        with contextlib.suppress(OSError):
            os.rmdir(apart)
    return _as_latest(os.path.join(folder, name))


def _as_latest(path: str) -> str:
    if not path.endswith(_KERAS_3_SUFFIX):
        with writing_in(folder := os.path.dirname(path)):
            make_latest(folder, path)
    return path


def try_checkpoint(model: Any) -> None:
    """Raises if the model cannot be saved, and leaves nothing behind."""
    with temporary_folder("<trial checkpoint>") as scratch:
        _save(model, scratch)


def _save(model: Any, folder: str) -> tuple[str, list[Any]]:
    """The checkpoint's path, and the objects that it holds."""
    stem = datetime.now(timezone.utc).strftime("final-%Y%m%dT%H%M%S%f")
    try:
        with writing_in(folder):
            tf.io.gfile.makedirs(folder)
            if IS_KERAS_3 and is_keras_model(model):
                stem = os.path.join(folder, f"{stem}-{uuid.uuid4().hex[:8]}")
                return _save_weights(model, stem), model.variables
            prefix = new_prefix(folder, stem, None)
            return prefix, _save_checkpoint(model, prefix)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(
            f"The weights of {type(model).__name__} cannot be saved: {error}\n"
            "Correct that, or pass save_checkpoint=False to export without a checkpoint."
        ) from error


def _save_weights(model: Any, stem: str) -> str:
    """A tf.train.Checkpoint would silently miss the layers that Keras 3 keeps in lists."""
    path = stem + _KERAS_3_SUFFIX
    with staging_folder(os.path.dirname(stem), stem) as staging, variables_as_arrays():
        staged = os.path.join(staging, os.path.basename(path))
        model.save_weights(staged)
        (tf.io.gfile.rename if is_local(path) else tf.io.gfile.copy)(staged, path)
    return path


def _save_checkpoint(model: Any, prefix: str) -> list[Any]:
    keras_3 = (tf.keras.Model,) if IS_KERAS_3 else ()
    inner = [part for part in parts_of(model, stop_at=keras_3) if isinstance(part, keras_3)]
    try:
        tf.train.Checkpoint(model).write(prefix)
        read_back(prefix)
        saved = tf.train.TrackableView(model).descendants()
        for each in (each for each in inner if each.built):
            _save_weights(each, f"{prefix}.{_unique_name(each, inner)}")
            saved += each.variables
    except BaseException:
        remove_checkpoint(prefix)
        raise
    return saved


def _unique_name(model: Any, models: list[Any]) -> str:
    namesakes = [id(each) for each in models if each.name == model.name]
    return f"{model.name}-{namesakes.index(id(model))}" if len(namesakes) > 1 else model.name


def _warn_of_missing(model: Any, saved: list[Any], path: str) -> None:
    held = {id(plain(each)) for each in saved}
    variables = [part for part in parts_of(model) if isinstance(part, tf.Variable)]
    # Keras 2 marks even its step counters as trainable.
    trainable = [each for each in variables if each.trainable and not each.dtype.is_integer]
    if missing := [each.name for each in trainable if id(each) not in held]:
        log.warning(
            "%s lacks %s, which the model does not track as weights. The export has what it reads.",
            path,
            ", ".join(missing),
        )
