"""What the tests of `export_model` and `FinalizeCallback` share."""

from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

from finalizer.storage.saved_model import open_saved_model
from tests.small_models import weights

keras, layers = tf.keras, tf.keras.layers
X, Y = weights(16, 4), weights(16, 2)
UNCHECKED = {"verify": False, "save_checkpoint": False}


def regressor(optimizer="sgd"):
    model = keras.Sequential(
        [keras.Input((4,), name="x"), layers.Dense(3, "tanh"), layers.Dense(2)]
    )
    model.compile(optimizer, "mse")
    return model


class Towers(keras.Model):
    """Subclassed, with a dict of ids and floats, and its layers in a list."""

    def __init__(self):
        super().__init__()
        self.parts = [layers.Embedding(9, 2), layers.Dense(2), layers.Dropout(0.5)]

    def call(self, features, training=False):
        ids, dense, dropout = self.parts
        return dropout(ids(features["id"]) + dense(features["x"]), training=training)


FEATURES = {"id": np.arange(16) % 9, "x": X}


def randomize(model):
    """A fresh LoRA adapter is zero and a fresh batch norm is the identity: both hide faults."""
    for seed, weight in enumerate(model.weights):
        values = weights(*weight.shape, seed=seed) * 0.3
        weight.assign(np.abs(values) + 0.2 if "variance" in weight.name else values)
    return model


def answers(version, request, signature="serving_default"):
    """From a session, as in a server."""
    with open_saved_model(version).load() as model:
        return model.run(signature, request)


def ports(version, signature="serving_default"):
    with open_saved_model(version).load() as model:
        inputs = model.signatures[signature].inputs
    return {key: (port.dtype.name, port.shape) for key, port in inputs.items()}


def executed(version, request):
    with open_saved_model(version).load() as model:
        return Counter(op for _, op, _ in model.profile("serving_default", request))


def stored_shapes(version):
    """Small tensors are constants in the graph, so these are only the large ones."""
    prefix = Path(version, "variables", "variables")
    if not prefix.with_suffix(".index").exists():
        return []
    return sorted(tuple(shape) for _, shape in tf.train.list_variables(str(prefix)) if shape)


def assert_close(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-5 * np.abs(expected).max())


def assert_serves(version, model, x=X, name="x"):
    request = x if isinstance(x, dict) else {name: x}
    tensors = tf.nest.map_structure(tf.constant, x)
    assert_close(answers(version, request)["output_0"], model(tensors, training=False))
