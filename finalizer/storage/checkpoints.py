"""Reads and writes the tensors of a checkpoint, a few at a time."""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.runtime.session import Array, as_array, plain_config
from finalizer.storage import files

Item = TypeVar("Item")

_SHARD_BYTES = 64 << 20
_LARGE_ELEMENTS = 4 << 20


class CheckpointReader:
    """The tensors under one prefix. A partitioned variable is listed once, whole."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        try:
            reader = self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            self.dtypes: dict[str, tf.DType] = reader.get_variable_to_dtype_map()
            self.shapes = {
                key: tuple(shape) for key, shape in reader.get_variable_to_shape_map().items()
            }
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            raise self._unreadable(error) from error

    def read(self, key: str, shape_and_slice: str = "") -> Array:
        """One tensor, or the part of it that a saver's slice specification names."""
        try:
            if not shape_and_slice and math.prod(self.shapes[key]) < _LARGE_ELEMENTS:
                return as_array(self._reader.get_tensor(key))
            # Slower to start, but a session hands over its buffer where the reader would copy it.
            with new_session() as session:
                return as_array(session.run(self.restore_op([key], shape_and_slice)[0]))
        except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
            raise self._unreadable(error) from error

    def restore_op(self, keys: Sequence[str], shape_and_slice: str = "") -> list[tf.Tensor]:
        """These tensors, in the default graph."""
        return tf.raw_ops.RestoreV2(
            prefix=self.prefix,
            tensor_names=keys,
            shape_and_slices=[shape_and_slice] * len(keys),
            dtypes=[self.dtypes[key] for key in keys],
        )

    def _unreadable(self, error: Exception) -> InputError:
        folder, name = os.path.split(self.prefix)
        for entry in files.list_folder(folder or ".") if os.path.isdir(folder or ".") else ():
            if entry.startswith(f"{name}."):
                files.refuse_dangling_link(os.path.join(folder, entry))
        index, found = f"{self.prefix}.index", files.PATTERN_CHARACTERS.intersection(self.prefix)
        if found and tf.io.gfile.exists(index) and "Failed to find any matching" in str(error):
            return InputError(
                f"Cannot read the checkpoint {self.prefix}: TensorFlow reads the {min(found)} in "
                "its path as a glob pattern. Use a path without one."
            )
        cause = str(getattr(error, "message", error)).strip().splitlines()
        cause = [line for line in cause if line.strip() and not line.startswith("Graph exec")]
        return InputError(
            f"Cannot read the checkpoint {self.prefix}: its files are missing, truncated or "
            f"damaged ({cause[0] if cause else 'no detail'}). Copy or save it again."
        )


def stored_step(prefix: str) -> int | None:
    """The value of a checkpoint's `global_step`, if it has one."""
    reader = CheckpointReader(prefix)
    is_step = reader.shapes.get("global_step") == () and reader.dtypes["global_step"].is_integer
    return int(reader.read("global_step")) if is_step else None


def write_checkpoint(prefix: str, tensors: Iterable[tuple[str, tf.DType, Array]]) -> None:
    """Writes (key, dtype, value) items to a new prefix. The index file appears last.

    With a lazy `tensors`, memory holds one shard: 64 MiB, plus the tensor that filled it.
    """
    scratch = f"{prefix}_temp_{uuid.uuid4().hex}"
    tf.io.gfile.makedirs(scratch)
    try:
        parts: list[str] = []
        for shard in in_batches(tensors, lambda item: item[2].nbytes, _SHARD_BYTES):
            parts.append(os.path.join(scratch, f"part-{len(parts):05d}"))
            with new_session() as session:
                feeds = {tf.compat.v1.placeholder(dtype): value for _, dtype, value in shard}
                session.run(save_op(parts[-1], [key for key, _, _ in shard], list(feeds)), feeds)
            feeds.clear()
            shard.clear()
        merge(parts, prefix)
    finally:
        files.remove_tree(scratch)


def save_op(prefix: str, keys: Sequence[str], tensors: Sequence[tf.Tensor]) -> tf.Operation:
    return tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=keys, shape_and_slices=[""] * len(keys), tensors=tensors
    )


def merge(parts: Sequence[str], prefix: str) -> None:
    """Renames the data files of `parts`, and writes one index for them."""
    with new_session() as session:
        step = tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )
        session.run(step)


def in_batches(
    items: Iterable[Item], bytes_of: Callable[[Item], int], limit: int
) -> Iterator[list[Item]]:
    """A batch ends with the item that takes it to `limit` bytes."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += bytes_of(item)
        del item
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def new_session() -> Any:
    """For a `with` block, in which its new graph is the default."""
    return tf.compat.v1.Session(graph=tf.Graph(), config=plain_config())
