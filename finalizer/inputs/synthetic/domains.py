"""The values of an input that, between them, reach every row of the tables that it indexes."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from finalizer.graph.ir import Node
from finalizer.inputs.synthetic.hints import Hints, Ids
from finalizer.runtime.session import Array
from finalizer.storage.checkpoints import new_session

MAX_ROWS = 1_000_000
_SCATTERED = 64


def domain(hints: Hints, dtype: tf.DType, *, every_table: bool) -> Array | None:
    """With `every_table`, all that any table has a row for. Otherwise, only the smallest's."""
    if dtype == tf.bool:
        return np.array([False, True])
    found = [_as_input(each.keys[:MAX_ROWS], dtype) for each in hints.vocabularies]
    for each in dict.fromkeys(hints.ids):
        ids = _ids(each, dtype)
        found.append(_as_input(ids if every_table else ids[ids >= 0], dtype))
    if every_table or not found:
        found += [_bucket_fillers(hasher, dtype) for hasher in hints.hashers]
    if every_table and hints.boundaries and dtype != tf.string:
        found.append(_as_input(_around(np.unique(hints.boundaries)), dtype))
    if not (found := [values for values in found if values.size]):
        return None
    if len(found) == 1 or not every_table:
        return min(found, key=len)
    together = np.concatenate(found)
    return (
        np.array([*dict.fromkeys(together)], object) if dtype == tf.string else np.unique(together)
    )


def _ids(ids: Ids, dtype: tf.DType) -> Array:
    """Undoes the arithmetic between the input and the table."""
    rows = np.arange(min(ids.rows, MAX_ROWS))
    rows[-1] = ids.rows - 1
    scale, offset = ids.path.scale, ids.path.offset
    if dtype.is_floating and abs(scale) > 1:
        return (rows + 0.25 - offset) / scale  # Clear of the edge, for both floor and round.
    values = np.unique(np.ceil((rows - offset) / scale - 1e-6)).astype(np.int64)
    reached = scale * values + offset
    return values[(reached > -1e-6) & (reached < ids.rows)]


def _around(edges: Array) -> Array:
    """A value just below each edge, one just above it, and one beyond each end."""
    padded = np.concatenate([[edges[0] - 1], edges, [edges[-1] + 1]])
    widths = np.diff(padded)
    near = [edges - widths[:-1] / 100, edges + widths[1:] / 100]
    return np.unique(np.concatenate([padded[[0, -1]], *near]))


def _as_input(values: Array, dtype: tf.DType) -> Array:
    """The values that an input of this type can hold. Numbers become numerals, and back."""
    if dtype == tf.string:
        return values if values.dtype == object else values.astype(bytes).astype(object)
    if values.dtype == object:
        values = np.array([int(key) for key in values if key.removeprefix(b"-").isdigit()])
    if dtype.is_integer:
        values = np.floor(values) if values.dtype.kind == "f" else values
        return values[(values >= dtype.min) & (values <= dtype.max)].astype(dtype.as_numpy_dtype)
    return values


def _bucket_fillers(hasher: Node, dtype: tf.DType) -> Array:
    """A word, or a number, for each bucket. They are found by hashing many."""
    buckets, prefix = hasher.attr("num_buckets"), "word" if dtype == tf.string else ""
    found = np.full(buckets if buckets <= MAX_ROWS else 0, -1)
    keys = {"key": hasher.attr("key")} if hasher.op.endswith("Strong") else {}
    with new_session() as session:
        numbers = tf.compat.v1.placeholder(tf.int64)
        words = tf.strings.join([prefix, tf.strings.as_string(numbers)])
        argument = "string_tensor" if hasher.op == "StringToHashBucket" else "input"
        hashed = getattr(tf.raw_ops, hasher.op)(**{argument: words}, num_buckets=buckets, **keys)
        step = min(32 * buckets, MAX_ROWS)
        # After n (ln n + 10) tries, the odds that a bucket is still empty are 1 in 20,000.
        for start in range(0, int(found.size * (math.log(buckets) + 10)), step):
            tried = np.arange(start, start + step)
            found[session.run(hashed, {numbers: tried})] = tried
            if found.min() >= 0:
                break
    found = found[found >= 0]
    return prefix.encode() + _as_input(found, dtype) if prefix else _as_input(found, dtype)


class Tour:
    """Draws every value once, and after that at random.

    The last and first values and a scattered few lead, so that a short tour spans the table.
    The rest follow in order, so that what a tour leaves out is a few ranges.
    """

    def __init__(self, values: Array, random: np.random.Generator) -> None:
        self._values, self._random, self.drawn = values, random, 0
        scattered = random.choice(len(values), min(len(values), _SCATTERED), replace=False)
        leading = list(dict.fromkeys([len(values) - 1, 0, *scattered]))
        self._order = np.concatenate([leading, np.delete(np.arange(len(values)), leading)])

    @property
    def remaining(self) -> int:
        return max(0, len(self._values) - self.drawn)

    def take(self, count: int) -> Array:
        fresh = self._order[self.drawn : self.drawn + count]
        self.drawn += count
        again = self._random.integers(len(self._values), size=count - len(fresh))
        # Shuffled, since two neighbours that changed places would not show in one bag of words.
        return self._values[self._random.permutation(np.concatenate([fresh, again]))]
