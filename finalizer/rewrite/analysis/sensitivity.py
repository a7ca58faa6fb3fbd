"""Where a change in rounding would not stay small."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.graph import attributes, ops
from finalizer.graph.ir import Graph, Node
from finalizer.graph.patterns import constant, either, match, op, tensor_where
from finalizer.runtime.session import Array

_ORDERINGS = frozenset({"Greater", "GreaterEqual", "Less", "LessEqual"})
# One unit in the last place of a float input can move their result by a whole step.
_STEPS = frozenset(
    {"Floor", "Ceil", "Round", "Rint", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"}
    | {"Equal", "NotEqual", "Unique", "UniqueV2", "UniqueWithCounts", "AsString", "Bitcast"}
    | {"Bucketize", "BoostedTreesBucketize", "LowerBound", "UpperBound", "HistogramFixedWidth"}
    | {*_ORDERINGS, "ApproximateEqual", "Sign", "Where"}
)
_STEP_WORDS = ("FakeQuant", "Quantize")
_IGNORE_VALUES = ops.SHAPE_READERS | {"ZerosLike", "OnesLike", "IsNan", "IsFinite", "IsInf"}
_FRACTION_BITS = 4


def steps_reached(graph: Graph) -> dict[str, str]:
    """For each node whose float result reaches a step function, what that step is."""
    reached: dict[str, str] = {}
    for node in graph.nodes.values():
        if step := _step_in(graph, node):
            extend_backwards(graph, reached, _float_sources(graph, node), step)
    return reached


def extend_backwards(
    graph: Graph, reached: dict[str, str], names: Iterable[str], step: str
) -> None:
    pending = list(names)
    while pending:
        if (name := pending.pop()) not in reached:
            reached[name] = step
            pending += _float_sources(graph, graph[name])


def _float_sources(graph: Graph, node: Node) -> list[str]:
    """A list or a variable may carry floats, so those count too."""
    if node.op in _IGNORE_VALUES:
        return []
    return [
        tensor.node
        for tensor in node.inputs
        if (dtype := graph.dtype(tensor)).is_floating or dtype.is_complex or dtype == tf.variant
    ]


def _step_in(graph: Graph, node: Node) -> str | None:
    """A call counts as a step if its function holds one."""
    if _is_step(node.proto) and not _only_bends(graph, node):
        kind = "a cast to integer" if node.op == "Cast" else node.op
        return f"{kind} at {node.label}"
    for function in (
        graph.functions_used([node]) if ops.runs_functions(node.op, graph.functions) else ()
    ):
        for proto in filter(_is_step, function.node_def):
            return f"{proto.op} in {node.label}"
    return None


def _only_bends(graph: Graph, node: Node) -> bool:
    """Whether it compares with zero to choose between two ways that meet there, as an ELU does."""
    found = match(graph, op(_ORDERINGS, "x", constant(0)), node.tensor)
    if not found:
        return False
    x = tensor_where(lambda each: each == found["x"])
    curve = either(x, op({"Relu", "Elu", "Expm1", "Neg"}, x))
    way = either(constant(0), curve, op("Mul", curve, tensor_where(bool)))
    choice = op({"Select", "SelectV2"}, "test", way, way)
    return all(match(graph, choice, user.tensor) for user in graph.users(node.name))


def _is_step(proto: Any) -> bool:
    if proto.op == "Cast":
        before, after = (attributes.read(proto, name) for name in ("SrcT", "DstT"))
        return before.is_floating and (after.is_integer or after == tf.bool)
    if proto.op in _STEPS:
        dtype = attributes.read(proto, "T")
        return dtype is None or dtype.is_floating
    return any(word in proto.op for word in _STEP_WORDS)


def why_cancels_exactly(kernel: Array, output_axes: tuple[int, ...]) -> str | None:
    """A reason if some output of the kernel can be exact on inputs far larger than itself.

    That takes weights that sum to zero, or whose products need no rounding, as in `x[0] - x[1]`.
    Any other kernel rounds at the size of its inputs, whether it is regrouped or not.
    """
    summed = tuple(axis for axis in range(kernel.ndim) if axis not in output_axes)
    with np.errstate(all="ignore"):
        scaled = kernel * 2**_FRACTION_BITS
        is_short = (scaled == np.rint(scaled)).all(summed) & np.isfinite(kernel).all(summed)
        is_balanced = kernel.sum(summed, dtype=np.float64) == 0
    if ((is_short | is_balanced) & kernel.any(summed)).any():
        return "the kernel takes exact differences or sums, which regrouping would round"
    return None


def why_not_finite(value: Array) -> str | None:
    """Regrouping turns an infinite weight into other NaNs than the source gives."""
    is_finite = value.dtype.kind != "f" or np.isfinite(value).all()
    return None if is_finite else "the combined weights are not finite"
