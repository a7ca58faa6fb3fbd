"""Edits a graph for variables with more or fewer rows, and vocabularies of another length.

The flattened graph shows what has to change. The change is made in the source's own graph, which
is the check's reference and so must owe nothing to the flattening.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Origin, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.patterns import constant, match, op
from finalizer.graph.shapes import Shapes
from finalizer.release.refresh.assets import NewAsset, Vocabulary
from finalizer.release.refresh.change import SizeFixedError
from finalizer.release.refresh.id_spaces.axes import lookups_at, size_of, sizes_of
from finalizer.release.refresh.id_spaces.ids import trail_of
from finalizer.release.refresh.old_shapes import (
    forget_in_attrs,
    forget_sizes,
    keep_what_loads_and_serves,
)
from finalizer.rewrite.load import Model
from finalizer.runtime import meta_graph as meta
from finalizer.runtime.meta_graph import VARIABLE_OPS, signatures_of

# As Keras 3 writes it: where(ids < 0, ids + rows, ids).
_WRAP = op(ops.SELECTS, op("Less", "ids", constant(0)), op(ops.ADDS, "ids", "rows"), "ids")


@dataclass(frozen=True)
class Resized:
    """A graph in which the variables and constants `roots` have their new shapes."""

    graph: Graph
    before: Shapes
    after: Shapes
    roots: Collection[str]

    @cached_property
    def changed(self) -> dict[Tensor, set[int]]:
        """The old sizes of each tensor whose shape changes."""
        graph, reached, found = self.graph, self.graph.descendants(self.roots), {}
        for node in (each for each in graph.order() if each.name in reached):
            for tensor in graph.outputs(node):
                both = zip(
                    sizes_of(self.before, tensor), sizes_of(self.after, tensor), strict=False
                )
                found[tensor] = {old for old, new in both if old and old != new}
        return {tensor: sizes for tensor, sizes in found.items() if sizes}

    @property
    def old_sizes(self) -> set[int]:
        return set().union(*self.changed.values())


class Resizing:
    """`shapes` are the new ones, by checkpoint key.

    `graph` is the flattened graph with the edits. `resized` is None if no shape changes.
    Raises SizeFixedError if an op does not take a new shape.
    """

    def __init__(
        self,
        model: Model,
        shapes: Mapping[str, tuple[int, ...]],
        assets: Mapping[str, NewAsset],
        vocabularies: list[Vocabulary],
    ) -> None:
        constants = {node: v for each in assets.values() for node, v in each.constants.items()}
        self._model, self.graph = model, model.graph.clone()
        self._shapes = {
            name: shapes[each.key]
            for name, each in model.variables.items()
            if each.key in shapes and name in model.graph.nodes
        }
        self._edits: dict[Origin, dict[str, Any]] = {}
        self.notes: list[str] = []
        old = {name: model.variables[name].shape for name in self._shapes}
        new = dict(self._shapes)
        for node, value in constants.items():
            if (shape := tf.make_ndarray(node.attr("value")).shape) != value.shape:
                old[node.name], new[node.name] = shape, value.shape
        sizes = {a for n in old for a, b in zip(old[n], new[n], strict=True) if a != b}
        before = self._without_hints(sizes) if sizes else None
        for name, shape in self._shapes.items():
            if model.variables[name].part:
                raise SizeFixedError(self.graph[name], "is one part of a partitioned variable")
            self._edit(self.graph[name], shape=shape)
        for node, value in constants.items():
            self._edit(node, value=tf.make_tensor_proto(value, node.attr("dtype")))
        for vocabulary in vocabularies:
            if (asset := assets.get(vocabulary.asset)) and asset.lines:
                self._set_length(vocabulary, asset.lines[1])
        self.resized = None
        if before:
            self.resized = Resized(self.graph, before, _shapes_of(self.graph, model), old.keys())
            if self._move_wraps(self.resized):
                self.resized = replace(self.resized, after=_shapes_of(self.graph, model))

    def meta_graph(self) -> Any:
        """The source's, edited."""
        model = self._model
        if not self._edits:
            return model.source.meta_graph
        edited = copy.deepcopy(model.source.meta_graph)
        self._apply_edits(edited.graph_def)
        if self.resized:
            nodes, functions = edited.graph_def.node, edited.graph_def.library.function
            forget_sizes(nodes, functions, self.resized.old_sizes)
            self._update_signatures(edited, self.resized)
        keep_what_loads_and_serves(edited, model.table_initializers)
        return edited

    def _without_hints(self, sizes: Collection[int]) -> Shapes:
        graph = self.graph
        for node in graph.nodes.values():
            node.set_attrs(_output_shapes=None)
            forget_in_attrs(node.proto.attr, sizes)
        graph.functions = copy.deepcopy(graph.functions)
        forget_sizes((), graph.functions.values(), sizes)
        return Shapes(graph.clone(), self._model.versions)

    def _set_length(self, vocabulary: Vocabulary, lines: int) -> None:
        node, entries = vocabulary.initializer, vocabulary.entries(lines)
        if node.attr("vocab_size") not in (-1, entries):
            self._edit(node, vocab_size=entries)
        if lines > vocabulary.lines > entries:
            self.notes.append(
                f"{node.label} reads only the first {entries} lines of {vocabulary.asset}, as it "
                "did before."
            )

    def _edit(self, node: Node, **attrs: Any) -> None:
        for each in self.graph.nodes.values():
            if each.origin == node.origin:
                each.set_attrs(**attrs)
                self._edits[node.origin] = {name: each.proto.attr[name] for name in attrs}

    def _move_wraps(self, resized: Resized) -> bool:
        """A negative id counts from the table's end, wherever that is. Returns whether any did."""
        graph, wanted = resized.graph, dict[Node, tuple[int, int]]()
        for axis, ids in (at for node in graph.order() for at in lookups_at(resized.after, node)):
            old, new = (size_of(each, axis) for each in (resized.before, resized.after))
            for tensor in trail_of(graph, ids) if old != new else ():
                found = match(graph, _WRAP, tensor)
                if old and new and found and integers_in(resized.after, found["rows"]) == [old]:
                    wanted |= dict.fromkeys(_private_constant(graph, found["rows"]), (old, new))
        for node, (old, new) in wanted.items():
            # Two layers may call one function, and so share the constant.
            copies = [each for each in graph.nodes.values() if each.origin == node.origin]
            is_agreed = all(wanted.get(each) == (old, new) for each in copies)
            if is_agreed and node.origin not in self._edits:
                value = tf.make_ndarray(node.attr("value"))
                value.flat[np.argmax(value == old)] = new
                self._edit(node, value=tf.make_tensor_proto(value))
        return bool(wanted)

    def _apply_edits(self, graph_def: Any) -> None:
        graph = self._model.graph
        variables = {ops.resource_key(graph[name]): graph[name].origin for name in self._shapes}
        bodies = {each.signature.name: meta.nodes_of(each) for each in graph_def.library.function}
        for function, nodes in {"": graph_def.node, **bodies}.items():
            for proto in nodes:
                origin = (function, proto.name)
                if proto.op in VARIABLE_OPS:  # Several nodes may stand for one variable.
                    origin = variables.get(ops.resource_key(Node.from_proto(proto)), origin)
                for name, value in self._edits.get(origin, {}).items():
                    proto.attr[name].CopyFrom(value)

    def _update_signatures(self, meta_graph: Any, resized: Resized) -> None:
        reached = resized.graph.descendants(resized.roots)
        for name, signature in signatures_of(meta_graph).items():
            for key, info in signature.definition.outputs.items():
                if meta.node_name(info.name) not in reached:
                    continue
                tensor, dims = Tensor.parse(info.name), info.tensor_shape.dim
                inferred = resized.after.partial(tensor) or (None,) * len(dims)
                for axis, (dim, size) in enumerate(zip(dims, inferred, strict=False)):
                    if dim.size in resized.old_sizes and size != dim.size:
                        self.notes.append(
                            f"Axis {axis} of the output {name}/{key} had the size {dim.size}, "
                            f"and has {'an unknown one' if size is None else size}."
                        )
                        dim.size = -1 if size is None else size


def _shapes_of(graph: Graph, model: Model) -> Shapes:
    try:
        return Shapes(graph, model.versions)
    except InputError as error:
        cause = str(getattr(error.__cause__, "message", error.__cause__))
        if not (named := re.search(r"\{\{node (\S+)\}\} = (\w+)", cause)):
            raise
        # It may be a node of a function, which the graph does not hold.
        node = Node.from_proto(tf.compat.v1.NodeDef(name=named[1], op=named[2]))
        detail = cause.partition(" for '{{node")[0].strip()
        raise SizeFixedError(node, f"does not take the new shape ({detail})") from error


def _private_constant(graph: Graph, tensor: Tensor) -> Iterator[Node]:
    """The constant that `tensor` is cut and cast from, if nothing else reads it on the way."""
    node = graph[tensor]
    while len(graph.uses(node.tensor)) == 1 and node.name not in graph.anchors:
        if node.op == "Const":
            yield node
        if node.op not in ops.COPIES | {"Cast", "StridedSlice"}:
            return
        node = graph[node.inputs[0]]
