"""Where a change in rounding would not stay small."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node
from finalizer.graph.ops.records import Rounding
from finalizer.graph.patterns import constant, either, match, op, tensor_where
from finalizer.runtime.session import Array

_ORDERINGS = frozenset({"Greater", "GreaterEqual", "Less", "LessEqual"})
_QUANTISER_WORDS = ("FakeQuant", "Quantize")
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
    for name in list(walk(names, lambda n: _float_sources(graph, graph[n]), reached.__contains__)):
        reached.setdefault(name, step)


def _float_sources(graph: Graph, node: Node) -> list[str]:
    """A list or a variable may carry floats, so those count too."""
    record = ops.of(node.op)
    if not record.reads_values or record.rounding is Rounding.IGNORED:
        return []
    return [
        tensor.node
        for tensor in node.inputs
        if (dtype := graph.dtype(tensor)).is_floating or dtype.is_complex or dtype == tf.variant
    ]


def _step_in(graph: Graph, node: Node) -> str | None:
    """A call counts as a step if its function holds one."""
    if _is_step(node) and not _only_bends(graph, node):
        return f"{_step_name(node)} at {node.label}"
    inside = graph.nodes_inside(node) if ops.runs_functions(node.op, graph.functions) else ()
    steps = (f"{_step_name(each)} inside {node.label}" for each in inside if _is_step(each))
    return next(steps, None)


def _step_name(node: Node) -> str:
    return "a cast to integer" if node.op == "Cast" else node.op


def _only_bends(graph: Graph, node: Node) -> bool:
    """Whether it compares with zero to choose between two ways that meet there, as an ELU does."""
    found = match(graph, op(_ORDERINGS, "x", constant(0)), node.tensor)
    if not found:
        return False
    x = tensor_where(lambda each: each == found["x"])
    curve = either(x, op({"Relu", "Elu", "Expm1", "Neg"}, x))
    way = either(constant(0), curve, op("Mul", curve, tensor_where(bool)))
    choice = op(ops.SELECTS, "test", way, way)
    return all(match(graph, choice, user.tensor) for user in graph.users(node.name))


def _is_step(node: Node) -> bool:
    if node.op == "Cast":
        after = node.attr("DstT")
        return node.attr("SrcT").is_floating and (after.is_integer or after == tf.bool)
    if ops.of(node.op).rounding is Rounding.STEP:
        return node.attr("T") is None or node.attr("T").is_floating
    return any(word in node.op for word in _QUANTISER_WORDS)


def why_cancels_exactly(kernel: Array, output_axes: tuple[int, ...]) -> str | None:
    """A reason if some output of the kernel can be exact on inputs far larger than itself.

    That takes weights that sum to zero, or that multiply without rounding, as in `x[0] - x[1]`.
    Any other kernel rounds at the size of its inputs, whether it is regrouped or not.
    """
    summed = tuple(axis for axis in range(kernel.ndim) if axis not in output_axes)
    with np.errstate(all="ignore"):
        scaled = kernel * 2**_FRACTION_BITS
        is_short = (scaled == np.rint(scaled)).all(summed) & np.isfinite(kernel).all(summed)
        is_balanced = kernel.sum(summed, dtype=np.float64) == 0
    if ((is_short | is_balanced) & kernel.any(summed)).any():
        return "the kernel computes exact differences or sums, which reordering would round"
    return None


def why_not_finite(value: Array) -> str | None:
    """Regrouping turns an infinite weight into other NaNs than the source gives."""
    is_finite = value.dtype.kind != "f" or np.isfinite(value).all()
    return None if is_finite else "the combined weights are not finite"
