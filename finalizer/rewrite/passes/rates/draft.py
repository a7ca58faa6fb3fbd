"""A rewrite in the making that removes large tensors, and keeps what their sizes decided.

Other nodes may read the shape of such a tensor, and an op on it may refuse sizes that do not fit.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.graph.dimensions import Axis, Broadcast, Dim, Strided, Symbolic, Unknown
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import rounding_reaches
from finalizer.rewrite.guards import Guard, Predicate, copies
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    require,
)
from finalizer.rewrite.workspace import Workspace

# Below this share of a request, the gain is within the error of the cost model.
_LEAST_SHARE = 0.02


class Draft:
    """`leaving` are the nodes that the rewrite means to remove. Sizes are int32 scalars."""

    def __init__(self, at: Attempt, leaving: Collection[Node]) -> None:
        self.build, self.graph, self.workspace, self.shapes = (
            at.build,
            at.graph,
            at.workspace,
            at.shapes,
        )
        self.known_sizes: dict[Dim, Tensor] = {}
        self._at, self._leaving = at, dict.fromkeys(leaving)
        self._existing = frozenset(self.graph.nodes)
        self._conditions: dict[tuple[str, Dim, Dim], Tensor] = {}
        self._shape_of = functools.cache(lambda each: self.build.op("Shape", [each], "shape"))
        self.element = functools.cache(self._element)

    def dims(self, tensor: Tensor) -> tuple[Dim, ...]:
        return self.shapes.dims(tensor) or ()

    def size(self, dim: Dim, near: Tensor) -> Tensor:
        """The value of `dim`, read off a tensor that stays and that `near` is computed from."""
        if isinstance(dim, int):
            return self.build.integers(dim)
        if dim in self.known_sizes:
            return self.known_sizes[dim]
        unknowns = [each for each, power in sorted(dim.powers, key=_name) for _ in range(power)]
        axis = self._axis_of_size(dim, near, self._leaving)
        if not axis and any(map(self._is_gone, unknowns)):
            axis = self._axis_of_size(dim, near, ())
        found = axis or dim.unknown
        if isinstance(found, Axis):
            return self.element(self._shape_of(found.tensor), found.axis)
        if isinstance(found, Broadcast):
            return self._broadcast(sorted(found.sizes, key=_name), near)
        if isinstance(found, Strided):
            padded = self.build.add(self.size(found.size, near), found.offset, "size")
            return self.build.floor_div(padded, found.stride, "size")
        factors = [dim.factor] * (dim.factor != 1) + [Symbolic.of(each) for each in unknowns]
        sizes = [self.size(each, near) for each in factors]
        return functools.reduce(lambda a, b: self.build.mul(a, b, "size"), sizes)

    def vector(self, sizes: Sequence[Tensor]) -> Tensor:
        return self.build.op("Pack", sizes, "shape") if sizes else self.build.integers([])

    def reshaped(self, tensor: Tensor, dims: Sequence[Dim], near: Tensor) -> Tensor:
        """`dims` are known to hold as many elements as the tensor."""
        if self.shapes.dims(tensor) == tuple(dims):
            return tensor
        if sum(isinstance(dim, Symbolic) or not dim for dim in dims) == 1 and 0 not in dims:
            dims = [-1 if isinstance(dim, Symbolic) else dim for dim in dims]
        shape = self.vector([self.size(dim, near) for dim in dims])
        return self.build.op("Reshape", [tensor, shape], "reshaped")

    def require_equal(self, first: Dim, second: Dim, near: Tensor) -> None:
        key = ("equal", first, second)
        if first != second and key not in self._conditions:
            sizes = [self.size(first, near), self.size(second, near)]
            self._conditions[key] = self.build.op("Equal", sizes, "fits")

    def require_broadcastable(self, first: Dim, second: Dim, near: Tensor) -> None:
        if (key := ("broadcastable", first, second)) not in self._conditions:
            joint = self._broadcast([first, second], near)
            self._conditions[key] = self.build.at_least(joint, 0, "fits")

    def checked(self, tensor: Tensor) -> Tensor:
        """The live tensor, once the sizes required so far are found to fit."""
        if not self._conditions:
            return tensor
        build, conditions = self.build, self._conditions.values()
        holds = functools.reduce(lambda a, b: build.both(a, b, "fits"), conditions)
        text = f"The sizes of the inputs do not fit each other at {self._at.node.label}."
        check = build.op("Assert", [holds, build.constant(text.encode(), tf.string)], "check")
        result = build.op("Identity", [tensor], "checked")
        self.graph.connect(self.graph[result], controls=[check.node])
        self._conditions.clear()
        return result

    def guarded(self, test: Predicate | None, quick: Tensor, node: Node, role: str = "") -> Tensor:
        """`quick` where the test holds, or there is none. Otherwise the node as it is."""
        if test is None:
            return quick
        general = copies(self.graph, [node])[node.tensor]
        self.graph[general].role = role or node.role
        return self._at.editor.guard(self._at.node, Guard(test, quick, general))

    def replacement(self, results: Mapping[Tensor, Tensor], detail: str) -> Replacement:
        """With new results also for the nodes that only read the shape of a tensor that goes."""
        graph, leaving = self.graph, self._leaving
        freed = set(graph.freed_by(map(graph.__getitem__, results)))
        readers = [user for node in leaving for user in graph.users(node.name)]
        results = dict(results) | {
            user.tensor: self._shape_without(user)
            for user in readers
            if user.name in self._existing
            and user not in freed
            and reads_shape(self.workspace, user)
        }
        awaited = graph.ancestors(name for node in leaving for name in node.controls)
        reason = "one of its ops waits for an assertion that reads the result of another"
        require(awaited.isdisjoint(old.node for old in results), reason)
        return Replacement(results, detail, leaving, if_faster=True, least_share=_LEAST_SHARE)

    def _shape_without(self, reader: Node) -> Tensor:
        (tensor,) = reader.inputs
        shape = self.vector([self.size(dim, tensor) for dim in self.dims(tensor)])
        return self.build.cast(shape, self.graph.dtype(reader.tensor))

    def _element(self, vector: Tensor, index: int) -> Tensor:
        node, sizes = self.graph[vector], self.shapes.sizes_in(vector)
        if sizes and isinstance(size := sizes[index], int):
            return self.build.integers(size)
        is_packed = node.op == "Pack" and node.name not in self.graph.fed
        found = node.inputs[index] if is_packed else self.build.index(vector, [index], "size")
        return self.build.cast(found, tf.int32)

    def _is_gone(self, unknown: Unknown) -> bool:
        """Whether an earlier rewrite removed the tensor at which the size first appeared."""
        return isinstance(unknown, Axis) and unknown.tensor.node not in self.graph.nodes

    def _axis_of_size(self, dim: Dim, near: Tensor, avoided: Collection[Node]) -> Axis | None:
        def sources(tensor: Tensor) -> Sequence[Tensor]:
            node = self.graph[tensor]
            is_start = node.name in self.graph.fed or node.op.endswith(("Merge", "Exit"))
            return () if is_start else node.inputs

        for tensor in walk([near], sources):
            if self.graph[tensor] not in avoided and dim in self.dims(tensor):
                return Axis(tensor, self.dims(tensor).index(dim))
        return None

    def _broadcast(self, dims: Sequence[Dim], near: Tensor) -> Tensor:
        """It fails unless the sizes are equal or 1."""
        shapes = [self.vector([self.size(dim, near)]) for dim in dims]
        joint = functools.reduce(lambda a, b: self.build.op("BroadcastArgs", [a, b]), shapes)
        return self.element(joint, 0)


def reads_shape(workspace: Workspace, node: Node) -> bool:
    """Whether a draft can give the node its result without the tensor that it reads."""
    return node.op == "Shape" and workspace.is_replaceable(node)


def why_left_alone(workspace: Workspace, node: Node) -> str | None:
    """None if the live node may run on other rows than in the source, which may round otherwise."""
    if not workspace.is_replaceable(node):
        return ""
    step = workspace.steps.get(node.name)
    return step and rounding_reaches(step)


def _name(value: object) -> str:
    """A key that sorts unknowns alike in every process."""
    if isinstance(value, Strided):
        return f"({_name(value.size)}+{value.offset})/{value.stride}"
    if isinstance(value, Symbolic | Broadcast):
        parts = value.powers if isinstance(value, Symbolic) else value.sizes
        return f"{getattr(value, 'factor', '')}{sorted(map(_name, parts))}"
    return f"{_name(value[0])}^{value[1]}" if type(value) is tuple else str(value)
