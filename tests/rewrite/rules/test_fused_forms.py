"""Activations and layer norms take the forms that the runtime fuses, and keep their answers."""

import math

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.canonical import idle_ops, reshapes
from finalizer.rewrite.passes.lower import activations, layer_norms
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import weights

GELUS = {
    "erf": lambda y: y * (0.5 * (1 + tf.math.erf(y / tf.sqrt(2.0)))),
    "erfc": lambda y: 0.5 * y * tf.math.erfc(-y * math.sqrt(0.5)),
    "tanh": lambda y: tf.nn.gelu(y, approximate=True),
    "tanh by hand": lambda y: 0.5 * y * (1 + tf.tanh(y * 0.7978845608 * (1 + 0.044715 * y * y))),
}
HARD_SWISHES = {
    "Keras 3": lambda y: y * (tf.nn.relu6(y + 3) / 6),
    "by hand": lambda y: (y * 0.16666667) * tf.nn.relu6(3 + y),
}


def dense(x):
    return tf.reshape(tf.nn.bias_add(tf.reshape(x, [-1, 4]) @ weight(4, 6), weight(6)), [-1, 9, 6])


def convolution(x):
    return tf.nn.bias_add(tf.nn.conv2d(x, weight(1, 1, 4, 6), 1, "SAME"), weight(6))


def skip_without_onednn(outcome):
    if not outcome.count("_Mkl"):
        pytest.skip("oneDNN is off, so nothing is fused")


@pytest.mark.parametrize(
    ("layer", "activation"),
    [*((dense, f) for f in GELUS.values()), *((convolution, f) for f in HARD_SWISHES.values())],
)
def test_an_activation_is_respelled(layer, activation):
    graph = SmallGraph(lambda x: activation(layer(x)), x=[None, 3, 3, 4]).after(activations.PASS)
    assert graph.rules == ["activation"]
    for rows in (5, 0):
        graph.assert_same(2e-6, x=3 * weights(rows, 3, 3, 4))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: (y := dense(x)) * 0.5 * (1 + tf.math.erf(y * 0.707)),
        lambda x: (y := dense(x)) * 0.5 * tf.math.erfc(y * math.sqrt(0.5)),
        lambda x: dense(x) * 0.5 * (1 + tf.math.erf(dense(-x) * math.sqrt(0.5))),
        lambda x: (y := convolution(x)) * (tf.nn.relu6(y + 2) / 6),
        lambda x: {"before": (y := dense(x)), "after": GELUS["erfc"](y)},
        lambda x: tf.round(GELUS["erfc"](dense(x))),
        lambda x: GELUS["erfc"](x),
    ],
)
def test_other_formulas_stay(build):
    assert SmallGraph(build, x=[None, 3, 3, 4]).after(activations.PASS).changed == [False]


@pytest.mark.parametrize("name", ["erfc", "tanh by hand"])
def test_gelu_on_sequences_is_fused(rewritten, name):
    def serve(m, x):
        hidden = GELUS[name](tf.nn.bias_add(tf.tensordot(x, m.w, 1), m.b))
        return tf.tensordot(hidden, m.v, 1)

    variables = {"w": weights(4, 6), "b": weights(6), "v": weights(6, 2)}
    outcome = rewritten(variables, serve, {"x": weights(2, 3, 4)})
    outcome.assert_same({"x": weights(0, 3, 4)})
    skip_without_onednn(outcome)
    assert outcome.count("Erf", "Tanh") == 0


def test_swish_is_fused_with_its_convolution(rewritten):
    def serve(m, x):
        return tf.nn.silu(tf.nn.conv2d(x, m.k, 1, "SAME") * m.s + m.t)

    variables = {"k": weights(3, 3, 4, 6), "s": weights(6), "t": weights(6, seed=1)}
    outcome = rewritten(variables, serve, {"x": weights(2, 3, 3, 4)})
    skip_without_onednn(outcome)
    assert outcome.count("Sigmoid", "Swish") == 0


@pytest.mark.parametrize("shape", [(2, 4), (2, 3, 4)])
def test_onednn_runs_a_swish_after_a_dense_layer_only_where_it_did(rewritten, shape):
    variables = {"w": weights(4, 6), "s": weights(6)}
    outcome = rewritten(variables, lambda m, x: tf.nn.silu(x @ m.w * m.s), {"x": weights(*shape)})
    ran = [op for _, op, _ in outcome.source.profile("serving_default", outcome.request)]
    assert outcome.count("Swish") == ran.count("_MklSwish")
    assert outcome.count("Swish", "Sigmoid") == 1


def test_ops_that_change_nothing_go():
    graph = SmallGraph(lambda x: tf.nn.silu(x) * 1.0, x=[None, 4]).after(idle_ops.PASS)
    assert graph.live_ops == ["Sigmoid", "Mul"]
    graph.assert_same(0, x=weights(2, 4))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x * 1.0000001,
        lambda x: x * tf.constant([[[1.0]]]),
        lambda x: tf.identity_n([x, tf.debugging.check_numerics(x, "bad")])[0],
        lambda x: dict(zip("ab", tf.identity_n([-x, x]), strict=True)),
    ],
)
def test_ops_that_do_something_stay(build):
    assert SmallGraph(build, x=[None, 4]).after(idle_ops.PASS).changed == [False]


