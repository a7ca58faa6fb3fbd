"""Decides which weights become constants, which cost no read per request.

TensorFlow rewrites arithmetic on constants as it loads a model: it divides by multiplying with the
reciprocal, regroups sums, drops multiplications by zero, and fuses a layer norm with an epsilon of
its own. So a float is a constant only if every reader is one that none of those rewrites matches.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import numpy as np
import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.records import Kind
from finalizer.rewrite import guards
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES
from finalizer.rewrite.decisions import Site
from finalizer.rewrite.tags import BFLOAT16_MATMUL
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import Array

SITE = Site("constants", ("", "small weights"))
# They only select or compare values.
_WITHOUT_ARITHMETIC = ops.named(Kind.GATHER | Kind.ND_GATHER | Kind.SELECT | Kind.COMPARISON)
_SUMS = ops.ADDS | {"Sub", "AddN", "BiasAdd"}
_KERNEL_READERS = ops.MATMULS | ops.CONVOLUTIONS | {"Einsum"}
# A server copies the graph several times as it loads and optimises it, and a file ends at 2 GB.
MOST_KERNEL_BYTES = 128 << 20
FEWEST_DENSE_ROWS, _MOST_ROWS = 16, 4096
_SMALLEST_DENSE_BYTES = 256 << 10


def large_constants(workspace: Workspace) -> set[Tensor]:
    """The weights that are worth a constant though they are not small.

    oneDNN repacks a kernel on every request, unless it is a constant. That counts most in a
    convolution of few pixels, and in bfloat16. Other dense layers gain less, and so only if all of
    them fit.
    """
    graph, size = workspace.graph, workspace.shapes.bytes
    pixels = _rows_by_kernel(workspace, workspace.live_nodes(ops.CONVOLUTIONS))
    pixels |= {node.inputs[1]: 1 for node in graph.order() if node.role == BFLOAT16_MATMUL}
    chosen, room = set[Tensor](), MOST_KERNEL_BYTES
    for kernel in sorted(pixels, key=pixels.__getitem__):
        if pixels[kernel] <= _MOST_ROWS and size(kernel) <= room:
            chosen.add(kernel)
            room -= size(kernel)
    matmuls = workspace.live_nodes({"MatMul"})
    fused = (node for node in matmuls if graph.users(node.name)[0].op == "BiasAdd")
    dense = [
        kernel
        for kernel, rows in _rows_by_kernel(workspace, fused).items()
        if FEWEST_DENSE_ROWS <= rows <= _MOST_ROWS and size(kernel) >= _SMALLEST_DENSE_BYTES
    ]
    return chosen.union(dense if sum(map(size, dense)) <= room else ())


def _rows_by_kernel(workspace: Workspace, layers: Iterable[Node]) -> dict[Tensor, int]:
    """How many rows or pixels the smallest request applies each fixed float32 kernel to."""
    rows = {}
    for node in layers:
        kernel, sizes = node.inputs[1], workspace.requests[0].shape(node.tensor)
        is_known = workspace.is_fixed(kernel) and workspace.shapes.full(kernel)
        if is_known and workspace.graph.dtype(kernel) == tf.float32:
            channels = (node.attr("data_format") or "NC").index("C")
            rows[kernel] = math.prod(sizes[:channels] + sizes[channels + 1 :])
    return rows


def suits_a_constant(workspace: Workspace, reads: Collection[Tensor], value: Array) -> bool:
    """Whether `value` may be a constant in the place of each of `reads`, whatever its size."""
    if workspace.decisions.objection(SITE):
        return False
    uses = [use for tensor in reads for use in workspace.graph.uses(tensor)]
    if value.dtype == object:
        is_safe = sum(map(len, value.flat)) <= SMALL_BYTES
    elif value.dtype.kind in "biu":
        # A fixed reader would be folded, and might make a float of it.
        is_safe = not any(_is_foldable(workspace, user) for user, _ in uses)
    elif uses and all(user.role == BFLOAT16_MATMUL for user, _ in uses):
        is_safe = True  # Its rounding is given up already.
    else:
        is_precise = value.dtype in (np.float32, np.float64) and not workspace.options.exact
        is_precise &= workspace.kept_exact.isdisjoint(user.name for user, _ in uses)
        is_safe = is_precise and all(_is_safe_use(workspace, *use, value) for use in uses)
    if is_safe:
        workspace.sites[SITE] = None
    return is_safe


def _is_foldable(workspace: Workspace, node: Node) -> bool:
    """Whether the node may have no input that a request decides."""
    graph = workspace.graph
    return all(workspace.is_fixed(each) or graph[each].op == "Const" for each in node.inputs)


def _is_safe_use(workspace: Workspace, user: Node, position: int, value: Array) -> bool:
    graph = workspace.graph
    if _is_foldable(workspace, user) or not np.isfinite(value).all():
        return False
    if user.op in _WITHOUT_ARITHMETIC or user.op == "ConcatV2":
        return True
    after = {each.op for each in _users_behind_copies(graph, user)}
    if user.op in _KERNEL_READERS:
        # A scale after a convolution would be folded into a constant kernel.
        return position == 1 and bool(value.any()) and not after & {"Mul", "RealDiv"}
    before = graph[user.inputs[0]]
    is_after_a_kernel = before.op in _KERNEL_READERS or before.role == guards.OPAQUE
    return user.op == "BiasAdd" and is_after_a_kernel and not after & _SUMS


def _users_behind_copies(graph: Graph, node: Node) -> Iterable[Node]:
    return walk(graph.users(node.name), lambda n: graph.users(n.name) if n.op in ops.COPIES else ())
