"""Small models of masked sequences, and a way to see how much of a request a guard skips."""

import contextlib

import numpy as np
import tensorflow as tf

from finalizer.rewrite import guards
from finalizer.rewrite.passes.order import run_passes
from finalizer.runtime.session import SessionModel
from tests.rewrite.small_graphs import SmallGraph, v1, weight
from tests.small_models import spec, weights

WIDTH = 32
SPECS = {"x": spec(None, None, WIDTH), "mask": spec(None, None, dtype=tf.int32)}


def dense(x, seed, units=WIDTH):
    width = x.shape[-1]
    return tf.tensordot(x, weight(width, units, seed=seed) / width**0.5, 1) + weight(
        units, seed=seed
    )


def normalised(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, weight(WIDTH), weight(WIDTH, seed=1), 1e-5)


def additive(scores, mask, penalty=1e4):
    return scores + (1 - tf.cast(mask, tf.float32))[:, None, None] * -penalty


def attention(x, mask, hide=additive):
    batch = tf.shape(x)[0]
    q, k, v = (
        tf.transpose(tf.reshape(dense(x, seed), [batch, -1, 2, WIDTH // 2]), [0, 2, 1, 3])
        for seed in range(3)
    )
    shares = tf.nn.softmax(hide(tf.matmul(q, k, transpose_b=True) / 4, mask))
    return x + dense(tf.reshape(tf.transpose(shares @ v, [0, 2, 1, 3]), [batch, -1, WIDTH]), 3)


def encoded(x, mask, hide=additive, between=lambda x: x):
    x = between(attention(normalised(x), mask, hide))
    x = normalised(x + dense(tf.nn.relu(dense(x, 4, 2 * WIDTH)), 5))
    return attention(x, mask, hide)


def mean_pooled(x, mask):
    counts = tf.cast(mask, tf.float32)[..., None]
    return tf.reduce_sum(x * counts, 1) / tf.maximum(tf.reduce_sum(counts, 1), 1e-9)


def request(*rows):
    """Each row is a text such as "11.1..", with a 1 for each real position."""
    mask = np.array([[each == "1" for each in row] for row in rows], np.int32)
    return {"x": weights(*mask.shape, WIDTH), "mask": mask}


class Skipping(SmallGraph):
    """After all passes. Its sessions stay open until the test ends."""

    open_sessions = contextlib.ExitStack()

    def __init__(self, build, **specs):
        super().__init__(build, **specs)
        run_passes(self.workspace)
        graph, self._sessions = self.workspace.graph.clone(), {}
        self._guards = [each for each in guards.lower(graph) if each.needed_share]
        self._lowered = graph.to_graph_def(self.source.graph_def.versions)

    def needed_shares(self, rule, **fed):
        """One for each of the rule's rewrites, which must not lie inside another guard."""
        signature = type(self.source.signature_def["serving_default"])()
        signature.inputs.MergeFrom(self.source.signature_def["serving_default"].inputs)
        for index, guard in enumerate(each for each in self._guards if each.rule == rule):
            port = signature.outputs[str(index)]
            port.name, port.dtype = f"{guard.needed_share}:0", tf.float32.as_datatype_enum
        return list(map(float, self._answer(rule, self._lowered, signature, fed).values()))

    def _graph_defs(self):
        return self.source.graph_def, self._lowered

    def _run(self, graph_def, fed):
        signature = self.source.signature_def["serving_default"]
        return self._answer(graph_def is self._lowered, graph_def, signature, fed)

    def _answer(self, key, graph_def, signature, fed):
        if key not in self._sessions:
            meta_graph = v1.MetaGraphDef(graph_def=graph_def, signature_def={"only": signature})
            self._sessions[key] = self.open_sessions.enter_context(SessionModel("", meta_graph))
        ports = self._sessions[key].signatures["only"].inputs
        cast = {k: np.asarray(v, ports[k].dtype.as_numpy_dtype) for k, v in fed.items()}
        return self._sessions[key].run("only", cast)
