"""Has the finalized model refuse the ranks and widths that its rewrites were not made for."""

from __future__ import annotations

import re
from dataclasses import replace

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Tensor
from finalizer.rewrite import guards
from finalizer.rewrite.analysis.input_shapes import Assumed
from finalizer.rewrite.analysis.vectors import Vector
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.meta_graph import INPUT_CHECK, signatures_of


def add_input_checks(workspace: Workspace) -> None:
    graph, checked = workspace.graph, dict[Tensor, Tensor]()
    relied_on = [each for each in workspace.model.inputs if each.node in workspace.relied_on]
    uses = {tensor: graph.uses(tensor) for tensor in relied_on}
    for tensor in filter(uses.__getitem__, relied_on):
        name = workspace.model.inputs[tensor]
        checked[tensor] = _checked(graph, tensor, name, workspace.assumed[tensor])
    for user in dict.fromkeys(user for each in uses.values() for user, _ in each):
        graph.connect(user, [checked.get(each, each) for each in user.inputs])
    if checked:
        _keep_output_shapes(workspace)


def _keep_output_shapes(workspace: Workspace) -> None:
    """For Python's loaders, which would infer them from the sizes that are now hidden."""
    graph = workspace.graph
    for signature in signatures_of(workspace.model.source.meta_graph).values():
        for port in signature.outputs.values():
            node = graph[Tensor.parse(port.tensor)]
            if node.op == "Identity" and node.name not in graph.fed:
                node.set_attrs(_output_shapes=None)
                hints = node.proto.attr["_output_shapes"].list.shape
                hints.append(tf.TensorShape(port.shape).as_proto())


def _checked(graph: Graph, x: Tensor, name: str, assumed: Assumed) -> Tensor:
    """An error quotes the name of the node that fails, so that says the cause."""
    label = f"{INPUT_CHECK}/{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}"
    build = Builder(graph, replace(graph[x], origin=("", label)))
    if assumed.vector is Vector.AS_A_COLUMN:  # Both [n] and [n, k] to these powers are [n, 1].
        sizes = build.op("Pow", [build.op("Shape", [x], "sizes"), build.integers([1, 0])], "rank")
        x = build.op("Reshape", [x, sizes], "must_be_a_column_or_a_vector")
    elif assumed.shape is not None:
        if assumed.vector is Vector.ONLY_ONE_VALUE:
            sizes = build.op("Shape", [x], "sizes")
            x = build.op("Reshape", [x, build.op("BroadcastArgs", [sizes, build.integers([1, 1])])])
        x = build.op("EnsureShape", [x], "must_fit_the_signature", shape=assumed.shape)
    # Grappler must learn nothing from the check, nor take the signature's word: it would fuse
    # other ops than in the source, some into kernels that check no shape.
    return guards.opaque(graph, x)
