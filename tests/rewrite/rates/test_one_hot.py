"""Products with one-hot, multi-hot and count encodings become look-ups."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.rates import one_hot
from tests.rewrite.rates.graphs import after, dense, ids, ints
from tests.rewrite.small_graphs import weight
from tests.small_models import weights

DEPTH = 2000
IN_RANGE = ids([[0, 7, 7], [1999, 3, 0]])
ANY = ids([[-1, 7, 7], [2000, 3, -5], [1999, 2**31 - 1, 1999], [-(2**31), 2001, 0]])


def hot(i, depth=DEPTH, **options):
    return tf.one_hot(i, depth, **options)


def layer(*parts):
    return tf.nn.relu(dense(tf.concat(parts, -1), 64))


def floats(i):
    return tf.sin(tf.cast(i, tf.float32))


ENCODINGS = {
    "one id": lambda i: layer(hot(i[:, 0])),
    "a sequence": lambda i: layer(hot(i)),
    "cast": lambda i: layer(tf.cast(hot(i[:, 0], dtype=tf.int32), tf.float32)),
    "bytes": lambda i: layer(hot(tf.cast(i[:, 0], tf.uint8))),
    "counts": lambda i: layer(tf.reduce_sum(hot(i), 1)),
    "multi-hot": lambda i: layer(tf.reduce_max(hot(i), -2)),
    "flattened": lambda i: layer(tf.reshape(hot(i), [-1, 3 * DEPTH])),
    "columns": lambda i: layer(
        hot(i[:, 0]), floats(i), tf.reduce_sum(hot(tf.cast(i, tf.int64), 40), 1), hot(i[:, 2], 99)
    ),
    "transposed kernel": lambda i: tf.matmul(hot(i[:, 0]), weight(64, DEPTH), transpose_b=True),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_encoding_becomes_one_look_up(name):
    small = after([one_hot.PASS], ENCODINGS[name], i=ints(None, 3))
    look_ups = 2 if name == "columns" else 1  # 3 of 40 classes: each request chooses.
    assert (small.live_ops.count("GatherV2"), small.live_ops.count("OneHot")) == (look_ups, 0)
    for request in (ANY, ANY[:0]):
        small.assert_same(i=request)


@pytest.mark.parametrize("reduce", [tf.reduce_sum, tf.reduce_max])
def test_the_number_of_ids_may_vary(reduce):
    small = after([one_hot.PASS], lambda i: dense(reduce(hot(i), 1), 64), i=ints(None, None))
    assert "OneHot" not in small.live_ops
    for count in (0, 1, 3, 300):
        small.assert_same(i=np.tile(ANY, 100)[:, :count])


@pytest.mark.parametrize("mode", ["one_hot", "multi_hot", "count"])
def test_keras_category_encoding(mode):
    count = 1 if mode == "one_hot" else None

    def build(i):
        encoded = keras.layers.CategoryEncoding(DEPTH, output_mode=mode)(i)
        return dense(encoded, 64, inputs=DEPTH)

    small = after([one_hot.PASS], build, i=ints(None, count))
    assert not {"OneHot", "DenseBincount", "MatMul"} & set(small.live_ops)
    small.assert_same(i=IN_RANGE[:, :count])
    if keras.__version__ < "3":
        small.assert_both_fail(i=ids([[DEPTH]]))
    else:
        small.assert_same(i=ids([[DEPTH]]))
    if mode != "one_hot":
        small.assert_both_fail(i=ids([[3, -1]]))


def test_columns_of_different_lengths_are_still_refused():
    def build(i, j, x):
        return layer(hot(i), hot(j), x)

    small = after([one_hot.PASS], build, i=ints(None), j=ints(None), x=[None, 3])
    assert "OneHot" not in small.live_ops
    small.assert_both_fail(i=ids([1]), j=ids([1, 2]), x=weights(2, 3))
    small.assert_both_fail(i=ids([1, 2]), j=ids([1, 2]), x=weights(1, 3))


def test_an_encoding_that_is_an_output_stays_for_that():
    small = after([one_hot.PASS], lambda i: {"h": (h := hot(i)), "y": layer(h)}, i=ints(None))
    assert small.live_ops.count("OneHot") == small.live_ops.count("GatherV2") == 1
    small.assert_same(i=ANY[:, 0])


def weighted(i):
    counts = tf.raw_ops.DenseBincount(input=abs(i), size=DEPTH, weights=floats(i))
    return dense(counts, 64, inputs=DEPTH)


DECLINED = {
    "smoothed": (lambda i: layer(hot(i, on_value=0.9, off_value=0.1)), "other values than 1 and 0"),
    "classes first": (
        lambda i: layer(hot(i[:, 0, None] * ([1] * 20), 20, axis=1)),
        "the last axis",
    ),
    "few classes": (lambda i: layer(hot(i[:, 0], 8)), "8 classes"),
    "summed over the batch": (lambda i: layer(tf.reduce_sum(hot(i), 0)), ""),
    "weighted": (weighted, "the ids have weights"),
    "noise": (lambda i: layer(hot(i[:, 0]) + tf.random.normal([DEPTH]) * 0), ""),
    "a live kernel": (lambda i: hot(i[:, 0]) @ (weight(DEPTH, 1) * floats(i[:1])), ""),
    "a step": (lambda i: tf.round(layer(hot(i[:, 0]))), "where rounding shows"),
    "cut across classes": (lambda i: layer(tf.reshape(hot(i[:, 0]), [-1, DEPTH // 2])), ""),
}


@pytest.mark.parametrize("name", DECLINED)
def test_other_encodings_stay(name):
    build, reason = DECLINED[name]
    small = after([one_hot.PASS], build, i=ints(None, 3))
    assert (small.rules, reason in small.reasons) == ([], True)
    small.assert_same(i=IN_RANGE)


def test_a_kernel_that_is_not_finite_keeps_its_product(rewritten):
    kernel = weights(DEPTH, 64)
    kernel[5, 0] = np.inf
    outcome = rewritten({"w": kernel}, lambda m, i: hot(i) @ m.w, {"i": ids([1, 5])})
    assert "not finite" in outcome.reasons("one-hot look-up")
