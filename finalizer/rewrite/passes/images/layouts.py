"""How each op is spelled once the channels of its images are last, not first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.known import integers_in, is_constant, slice_indices
from finalizer.graph.ops.records import Kind
from finalizer.graph.shapes import Shapes

Item = TypeVar("Item")
LEAST_RANK = 3
POOLS = frozenset({"MaxPool", "MaxPoolV2", "AvgPool", "MaxPool3D", "AvgPool3D"})
# Channels first, these have no kernel on a CPU, or only oneDNN's.
NEED_CHANNELS_LAST = ops.CONVOLUTIONS | ops.TRANSPOSED_CONVOLUTIONS | POOLS
NEED_CHANNELS_LAST |= {"DepthToSpace", "SpaceToDepth"}
BLOCKS = frozenset({"SpaceToBatchND", "BatchToSpaceND"})
_FORMATS = {"NCHW": "NHWC", "NCDHW": "NDHWC"}
_PER_ELEMENT = ops.named(Kind.IN_PLACE) - {"Select"}  # Its condition may have one value a row.
# The graph version of TensorFlow 2.19. Older servers may share one oneDNN kernel between pools that
# differ only in their layout, and then answer wrongly.
_POOLS_KNOW_THEIR_LAYOUT = 2129
# The positions of the inputs that have an entry for each axis.
_PER_AXIS = {"Pad": [1], "PadV2": [1], "MirrorPad": [1], "Tile": [1], "Slice": [1, 2]}
# The position of the input that names axes.
_NAMES_AXES = {"ConcatV2": -1, "Split": 0, "SplitV": 2, "ReverseV2": 1}


class Respelling(NamedTuple):
    """`images` are the positions of the inputs that get their channels last, at this `rank`.

    `make` takes all the inputs. Its outputs are channels-last too, unless `gives_images` is false.
    """

    rank: int
    images: Sequence[int]
    make: Callable[[Builder, list[Tensor]], Tensor]
    gives_images: bool = True


def to_last(items: Sequence[Item]) -> list[Item]:
    return [items[0], *items[2:], items[1]]


def to_first(items: Sequence[Item]) -> list[Item]:
    return [items[0], items[-1], *items[1:-1]]


def is_channels_first(node: Node) -> bool:
    return node.attr("data_format") in _FORMATS


def reordered(
    graph: Graph, build: Builder, tensor: Tensor, order: Sequence[int], part: str = "reordered"
) -> Tensor:
    """The entries in this order, spelled so that shape inference and other rules can read them."""
    node, value = graph[tensor], graph.constant_value(tensor)
    if value is not None:
        return build.constant(value[list(order)], graph.dtype(tensor))
    if node.op == "Pack" and not node.attr("axis") and node.name not in graph.fed:
        return build.op("Pack", [node.inputs[each] for each in order], part)
    return build.op("Pack", [build.index(tensor, [each], part) for each in order], part)


def spares_first_channels(shapes: Shapes, node: Node) -> bool:
    """Whether a SpaceToBatchND or its inverse has a block for each axis, and leaves axis 1 be."""
    graph, blocks = shapes.graph, integers_in(shapes, node.inputs[1]) or []
    amounts = graph[node.inputs[2]]
    if amounts.op == "ConcatV2" and graph.constant_value(amounts.inputs[-1]) == 0:
        amounts = graph[amounts.inputs[0]]  # Those of the pixels depend on the request.
    known = graph.constant_value(amounts.tensor)
    is_whole = known is not None and len(known) > 0 and not known[0].any()
    return is_whole and blocks[:1] == [1] and len(blocks) + 1 == shapes.rank(node.inputs[0])


def respelling(shapes: Shapes, node: Node, graph_version: int) -> Respelling | None:
    """None for an op that must keep its channels first."""
    if node.op in POOLS - {"MaxPoolV2"} and graph_version < _POOLS_KNOW_THEIR_LAYOUT:
        return _as_a_volume(node) if is_channels_first(node) else None
    if node.op in NEED_CHANNELS_LAST | ops.BATCH_NORMS | {"BiasAdd"}:
        return _with_a_format(shapes, node) if is_channels_first(node) else None
    if node.op in _PER_ELEMENT:
        return _per_element(shapes, node)
    position = 1 if node.op == "Split" else 0
    rank = shapes.rank(node.inputs[position]) if node.inputs else None
    if rank is None or rank < LEAST_RANK:
        return None
    if node.op in _PER_AXIS:
        order = to_last(range(rank))
        return Respelling(rank, [0], _reordering(shapes.graph, node, _PER_AXIS[node.op], order))
    if node.op in BLOCKS and spares_first_channels(shapes, node):
        return Respelling(rank, [0], _reordering(shapes.graph, node, [1, 2], range(1, rank - 1)))
    if node.op in _NAMES_AXES:
        return _along_axes(shapes, node, rank, position)
    if node.op in ops.REDUCTIONS | {"Squeeze"}:
        return _without_axes(shapes, node, rank)
    return _other(shapes, node, rank)


def _reordering(
    graph: Graph, node: Node, positions: Sequence[int], order: Sequence[int], **attrs: Any
) -> Callable[[Builder, list[Tensor]], Tensor]:
    def make(build: Builder, inputs: list[Tensor]) -> Tensor:
        for position in positions:
            inputs[position] = reordered(graph, build, inputs[position], order)
        return build.copy(node, inputs, **attrs)

    return make


def _with_a_format(shapes: Shapes, node: Node) -> Respelling | None:
    graph, layout = shapes.graph, node.attr("data_format")
    rank = len(layout) if node.op in NEED_CHANNELS_LAST else shapes.rank(node.inputs[0]) or 0
    if rank < LEAST_RANK or any(map(graph.uses, graph.outputs(node)[1:])):
        return None
    attrs: dict[str, Any] = {"data_format": _FORMATS[layout]}
    attrs |= {n: to_last(v) for n in ("strides", "dilations", "ksize") if (v := node.attr(n))}
    if amounts := node.attr("explicit_paddings"):
        pairs = to_last([amounts[2 * axis : 2 * axis + 2] for axis in range(rank)])
        attrs["explicit_paddings"] = [amount for pair in pairs for amount in pair]
    image, vectors = 0, [1, 2] if node.op == "MaxPoolV2" else []
    if node.op in ops.TRANSPOSED_CONVOLUTIONS:  # Its sizes may be those of the pixels alone.
        image, vectors = 2, [0] * (shapes.full(node.inputs[0]) != (2,))
        if vectors and shapes.full(node.inputs[0]) != (rank,):
            return None
    make = _reordering(graph, node, vectors, to_last(range(rank)), **attrs)
    return Respelling(rank, [image], make)


def _as_a_volume(node: Node) -> Respelling | None:
    """Of one layer, so that a server which has run the source has no kernel for it yet."""
    if node.attr("data_format") != "NCHW" or node.attr("padding") == "EXPLICIT":
        return None
    if node.attr("T") != tf.float32:
        return None
    attrs: dict[str, Any] = {name: [1, *to_last(node.attr(name))] for name in ("ksize", "strides")}

    def make(build: Builder, inputs: list[Tensor]) -> Tensor:
        volume = build.op("ExpandDims", [inputs[0], 1], "volume")
        pooled = build.op(f"{node.op}3D", [volume], "pooled", padding=node.attr("padding"), **attrs)
        return build.squeeze(pooled, [1], "image")

    return Respelling(4, [0], make) if attrs["ksize"][1] == attrs["strides"][1] == 1 else None


def _per_element(shapes: Shapes, node: Node) -> Respelling | None:
    """An operand with a single element broadcasts alike in both layouts."""
    rank, given = shapes.rank(node.tensor) or 0, list(map(shapes.dims, node.inputs))
    if rank < LEAST_RANK or None in given:
        return None
    images = [i for i, dims in enumerate(given) if any(size != 1 for size in dims or ())]
    return Respelling(rank, images, lambda build, inputs: build.copy(node, inputs))


def _axes_in(shapes: Shapes, tensor: Tensor, rank: int) -> list[int] | None:
    axes = integers_in(shapes, tensor)
    is_valid = axes is not None and all(-rank <= axis < rank for axis in axes)
    return [axis % rank for axis in axes or ()] if is_valid else None


def _naming(
    shapes: Shapes, node: Node, position: int, axes: list[int], rank: int
) -> Callable[[Builder, list[Tensor]], Tensor]:
    """The op, with the new places of these axes as its input at `position`."""

    def make(build: Builder, inputs: list[Tensor]) -> Tensor:
        old, moved = inputs[position], [to_last(range(rank)).index(axis) for axis in axes]
        value = moved if shapes.rank(old) else moved[0]
        inputs[position] = build.constant(value, shapes.graph.dtype(old))
        return build.copy(node, inputs)

    return make


def _along_axes(shapes: Shapes, node: Node, rank: int, image: int) -> Respelling | None:
    position = _NAMES_AXES[node.op]
    images = range(len(node.inputs) - 1) if node.op == "ConcatV2" else [image]
    axes = _axes_in(shapes, node.inputs[position], rank)
    if not axes or any(shapes.rank(node.inputs[each]) != rank for each in images):
        return None
    return Respelling(rank, images, _naming(shapes, node, position, axes, rank))


def _without_axes(shapes: Shapes, node: Node, rank: int) -> Respelling | None:
    if node.op == "Squeeze":
        gone = [axis % rank for axis in node.attr("squeeze_dims")]
    else:
        gone = _axes_in(shapes, node.inputs[1], rank) or []
    order = to_last(range(rank))
    kept = order if node.attr("keep_dims") else [axis for axis in order if axis not in gone]
    is_image = kept != sorted(kept)
    if not gone or (is_image and kept[0] != 0):
        return None
    if node.op != "Squeeze":
        return Respelling(rank, [0], _naming(shapes, node, 1, gone, rank), is_image)
    moved = [order.index(axis) for axis in gone]
    return Respelling(rank, [0], lambda b, x: b.copy(node, x, squeeze_dims=moved), is_image)


def _other(shapes: Shapes, node: Node, rank: int) -> Respelling | None:
    if node.op == "ExpandDims":
        axes = _axes_in(shapes, node.inputs[1], rank + 1) or [0]
        is_a_pixel_axis = axes[0] > 1
        make = _naming(shapes, node, 1, axes, rank + 1)
        return Respelling(rank, [0], make) if is_a_pixel_axis else None
    if node.op == "EnsureShape" and (shape := tf.TensorShape(node.attr("shape"))).rank == rank:
        sizes = to_last(shape.as_list())
        return Respelling(rank, [0], lambda build, x: build.copy(node, x, shape=sizes))
    if node.op == "StridedSlice":
        indices = slice_indices(shapes, node, rank) or []
        spans = [each for each in indices if isinstance(each, slice) and is_constant(each)]
        if len(spans) == len(indices) == rank and node.attr("Index") == tf.int32:
            return Respelling(rank, [0], lambda build, x: build.index(x[0], to_last(spans), "part"))
    return None
