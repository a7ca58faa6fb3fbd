"""The shapes of a request whose inputs fit each other, and a test at run time that they do.

A server lets one row broadcast against many, so the graph proves few sizes equal. Here, two sizes
that meet in an op count as one, and a guard sends any other request to its general side.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.dimensions import Axis, Dim, Symbolic, Unknown, product
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.axis_maps import Along
from finalizer.graph.ops.known import Site, answer, slice_indices
from finalizer.graph.ops.layout import reshaped_dims
from finalizer.graph.ops.records import axes_of, sizes_of
from finalizer.rewrite import guards
from finalizer.rewrite.workspace import Workspace

FIRST, LAST = (slice(0, 1, 1), slice(None, 1, 1)), (slice(-1, None, 1),)


class AssumedShapes:
    """`origins` are the axes whose sizes follow from no others. All are assumed to be above 0.

    No size is followed through the nodes in `starts`, such as the arguments of a branch. A batch
    size that the graph holds as a constant keeps its symbol, and is `pinned` to that number.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.graph = workspace, workspace.graph
        self._equal: dict[Axis, Dim] = {}
        self._resolved: dict[Dim, Dim] = {}
        self._pins: dict[Axis, int] = {}
        self.starts: set[str] = set()
        served = workspace.model.served()
        self.nodes = [
            node
            for node in self.graph.order()
            if node.name in served and not workspace.is_fixed(node.tensor)
        ]
        for _ in range(2):  # With what the first round found equal, more sizes follow from others.
            self._dims: dict[Tensor, tuple[Dim, ...] | None] = {}
            self._sizes: dict[Tensor, Sequence[Dim | None] | None] = {}
            self.origins: dict[Axis, int] = {}
            for node in self.nodes:
                self._infer(node)

    def dims(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        if self.workspace.is_fixed(tensor):
            return self.workspace.shapes.full(tensor)
        dims = self._dims.get(tensor)
        return None if dims is None else tuple(map(self.resolved, dims))

    def sizes_in(self, tensor: Tensor) -> tuple[Dim | None, ...] | None:
        if self.workspace.is_fixed(tensor):
            return self.workspace.shapes.sizes_in(tensor)
        sizes = self._sizes.get(tensor)
        return None if sizes is None else tuple(each and self.resolved(each) for each in sizes)

    def __getitem__(self, tensor: Tensor) -> tuple[Dim, ...]:
        """For a tensor whose rank is known."""
        return self.dims(tensor) or ()

    @property
    def pinned(self) -> dict[Dim, int]:
        return {self.resolved(Symbolic.of(axis)): size for axis, size in self._pins.items()}

    def wanted_by(self, reshape: Node) -> list[Dim | None] | None:
        """Its sizes, with the batch's symbol in place of a constant that stands for it."""
        sizes, before = self.sizes_in(reshape.inputs[1]), self[reshape.inputs[0]]
        if not sizes or not before or not isinstance(first := sizes[0], int) or first < 1:
            return None if sizes is None else list(sizes)
        batch = min(before[0].powers, key=str)[0] if isinstance(before[0], Symbolic) else None
        is_open = any(isinstance(size, Symbolic) for size in sizes)
        if isinstance(batch, Axis) and not batch.axis and not is_open:
            count = self._declared(batch)
            if count and not first % count:
                self._pins[batch] = count
                return [product([Symbolic.of(batch), first // count]), *sizes[1:]]
        return list(sizes)

    def resolved(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        if dim not in self._resolved:
            parts = (self._value_of(each) for each, power in dim.powers for _ in range(power))
            self._resolved[dim] = product([dim.factor, *parts])
        return self._resolved[dim]

    def _value_of(self, unknown: Unknown) -> Dim:
        if isinstance(unknown, Axis) and unknown in self._equal:
            return self.resolved(self._equal[unknown])
        return Symbolic.of(unknown)

    def _infer(self, node: Node) -> None:
        is_origin = node.name in self.graph.anchors or node.role == guards.ROLE
        is_origin |= node.name in self.graph.fed or node.op in ops.TF1_CONTROL_FLOW
        self.starts.update([node.name] * is_origin)
        for sizes in () if is_origin or not self.graph.dtypes(node) else self._meeting(node):
            self._assume_equal([size for size in sizes if size != 1])
        for tensor in self.graph.outputs(node):
            if (proved := self.workspace.shapes.partial(tensor)) is None:
                continue
            if tensor.output and not self.graph.uses(tensor):  # Such as a guard's own sides.
                continue
            derived = None if is_origin else self._derived(node, tensor.output)
            if derived is None or len(derived) != len(proved):
                derived = [None] * len(proved)
            self._dims[tensor] = tuple(
                self._plain(
                    dim if size is None or self._is(dim, size) else size, Axis(tensor, axis)
                )
                for axis, (size, dim) in enumerate(zip(proved, derived, strict=True))
            )
            if len(proved) <= 1 and not is_origin:
                self._sizes[tensor] = sizes_of(self, node, tensor.output)

    def _is(self, dim: Dim | None, size: int) -> bool:
        """Whether it follows from pinned sizes alone, and is this size."""
        if not isinstance(dim, Symbolic) or not self._pins:
            return False
        pinned = self.pinned
        parts = (pinned.get(Symbolic.of(each), 0) ** power for each, power in dim.powers)
        return dim.factor * math.prod(parts) == size > 0

    def _derived(self, node: Node, output: int) -> Sequence[Dim | None] | None:
        if node.op == "Reshape" and self.dims(node.inputs[0]) is not None:
            sizes = self.wanted_by(node)
            return sizes and reshaped_dims(self[node.inputs[0]], sizes)
        if (dims := ops.dims_of(self, node, output)) is None or node.op != "StridedSlice":
            return dims
        indices = slice_indices(self, node, len(self[node.inputs[0]])) or ()
        kept = [each for each in indices if each is None or isinstance(each, slice)]
        return [1 if i in FIRST + LAST else dim for dim, i in zip(dims, kept, strict=False)]

    def _plain(self, dim: Dim | None, axis: Axis) -> Dim:
        """A product of origins, so that it is above 0. Any other size is an origin itself."""
        if isinstance(dim, int) or (dim and all(isinstance(u, Axis) for u, _ in dim.powers)):
            return dim
        self.origins[axis] = len(self.origins)
        if axis.axis and axis not in self._equal and (size := self._declared(axis)):
            self._assume(axis, size)
        return Symbolic.of(axis)

    def _declared(self, axis: Axis) -> int | None:
        shape = self.workspace.declared_shapes.partial(axis.tensor) or ()
        return shape[axis.axis] if axis.axis < len(shape) else None

    def _meeting(self, node: Node) -> Iterator[Sequence[Dim]]:
        """The sizes that the op pairs up."""
        if node.op == "Reshape":
            before = [dim for dim in self[node.inputs[0]] if dim != 1]
            after = [dim for dim in self.wanted_by(node) or () if dim != 1]
            known = [dim for dim in after if dim is not None and dim != -1]
            if len(before) == len(known) == len(after) and product(before) != product(known):
                yield from zip(before, known, strict=True)
        elif node.op == "BroadcastTo":
            wanted = (dim or 1 for dim in reversed(self.sizes_in(node.inputs[1]) or ()))
            yield from zip(reversed(self[node.inputs[0]]), wanted, strict=False)
        summed = answer(ops.of(node.op).contracts, Site(self, node)) or ()
        for axis in (*(axes_of(self, node) or ()), *summed):
            if isinstance(axis, Along) and len(axis.sources) > 1:
                shapes = ((self[node.inputs[i]], own) for i, own in axis.sources)
                yield [dims[own] for dims, own in shapes if own < len(dims)]

    def _assume_equal(self, sizes: Iterable[Dim]) -> None:
        """Each to the earliest, unless the signature says that it alone has one row."""
        dims = dict.fromkeys(map(self.resolved, sizes))
        axes = [d.unknown for d in dims if isinstance(d, Symbolic) and d.unknown in self.origins]
        origins = sorted((a for a in axes if isinstance(a, Axis)), key=self.origins.__getitem__)
        several = [each for each in origins if self._declared(each) != 1]
        if len(dims) > 1 and origins:
            known = (dim for dim in dims if isinstance(dim, int))
            common = next(known, Symbolic.of((several or origins)[0]))
            for axis in origins:
                if Symbolic.of(axis) != common:
                    self._assume(axis, 1 if several and axis not in several else common)

    def _assume(self, axis: Axis, size: Dim) -> None:
        self._equal[axis] = size
        self._resolved.clear()


class Sizes:
    """Reads sizes at run time, as int32 scalars, off these origins. `values` has those to use."""

    def __init__(self, build: Builder, shapes: AssumedShapes, origins: Sequence[Axis]) -> None:
        self._build = build
        self._origins = {axis: shapes.resolved(Symbolic.of(axis)) for axis in origins}
        self._first = {dim: axis for axis, dim in reversed(self._origins.items())}
        self._shape = functools.cache(lambda each: build.op("Shape", [each], "shape"))
        self.values: dict[Dim, Tensor] = {}

    def of(self, dim: Dim) -> Tensor:
        if dim not in self.values:
            self.values[dim] = self._computed(dim)
        return self.values[dim]

    def _computed(self, dim: Dim) -> Tensor:
        build = self._build
        if isinstance(dim, int):
            return build.integers(dim)
        if dim.unknown:
            return build.index(
                self._shape(self._first[dim].tensor), [self._first[dim].axis], "size"
            )
        powers = sorted(dim.powers, key=str)
        factors = [self.of(Symbolic.of(each)) for each, power in powers for _ in range(power)]
        factors += [self.of(dim.factor)] * (dim.factor != 1)
        return functools.reduce(lambda a, b: build.mul(a, b, "size"), factors)

    def vector(self, sizes: Sequence[Dim | Tensor]) -> Tensor:
        if len(numbers := [size for size in sizes if isinstance(size, int)]) == len(sizes):
            return self._build.integers(numbers)
        scalars = [size if isinstance(size, Tensor) else self.of(size) for size in sizes]
        return self._build.op("Pack", scalars, "shape")

    def fit(self, shapes: AssumedShapes) -> Tensor:
        """Whether the origins have the assumed sizes."""
        build, tensors = self._build, dict.fromkeys(axis.tensor for axis in self._origins)
        axes = [Axis(each, axis) for each in tensors for axis in range(len(shapes[each]))]
        given = build.concat(list(map(self._shape, tensors)), 0, "sizes")
        pinned = shapes.pinned
        dims = [pinned.get(dim, dim) for dim in (shapes[tensor][axis] for tensor, axis in axes)]
        firsts = [i if isinstance(d, int) else dims.index(d) for i, d in enumerate(dims)]
        wanted = build.where(
            build.constant([isinstance(dim, int) for dim in dims], tf.bool),
            [dim if isinstance(dim, int) else 0 for dim in dims],
            build.maximum(build.gather(given, firsts, "sizes"), 1, "sizes"),
            "sizes",
        )
        return build.op("All", [build.equal(given, wanted, "fits"), 0], "fits")
