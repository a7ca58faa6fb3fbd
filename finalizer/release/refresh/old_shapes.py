"""Takes out of a graph what only repeats the old shapes: hints, initial values, training ops."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from finalizer.runtime import meta_graph as meta
from finalizer.runtime.meta_graph import signatures_of

_SHAPE_HINTS = ("_output_shapes", "_input_shapes", "_handle_shapes", "output_shapes")
_LOADED_COLLECTIONS = (
    meta.ASSETS_COLLECTION,
    meta.INIT_COLLECTION,
    "legacy_init_op",
    tf.compat.v1.GraphKeys.TABLE_INITIALIZERS,
)


def forget_sizes(nodes: Iterable[Any], functions: Iterable[Any], sizes: Collection[int]) -> None:
    """Makes these sizes unknown in every hint. Inference finds again those that did not change."""
    for proto in nodes:
        forget_in_attrs(proto.attr, sizes)
    for function in functions:
        for each in (function, *function.arg_attr.values(), *meta.nodes_of(function)):
            forget_in_attrs(each.attr, sizes)
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            for handle in argument.handle_data:
                _forget_in_shape(handle.shape, sizes)


def forget_in_attrs(attrs: Any, sizes: Collection[int]) -> None:
    for name in _SHAPE_HINTS:
        for shape in attrs[name].list.shape if name in attrs else ():
            _forget_in_shape(shape, sizes)


def _forget_in_shape(shape: Any, sizes: Collection[int]) -> None:
    for dim in shape.dim:
        if dim.size in sizes:
            dim.size = -1


def keep_what_loads_and_serves(meta_graph: Any, table_initializers: list[str]) -> None:
    """Initial values and training ops have the old shapes, and would fail the import."""
    graph_def, signatures = meta_graph.graph_def, signatures_of(meta_graph).values()
    saver = meta_graph.saver_def
    roots = [p.tensor for s in signatures for p in (*s.inputs.values(), *s.outputs.values())]
    roots += [saver.restore_op_name, saver.filename_tensor_name, meta.init_op_of(meta_graph) or ""]
    roots += [*meta.assets_of(meta_graph), *table_initializers]
    reached = meta.nodes_behind(graph_def, roots)
    identities = set(map(id, reached))
    called = {name for proto in reached for name in (proto.op, *meta.called_functions(proto))}
    for index in reversed(range(len(graph_def.node))):
        if id(graph_def.node[index]) in identities:
            if "_class" in (attrs := graph_def.node[index].attr):
                del attrs["_class"]  # It may name a node that goes.
        else:
            del graph_def.node[index]
    for index in reversed(range(len(functions := graph_def.library.function))):
        if functions[index].signature.name not in called:
            del functions[index]
    graph_def.library.ClearField("gradient")
    meta_graph.ClearField("object_graph_def")
    for key in set(meta_graph.collection_def) - set(_LOADED_COLLECTIONS):
        del meta_graph.collection_def[key]
