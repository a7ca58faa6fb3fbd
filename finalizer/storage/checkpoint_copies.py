"""Copies, joins and reads back whole checkpoints. No tensor passes through Python."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.runtime.session import error_text
from finalizer.storage.checkpoint_state import MissingCheckpointError, checkpoint_files
from finalizer.storage.checkpoints import CheckpointReader, in_batches, merge, new_session, save_op
from finalizer.storage.files import remove_tree

_BATCH_BYTES = 64 << 20
_COPY_ATTEMPTS = 3


def read_back(prefix: str) -> None:
    """Reads every tensor, which checks it against its checksum. Raises InputError on a fault."""
    reader = CheckpointReader(prefix)
    with new_session() as session:
        reads = [reader.restore_op(keys)[0].op for keys in _batches(reader, reader.dtypes)]
        try:
            for read in reads:
                session.run(read)
        except tf.errors.OpError as error:
            raise InputError(
                f"The checkpoint {prefix} does not read back: {error_text(error)} "
                "Check the disk or store, and save it again."
            ) from error


def private_copy(prefix: str, folder: str) -> str:
    """Copies a checkpoint into the new `folder`, where no saver can replace or delete it.

    A resumed job rewrites the checkpoint that it restored, data and index one after the other,
    so a copy can be torn. The checksums show that, and the copy is made again.
    """
    copy = os.path.join(folder, os.path.basename(prefix))
    for _ in range(_COPY_ATTEMPTS):
        tf.io.gfile.makedirs(folder)
        try:
            for path in checkpoint_files(prefix):
                tf.io.gfile.copy(path, os.path.join(folder, os.path.basename(path)))
            read_back(copy)
            return copy
        except (tf.errors.NotFoundError, InputError) as error:
            failure = error
            remove_tree(folder)
    if not tf.io.gfile.exists(f"{prefix}.index"):
        raise MissingCheckpointError(
            f"{prefix} was deleted while it was read. Export again, or raise keep_checkpoint_max."
        ) from failure
    raise InputError(
        f"The checkpoint {prefix} is truncated or damaged. Pass an older one as checkpoint_path."
    ) from failure


def overlay(base: str, top: str, destination: str) -> None:
    """Makes `destination` of the tensors of `top` and all others of `base`. Consumes both.

    Unless a key is in both, this only renames the data files.
    """
    reader, replaced = CheckpointReader(base), CheckpointReader(top).dtypes
    kept = [key for key in reader.dtypes if key not in replaced]
    parts = [base]
    if len(kept) < len(reader.dtypes):
        parts = []
        with new_session() as session:
            for keys in _batches(reader, kept):
                parts.append(f"{base}-part-{len(parts)}")
                session.run(save_op(parts[-1], keys, reader.restore_op(keys)))
    merge([*parts, top], destination)


def _batches(reader: CheckpointReader, keys: Iterable[str]) -> Iterator[list[str]]:
    def bytes_of(key: str) -> int:
        return math.prod(reader.shapes[key]) * max(reader.dtypes[key].size, 1)

    return in_batches(sorted(keys), bytes_of, _BATCH_BYTES)
