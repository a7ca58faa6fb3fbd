"""Common recommender shapes: as their author would write them, and as an expert would."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from .weights_only import normal
from .workload import Workload

Request = dict[str, np.ndarray]


@dataclass
class Shape:
    """Each function takes a module of weights, and the inputs by name.

    The expert's module also holds `derived`. `fixed` are the inputs whose first size never varies.
    """

    weights: dict[str, np.ndarray]
    plain: Callable
    expert: Callable
    request: Callable[[int], Request]
    rows: int
    derived: Callable[[tf.Module], dict] = lambda _: {}
    fixed: tuple[str, ...] = ()
    batch: int = 256


def _layers(name: str, *widths: int) -> dict[str, np.ndarray]:
    weights = {}
    for index, shape in enumerate(itertools.pairwise(widths)):
        weights |= {f"{name}{index}": normal(*shape), f"{name}{index}_bias": normal(shape[1])}
    return weights


def _dense(m: tf.Module, name: str, x: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(x @ getattr(m, name), getattr(m, f"{name}_bias"))


def _tower(m: tf.Module, x: tf.Tensor, *names: str) -> tf.Tensor:
    for name in names:
        x = tf.nn.relu(_dense(m, name, x))
    return x


def _ids(count: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, count, shape, "int32")


def tiled_user() -> Shape:
    def score(m, hidden):
        return tf.sigmoid(_dense(m, "top2", _tower(m, hidden, "top1")))

    def plain(m, user, items):
        users = _tower(m, tf.tile(user, [tf.shape(items)[0], 1]), "user0", "user1")
        return score(m, _tower(m, tf.concat([users, tf.gather(m.table, items)], 1), "top0"))

    def expert(m, user, items):
        bias = tf.nn.bias_add(_tower(m, user, "user0", "user1") @ m.of_user, m.top0_bias)
        hidden = tf.nn.bias_add(tf.gather(m.table, items) @ m.of_item, tf.reshape(bias, [-1]))
        return score(m, tf.nn.relu(hidden))

    weights = _layers("user", 256, 512, 128) | _layers("top", 192, 256, 128, 1)
    return Shape(
        weights | {"table": normal(100_000, 64, scale=1)},
        plain,
        expert,
        lambda rows: {"user": normal(1, 256), "items": _ids(100_000, rows)},
        rows=500,
        derived=lambda m: {"of_user": m.top0[:128], "of_item": m.top0[128:]},
        fixed=("user",),
    )


def all_items() -> Shape:
    count = 12_000

    def best(m, hidden):
        return tf.math.top_k(tf.reshape(_dense(m, "top1", hidden), [-1, count]), 10).values

    def plain(m, user):
        users = tf.tile(user[:, None], [1, count, 1])
        items = tf.tile(m.items[None], [tf.shape(user)[0], 1, 1])
        return best(m, _tower(m, tf.reshape(tf.concat([users, items], 2), [-1, 128]), "top0"))

    def expert(m, user):
        hidden = tf.nn.relu(m.of_items + (user @ m.of_user)[:, None])
        return best(m, tf.reshape(hidden, [-1, 64]))

    return Shape(
        _layers("top", 128, 64, 1) | {"items": normal(count, 64, scale=1)},
        plain,
        expert,
        lambda rows: {"user": normal(rows, 64, scale=1)},
        rows=1,
        derived=lambda m: {"of_user": m.top0[:64], "of_items": m.items @ m.top0[64:] + m.top0_bias},
        batch=16,
    )


def gathered_scores() -> Shape:
    def plain(m, user, items):
        scores = _dense(m, "items0", _tower(m, user, "user0"))
        return tf.gather(scores, items, batch_dims=1)

    def expert(m, user, items):
        scores = tf.gather(m.table, items) @ _tower(m, user, "user0")[:, :, None]
        return tf.squeeze(scores, 2) + tf.gather(m.items0_bias, items)

    return Shape(
        _layers("user", 128, 64) | _layers("items", 64, 80_000),
        plain,
        expert,
        lambda rows: {"user": normal(rows, 128, scale=1), "items": _ids(80_000, rows, 200)},
        rows=1,
        derived=lambda m: {"table": tf.transpose(m.items0)},
    )


def last_position() -> Shape:
    def attend(m, x, queries):
        scores = tf.matmul(_dense(m, "query0", queries), _dense(m, "key0", x), transpose_b=True)
        hidden = queries + tf.nn.softmax(scores / 8) @ _dense(m, "value0", x)
        return _dense(m, "items0", hidden + _dense(m, "mix1", _tower(m, hidden, "mix0")))

    def plain(m, history):
        x = tf.gather(m.table, history)
        return tf.math.top_k(attend(m, x, x)[:, -1], 10).values

    def expert(m, history):
        x = tf.gather(m.table, history)
        query, keys = _dense(m, "query0", last := x[:, -1]), _dense(m, "key0", x)
        shares = tf.nn.softmax(tf.matmul(query[:, None], keys, transpose_b=True) / 8)
        hidden = last + tf.squeeze(shares @ _dense(m, "value0", x), 1)
        scores = _dense(m, "items0", hidden + _dense(m, "mix1", _tower(m, hidden, "mix0")))
        return tf.math.top_k(scores, 10).values

    weights = _layers("mix", 64, 256, 64) | _layers("items", 64, 20_000)
    for name in ("query", "key", "value"):
        weights |= _layers(name, 64, 64)
    return Shape(
        weights | {"table": normal(20_000, 64, scale=1)},
        plain,
        expert,
        lambda rows: {"history": _ids(20_000, rows, 50)},
        rows=1,
        batch=32,
    )


def indicators() -> Shape:
    columns, depth = 8, 2000

    def plain(m, ids):
        hot = [tf.one_hot(ids[:, index], depth) for index in range(columns)]
        return _dense(m, "top2", _tower(m, tf.concat(hot, 1), "top0", "top1"))

    def expert(m, ids):
        rows = tf.where(
            (ids >= 0) & (ids < depth), ids + np.arange(columns) * depth, columns * depth
        )
        hidden = tf.nn.relu(tf.nn.bias_add(tf.reduce_sum(tf.gather(m.table, rows), 1), m.top0_bias))
        return _dense(m, "top2", _tower(m, hidden, "top1"))

    return Shape(
        _layers("top", columns * depth, 128, 64, 1),
        plain,
        expert,
        lambda rows: {"ids": _ids(depth, rows, columns)},
        rows=100,
        derived=lambda m: {"table": tf.pad(m.top0, [[0, 1], [0, 0]])},
    )


def experts() -> Shape:
    names = [f"expert{index}_0" for index in range(24)]

    def mix(m, x, outputs):
        gates = tf.nn.softmax(_dense(m, "gate0", x))
        return _dense(m, "top0", tf.reduce_sum(outputs * gates[:, :, None], 1))

    weights = _layers("gate", 256, len(names)) | _layers("top", 32, 1)
    for name in names:
        weights |= _layers(name[:-1], 256, 32)
    return Shape(
        weights,
        lambda m, x: mix(m, x, tf.stack([_tower(m, x, name) for name in names], 1)),
        lambda m, x: mix(m, x, tf.reshape(_tower(m, x, "all"), [-1, len(names), 32])),
        lambda rows: {"x": normal(rows, 256, scale=1)},
        rows=100,
        derived=lambda m: {
            f"all{part}": tf.concat([getattr(m, name + part) for name in names], -1)
            for part in ("", "_bias")
        },
    )


def _module(weights: dict) -> tf.Module:
    module = tf.Module()
    for name, value in weights.items():
        setattr(module, name, tf.Variable(value, name=name))
    return module


def _export(shape: Shape, function: Callable, weights: dict, folder: Path) -> Path:
    """Only the weights that the function reads are saved."""
    specs = {
        key: tf.TensorSpec((len(x) if key in shape.fixed else None, *x.shape[1:]), x.dtype, key)
        for key, x in shape.request(1).items()
    }
    module, holder = _module(weights), tf.Module()
    traced = tf.function(lambda **fed: {"y": function(module, **fed)}, autograph=False)
    signature = traced.get_concrete_function(**specs)
    holder.weights = list(signature.variables)
    tf.saved_model.save(holder, str(folder), signature)
    return folder


def _exported(build: Callable[[], Shape], folder: Path) -> Workload:
    shape = build()
    derived = shape.derived(_module(shape.weights))
    plain = _export(shape, shape.plain, shape.weights, folder / "plain")
    expert = _export(shape, shape.expert, shape.weights | derived, folder / "expert")
    return Workload(plain, expert, shape.request, shape.rows, shape.batch)


WORKLOADS = {
    build.__name__.replace("_", "-"): functools.partial(_exported, build)
    for build in (tiled_user, all_items, gathered_scores, last_position, indicators, experts)
}
