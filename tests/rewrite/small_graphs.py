"""States a small graph in TensorFlow's own ops and runs passes on it, with no export."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.graph.ir import Graph, Node
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.load import load_model
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import SessionModel
from finalizer.storage.saved_model import SavedModel
from tests.small_models import weights

v1 = tf.compat.v1


def weight(*shape, seed=0):
    return tf.constant(weights(*shape, seed=seed))


def meta_graph_of(build, **specs):
    """build(**placeholders) gives a tensor, or a dict of them. A spec may be a mere shape."""
    with tf.Graph().as_default() as graph:
        specs = {
            k: s if isinstance(s, tf.TensorSpec) else tf.TensorSpec(s) for k, s in specs.items()
        }
        fed = {key: v1.placeholder(each.dtype, each.shape, key) for key, each in specs.items()}
        result = build(**fed)
        outputs = result if isinstance(result, dict) else {"y": result}
        outputs = {key: tf.identity(value, key) for key, value in outputs.items()}
        meta_graph = v1.MetaGraphDef(graph_def=graph.as_graph_def())
        signature = v1.saved_model.predict_signature_def(fed, outputs)
    meta_graph.signature_def["serving_default"].CopyFrom(signature)
    return meta_graph


def graph_of(build, **specs):
    """The graph as written, and its versions."""
    meta_graph, graph = meta_graph_of(build, **specs), Graph({})
    for proto in meta_graph.graph_def.node:
        graph.put(Node.from_proto(proto))
    signature = meta_graph.signature_def["serving_default"]
    graph.fed |= set(signature.inputs)
    graph.anchors |= graph.fed | set(signature.outputs)
    return graph, meta_graph.graph_def.versions


class SmallGraph:
    """SmallGraph(lambda x: ..., x=[None, 4]).after(some.PASS). Weights are constants."""

    def __init__(self, build, *, options=None, decisions=None, **specs):
        self.source = meta_graph_of(build, **specs)
        model = load_model(SavedModel("small", self.source), None)
        self.workspace = Workspace(model, options or RewriteOptions(), decisions or Decisions())

    def after(self, *passes):
        self.changed = [each.apply(self.workspace) for each in passes]
        return self

    @property
    def live_ops(self):
        return [node.op for node in self.usual_nodes]

    @property
    def usual_nodes(self):
        """What a usual request runs for its answer, in order: no choice's test or general way."""
        graph, needed = self.workspace.graph, set(self.workspace.graph.anchors)
        for node in reversed(graph.order()):
            if node.name in needed:
                is_choice = node.role == guards.ROLE
                needed.update([node.inputs[1].node] if is_choice else node.sources())
        nodes = self.workspace.live_nodes(enclosed=True)
        return [each for each in nodes if each.name in needed and each.role != guards.OPAQUE]

    @property
    def guard_count(self):
        return sum(node.role == guards.ROLE for node in self.workspace.graph.nodes.values())

    @property
    def rules(self):
        return [each.rule for each in self.workspace.applied]

    @property
    def reasons(self):
        return " | ".join(each.reason for each in self.workspace.declined)

    def answers(self, **fed):
        """The source's outputs and the rewritten graph's."""
        return [self._run(each, fed) for each in self._graph_defs()]

    def assert_same(self, tolerance=2e-5, **fed):
        expected, actual = self.answers(**fed)
        for key, value in expected.items():
            assert (actual[key].dtype, actual[key].shape) == (value.dtype, value.shape)
            if value.dtype.kind == "f":
                scale = np.abs(value[np.isfinite(value)]).max(initial=0)
                np.testing.assert_allclose(actual[key], value, rtol=0, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(actual[key], value)

    def assert_both_fail(self, **fed):
        for graph_def in self._graph_defs():
            with pytest.raises(tf.errors.InvalidArgumentError):
                self._run(graph_def, fed)

    def _graph_defs(self):
        source, graph = self.source.graph_def, self.workspace.graph.clone()
        guards.lower(graph)
        return source, graph.to_graph_def(source.versions)

    def _run(self, graph_def, fed):
        """As a server does, with no check of shapes."""
        meta_graph = v1.MetaGraphDef(graph_def=graph_def, signature_def=self.source.signature_def)
        with SessionModel("", meta_graph) as model:
            ports = model.signatures["serving_default"].inputs
            cast = {k: np.asarray(v, ports[k].dtype.as_numpy_dtype) for k, v in fed.items()}
            return model.run("serving_default", cast)
