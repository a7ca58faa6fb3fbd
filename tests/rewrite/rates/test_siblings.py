"""Layers on one input run as one."""

import pytest
import tensorflow as tf

from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.passes.canonical import tensordot
from finalizer.rewrite.passes.rates import siblings
from tests.rewrite.rates.graphs import after, dense, product_rows
from tests.rewrite.small_graphs import weight
from tests.small_models import weights

PASSES = [tensordot.PASS, siblings.PASS]
D, COUNT = 64, 8


def experts(x, activation=tf.nn.relu):
    return [activation(dense(x, 16, seed)) for seed in range(COUNT)]


def each(layer, x):
    return [layer(x, weight(D, 16, seed=seed)) for seed in range(COUNT)]


def sized_by_itself(y):
    return tf.reshape(y, [tf.shape(y)[0], 1, 16])


def awaiting(x):
    with tf.control_dependencies([tf.debugging.assert_less(tf.shape(x)[0], 4)]):
        return tf.stack(experts(x), 1)


JOINED = {
    "stacked": lambda x: tf.stack(experts(x), 1),
    "stacked last": lambda x: tf.stack(experts(x, tf.tanh), -1),
    "side by side": lambda x: tf.concat([dense(x, 3 + n, n) for n in range(COUNT)], 1),
    "among others": lambda x: tf.concat([x, *experts(x), -x], 1),
    "with a new last axis": lambda x: tf.concat([y[:, :, None] for y in experts(x)], 2),
    "reshaped": lambda x: tf.concat([sized_by_itself(y) for y in experts(x)], 1),
    "no bias": lambda x: tf.stack(each(tf.matmul, x), 1),
    "transposed": lambda x: tf.stack(
        each(lambda x, w: tf.matmul(x, tf.transpose(w), transpose_b=True), x), 2
    ),
    "sequences": lambda x: tf.stack(
        each(lambda x, w: tf.tensordot(x, w, 1) + w[0], tf.stack([x, -x], 1)), 2
    ),
    "after an assertion": awaiting,
}


@pytest.mark.parametrize("name", JOINED)
def test_layers_whose_results_are_joined_become_one(name):
    small = after(PASSES, JOINED[name], x=[None, D])
    assert (small.rules, len(product_rows(small))) == (["siblings"], 1)
    for rows in (0, 1, 3):
        small.assert_same(x=weights(rows, D))


def test_the_assertion_still_fires():
    after(PASSES, awaiting, x=[None, D]).assert_both_fail(x=weights(4, D))


def slopes(x):
    return [tf.nn.leaky_relu(dense(x, 16, seed), seed / 9) for seed in range(COUNT)]


def in_turn(x):
    layers = [dense(x, 16)]
    for seed in range(1, COUNT):
        with tf.control_dependencies([tf.debugging.assert_less(layers[-1], 99.0)]):
            layers.append(dense(x, 16, seed))
    return tf.stack(layers, 1)


DECLINED = {
    "other inputs": (lambda x: tf.stack([dense(x + n, 16) for n in range(COUNT)], 1), ""),
    "other slopes": (lambda x: tf.stack(slopes(x), 1), ""),
    "stacked first": (lambda x: tf.stack(experts(x)), "--tune measures it"),
    "one below another": (lambda x: tf.concat(experts(x), 0), "--tune measures it"),
    "stacked with another": (lambda x: tf.stack([*experts(x), x[:, :16]], 1), "--tune measures it"),
    "also outputs": (
        lambda x: {"y": tf.stack(ys := experts(x), 1), **{f"e{n}": y for n, y in enumerate(ys)}},
        "it would",
    ),
    "live kernels": (lambda x: tf.stack(each(lambda x, w: x @ (w * x[0, 0]), x), 1), ""),
    "noise": (lambda x: tf.stack(experts(x, lambda y: y + tf.random.normal([16]) * 0), 1), ""),
    "a step": (lambda x: tf.floor(tf.stack(experts(x), 1)), "where rounding shows"),
    "half precision": (
        lambda x: tf.stack(each(lambda x, w: x @ tf.cast(w, x.dtype), tf.cast(x, tf.half)), 1),
        "round too differently",
    ),
    "each waits for the last": (in_turn, ""),
}


@pytest.mark.parametrize("name", DECLINED)
def test_other_layers_stay_apart(name):
    build, reason = DECLINED[name]
    small = after(PASSES, build, x=[None, D])
    assert (small.rules, reason in small.reasons) == ([], True)
    small.assert_same(x=weights(3, D))


PROJECTIONS = {
    "Dense": lambda x, seed: dense(x, 8 * seed, seed),
    "EinsumDense": lambda x, seed: (
        tf.einsum("abc,cde->abde", x, weight(D, seed, 8, seed=seed)) + weight(seed, 8)
    ),
}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_tuning_can_merge_queries_keys_and_values(name):
    def build(x):
        return {key: PROJECTIONS[name](x, seed) for seed, key in enumerate("qkv", 1)}

    first = after(PASSES, build, x=[None, None, D])
    assert first.rules == []
    tuned = Decisions(preferred=frozenset(first.workspace.close_calls))
    small = after(PASSES, build, decisions=tuned, x=[None, None, D])
    assert (small.rules, len(product_rows(small))) == (["siblings"], 1)
    small.assert_same(x=weights(2, 5, D))
    small.assert_same(x=weights(0, 5, D))
