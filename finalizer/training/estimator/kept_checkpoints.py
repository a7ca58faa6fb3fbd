"""Copies of the last checkpoint that a gate accepted, and of those that ended in a rejection.

An Estimator deletes its own in time, and its model folder is the trainer's to write.
"""

from __future__ import annotations

import os
from datetime import datetime, timezone

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.storage.checkpoint_state import (
    checkpoint_files,
    latest_checkpoint,
    make_latest,
    new_prefix,
    remove_checkpoint,
)
from finalizer.storage.write_errors import writing_in
from finalizer.training.failed_checkpoints import FAILED_FOLDER, kept_at

# Hidden, since scripts often take the last name in an Estimator's base for its newest version.
_FOLDER = ".checkpoints"


class KeptCheckpoints:
    """False for a base that has never had a gate. After one, every export updates the copy."""

    def __init__(self, export_base: str, *, is_gated: bool) -> None:
        self._accepted = os.path.join(export_base, _FOLDER, "accepted")
        self._failed = os.path.join(export_base, _FOLDER, FAILED_FOLDER)
        self._is_in_use = is_gated or tf.io.gfile.isdir(self._accepted)

    def __bool__(self) -> bool:
        return self._is_in_use

    def accept(self, checkpoint: str, step: int | None) -> None:
        try:
            before = latest_checkpoint(self._accepted)
            copy = _copy(checkpoint, self._accepted, step)
            with writing_in(self._accepted):
                make_latest(self._accepted, copy, forget=[before] if before else [])
                if before:
                    remove_checkpoint(before)
        except InputError as error:
            log.warning("The new version is published, but its checkpoint is not kept. %s", error)

    def reject(self, checkpoint: str, step: int | None) -> str:
        """Returns what to tell the user."""
        try:
            said = kept_at(_copy(checkpoint, self._failed, step))
        except InputError as error:
            said = f"This training's checkpoint could not be copied. {error}"
        said += "\nThe Estimator would resume from these weights."
        if latest_checkpoint(self._accepted):
            said += f" To resume from the last accepted ones, copy {self._accepted} as model_dir."
        return said


def _copy(checkpoint: str, folder: str, step: int | None) -> str:
    prefix = new_prefix(folder, datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S"), step)
    try:
        with writing_in(folder):
            tf.io.gfile.makedirs(folder)
            for path in checkpoint_files(checkpoint):
                tf.io.gfile.copy(path, prefix + path.removeprefix(checkpoint))
    except BaseException:
        remove_checkpoint(prefix)
        raise
    return prefix
