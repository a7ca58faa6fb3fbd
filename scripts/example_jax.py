"""Trains a Flax two-tower model, exports it with Orbax, and finalizes the export.

pip install '.[flax]'
python scripts/example_jax.py FOLDER [--server embedded]
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorflow as tf
from orbax.export import ExportManager, JaxModule, ServingConfig

import finalizer

ITEMS, WIDTH = 5000, 32


class Tower(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(x)))
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


class TwoTower(nn.Module):
    """Runs the item tower over the whole catalogue on each call, as is natural in training."""

    @nn.compact
    def __call__(self, user):
        features = self.param("features", nn.initializers.normal(1), (ITEMS, WIDTH))
        return Tower(name="user")(user) @ Tower(name="item")(features).T


def recommend(parameters, user):
    scores, items = jax.lax.top_k(TwoTower().apply(parameters, user), 5)
    return {"scores": scores, "items": items}


def train():
    random = np.random.default_rng(0)
    users, clicks = random.normal(size=(64, WIDTH)), random.integers(ITEMS, size=64)
    parameters, optimizer = TwoTower().init(jax.random.key(0), users), optax.adam(0.01)

    def loss(parameters):
        logits = 10 * TwoTower().apply(parameters, users)
        return optax.softmax_cross_entropy_with_integer_labels(logits, clicks).mean()

    @jax.jit
    def step(parameters, state):
        updates, state = optimizer.update(jax.grad(loss)(parameters), state)
        return optax.apply_updates(parameters, updates), state

    state = optimizer.init(parameters)
    for _ in range(20):
        parameters, state = step(parameters, state)
    return parameters


def export(parameters, folder):
    module = JaxModule(parameters, recommend, input_polymorphic_shape="batch, ...")
    inputs = [tf.TensorSpec([None, WIDTH], tf.float32, "user")]
    ExportManager(module, [ServingConfig("serving_default", inputs)]).save(str(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder for the two exports")
    parser.add_argument("--server", default="auto", help="auto, container, binary or embedded")
    arguments = parser.parse_args()
    plain, finalized = arguments.folder / "plain", arguments.folder / "finalized"

    parameters = train()
    export(parameters, plain)
    report = finalizer.finalize(plain, finalized, server=arguments.server)
    for tensor in report.cached:
        print(f"Cached: {tensor.dtype}{list(tensor.shape)}, from {len(tensor.variables)} variables")
    print(f"Check: {report.check.verdict} on {report.check.runtimes[0]}")

    users = np.random.default_rng(1).normal(size=(3, WIDTH)).astype("float32")
    served = tf.saved_model.load(str(finalized)).signatures["serving_default"](user=users)
    print(f"From JAX: {recommend(parameters, users)['items'].tolist()}")
    print(f"From the export: {served['items'].numpy().tolist()}")


if __name__ == "__main__":
    main()
