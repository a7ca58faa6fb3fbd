"""How ops carry unknown sizes from their inputs to their outputs.

A rule may give None for anything. What it does give holds whenever the op succeeds.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from finalizer.graph import ops
from finalizer.graph.dimensions import Dim, broadcast, product, quotient, strided
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shape_values import Dims, Known, integers_in, slice_indices

Rule = Callable[[Known, Node, tuple[Dim, ...]], Dims]
_RULES: dict[str, Rule] = {}


def dims_of(known: Known, node: Node, output: int) -> Dims:
    if node.op in ("IdentityN", "PlaceholderWithDefault"):  # One that is fed never comes here.
        return known.dims(node.inputs[output])
    if node.op not in _RULES or (output and node.op not in ("Split", "SplitV", "Unpack", "TopKV2")):
        return _parsed_dims(known, node, output) if node.op == "ParseExampleV2" else None
    if node.op in ("Reshape", "Fill", "BroadcastTo"):
        return _RULES[node.op](known, node, ())
    first = known.dims(node.inputs[1 if node.op in ("Split", "LookupTableFindV2") else 0])
    return None if first is None else _RULES[node.op](known, node, first)


def _rule(*kinds: str | Collection[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for kind in kinds:
            _RULES.update(dict.fromkeys([kind] if isinstance(kind, str) else kind, rule))
        return rule

    return register


def _axis(known: Known, tensor: Tensor, rank: int) -> int | None:
    values = integers_in(known, tensor)
    return values[0] % rank if values and len(values) == 1 and rank else None


def _broadcast(shapes: Sequence[tuple[Dim, ...] | None]) -> tuple[Dim, ...] | None:
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes):
        return None
    axes = range(-max(map(len, ranked)), 0)
    return tuple(broadcast(s[axis] for s in ranked if len(s) >= -axis) for axis in axes)


@_rule(ops.ELEMENTWISE)
def _elementwise(known: Known, node: Node, _: tuple[Dim, ...]) -> Dims:
    return _broadcast([known.dims(tensor) for tensor in node.inputs])


@_rule("Equal", "NotEqual")
def _comparison(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    return _elementwise(known, node, first) if node.attr("incompatible_shape_error") else None


@_rule(ops.COPIES, ops.BATCH_NORMS, "AddN", "BiasAdd", "Softmax", "LogSoftmax", "ClipByValue")
@_rule("ZerosLike", "OnesLike", "Cumsum", "EnsureShape", "Bucketize", "LookupTableFindV2")
@_rule("AsString", "StringToHashBucketFast", "StringToNumber", "StringLower", "CheckNumerics")
@_rule("StringToHashBucket", "StringToHashBucketStrong")
def _unchanged(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    is_table_of_rows = node.op == "LookupTableFindV2" and known.dims(node.inputs[2]) != ()
    return None if is_table_of_rows else first


@_rule("ResizeBilinear", "ResizeNearestNeighbor")
def _per_image(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    return [*first[:1], *[None] * (len(first) - 1)]


@_rule(ops.CONVOLUTIONS, "MaxPool", "AvgPool")
def _sliding_window(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    layout, strides, padding = map(node.attr, ("data_format", "strides", "padding"))
    if len(first) != len(strides) or len(layout) != len(strides):
        return None
    pixels = [axis for axis, label in enumerate(layout) if label not in "NC"]
    windows = dict(enumerate(node.attr("ksize") or ()))
    if node.op in ops.CONVOLUTIONS:
        windows = dict(zip(pixels, known.dims(node.inputs[1]) or (), strict=False))
    dims: list[Dim | None] = [first[0], *[None] * (len(first) - 1)]
    for axis in pixels:
        if padding == "SAME":
            dims[axis] = strided(first[axis], strides[axis] - 1, strides[axis])
        elif padding == "VALID" and isinstance(window := windows.get(axis), int):
            reach = (window - 1) * (node.attr("dilations") or [1] * len(first))[axis] + 1
            dims[axis] = strided(first[axis], strides[axis] - reach, strides[axis])
    return dims


@_rule("Pad", "PadV2")
def _pad(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    if (amounts := known.graph.constant_value(node.inputs[1])) is None:
        return None
    return [strided(dim, int(pair.sum())) for dim, pair in zip(first, amounts, strict=False)]


@_rule(ops.MATMULS)
def _matrix_product(known: Known, node: Node, left: tuple[Dim, ...]) -> Dims:
    right = known.dims(node.inputs[1])
    if right is None or min(len(left), len(right)) < 2:
        return None
    rows = left[-1 if node.attr("transpose_a") or node.attr("adj_x") else -2]
    columns = right[-2 if node.attr("transpose_b") or node.attr("adj_y") else -1]
    return [*(_broadcast([left[:-2], right[:-2]]) or ()), rows, columns]


@_rule("Einsum")
def _einsum(known: Known, node: Node, _: tuple[Dim, ...]) -> Dims:
    terms, output = ops.einsum_terms(node)
    sizes, batches = dict[str, Dim](), list[tuple[Dim, ...]]()
    for term, tensor in zip(terms, node.inputs, strict=True):
        if (dims := known.dims(tensor)) is None:
            return None
        before, _ellipsis, after = term.partition("...")
        end = len(dims) - len(after)
        batches.append(dims[len(before) : end])
        sizes = dict(zip(before + after, dims[: len(before)] + dims[end:], strict=False)) | sizes
    before, ellipsis, after = output.partition("...")
    batch = _broadcast(batches) if ellipsis else ()
    return [*map(sizes.get, before), *(batch or ()), *map(sizes.get, after)]


@_rule("Reshape", "BroadcastTo", "Fill")
def _to_given_shape(known: Known, node: Node, _: tuple[Dim, ...]) -> Dims:
    if (wanted := known.sizes_in(node.inputs[0 if node.op == "Fill" else 1])) is None:
        return None
    given = [size for size in wanted if size is not None and size != -1]
    before = known.dims(node.inputs[0]) if node.op == "Reshape" else None
    is_implied = before is not None and len(given) == len(wanted) - 1
    rest = quotient(product(before or ()), product(given)) if is_implied else None
    return [rest if size in (None, -1) else size for size in wanted]


@_rule("ExpandDims")
def _expand(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    axis = _axis(known, node.inputs[1], len(first) + 1)
    return None if axis is None else [*first[:axis], 1, *first[axis:]]


@_rule("Squeeze", "Unpack", ops.REDUCTIONS, "ArgMax", "ArgMin")
def _fewer_axes(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    if len(node.inputs) == 2:
        axes = integers_in(known, node.inputs[1])
    else:
        axes = [node.attr("axis")] if node.op == "Unpack" else node.attr("squeeze_dims") or None
    if axes is None or not first:
        return None
    gone = {axis % len(first) for axis in axes}
    if node.attr("keep_dims"):
        return [1 if axis in gone else dim for axis, dim in enumerate(first)]
    return [dim for axis, dim in enumerate(first) if axis not in gone]


@_rule("Transpose")
def _transpose(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    axes = integers_in(known, node.inputs[1])
    return [first[axis] for axis in axes] if axes and len(axes) == len(first) else None


@_rule("Tile")
def _tile(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    pairs = zip(first, known.sizes_in(node.inputs[1]) or [None] * len(first), strict=False)
    return [None if times is None else product([dim, times]) for dim, times in pairs]


@_rule("Gather", "GatherV2")
def _gather(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    axis = _axis(known, node.inputs[2], len(first)) if node.op == "GatherV2" else 0
    ids, batch = known.dims(node.inputs[1]), node.attr("batch_dims") or 0
    return (
        None if axis is None or ids is None else [*first[:axis], *ids[batch:], *first[axis + 1 :]]
    )


@_rule({f"SparseSegment{combiner}WithNumSegments" for combiner in ("Sum", "Mean", "SqrtN")})
def _segments(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    return [*(known.sizes_in(node.inputs[3]) or [None]), *first[1:]]


@_rule("OneHot", "Pack")
def _one_more_axis(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    axis = node.attr("axis") % (len(first) + 1)
    return [*first[:axis], None, *first[axis:]]


@_rule("ConcatV2", "Split", "SplitV", "TopKV2")
def _one_axis_changes(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    position = 0 if node.op == "Split" else -1
    axis = (
        len(first) - 1 if node.op == "TopKV2" else _axis(known, node.inputs[position], len(first))
    )
    return None if axis is None else [None if i == axis else dim for i, dim in enumerate(first)]


@_rule("DenseBincount")
def _bincount(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    return [*first[:-1], *(known.sizes_in(node.inputs[1]) or [None])]


@_rule("Range")
def _range(known: Known, node: Node, _: tuple[Dim, ...]) -> Dims:
    start, limit, step = map(known.sizes_in, node.inputs)
    return limit if (start, step) == ((0,), (1,)) else None


@_rule("StridedSlice")
def _strided_slice(known: Known, node: Node, first: tuple[Dim, ...]) -> Dims:
    if (indices := slice_indices(known, node, len(first))) is None:
        return None
    dims, result = iter(first), list[Dim | None]()
    for index in indices:
        dim = 1 if index is None else next(dims)
        if index is None or index in (slice(None, None, 1), slice(0, None, 1)):
            result.append(dim)
        elif isinstance(index, slice):
            result.append(None)
    return result


def _parsed_dims(known: Known, node: Node, output: int) -> Dims:
    dense, examples = output - 3 * node.attr("num_sparse"), known.dims(node.inputs[0])
    shapes = node.attr("dense_shapes")
    if examples is None or not 0 <= dense < len(shapes):
        return None
    return [*examples, *[None] * len(shapes[dense].dim)]
