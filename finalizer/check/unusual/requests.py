"""Makes unusual requests out of an ordinary one, so that their values suit the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from finalizer.check.compare.arrays import is_inexact
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Array, Arrays

_MOST_INPUTS = 3  # That are changed one at a time. More are changed in as many groups.
_FAR_OUT_OF_RANGE = 1_000_000


@dataclass(frozen=True, eq=False)
class Unusual:
    """With `may_be_refused`, the request is outside the signature in more than a size.

    With `is_cropped`, its rows are smaller than the ordinary ones.
    """

    signature: str
    kind: str
    inputs: Arrays
    may_be_refused: bool = False
    is_finite: bool = True
    is_cropped: bool = False


def unusual_requests(signature: Signature, ordinary: Arrays) -> Iterator[Unusual]:
    """The first is the ordinary one."""
    name = signature.name
    yield Unusual(name, "ordinary values", ordinary)
    for kind, changed, axis in _other_shapes(ordinary):
        is_cropped = axis > 0 and any(v.size < ordinary[k].size for k, v in changed.items())
        inputs = ordinary | changed
        yield Unusual(name, kind, inputs, may_be_refused=axis > 0, is_cropped=is_cropped)
    columns = [key for key, port in signature.inputs.items() if (port.shape or ())[1:] == (1,)]
    columns = [key for key in columns if key in ordinary and ordinary[key].ndim == 2]
    for keys in [columns, columns[:1]][: len(columns)]:
        yield Unusual(
            name, "a vector for a column", ordinary | {k: ordinary[k][:, 0] for k in keys}
        )
    floats = {key: value for key, value in ordinary.items() if is_inexact(value) and value.size}
    if floats:
        constant = {key: np.full_like(value, -1) for key, value in floats.items()}
        yield Unusual(name, "constant rows", ordinary | constant)
        whole = {
            k: (np.arange(v.size) % 10).reshape(v.shape).astype(v.dtype) for k, v in floats.items()
        }
        yield Unusual(name, "round numbers", ordinary | whole)
    for keys in _groups(list(floats)):
        for value in (np.nan, np.inf, -np.inf):
            changed = {key: _with_one(ordinary[key], value) for key in keys}
            yield Unusual(name, f"{value} in {keys[0]!r}", ordinary | changed, is_finite=False)
    integers = [key for key, value in ordinary.items() if value.dtype.kind == "i" and value.size]
    # A scalar may be a count of steps or of results, which would take long.
    for keys in _groups([key for key in integers if ordinary[key].ndim]):
        for value in (-1, _FAR_OUT_OF_RANGE):
            changed = {
                key: _with_one(ordinary[key], min(value, np.iinfo(ordinary[key].dtype).max))
                for key in keys
            }
            yield Unusual(name, f"{value} in {keys[0]!r}", ordinary | changed)


def _other_shapes(request: Arrays) -> Iterator[tuple[str, Arrays, int]]:
    """The inputs that share a size along an axis change together, and then one at a time."""
    sharing: dict[tuple[int, int], list[str]] = {}
    for key, value in request.items():
        for axis, size in enumerate(value.shape if value.size else ()):
            sharing.setdefault((axis, size), []).append(key)
    for (axis, size), keys in list(sharing.items())[: 2 * _MOST_INPUTS]:
        # oneDNN reads and writes past an image that is smaller than a window, in any model.
        is_image = axis > 0 and any(request[key].ndim > 3 for key in keys)
        least = set() if is_image else {0, 1}
        for other in sorted({*least, (size + 1) // 2, size + 1} - {size}):
            kind = "empty inputs" if other == 0 else "another size"
            yield kind, {key: _resized(request[key], axis, other) for key in keys}, axis
        for key in keys[:_MOST_INPUTS] if len(keys) > 1 else ():
            for other in sorted({*least, size + 1} - {size}):
                yield "sizes that do not fit", {key: _resized(request[key], axis, other)}, axis
            if not is_image:
                single = {each: _resized(request[each], axis, 1) for each in keys}
                yield "sizes that broadcast", single | {key: _resized(request[key], axis, 3)}, axis


def _resized(value: Array, axis: int, size: int) -> Array:
    return np.take(value, np.arange(size) % value.shape[axis], axis)


def _groups(keys: list[str]) -> list[list[str]]:
    return [keys[first::_MOST_INPUTS] for first in range(min(len(keys), _MOST_INPUTS))]


def _with_one(array: Array, value: float) -> Array:
    """In the middle of the first row."""
    changed = array.copy()
    changed.flat[(array[0].size if array.ndim > 1 else array.size) // 2] = value
    return changed
