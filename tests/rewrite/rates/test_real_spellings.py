"""The same rules on models as Keras 2, Keras 3 and Estimator export them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.rewrite.outcome import Outcome
from tests.small_models import weights

D, COUNT, ITEMS = 64, 50, 5000
v1 = tf.compat.v1


def ids(count, *shape):
    return np.random.default_rng(0).integers(0, count, shape, "int32")


def dense(width, activation=None):
    return layers.Dense(width, activation, bias_initializer="random_normal")


def ranker():
    user, items = keras.Input([D], name="user"), keras.Input([COUNT], dtype="int32", name="items")
    users = dense(D, "relu")(dense(256, "relu")(layers.RepeatVector(COUNT)(user)))
    joined = layers.Concatenate()([users, layers.Embedding(ITEMS, 8)(items)])
    model = keras.Model([user, items], dense(1)(dense(256, "relu")(joined)))
    return model, lambda rows: {"user": weights(rows, D), "items": ids(ITEMS, rows, COUNT)}


def encoder(head):
    tokens = keras.Input([None], dtype="int32", name="tokens")
    x = layers.Embedding(ITEMS, D)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, D // 2)(x, x))
    x = layers.LayerNormalization()(x + dense(D)(dense(256, "gelu")(x)))
    return keras.Model(tokens, head(x)), lambda rows: {"tokens": ids(ITEMS, rows, 7)}


def indicators():
    fed = [keras.Input([1], dtype="int32", name=name) for name in "ab"]
    hot = [layers.Flatten()(layers.CategoryEncoding(ITEMS, "one_hot")(each)) for each in fed]
    model = keras.Model(fed, dense(D, "relu")(layers.Concatenate()(hot)))
    return model, lambda rows: {"a": ids(ITEMS, rows, 1), "b": ids(9, rows, 1)}


def mixture():
    x = keras.Input([D], name="x")
    experts = [layers.Reshape([1, 16])(dense(16, "relu")(x)) for _ in range(8)]
    mixed = layers.Dot(1)([layers.Concatenate(1)(experts), dense(8, "softmax")(x)])
    return keras.Model(x, mixed), lambda rows: {"x": weights(rows, D)}


MODELS = {
    "ranker": (ranker, "once per request"),
    "first token": (lambda: encoder(lambda x: dense(2)(x[:, 0])), "only what is read"),
    "last logits": (lambda: encoder(lambda x: dense(ITEMS)(x)[:, -1]), "only what is read"),
    "indicators": (indicators, "one-hot look-up"),
    "mixture": (mixture, "siblings"),
}


@pytest.mark.parametrize("name", MODELS)
def test_keras(name, tmp_path):
    build, rule = MODELS[name]
    model, request = build()
    model.export(str(tmp_path / "source"))
    outcome = Outcome(tmp_path / "source", request(3))
    assert rule in outcome.rules
    outcome.assert_same(request(1))
    if rule == "only what is read":
        assert queries_of(outcome, request(2)) == {1}


def queries_of(outcome, request):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        signatures = v1.saved_model.load(session, ["serve"], str(outcome.folder)).signature_def
        feeds = {
            s.inputs[k].name: v
            for s in signatures.values()
            for k, v in request.items()
            if k in s.inputs
        }
        scores = [op.outputs[0] for op in graph.get_operations() if op.type == "Softmax"]
        return {each.shape[-2] for each in session.run(scores, feeds)}


@pytest.mark.estimator
def test_estimator(tmp_path):
    def model_fn(features, mode):
        user, items = features["user"], features["items"]
        users = v1.layers.dense(tf.tile(user, [tf.shape(items)[0], 1]), 256, tf.nn.relu)
        joined = tf.concat([users, tf.one_hot(items, 500)], 1)
        score = v1.layers.dense(v1.layers.dense(joined, 256, tf.nn.relu), 1)
        loss, step = tf.reduce_mean(score**2), v1.train.get_global_step()
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss, step)
        return tf.estimator.EstimatorSpec(mode, {"score": score}, loss, train)

    def receiver():
        fed = {"user": v1.placeholder("float32", [1, D]), "items": v1.placeholder("int32", [None])}
        return tf.estimator.export.ServingInputReceiver(fed, fed)

    request = {"user": weights(1, D), "items": np.array([3, -1, 499, 500], "int32")}
    estimator = tf.estimator.Estimator(model_fn, tmp_path / "training")
    estimator.train(lambda: tf.data.Dataset.from_tensors(request))
    source = tmp_path / estimator.export_saved_model(str(tmp_path), receiver).decode()
    outcome = Outcome(source, request)
    assert {"once per request", "one-hot look-up"} <= set(outcome.rules)
    assert outcome.count("Tile", "OneHot") == 0
