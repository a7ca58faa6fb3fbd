"""What the rewrite tells the check about a guard: where it is, and a request for each side.

A rule never sees a request, so it says how to change an ordinary one. A new kind of change is a
frozen dataclass with the members of `RequestChange`.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Array, Arrays

GENERAL, QUICK = range(2)  # Among the outputs of a guard's Switch, and the inputs of its Merge.
# An axis grows to this at most, since the reference may need memory by the square of its size.
LARGEST_AXIS = 256


class RequestChange(Hashable, Protocol):
    def apply(self, signature: Signature, request: Arrays) -> Arrays:
        """The inputs that change. The signature may have none of them."""


RequestChanges = tuple[RequestChange, ...]  # Empty for the ordinary request itself.


class LoweredGuard(NamedTuple):
    """`merge` and `switches` name its nodes in the written graph, or in one of its functions.

    `requests` has one for each side. With `shape_only`, the general side computes no values.
    `needed_share` names the node, if any, that has the share of the work that the quick side does.
    """

    rule: str
    origin: tuple[str, str]
    requests: tuple[RequestChanges, RequestChanges]
    shape_only: bool
    merge: str = ""
    switches: tuple[str, ...] = ()
    needed_share: str = ""


@dataclass(frozen=True)
class Resized:
    """An input's axis at the nearest of `sizes` that is no smaller, or else at the largest."""

    tensor: str
    axis: int
    sizes: range

    def apply(self, signature: Signature, request: Arrays) -> Arrays:
        for key in _keys(signature, request, self.tensor):
            value = request[key]
            if self.sizes and value.ndim > self.axis and value.size:
                own = value.shape[self.axis]
                size = self.sizes[min(bisect.bisect_left(self.sizes, own), len(self.sizes) - 1)]
                least = own if is_image_axis(value, self.axis) else 0
                if least <= size <= max(LARGEST_AXIS, own + self.sizes.step):
                    return {key: resized(value, self.axis, size)}
        return {}


@dataclass(frozen=True)
class WithNan:
    """One NaN in a float input."""

    tensor: str

    def apply(self, signature: Signature, request: Arrays) -> Arrays:
        keys = _keys(signature, request, self.tensor)
        return {key: with_one(request[key], np.nan) for key in keys if request[key].size}


@dataclass(frozen=True)
class Padded:
    """Most positions of an input of [rows, positions, ...] become `filler`, and others `real`.

    Rows are padded on the right, on the left or with holes. With no `real`, the others stay.
    """

    tensor: str
    filler: Hashable
    real: Hashable = None

    def apply(self, signature: Signature, request: Arrays) -> Arrays:
        changed = {}
        for key in _keys(signature, request, self.tensor):
            if (value := request[key]).ndim > 1 and value.size:
                changed[key], is_real = value.copy(), _real_positions(*value.shape[:2])
                changed[key][~is_real] = self.filler
                if self.real is not None:
                    changed[key][is_real] = self.real
        return changed


def _real_positions(rows: int, length: int) -> Array:
    draw = np.random.default_rng(0)
    is_real = np.arange(length) < draw.integers(1, length // 2 + 2, (rows, 1))
    is_real[1::4] &= draw.random(is_real[1::4].shape) < 0.7
    is_real[2::8] = is_real[2::8, ::-1]
    is_real[:, 0] = True  # A first-token head would otherwise need the whole row.
    return is_real


@dataclass(frozen=True)
class Shortened:
    """An input that holds the length of each row gets short ones."""

    tensor: str

    def apply(self, signature: Signature, request: Arrays) -> Arrays:
        values = {key: request[key] for key in _keys(signature, request, self.tensor)}
        return {key: np.resize([1, 3, 2], v.shape).astype(v.dtype) for key, v in values.items()}


@dataclass(frozen=True)
class Repeated:
    """The first half of an input's rows are made to differ, and each comes twice, shuffled."""

    tensor: str

    def apply(self, signature: Signature, request: Arrays) -> Arrays:
        changed = {}
        for key in _keys(signature, request, self.tensor):
            if (value := request[key]).ndim and value.size:
                picks = np.random.default_rng(0).permutation(len(value)) // 2
                changed[key] = np.concatenate([_varied(value[i : i + 1], i) for i in picks])
        return changed


def _varied(row: Array, number: int) -> Array:
    """An id only shrinks, and so stays in range."""
    if row.dtype.kind == "f":
        return row * row.dtype.type(0.5 + 1 / (2 + int(number)))
    if row.dtype.kind in "iu" and row.max() > 1:
        return np.where(row > 1, np.maximum(row, 1 + number % 100) - number % 100, row).astype(
            row.dtype
        )
    return np.roll(row, number, 1) if row.ndim > 1 else row


def is_image_axis(value: Array, axis: int) -> bool:
    """oneDNN reads and writes past an image that is smaller than a window, in any model."""
    return axis > 0 and value.ndim > 3


def resized(value: Array, axis: int, size: int) -> Array:
    """Cut short, or repeated from its start."""
    return np.take(value, np.arange(size) % value.shape[axis], axis)


def with_one(array: Array, value: float) -> Array:
    """In the middle of the first row."""
    changed = array.copy()
    changed.flat[(array[0].size if array.ndim > 1 else array.size) // 2] = value
    return changed


def _keys(signature: Signature, request: Arrays, tensor: str) -> list[str]:
    return [key for key in request if signature.inputs[key].tensor == tensor]
