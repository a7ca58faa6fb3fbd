"""Has the finalized model refuse the ranks and widths that its rewrites were not made for."""

from __future__ import annotations

import re
from dataclasses import replace

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Tensor
from finalizer.graph.static_shapes import Partial
from finalizer.rewrite.analysis.input_shapes import Assumed
from finalizer.rewrite.analysis.vectors import Vector
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.meta_graph import INPUT_CHECK


def add_input_checks(workspace: Workspace) -> None:
    graph, checked = workspace.graph, dict[Tensor, Tensor]()
    relied_on = [each for each in workspace.model.inputs if each.node in workspace.relied_on]
    uses = {tensor: graph.uses(tensor) for tensor in relied_on}
    for tensor in filter(uses.__getitem__, relied_on):
        declared = workspace.declared_shapes.partial(tensor)
        name = workspace.model.inputs[tensor]
        checked[tensor] = _checked(graph, tensor, name, declared, workspace.assumed[tensor])
    for user in dict.fromkeys(user for each in uses.values() for user, _ in each):
        graph.connect(user, [checked.get(each, each) for each in user.inputs])


def _checked(graph: Graph, x: Tensor, name: str, declared: Partial, assumed: Assumed) -> Tensor:
    """An error quotes the names of the node that fails and of its input, so those say the cause."""
    label = f"{INPUT_CHECK}/{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}"
    build = Builder(graph, replace(graph[x], origin=("", label)))
    if declared != assumed.shape:
        # Grappler fuses ops on the word of a placeholder, into kernels that check no shape.
        x = build.op("PlaceholderWithDefault", [x], "given", shape=tf.TensorShape(None))
    if assumed.vector is Vector.AS_A_COLUMN:  # Both [n] and [n, k] to these powers are [n, 1].
        sizes = build.op("Pow", [build.op("Shape", [x], "sizes"), build.integers([1, 0])], "rank")
        return build.op("Reshape", [x, sizes], "must_be_a_column_or_a_vector")
    if assumed.vector is Vector.ONLY_ONE_VALUE:
        sizes = build.op("Shape", [x], "sizes")
        x = build.op("Reshape", [x, build.op("BroadcastArgs", [sizes, build.integers([1, 1])])])
    if assumed.shape is None:
        return x
    return build.op("EnsureShape", [x], "must_fit_the_signature", shape=assumed.shape)
