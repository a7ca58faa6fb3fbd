"""Tells masks from the values that they mask, and makes requests that have padding.

Nothing here needs to be exact: a guard reads the masks' values at run time.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from finalizer.base.walk import post_order, walk
from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.records import Kind, Rounding
from finalizer.graph.patterns import either, match, op, tensor_where
from finalizer.inputs.guard_requests import Padded, RequestChange, RequestChanges, Shortened
from finalizer.rewrite.forms.polynomials import is_filled_with
from finalizer.rewrite.passes.side_requests import input_name
from finalizer.rewrite.passes.skip.assumed import AssumedShapes

PRODUCTS = ops.MATMULS | {"Einsum"}
_LAYERS = PRODUCTS | ops.CONVOLUTIONS | {"EuclideanNorm"}
_READS_IDS = ops.named(Kind.GATHER | Kind.HASH | Kind.TABLE_LOOKUP) | {"OneHot"}
_LEAST_PENALTY = 1000


class Masks:
    """A float is *heavy* once weights have acted on it. A mask is a request's light tensor."""

    def __init__(self, shapes: AssumedShapes, linked: Container[Node]) -> None:
        """`linked` are the nodes through which axes are followed."""
        self._shapes, self._graph, self._linked = shapes, shapes.graph, linked
        self._workspace = shapes.workspace
        self.heavy, self._from_request = set[str](), set[str]()
        for node in shapes.nodes:
            values = [each.node for each in self._values_read(node.tensor)]
            if node.name in self._graph.fed or not self._from_request.isdisjoint(values):
                self._from_request.add(node.name)
            if self._is_heavy(node, values):
                self.heavy.add(node.name)
        self._penalties: dict[Tensor, float] = {}
        self._keys: dict[Tensor, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def _values_read(self, tensor: Tensor) -> tuple[Tensor, ...]:
        node = self._graph[tensor]
        return node.inputs if ops.of(node.op).reads_values else ()

    def _is_heavy(self, node: Node, values: Iterable[str]) -> bool:
        is_float = any(dtype.is_floating for dtype in self._graph.dtypes(node))
        if not is_float or ops.of(node.op).rounding is Rounding.STEP:
            return False
        has_weights = any(map(self._is_weight, self._values_read(node.tensor)))
        if node.op == "Reshape" and {u.op for u in self._graph.users(node.name)} == {"MatMul"}:
            return True  # A dense layer's input, with the positions of all rows on one axis.
        return has_weights or node.op in _LAYERS or not self.heavy.isdisjoint(values)

    def _is_weight(self, tensor: Tensor) -> bool:
        """Not a number, nor a square that may be a causal mask."""
        if not self._workspace.is_fixed(tensor) or not self._graph.dtype(tensor).is_floating:
            return False
        sizes = [size for size in self._shapes[tensor] if size != 1]
        is_table = any(user.op in _READS_IDS for user in self._graph.users(tensor))
        return is_table or (bool(sizes) and sizes != [sizes[0]] * 2)

    def is_mask(self, tensor: Tensor) -> bool:
        return tensor.node in self._from_request and tensor.node not in self.heavy

    def is_surely_one(self, mask: Tensor) -> bool:
        is_flags = self._graph[mask].op == "Cast" or self._graph.dtype(mask) == tf.bool
        return is_flags or bool(self.penalty(mask))

    def penalty(self, tensor: Tensor) -> float:
        """The largest number, such as the 1e9 of `-1e9`, that a light tensor is made with, or 0."""
        graph = self._graph

        def sources(each: Tensor) -> list[Tensor]:
            is_light = each.node not in self.heavy and each.node not in graph.fed
            inputs = self._values_read(each) if is_light else ()
            return [t for t in inputs if graph.dtype(t).is_floating and not self._is_weight(t)]

        for each in post_order([tensor], sources, self._penalties):
            value = graph.constant_value(each)
            own = 0 if value is None else float(np.abs(value).max(initial=0))
            largest = max([own, *(self._penalties.get(t, 0) for t in sources(each))])
            self._penalties[each] = largest if largest >= _LEAST_PENALTY else 0
        return self._penalties[tensor]

    def narrowest(self, mask: Tensor) -> Tensor:
        """A tensor that broadcasts to the mask. Keras spreads one over every head and query."""
        graph = self._graph
        everywhere = tensor_where(lambda each: is_filled_with(graph, each, 1))
        spread = either(op("LogicalAnd", everywhere, "x"), op({"BroadcastTo", "Tile"}, "x", ...))
        while (found := match(graph, spread, mask)) and graph[mask] in self._linked:
            mask = found["x"]
        return mask

    def key(self, tensor: Tensor) -> int:
        """Equal for light tensors that are computed alike, as each layer's own mask is."""
        graph, shapes = self._graph, self._shapes

        def described(each: Tensor) -> tuple[Hashable, tuple[Tensor, ...]]:
            node, sizes = graph[each], shapes.sizes_in(each)
            if sizes is not None and None not in sizes:
                return (sizes, shapes.dims(each), graph.dtype(each)), ()
            if node.name in self.heavy or node.name in shapes.starts or not ops.is_pure(node.op):
                return each, ()
            if not ops.of(node.op).reads_values:
                return (node.settings(), shapes.dims(node.inputs[0]) or each), ()
            return (node.settings(), each.output), node.inputs

        for each in post_order([tensor], lambda t: described(t)[1], self._keys):
            own, inputs = described(each)
            whole = own, tuple(self._keys[t] for t in inputs)
            self._keys[each] = self._numbers.setdefault(whole, len(self._numbers))
        return self._keys[tensor]

    def with_padding(self, masks: Iterable[Tensor]) -> RequestChanges:
        """Changes the inputs behind these masks, so that the masks hide most positions."""
        behind = list(walk(masks, self._values_read))
        inputs = (each for each in self._workspace.model.inputs if each in behind)
        return tuple(change for each in inputs for change in self._padded(each, behind))

    def _padded(self, given: Tensor, behind: list[Tensor]) -> Iterator[RequestChange]:
        graph, dims = self._graph, self._shapes[given]
        name, dtype = input_name(self._workspace, given), graph.dtype(given)

        def reads_ids(node: Node) -> bool:
            picks_rows = node.op == "GatherV2" and not self._workspace.is_fixed(node.inputs[0])
            return node.op in _READS_IDS and not picks_rows

        def users(node: Node) -> list[Node]:
            is_light = node.name not in self.heavy and ops.of(node.op).reads_values
            is_hash = node.op == "Fingerprint"
            return graph.users(node.name) if is_light and not (reads_ids(node) or is_hash) else []

        after = list(walk([graph[given]], users))
        if not any(size != 1 for size in dims[1:]):
            yield from [Shortened(name)] * bool(dims and dtype.is_integer)
        elif any(map(reads_ids, after)) or any(size != 1 for size in dims[2:]):
            tests = (n for n in after if n.op in ("Equal", "NotEqual") and n.tensor in behind)
            values = (graph.constant_value(each) for node in tests for each in node.inputs)
            fillers = (each.item() for each in values if each is not None and each.size == 1)
            alike = (each for each in fillers if isinstance(each, bytes) == (dtype == "string"))
            yield Padded(name, next(alike, b"" if dtype == "string" else 0))
        elif dtype != "string":
            yield Padded(name, 0, 1)
