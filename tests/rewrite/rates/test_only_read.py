"""Slices and gathers move up to where the positions are last mixed."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.canonical import tensordot
from finalizer.rewrite.passes.rates import only_read
from tests.rewrite.rates.graphs import after, dense, ids, ints, product_rows
from tests.rewrite.small_graphs import weight
from tests.small_models import weights

PASSES = [tensordot.PASS, only_read.PASS]
D, ITEMS = 32, 5000


def head(x):
    return dense(tf.tanh(x - tf.reduce_mean(x, -1, keepdims=True)), 512)


def flat_head(x):
    flat = tf.reshape(x, [-1, D]) @ weight(D, 512) + weight(1, 512)
    return tf.reshape(flat, [tf.shape(x)[0], tf.shape(x)[1], 512])


def fused_layer_norm(x):
    count = tf.shape(x)[0] * tf.shape(x)[1]
    rows = tf.reshape(x, [1, count, x.shape[-1], 1])
    normed, *_ = tf.compat.v1.nn.fused_batch_norm(
        rows, tf.ones([count]), tf.zeros([count]), data_format="NCHW"
    )
    return tf.reshape(normed, tf.shape(x))


# With how many positions of each of 256 sequences the last product runs.
SLICES = {
    "last": (lambda x: head(x)[:, -1], 1),
    "first": (lambda x: head(x)[:, 0, :], 1),
    "second, with an ellipsis": (lambda x: head(x)[..., 1, :], 1),
    "the last two": (lambda x: head(x)[:, -2:], 2),
    "two axes": (lambda x: head(x)[:, -1, None, 3:9], 1),
    "gather": (lambda x: tf.gather(head(x), [2, 0], axis=1), 2),
    "gather one": (lambda x: tf.gather(head(x), 2, axis=1), 1),
    "transposed": (lambda x: tf.transpose(tf.nn.softmax(head(x)), [1, 0, 2])[-1], 1),
    "tensordot": (lambda x: tf.tensordot(x, weight(D, 512), 1)[:, -1], 1),
    "flattened": (lambda x: flat_head(x)[:, -1], 1),
    "a range, flattened": (lambda x: flat_head(x)[:, :2], 2),
    "fused layer norm": (lambda x: fused_layer_norm(dense(x, 512))[:, 0], 1),
    "its shape is read": (lambda x: {"y": (y := head(x))[:, -1], "shape": tf.shape(y)}, 1),
}


@pytest.mark.parametrize("name", SLICES)
def test_only_the_positions_that_are_read_are_computed(name):
    build, positions = SLICES[name]
    small = after(PASSES, build, x=[None, None, D])
    assert (set(small.rules), product_rows(small)) == ({"only what is read"}, [256 * positions])
    small.assert_same(x=weights(2, 5, D))
    small.assert_same(x=weights(0, 3, D))


def test_a_position_that_is_not_there_fails_as_before():
    after(PASSES, SLICES["last"][0], x=[None, None, D]).assert_both_fail(x=weights(2, 0, D))
    after(PASSES, SLICES["the last two"][0], x=[None, None, D]).assert_same(x=weights(2, 1, D))


def test_a_slice_of_columns_shortens_the_kernel():
    small = after(PASSES, lambda x: tf.slice(dense(x, ITEMS), [0, 5], [-1, 7]), x=[None, D])
    assert small.live_ops == ["MatMul", "BiasAdd"]
    small.assert_same(x=weights(2, D))


def attention(x, mask):
    batch = tf.shape(x)[0]

    def heads(seed):
        return tf.transpose(tf.reshape(dense(x, D, seed), [batch, -1, 2, D // 2]), [0, 2, 1, 3])

    scores = tf.matmul(heads(1), heads(2), transpose_b=True) + mask[:, None, None]
    mixed = tf.transpose(tf.nn.softmax(scores / 99) @ heads(3), [0, 2, 1, 3])
    return head(dense(tf.reshape(mixed, [batch, -1, D]), D, 4) + x)


@pytest.mark.parametrize("position", [0, -1])
def test_attention_keeps_its_keys_and_values_and_one_query(position):
    def build(x, mask):
        return attention(x, mask)[:, position]

    small = after(PASSES, build, x=[None, None, D], mask=[None, None])
    assert sorted(product_rows(small)) == [256] * 3 + [512] * 2 + [256 * 32] * 2
    small.assert_same(x=weights(2, 5, D), mask=weights(2, 5))
    small.assert_same(x=weights(2, 5, D), mask=weights(1, 1))
    small.assert_same(x=weights(1, 1, D), mask=weights(3, 1))
    small.assert_both_fail(x=weights(1, 5, D), mask=weights(3, 5))
    small.assert_both_fail(x=weights(2, 5, D), mask=weights(2, 4))


def test_lengths_that_do_not_fit_are_still_refused():
    small = after(PASSES, lambda x, y: head(x + y)[:, -1], x=[None, None, D], y=[None, None, D])
    assert product_rows(small) == [256]
    small.assert_same(x=weights(2, 5, D), y=weights(2, 1, D))
    small.assert_both_fail(x=weights(2, 5, D), y=weights(2, 4, D))


def scores(x):
    return tf.sigmoid(dense(x, ITEMS) * weight(ITEMS, seed=3) * x[:, :1] / 9)


def wrapped(x, i):
    y = scores(x)
    return tf.gather(y, tf.where(i < -99, i + tf.shape(y)[1], i), axis=1)


GATHERS = {
    "shared ids": (lambda x, i: tf.gather(scores(x), i[0], axis=1)),
    "a matrix of ids": (lambda x, i: tf.gather(scores(x), i[:, :2], axis=1)),
    "ids for each row": (lambda x, i: tf.gather(scores(x), i, batch_dims=1)),
    "one id for each row": (lambda x, i: tf.gather(scores(x), i[:, 1], batch_dims=1)),
    "an item table": (
        lambda x, i: tf.gather(tf.matmul(x, weight(ITEMS, D), transpose_b=True), i, batch_dims=1)
    ),
    "ids that read the shape": lambda x, i: wrapped(x, i[0]),
}


@pytest.mark.parametrize("name", GATHERS)
def test_only_the_gathered_scores_are_computed(name):
    small = after(PASSES, GATHERS[name], x=[None, D], i=ints(None, None))
    assert small.rules == ["only what is read"]
    widths = [small.workspace.shapes.dims(n.tensor) for n in small.usual_nodes]
    assert not any(ITEMS in dims for dims in widths if dims)
    small.assert_same(x=weights(2, D), i=ids([[7, 4999, 7], [0, 1, 2]]))
    for bad in (ITEMS, -1):
        small.assert_both_fail(x=weights(2, D), i=ids([[0, bad], [0, 0]]))


def test_each_row_needs_its_own_ids():
    small = after(PASSES, GATHERS["an item table"], x=[None, D], i=ints(None, None))
    small.assert_same(x=weights(0, D), i=np.zeros([0, 3], "int32"))
    small.assert_same(x=weights(2, D), i=np.zeros([2, 0], "int32"))
    small.assert_both_fail(x=weights(1, D), i=ids([[0], [1]]))


def test_each_sequence_may_end_at_its_own_position():
    def build(x, last):
        return tf.gather(head(x), last, batch_dims=1)

    small = after(PASSES, build, x=[None, None, D], last=ints(None))
    assert product_rows(small) == [256]
    small.assert_same(x=weights(2, 5, D), last=ids([4, 1]))


def test_an_id_that_is_not_read_is_still_checked():
    small = after(PASSES, lambda i: head(tf.gather(weight(9, D), i))[:, 0], i=ints(None, None))
    assert product_rows(small) == [256]
    small.assert_both_fail(i=ids([[0, 9]]))


DECLINED = {
    "softmax over the scores": (lambda x: tf.nn.softmax(head(x))[..., 0], "combines values"),
    "centred over positions": (
        lambda x: ((y := head(x)) - tf.reduce_mean(y, 1)[:, None])[:, 0],
        "",
    ),
    "also an output": (lambda x: {"all": (y := head(x)), "y": y[:, -1]}, "is also used by"),
    "read twice": (lambda x: (y := head(x))[:, 0] + y[:, -1], "is also used by"),
    "running sum": (lambda x: tf.cumsum(head(x), 1)[:, -1], ""),
    "reshaped across": (lambda x: tf.reshape(head(x), [-1, 512, 5])[:, 0], "may split"),
    "joined along it": (lambda x: tf.concat([head(x), head(-x)], 1)[:, 0], "combines values"),
    "a step": (lambda x: tf.floor(head(x)[:, -1]), "where rounding shows"),
    "a live bound": (lambda x: head(x)[:, tf.argmax(x[0, :, 0], output_type=tf.int32)], ""),
    "a slice that may overrun": (lambda x: tf.slice(head(x), [0, 1, 0], [-1, 2, -1]), ""),
    "more than there are": (lambda x: tf.gather(head(x), [0, 1] * 40, axis=1), "not be faster"),
    "sizes may be 1": (lambda x: (head(x) + head(x[:, :1]))[:, 2], "not known to be equal"),
    "little to save": (lambda x: tf.tanh(x[0, 0])[3], "it would"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_work_that_needs_every_position_stays(name):
    build, reason = DECLINED[name]
    small = after(PASSES, build, x=[None, None, D])
    assert reason in small.reasons
    assert min(product_rows(small), default=256) >= 256
    assert max(product_rows(small), default=256 * 32) == 256 * 32
    small.assert_same(x=weights(2, 5, D))


def test_a_random_draw_stays_whole():
    def build(x):
        return (head(x) + tf.random.stateless_normal(tf.shape(head(x)), [1, 2]))[:, -1]

    after(PASSES, build, x=[None, None, D]).assert_same(x=weights(2, 5, D))


def test_a_bad_id_in_an_empty_batch_fails_no_more_than_it_did():
    small = after(
        PASSES, lambda x, at: tf.gather(dense(x, ITEMS), at, axis=1), x=[None, D], at=ints(4)
    )
    assert small.rules == ["only what is read"]
    small.assert_same(x=weights(0, D), at=ids([0, 1, 2, ITEMS]))
    small.assert_both_fail(x=weights(1, D), at=ids([0, 1, 2, ITEMS]))