def test_reshapes_that_undo_each_other_go():
    def build(x):
        rows = tf.reshape(x, [-1, 4]) @ weight(4, 4)
        batch, length = tf.shape(x)[0], tf.shape(x)[1]
        y = tf.reshape(rows, [batch, length, 4])
        return tf.reshape(tf.reshape(y, [-1, 4]) @ weight(4, 2), [tf.shape(y)[0], length, 2])

    graph = SmallGraph(build, x=[None, None, 4]).after(reshapes.PASS)
    assert graph.live_ops.count("Reshape") == 2
    for shape in ((2, 3, 4), (0, 3, 4), (2, 0, 4)):
        graph.assert_same(0, x=weights(*shape))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.reshape(tf.reshape(x, [3, 4]), [-1]),  # The first fails for other batches.
        lambda x: tf.shape(tf.reshape(x, [-1, 2])),
        lambda x: tf.reshape(tf.reshape(x, [-1, 2]), [tf.shape(x)[0], -1]),
    ],
)
def test_reshapes_that_decide_something_stay(build):
    assert SmallGraph(build, x=[None, 4]).after(reshapes.PASS).changed == [False]


def moments_norm(x, gamma, beta, epsilon=1e-12, axis=-1):
    mean, variance = tf.nn.moments(x, [axis], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)


def textbook_norm(x, gamma, beta, epsilon=1e-5):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    spread = tf.sqrt(tf.reduce_mean(centred**2, -1, keepdims=True) + epsilon)
    return gamma * (centred / spread) + beta


def keras_norm(x, gamma, beta):
    layer = tf.keras.layers.LayerNormalization(epsilon=1e-6)
    layer.built, layer.gamma, layer.beta = True, gamma, beta
    layer.axis, layer._fused = [x.shape.rank - 1], False
    return layer.call(x)


@pytest.mark.parametrize("norm", [moments_norm, textbook_norm, keras_norm])
def test_a_layer_norm_keeps_its_epsilon(rewritten, norm):
    """The rows vary so little that an epsilon of 0.001 would change them many times over."""
    variables, x = {"gamma": weights(8), "beta": weights(8, seed=1)}, weights(2, 3, 8) / 300
    outcome = rewritten(variables, lambda m, x: norm(x, m.gamma, m.beta), {"x": x})
    assert outcome.rules == ["layer norm"]
    outcome.assert_same({"x": x[:0]})
    x[0, 0, 0] = np.nan
    assert np.isnan(outcome.assert_same({"x": x})["y"]).sum() == 8


@pytest.mark.parametrize("turned", [False, True])
def test_gamma_and_beta_are_folded_into_the_layers_after_a_norm(turned):
    def build(x):
        y = moments_norm(x, weight(4), weight(4, seed=1), 1e-3)
        layers = (tf.matmul(y, weight(4, 4, seed=i), transpose_b=turned) for i in (2, 3))
        return {key: each + weight(4, seed=4) for key, each in zip("qk", layers, strict=True)}

    graph = SmallGraph(build, x=[None, None, 4]).after(layer_norms.PASS)
    assert (graph.live_ops.count("Mul"), graph.live_ops.count("BiasAdd")) == (1, 0)
    graph.assert_same(x=weights(2, 3, 4))


@pytest.mark.parametrize(
    "after",
    [
        lambda y, w: y @ w,
        lambda y, w: y @ w + weight(4) + y,
        lambda y, w: tf.tanh(y @ w + weight(4)) @ w,
    ],
    ids=["no bias", "another reader", "a shared kernel"],
)
def test_gamma_and_beta_stay_where_folding_would_cost(after):
    def build(x):
        return after(moments_norm(x, weight(4), weight(4, seed=1), 1e-3), weight(4, 4))

    graph = SmallGraph(build, x=[None, 4]).after(layer_norms.PASS)
    assert graph.live_ops.count("Mul") == 2
    graph.assert_same(x=weights(3, 4))


def with_its_mean(x):
    mean, variance = tf.nn.moments(x, [2], keepdims=True)
    return {
        "mean": mean,
        "y": tf.nn.batch_normalization(x, mean, variance, weight(4), weight(4), 1),
    }


@pytest.mark.parametrize(
    "build",
    [
        lambda x: moments_norm(x, weight(4), weight(4), axis=1),
        lambda x: moments_norm(x, weight(4), weight(4), axis=0),
        lambda x: moments_norm(x, weight(4, 1), weight(4)),
        lambda x: moments_norm(x, x[0, 0], weight(4)),
        lambda x: tf.floor(moments_norm(x, weight(4), weight(4))),
        with_its_mean,
    ],
)
def test_other_norms_stay(build):
    assert SmallGraph(build, x=[None, 4, 4]).after(layer_norms.PASS).changed == [False]
