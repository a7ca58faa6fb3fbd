"""Copies of a model whose graph is changed in memory, to learn one thing about it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from finalizer.check.reference.ancestry import RANKING_OPS
from finalizer.graph import attributes
from finalizer.runtime.effects import is_random
from finalizer.runtime.meta_graph import all_nodes, is_pinned_elsewhere, nodes_of
from finalizer.runtime.private import op_definition
from finalizer.storage.saved_model import SavedModel


def _copy(model: SavedModel) -> SavedModel:
    return dataclasses.replace(model, meta_graph=copy.deepcopy(model.meta_graph))


def unpinned(model: SavedModel) -> SavedModel:
    """A reference has right answers even if it asks for a GPU that no CPU server has."""
    if not any(map(is_pinned_elsewhere, all_nodes(model.meta_graph.graph_def))):
        return model
    model = _copy(model)
    for node in all_nodes(model.meta_graph.graph_def):
        node.ClearField("device")
    return model


def seeded(model: SavedModel, seed: int) -> SavedModel:
    """Every random op gets the same seed, since a rewrite changes names and keeps no order."""
    model = _copy(model)
    for node in all_nodes(model.meta_graph.graph_def):
        definition = op_definition(node.op) if is_random(node.op) else None
        if definition and any(attribute.name == "seed2" for attribute in definition.attr):
            node.attr["seed"].i = node.attr["seed2"].i = seed
    return model


def jittered(model: SavedModel, amount: float) -> SavedModel:
    """Each run moves the scores that are ranked at random, by up to `amount` of their size."""
    model = _copy(model)
    graph_def = model.meta_graph.graph_def
    bodies = [graph_def.node, *map(nodes_of, graph_def.library.function)]
    for nodes in bodies:
        for node in [node for node in nodes if node.op in RANKING_OPS]:
            if tf.as_dtype(node.attr["T"].type).is_floating:
                _jitter_scores(nodes, node, amount, in_function=nodes is not bodies[0])
    return model


def _jitter_scores(nodes: Any, ranking: Any, amount: float, *, in_function: bool) -> None:
    dtype = tf.as_dtype(ranking.attr["T"].type)
    with _appending(nodes, f"{ranking.name}/jitter", in_function) as names:
        scores = tf.compat.v1.placeholder(dtype)
        names[scores.name], axis = ranking.input[0], -1
        if ranking.op.startswith("Arg"):
            given = tf.compat.v1.placeholder(attributes.read(ranking, "Tidx"))
            names[given.name], axis = ranking.input[1], given
        # As in the comparison, a score near zero counts at the size of its neighbours.
        best = (tf.reduce_min if ranking.op == "ArgMin" else tf.reduce_max)(scores, axis, True)
        size = tf.minimum(tf.maximum(tf.abs(scores), tf.abs(best)), dtype.max)
        noise = tf.random.uniform(tf.shape(scores), -amount, amount, dtype)
        moved = scores + noise * tf.maximum(size, 1e-25)
    ranking.input[0] = names[moved.name]


@contextlib.contextmanager
def _appending(nodes: Any, scope: str, in_function: bool) -> Iterator[dict[str, str]]:
    """Adds the block's ops to `nodes`. It yields what each tensor is called there.

    The block says that for its placeholders. All other ops must have one output.
    """
    names: dict[str, str] = {}
    with tf.Graph().as_default() as graph:
        yield names
    first = next(iter(names.values()))
    for op in graph.get_operations():
        if op.outputs[0].name not in names:
            node = nodes.add()
            node.CopyFrom(op.node_def)
            node.name = f"{scope}/{op.name}"
            # The control edge puts a constant in the same TF1 loop as the scores.
            after = [] if in_function else [f"^{first.partition(':')[0]}"]
            node.input[:] = [names[tensor.name] for tensor in op.inputs] or after
            suffix = f":{op.op_def.output_arg[0].name}:0" if in_function else ""
            names[op.outputs[0].name] = node.name + suffix
