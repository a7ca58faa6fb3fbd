"""Matmuls, convolutions, pooling, batch norms and factorisations."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from finalizer.graph.dimensions import strided
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.axis_maps import Along, Axes, aligned, along, replaced, unchanged
from finalizer.graph.ops.known import Site
from finalizer.graph.ops.records import PLAIN, Kind, Op, Sized, always, define


def _size(request: Sized, tensor: Tensor, axis: int) -> int:
    shape = request.shape(tensor)
    return (shape[axis] if len(shape) >= -axis else None) or 1


def _summed_axes(node: Node) -> tuple[int, int]:
    """Of a matmul's left and right operands."""
    left = -2 if node.attr("transpose_a") or node.attr("adj_x") else -1
    return left, -1 if node.attr("transpose_b") or node.attr("adj_y") else -2


def _matmul(at: Site) -> Axes | None:
    ranks = [2, 2] if at.node.op == "MatMul" else [at.rank(0), at.rank(1)]
    if min(ranks) < 2:
        return None
    kept = (Along(((i, ranks[i] - 3 - axis),)) for i, axis in enumerate(_summed_axes(at.node)))
    return [*aligned(ranks, skipped=2, broadcasts=at.node.op != "BatchMatMul"), *kept]


def _matmul_contracts(at: Site) -> Sequence[Along]:
    return [Along(tuple((i, at.rank(i) + axis) for i, axis in enumerate(_summed_axes(at.node))))]


def _matmul_flops(request: Sized, node: Node) -> int:
    return 2 * request.elements(node.tensor) * _size(request, node.inputs[1], _summed_axes(node)[1])


def einsum_terms(node: Node) -> tuple[list[str], str]:
    """The labels of each operand, and those of the result."""
    operands, _, result = node.attr("equation").partition("->")
    return operands.split(","), result


def _labelled_axes(at: Site) -> dict[str | int, Along]:
    """The axes under an ellipsis are labelled ..., -2, -1."""
    sources = defaultdict(list)
    for position, term in enumerate(einsum_terms(at.node)[0]):
        before, _, after = term.partition("...")
        labels: list[str | int] = [*before, *range(len(before + after) - at.rank(position), 0)]
        for axis, label in enumerate([*labels, *after]):
            sources[label].append((position, axis))
    return {label: Along(tuple(each), isinstance(label, int)) for label, each in sources.items()}


def _einsum(at: Site) -> Axes:
    axes, (before, ellipsis, after) = _labelled_axes(at), einsum_terms(at.node)[1].partition("...")
    batch = sorted(label for label in axes if isinstance(label, int) and ellipsis)
    return list(map(axes.get, [*before, *batch, *after]))


def _einsum_contracts(at: Site) -> Sequence[Along]:
    kept = _einsum(at)
    return [each for each in _labelled_axes(at).values() if each not in kept]


def _has_no_diagonal(node: Node) -> bool:
    terms, result = einsum_terms(node)
    return all(term.count(each) == 1 for term in (*terms, result) for each in term.replace(".", ""))


def _einsum_flops(request: Sized, node: Node) -> int:
    sizes, batch = dict[str, int](), 1
    for term, tensor in zip(einsum_terms(node)[0], node.inputs, strict=True):
        labels = term.rpartition(".")[2][::-1]
        sizes |= {label: _size(request, tensor, -1 - i) for i, label in enumerate(labels)}
        batch = max(batch, math.prod(request.shape(tensor)[::-1][len(labels) :]))
    return 2 * batch * math.prod(sizes.values())


def _per_image(at: Site) -> Axes:
    return [*unchanged(at)[:1], *[None] * (at.rank() - 1)]


def _sliding_window(at: Site) -> Axes | None:
    node, dims, axes = at.node, at.dims(), _per_image(at)
    layout, strides, padding = map(node.attr, ("data_format", "strides", "padding"))
    if len(dims) != len(strides) or len(layout) != len(strides):
        return None
    pixels = [axis for axis, label in enumerate(layout) if label not in "NC"]
    windows = dict(enumerate(node.attr("ksize") or ()))
    if not windows:
        windows = dict(zip(pixels, at.known.dims(node.inputs[1]) or (), strict=False))
    for axis in pixels:
        if padding == "SAME":
            axes[axis] = strided(dims[axis], strides[axis] - 1, strides[axis])
        elif padding == "VALID" and isinstance(window := windows.get(axis), int):
            reach = (window - 1) * (node.attr("dilations") or [1] * len(dims))[axis] + 1
            axes[axis] = strided(dims[axis], strides[axis] - reach, strides[axis])
    return axes


def _convolution_flops(request: Sized, node: Node) -> int:
    kernel = node.inputs[1]
    return (
        2 * request.elements(node.tensor) * request.elements(kernel) // _size(request, kernel, -1)
    )


def _depthwise_flops(request: Sized, node: Node) -> int:
    return 2 * request.elements(node.tensor) * math.prod(request.shape(node.inputs[1])[:2])


def _batch_norm(at: Site) -> Axes | None:
    """Keras 2 spells a layer norm as one in training mode, with each row as a channel."""
    channels = 1 if at.node.attr("data_format").startswith("NC") else at.rank() - 1
    is_training = at.node.attr("is_training")
    vectors = [(position, 0) for position in range(1, 3 if is_training else 5)]
    axes = replaced(along(at.rank(), mixes=is_training), channels, Along(((0, channels), *vectors)))
    return None if at.output else axes


def _sparse_matmul_flops(request: Sized, node: Node) -> int:
    return 2 * request.elements(node.inputs[1]) * _size(request, node.tensor, -1)


def _cubic_flops(request: Sized, node: Node) -> int:
    largest = max(request.elements(tensor) for tensor in (node.inputs[-1], node.tensor))
    return largest * _size(request, node.inputs[0], -1)


_MATMUL = PLAIN.but(Kind.MATMUL, axes=_matmul, contracts=_matmul_contracts, flops=_matmul_flops)
define("MatMul BatchMatMul", _MATMUL)
define("BatchMatMulV2 BatchMatMulV3", _MATMUL, Kind.BROADCASTING)
define(
    "Einsum",
    PLAIN.but(Kind.BROADCASTING, axes=_einsum, contracts=_einsum_contracts, flops=_einsum_flops),
    is_movable=_has_no_diagonal,
)
define("SparseTensorDenseMatMul", flops=_sparse_matmul_flops)

_WINDOW = PLAIN.but(axes=_sliding_window)
_RESIZE = Op(Kind.KEEPS_CHANNELS, axes=_per_image, keeps_finite=always)
define("Conv2D Conv3D", _WINDOW, Kind.CONVOLUTION, flops=_convolution_flops)
define("DepthwiseConv2dNative", _WINDOW, Kind.CONVOLUTION, flops=_depthwise_flops)
define("MaxPool AvgPool MaxPool3D AvgPool3D", _WINDOW, Kind.KEEPS_CHANNELS)
define("ResizeBilinear ResizeNearestNeighbor", _RESIZE)
define("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", PLAIN, Kind.BATCH_NORM, axes=_batch_norm)

define("Cholesky Lu Qr Svd SelfAdjointEigV2", flops=_cubic_flops)
define("MatrixInverse MatrixDeterminant LogMatrixDeterminant", flops=_cubic_flops)
define("MatrixSolve MatrixTriangularSolve BandedTriangularSolve", flops=_cubic_flops)
define("TridiagonalSolve", flops=_cubic_flops)
