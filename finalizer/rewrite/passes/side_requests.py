"""How a rule says which request takes a side of its guard: as changes to an ordinary request.

Join changes with `+`. A size that does not follow from an input's shape gives none.
"""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from finalizer.graph.dimensions import Axis, Broadcast, Dim, Strided, Symbolic
from finalizer.graph.ir import Tensor
from finalizer.inputs.guard_requests import RequestChanges, Resized, WithNan
from finalizer.rewrite.workspace import Workspace


def exactly(workspace: Workspace, dim: Dim, size: int) -> RequestChanges:
    return _sized(workspace, dim, range(size, size + 1))


def at_least(workspace: Workspace, dim: Dim, size: int, step: int = 1) -> RequestChanges:
    """Makes `dim` one of size, size + step and so on."""
    return _sized(workspace, dim, range(size, tf.int32.max, step))


def nan_in(workspace: Workspace, tensors: Iterable[Tensor]) -> RequestChanges:
    """Puts a NaN into each float input that the tensors are computed from."""
    inputs = inputs_behind(workspace, tensors)
    floats = (each for each in inputs if workspace.graph.dtype(each).is_floating)
    return tuple(WithNan(input_name(workspace, each)) for each in floats)


def empty_batch(workspace: Workspace, tensor: Tensor) -> RequestChanges:
    inputs = inputs_behind(workspace, [tensor])
    return tuple(Resized(input_name(workspace, each), 0, range(1)) for each in inputs)


def _sized(workspace: Workspace, dim: Dim, sizes: range) -> RequestChanges:
    if isinstance(dim, int):
        return ()
    if isinstance(unknown := dim.unknown, Axis):
        return (Resized(input_name(workspace, unknown.tensor), unknown.axis, sizes),)
    if isinstance(unknown, Strided):
        start, stop = (end * unknown.stride - unknown.offset for end in (sizes.start, sizes.stop))
        return _sized(workspace, unknown.size, range(start, stop, sizes.step * unknown.stride))
    if isinstance(unknown, Broadcast):
        parts = sorted(unknown.sizes, key=repr)
    else:  # Of a product, one factor grows, or all shrink.
        parts = sorted((Symbolic.of(each) for each, _ in dim.powers), key=repr)
        parts, start = parts[: 1 if len(sizes) > 1 else None], -(-sizes.start // dim.factor)
        sizes = range(start, start + len(sizes))
    return tuple(change for part in parts for change in _sized(workspace, part, sizes))


def inputs_behind(workspace: Workspace, tensors: Iterable[Tensor]) -> list[Tensor]:
    behind = workspace.graph.ancestors(each.node for each in tensors)
    return [each for each in workspace.model.inputs if each.node in behind]


def input_name(workspace: Workspace, tensor: Tensor) -> str:
    """As a signature has it. A branch has a copy of each input that it reads."""
    return str(workspace.regions.inputs.get(tensor, tensor))
