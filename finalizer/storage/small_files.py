"""Replaces a state file so that a reader finds the old text or the new, and never a part."""

from __future__ import annotations

import contextlib
import os

import tensorflow as tf

from finalizer.storage import scratch
from finalizer.storage.files import flush


def write_atomically(path: str, text: str) -> None:
    temporary = os.path.join(os.path.dirname(path), scratch.new_name())
    try:
        with tf.io.gfile.GFile(temporary, "w") as file:
            file.write(text)
        flush(temporary)
        tf.io.gfile.rename(temporary, path, overwrite=True)
    finally:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(temporary)
