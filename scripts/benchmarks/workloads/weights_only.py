"""Models with weights-only work: as their author would export them, and precomputed by hand."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from finalizer.storage.saved_model import open_saved_model

from .exports import export, export_frozen
from .workload import Workload


@dataclass
class Models:
    plain: tf.Module | keras.Model
    by_hand: tf.Module
    request: np.ndarray


class Served(tf.Module):
    """function(weights, x), with the weights held in variables."""

    def __init__(self, function: Callable, **weights: np.ndarray) -> None:
        self.function = function
        for name, value in weights.items():
            setattr(self, name, tf.Variable(value, name=name))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.function(self, x)


_random = np.random.default_rng(0)


def normal(*shape: int, scale: float | None = None) -> np.ndarray:
    scale = shape[0] ** -0.5 if scale is None else scale
    return _random.standard_normal(shape, dtype="float32") * np.float32(scale)


def _product(size: int, rank: int) -> Models:
    a, b = normal(size, rank), normal(rank, size)
    return Models(
        Served(lambda m, x: x @ (m.a @ m.b), a=a, b=b),
        Served(lambda m, x: x @ m.c, c=a @ b),
        normal(1, size),
    )


def two_tower() -> Models:
    def items(m):
        return tf.math.l2_normalize(tf.nn.relu(m.features @ m.w1) @ m.w2, axis=1)

    def best(m, x, catalogue):
        return tf.math.top_k(tf.matmul(tf.nn.relu(x @ m.query), catalogue, transpose_b=True), 10)[0]

    query = normal(64, 64)
    plain = Served(
        lambda m, x: best(m, x, items(m)),
        features=normal(50_000, 64, scale=1),
        w1=normal(64, 128),
        w2=normal(128, 64),
        query=query,
    )
    by_hand = Served(lambda m, x: best(m, x, m.items), items=items(plain), query=query)
    return Models(plain, by_hand, normal(1, 64))


def graph_propagation() -> Models:
    nodes, degree = 30_000, 10
    edges = np.stack(
        [np.repeat(np.arange(nodes), degree), _random.integers(0, nodes, nodes * degree)], axis=1
    )

    def propagated(m):
        adjacency = tf.SparseTensor(m.edges, m.strengths, [nodes, nodes])
        layers = [m.table]
        for _ in range(3):
            layers.append(tf.sparse.sparse_dense_matmul(adjacency, layers[-1]))
        return tf.add_n(layers) / 4

    def scores(table, x):
        return tf.reduce_sum(tf.gather(table, x[:, :1]) * tf.gather(table, x[:, 1:]), axis=-1)

    plain = Served(
        lambda m, x: scores(propagated(m), x),
        table=normal(nodes, 64, scale=1),
        edges=edges,
        strengths=np.full(len(edges), 1 / degree, "float32"),
    )
    by_hand = Served(lambda m, x: scores(m.table, x), table=propagated(plain))
    return Models(plain, by_hand, _random.integers(0, nodes, (1, 101), "int32"))


def gaussian_process() -> Models:
    def squares(points):
        return tf.reduce_sum(points * points, axis=1)

    def kernel(points, norms, others):
        products = tf.matmul(points, others, transpose_b=True)
        return tf.exp(products - 0.5 * (norms[:, None] + squares(others)))

    def fitted(m):
        points = m.points / m.lengths
        gram = kernel(points, squares(points), points) + 0.1 * tf.eye(1500, dtype=tf.float64)
        factor = tf.linalg.cholesky(gram)
        alpha = tf.linalg.cholesky_solve(factor, m.targets)
        return {"scaled": points, "norms": squares(points), "factor": factor, "alpha": alpha}

    def posterior(x, lengths, scaled, norms, factor, alpha):
        cross = kernel(scaled, norms, x / lengths)
        explained = tf.linalg.triangular_solve(factor, cross)
        mean = tf.matmul(cross, alpha, transpose_a=True)[:, 0]
        return tf.stack([mean, 1 - tf.reduce_sum(explained * explained, axis=0)], axis=1)

    lengths = np.linspace(1, 2, 8)
    plain = Served(
        lambda m, x: posterior(x, m.lengths, **fitted(m)),
        points=_random.standard_normal((1500, 8)),
        targets=_random.standard_normal((1500, 1)),
        lengths=lengths,
    )
    by_hand = Served(
        lambda m, x: posterior(x, m.lengths, m.scaled, m.norms, m.factor, m.alpha),
        lengths=lengths,
        **fitted(plain),
    )
    return Models(plain, by_hand, _random.standard_normal((1, 8)))


def tower_after_lookup() -> Models:
    def tower(m, rows):
        return tf.nn.relu(tf.nn.relu(rows @ m.w1) @ m.w2) @ m.w3

    plain = Served(
        lambda m, x: tf.reduce_mean(tower(m, tf.gather(m.table, x)), axis=1),
        table=normal(20_000, 128, scale=1),
        w1=normal(128, 512),
        w2=normal(512, 512),
        w3=normal(512, 128),
    )
    by_hand = Served(
        lambda m, x: tf.reduce_mean(tf.gather(m.table, x), axis=1), table=tower(plain, plain.table)
    )
    return Models(plain, by_hand, _random.integers(0, 20_000, (1, 256), "int32"))


def _with_adapters(model: keras.Model, layers: list[keras.Layer]) -> keras.Model:
    for layer in layers:
        layer.enable_lora(8)
        for weight in layer.weights:
            if weight.name.startswith("lora") or weight.name == "bias":
                weight.assign(normal(*weight.shape, scale=0.02))
    return model


def lora_dense() -> Models:
    layers = [keras.layers.Dense(1024, activation="relu") for _ in range(6)]
    plain = _with_adapters(keras.Sequential([keras.Input((1024,)), *layers]), layers)

    def serve(m, x):
        for index in range(6):
            x = tf.nn.relu(tf.nn.bias_add(x @ getattr(m, f"w{index}"), getattr(m, f"b{index}")))
        return x

    kernels = {f"w{index}": np.array(layer.kernel) for index, layer in enumerate(layers)}
    biases = {f"b{index}": np.array(layer.bias) for index, layer in enumerate(layers)}
    return Models(plain, Served(serve, **kernels, **biases), normal(1, 1024))


def lora_embedding() -> Models:
    layer = keras.layers.Embedding(30_000, 256)
    plain = _with_adapters(keras.Sequential([keras.Input((32,), dtype="int32"), layer]), [layer])
    by_hand = Served(  # Keras counts a negative id from the end.
        lambda m, x: tf.gather(m.table, tf.where(x < 0, x + 30_000, x)),
        table=np.array(layer.embeddings),
    )
    return Models(plain, by_hand, _random.integers(0, 30_000, (1, 32), "int32"))


def with_real_statistics(model: keras.Model) -> keras.Model:
    """Fresh batch norm is nearly the identity, so this fits it to a batch of noise."""
    norms = [each for each in model.layers if isinstance(each, keras.layers.BatchNormalization)]
    for layer in norms:
        layer.momentum = 0.0
        layer.gamma.assign(1 + normal(*layer.gamma.shape, scale=0.2))
        layer.beta.assign(0.5 + normal(*layer.beta.shape, scale=0.2))
    model(normal(4, *model.input_shape[1:], scale=1), training=True)
    return model


def mobilenet() -> Models:
    plain = with_real_statistics(keras.applications.MobileNet(weights=None))
    steps, weights = [], {}
    for layer, following in zip(plain.layers, plain.layers[1:], strict=False):
        if isinstance(layer, keras.layers.Conv2D | keras.layers.DepthwiseConv2D):
            kernel, is_depthwise = np.array(layer.kernel), not hasattr(layer, "filters")
            has_norm = isinstance(following, keras.layers.BatchNormalization)
            if has_norm:
                gamma, beta, mean, variance = following.get_weights()
                scale = gamma / np.sqrt(variance + following.epsilon)
                kernel *= scale[:, None] if is_depthwise else scale
            weights[f"w{len(steps)}"] = kernel
            weights[f"b{len(steps)}"] = beta - mean * scale if has_norm else np.array(layer.bias)
            steps.append((is_depthwise, layer.strides[0], has_norm))

    def serve(m, x):
        for index, (is_depthwise, stride, has_norm) in enumerate(steps):
            x = x if has_norm else tf.reduce_mean(x, axis=[1, 2], keepdims=True)
            convolve = tf.nn.depthwise_conv2d if is_depthwise else tf.nn.conv2d
            x = convolve(x, getattr(m, f"w{index}"), [1, stride, stride, 1], "SAME")
            x = tf.nn.bias_add(x, getattr(m, f"b{index}"))
            x = tf.nn.relu6(x) if has_norm else tf.nn.softmax(x[:, 0, 0])
        return x

    return Models(plain, Served(serve, **weights), normal(1, 224, 224, 3, scale=1))


def _exported(build: Callable[[], Models], folder: Path) -> Workload:
    models, names = build(), ("plain", "expert", "frozen")
    plain, expert, frozen = (folder / name for name in names)
    # Keras' own export names the input after the model's, and the others follow it.
    export(models.plain, models.request, plain)
    (key,) = open_saved_model(plain).meta_graph.signature_def["serving_default"].inputs
    export(models.by_hand, models.request, expert, key)
    export_frozen(models.plain, models.request, frozen, key)
    return Workload(
        plain,
        expert,
        lambda rows: {key: np.stack([np.roll(models.request[0], row) for row in range(rows)])},
        batch=16 if models.request.ndim == 4 else 256,
        frozen=frozen,
    )


_MODELS: dict[str, Callable[[], Models]] = {
    "product": lambda: _product(1024, 1024),
    "low-rank": lambda: _product(2048, 256),
    "two-tower": two_tower,
    "graph": graph_propagation,
    "gaussian-process": gaussian_process,
    "id-tower": tower_after_lookup,
    "lora-dense": lora_dense,
    "lora-embedding": lora_embedding,
    "mobilenet": mobilenet,
}


WORKLOADS = {name: functools.partial(_exported, build) for name, build in _MODELS.items()}
