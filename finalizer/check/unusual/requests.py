"""Makes unusual requests out of an ordinary one, so that their values suit the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from finalizer.check.compare.arrays import is_inexact
from finalizer.check.reference.probing import SignatureProbe, batch_size, same_requests
from finalizer.check.reference.variation import request_size
from finalizer.inputs.guard_requests import RequestChanges, is_image_axis, resized, with_one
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

    def is_like(self, other: Unusual) -> bool:
        return same_requests([self.inputs], [other.inputs])


def ordinary_request(probe: SignatureProbe) -> Arrays:
    """The smallest with several rows, cut to two, or else the smallest."""
    usual = [each for each in probe.requests if id(each) not in probe.other_ranges]
    request = min(usual, key=lambda each: (batch_size(each) == 1, request_size(each)))
    is_free = all(not (port.shape or [None])[0] for port in probe.signature.inputs.values())
    return {k: v[:2] for k, v in request.items()} if batch_size(request) and is_free else request


def changed_requests(probe: SignatureProbe, changes: RequestChanges) -> list[Arrays]:
    """The ordinary request with these changes.

    Another input that had the size of a changed axis may or may not have to keep up, so then there
    is a request for each case.
    """
    ordinary, changed, following = ordinary_request(probe), dict[str, Array](), dict[str, Array]()
    for change in changes:
        changed |= change.apply(probe.signature, ordinary | changed)
    for key, value in changed.items():
        for axis, (old, new) in enumerate(zip(ordinary[key].shape, value.shape, strict=False)):
            for other, own in (ordinary | following).items():
                follows = new > old or (new < old and not is_image_axis(own, axis))
                if follows and other not in changed and own.shape[axis : axis + 1] == (old,):
                    following[other] = resized(own, axis, new)
    return [ordinary | following | changed, ordinary | changed][: 1 + bool(following)]


def guard_requests(probe: SignatureProbe, changes: RequestChanges) -> Iterator[Unusual]:
    ordinary = ordinary_request(probe)
    for inputs in changed_requests(probe, changes):
        yield Unusual(
            probe.name,
            "inputs for one side of a guard",
            inputs,
            may_be_refused=any(v.shape[1:] != ordinary[k].shape[1:] for k, v in inputs.items()),
            is_finite=all(np.isfinite(each).all() for each in inputs.values() if is_inexact(each)),
        )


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
            name,
            "a vector for an input of shape [None, 1]",
            ordinary | {k: ordinary[k][:, 0] for k in keys},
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
            changed = {key: with_one(ordinary[key], value) for key in keys}
            yield Unusual(name, f"{value} in {keys[0]!r}", ordinary | changed, is_finite=False)
    integers = [key for key, value in ordinary.items() if value.dtype.kind == "i" and value.size]
    # A scalar may be a count of steps or of results, which would take long.
    for keys in _groups([key for key in integers if ordinary[key].ndim]):
        for value in (-1, _FAR_OUT_OF_RANGE):
            changed = {
                key: with_one(ordinary[key], min(value, np.iinfo(ordinary[key].dtype).max))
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
        is_image = any(is_image_axis(request[key], axis) for key in keys)
        least = set() if is_image else {0, 1}
        for other in sorted({*least, (size + 1) // 2, size + 1} - {size}):
            kind = "empty inputs" if other == 0 else "another size"
            yield kind, {key: resized(request[key], axis, other) for key in keys}, axis
        for key in keys[:_MOST_INPUTS] if len(keys) > 1 else ():
            for other in sorted({*least, size + 1} - {size}):
                yield (
                    "sizes that do not fit each other",
                    {key: resized(request[key], axis, other)},
                    axis,
                )
            if not is_image:
                single = {each: resized(request[each], axis, 1) for each in keys}
                yield "sizes that broadcast", single | {key: resized(request[key], axis, 3)}, axis


def _groups(keys: list[str]) -> list[list[str]]:
    return [keys[first::_MOST_INPUTS] for first in range(min(len(keys), _MOST_INPUTS))]
