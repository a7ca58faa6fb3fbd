"""What rules may assume about the shapes of a request, none of which a server checks.

They may assume an input's rank and its number of features, and the finalized model then refuses
any other. Every other size is open, whatever the signature says.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.ops.records import Kind
from finalizer.graph.shapes import Shape, Shapes
from finalizer.graph.static_shapes import JOIN, Partial, StaticShapes
from finalizer.rewrite.analysis import axes
from finalizer.rewrite.analysis.vectors import Vector, always_runs_one_of, vector_for
from finalizer.rewrite.control_flow.regions import Regions

_KEEP_THE_LAST_AXIS = ops.named(Kind.KEEPS_CHANNELS) | {"MirrorPad", "SpaceToBatchND"}
_IsFixed = Callable[[Tensor], bool]


@dataclass(frozen=True)
class Assumed:
    """For a column, `vector` says what the source makes of a vector in its place."""

    shape: Partial
    vector: Vector | None = None


def assumed_shapes(
    declared: Shapes,
    versions: Any,
    inputs: Collection[Tensor],
    is_fixed: _IsFixed,
    regions: Regions,
) -> dict[Tensor, Assumed]:
    graph, features = declared.graph, _feature_axes(declared, is_fixed)
    found, doubtful = dict[Tensor, Assumed](), list[Tensor]()
    for tensor in inputs:
        shape = declared.partial(tensor)
        if shape is None or shape[1:] != (1,):
            kept = (size if i in features[tensor] else None for i, size in enumerate(shape or ()))
            found[tensor] = Assumed(shape and tuple(kept))
        elif vector := vector_for(declared, tensor, features, is_fixed, regions):
            found[tensor] = Assumed((None, 1), vector)
        else:
            found[tensor] = Assumed(None)
            doubtful.append(tensor)
    if doubtful:
        # With no rank for the other columns, a failure holds whichever of them are vectors too.
        shapes = {tensor: None if each.vector else each.shape for tensor, each in found.items()}
        shapes |= {variable.tensor: None for variable, _ in regions.carried()}
        static = StaticShapes(graph, graph.to_graph_def(versions), shapes)
        for tensor in doubtful:
            if always_runs_one_of(regions, tensor, static.refusals(tensor, (None,))):
                found[tensor] = Assumed((None, 1), Vector.REFUSED)
    return found


def _feature_axes(shapes: Shapes, is_fixed: _IsFixed) -> dict[Tensor, set[int]]:
    """The axes that have a weight for each position, at once or further on."""
    found: dict[Tensor, set[int]] = defaultdict(set)
    for node in reversed(shapes.graph.order()):
        if node.inputs and shapes.graph.dtypes(node) and not is_fixed(node.tensor):
            for tensor, axis in _met_by_weights(shapes, node, is_fixed):
                found[tensor].add(axis % (shapes.rank(tensor) or 1))
            for axis in tuple(found[node.tensor]) if shapes.rank(node.tensor) else ():
                for tensor, own in _sources_of_axis(shapes, node, axis):
                    found[tensor].add(own)
    return found


def _met_by_weights(shapes: Shapes, node: Node, is_fixed: _IsFixed) -> Iterator[tuple[Tensor, int]]:
    live = [index for index, each in enumerate(node.inputs) if not is_fixed(each)]
    if node.op in ops.ELEMENTWISE and len(node.inputs) == 2:
        for x, other in (node.inputs, node.inputs[::-1]):
            step = shapes.graph[other]  # A norm multiplies x by its spread times gamma.
            near = [other, *step.inputs * (step.op in ops.ELEMENTWISE and not is_fixed(other))]
            if any(_is_per_channel(shapes.full(each)) for each in filter(is_fixed, near)):
                yield x, -1
    if len(live) != 1 or len(node.inputs) == 1:
        return
    x, graph = node.inputs[live[0]], shapes.graph
    if node.op in ops.MATMULS | {"Einsum"}:
        routes = axes.routes(shapes, node)
        yield from (
            (x, i) for i, end in enumerate(routes[live[0]] if routes else ()) if end is None
        )
    else:
        # Keras compiles a grouped convolution.
        is_compiled = ops.is_compiled(node.proto, graph.functions)
        for each in graph.nodes_inside(node) if is_compiled else [node]:
            if each.op in ops.CONVOLUTIONS | ops.BATCH_NORMS | {"BiasAdd"}:
                yield x, ops.channel_axis(each)


def _is_per_channel(shape: Shape | None) -> bool:
    return shape is not None and shape[-1:] > (1,) and set(shape[:-1]) <= {1}


def _sources_of_axis(shapes: Shapes, node: Node, axis: int) -> Iterator[tuple[Tensor, int]]:
    size, rank = (shapes.partial(node.tensor) or (None,))[axis], shapes.rank(node.tensor) or 0
    if node.op == "ConcatV2" and integers_in(shapes, node.inputs[-1]) in ([axis], [axis - rank]):
        yield from ((each, axis) for each in node.inputs[:-1])
        return
    if node.role == JOIN or node.op == "PlaceholderWithDefault":
        yield from ((each, axis) for each in node.inputs if shapes.rank(each) == rank)
        return
    sources = axes.sources(axes.routes(shapes, node) or (), axis)
    if node.op in _KEEP_THE_LAST_AXIS and axis == rank - 1:
        sources[0] = (shapes.rank(node.inputs[0]) or 0) - 1
    for index, own in sources.items():
        # A size of 1 may be that of a mask, which broadcasts over the features.
        if size and (shapes.partial(node.inputs[index]) or (None,))[own] == size:
            yield node.inputs[index], own
