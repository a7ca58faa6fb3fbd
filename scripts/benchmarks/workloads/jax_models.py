"""JAX models: as their author would export them, and precomputed by hand in JAX.

Keras picks its backend as it is imported, so each is built by a process of its own.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from .workload import Workload

_WIDTH, _ITEMS = 64, 50_000
_LORA_WIDTH, _LORA_LAYERS, _RANK = 1024, 4, 8


def _export_two_tower(folder: Path) -> None:
    import flax.linen as nn
    import jax
    import tensorflow as tf
    from jax.experimental import jax2tf

    class Tower(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(_WIDTH)(nn.relu(nn.Dense(2 * _WIDTH)(x)))
            return x / jax.numpy.linalg.norm(x, axis=-1, keepdims=True)

    def save(name, function, parameters):
        module = tf.Module()
        variables = jax.tree.map(tf.Variable, parameters)
        module.weights = jax.tree.leaves(variables)
        converted = jax2tf.convert(function, polymorphic_shapes=[None, "b, _"], with_gradient=False)
        serve = tf.function(lambda x: {"y": converted(variables, x)}, autograph=False)
        spec = tf.TensorSpec([None, _WIDTH], name="x")
        tf.saved_model.save(module, str(folder / name), serve.get_concrete_function(spec))

    def catalogue(p):
        return Tower().apply(p["item"], p["features"])

    def best(query, items, x):
        return (Tower().apply(query, x) @ items.T).max(axis=1)

    keys = jax.random.split(jax.random.key(0), 3)
    features = jax.random.normal(keys[0], (_ITEMS, _WIDTH))
    query, item = (Tower().init(key, features[:1]) for key in keys[1:])
    trained = {"query": query, "item": item, "features": features}
    save("plain", lambda p, x: best(p["query"], catalogue(p), x), trained)
    by_hand = {"query": query, "items": catalogue(trained)}
    save("expert", lambda p, x: best(p["query"], p["items"], x), by_hand)


def _export_lora(folder: Path) -> None:
    import keras

    def network():
        layers = [keras.layers.Dense(_LORA_WIDTH, "relu") for _ in range(_LORA_LAYERS)]
        return keras.Sequential([keras.Input((_LORA_WIDTH,), name="x"), *layers])

    keras.utils.set_random_seed(0)
    tuned, merged = network(), network()
    for layer, twin in zip(tuned.layers, merged.layers, strict=True):
        layer.enable_lora(_RANK)
        layer.lora_kernel_b.assign(keras.random.normal(layer.lora_kernel_b.shape, stddev=0.02))
        twin.set_weights([layer.kernel, layer.bias])
    tuned.export(str(folder / "plain"), verbose=False)
    merged.export(str(folder / "expert"), verbose=False)


_MODELS = {"flax-two-tower": (_export_two_tower, _WIDTH), "jax-lora": (_export_lora, _LORA_WIDTH)}


def _workload(name: str, folder: Path) -> Workload:
    # Version 9 is the newest that TF Serving 2.19 takes.
    settings = {"KERAS_BACKEND": "jax", "JAX_EXPORT_CALLING_CONVENTION_VERSION": "9"}
    command = [sys.executable, "-m", __name__, name, folder]
    subprocess.run(command, env=os.environ | settings, stdout=sys.stderr, check=True)

    def request(rows: int) -> dict[str, np.ndarray]:
        shape = (rows, _MODELS[name][1])
        return {"x": np.random.default_rng(rows).standard_normal(shape, dtype="float32")}

    return Workload(folder / "plain", folder / "expert", request)


WORKLOADS = {name: functools.partial(_workload, name) for name in _MODELS}

if __name__ == "__main__":
    from jaxlib.mlir.dialects import stablehlo

    # JAX has no setting for this, and TF Serving 2.19 could not read the plain exports without it.
    stablehlo.get_version_from_compatibility_requirement = lambda _: "1.8.0"
    _MODELS[sys.argv[1]][0](Path(sys.argv[2]))
