"""Repeats move past row-wise work, and the shared part of a product becomes a bias."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.canonical import tensordot
from finalizer.rewrite.passes.rates import once_per_request, open_repeats, shared_parts
from tests.rewrite.rates.graphs import after, dense, ids, ints, product_rows
from tests.rewrite.small_graphs import weight
from tests.small_models import weights

PASSES = [tensordot.PASS, open_repeats.PASS, once_per_request.PASS]
PASSES += [shared_parts.FIXED, shared_parts.REPEATED]
D = 64


def tower(x):
    hidden = tf.nn.relu(dense(x, 256, inputs=D))
    return tf.math.l2_normalize(dense(hidden, D, seed=1), -1)


def rows(x):
    return tf.shape(x)[0]


def tiled(user, x):
    return tf.tile(user, [rows(x), 1])


def flattened(x):
    return tf.reshape(tower(tf.reshape(x, [-1, D])), [-1, 9, D])


# The repeat of the users, and how many of them a request may bring.
REPEATS = {
    "tile": (lambda u, x: tower(tiled(u, x)), 2),
    "tile a new axis": (lambda u, x: tower(tf.tile(u[:, None], [1, rows(x), 1])), 2),
    "repeat": (lambda u, x: tower(tf.repeat(u, rows(x), axis=0)), 2),
    "repeat by a constant": (lambda u, x: tower(tf.repeat(u, 9, axis=0)), 2),
    "broadcast": (lambda u, x: tower(tf.broadcast_to(u[0], [rows(x), D])), 1),
    "tile, then cut": (
        lambda u, x: tower(tf.reshape(tf.tile(u * weight(D), [1, 9]), [-1, 9, D])),
        2,
    ),
    "flattened in between": (lambda u, x: flattened(tf.tile(u[:, None], [1, 9, 1])), 2),
    "tensordot": (lambda u, x: tf.tensordot(tf.tile(u[None], [9, 1, 1]), weight(D, D), 1), 2),
    "two tiles": (lambda u, x: tower(tiled(u, x) * tiled(tf.tanh(u), x)), 2),
    "shape is read": (lambda u, x: {"y": (y := tower(tiled(u, x))), "n": tf.shape(y * y)}, 2),
    "also an output": (lambda u, x: {"t": (t := tiled(u, x)), "y": tower(t)}, 2),
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_tower_runs_before_the_repeat(name):
    build, users = REPEATS[name]
    small = after(PASSES, build, u=[None, D], x=[None, 1])
    assert small.rules == ["once per request"]
    assert max(product_rows(small)) <= 256
    for count, candidates in [(users, 3), (1, 1), (users, 0)]:
        small.assert_same(u=weights(count, D), x=weights(candidates, 1))


def test_each_user_may_have_its_own_number_of_candidates():
    small = after(PASSES, lambda u, n: tower(tf.repeat(u, n, axis=0)), u=[None, D], n=ints(None))
    assert "Tile" not in small.live_ops
    for counts in ([2, 0, 3], [0, 0, 0], [1, 1, 1]):
        small.assert_same(u=weights(3, D), n=ids(counts))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["tile", "repeat", "tile a new axis"])
def test_a_gather_after_the_tower_picks_from_the_repeated_rows(name, axis):
    def build(u, x, i):
        return tf.gather(REPEATS[name][0](u, x), i, axis=axis)

    small = after(PASSES, build, u=[None, D], x=[None, 1], i=ints(None))
    assert "once per request" in small.rules
    small.assert_same(u=weights(3, D), x=weights(3, 1), i=ids([2, 0]))


def test_a_tiled_id_is_looked_up_once_and_still_checked():
    def build(u, x):
        return tower(tf.gather(weight(9, D), tf.tile(u, [rows(x)])))

    small = after(PASSES, build, u=ints(1), x=[None, 1])
    assert product_rows(small) == [1, 1]
    small.assert_same(u=ids([8]), x=weights(3, 1))
    small.assert_both_fail(u=ids([9]), x=weights(3, 1))


def test_an_op_that_broadcasts_needs_no_tile():
    small = after(PASSES, lambda u, x: tower(tiled(u[None], x)) * x, u=[D], x=[None, D])
    assert "Tile" not in small.live_ops
    small.assert_same(u=weights(D), x=weights(3, D))


def test_one_user_in_the_signature_is_repeated_last_and_more_are_still_refused():
    small = after(PASSES, lambda u, x: tower(tf.repeat(u, rows(x), 0)), u=[1, D], x=[None, 1])
    assert product_rows(small) == [1, 1]
    small.assert_same(u=weights(1, D), x=weights(3, 1))
    small.assert_same(u=weights(2, D), x=weights(0, 1))
    small.assert_both_fail(u=weights(2, D), x=weights(3, 1))


def test_an_assertion_still_fires():
    def build(u, x):
        t = tiled(u, x)
        with tf.control_dependencies([tf.debugging.assert_less(rows(x), 4)]):
            return tower(t)

    small = after(PASSES, build, u=[1, D], x=[None, 1])
    assert product_rows(small) == [1, 1]
    small.assert_both_fail(u=weights(1, D), x=weights(4, 1))


def waits_for_itself(u, x):
    hidden = tf.tanh(tiled(u, x))
    with tf.control_dependencies([tf.debugging.check_numerics(hidden, "bad")]):
        return tower(hidden)


DECLINED = {
    "mean over rows": (lambda u, x: tower(tf.reduce_mean(tiled(u, x), 0)[None]), "mixes rows"),
    "softmax over rows": (lambda u, x: tf.nn.softmax(tf.tile(u[0], [rows(x)])), "mixes rows"),
    "tiled columns": (lambda u, x: dense(tf.tile(u, [1, 3]), D), "mixes rows"),
    "joined along rows": (lambda u, x: tower(tf.concat([tiled(u, x), u], 0)), "mixes rows"),
    "running sum": (lambda u, x: tower(tf.cumsum(tiled(u, x))), ""),
    "noise": (lambda u, x: tower(tiled(u, x) + tf.random.normal([2 * rows(x), D]) * 0), ""),
    "position": (lambda u, x: tower(tf.tile(u, [3, 1]) + weight(6, D)), ""),
    "other counts": (lambda u, x: tower(tiled(u, x) + tf.tile(u, [3, 1])), ""),
    "other order": (lambda u, x: tower(tf.tile(u, [3, 1]) + tf.repeat(u, 3, axis=0)), ""),
    "a step": (lambda u, x: tf.floor(dense(tiled(u, x), 256)), "where rounding shows"),
    "a check in between": (waits_for_itself, "waits for an assertion"),
    "fewer rows": (lambda u, x: tower(tf.gather(u, tf.range(1))), "not be faster"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_repeat_stays_before_work_that_tells_rows_apart(name):
    build, reason = DECLINED[name]
    small = after(PASSES, build, u=[2, D], x=[None, 1])
    assert (small.rules, reason in small.reasons) == ([], True)
    small.assert_same(u=weights(2, D), x=weights(3, 1))


def scorer(*parts):
    return tf.nn.relu(dense(tf.concat(parts, -1), 256))


@pytest.mark.parametrize("users", [1, None])
def test_the_shared_part_becomes_a_bias(users):
    def build(u, x):
        return scorer(tiled(u, x), x, tiled(u * u, x))

    small = after(PASSES, build, u=[users, D], x=[None, 8])
    assert sorted(product_rows(small)) == [1, 256]
    assert small.live_ops[-2:] == ["BiasAdd", "Relu"]
    assert "Tile" not in small.live_ops
    for count in (0, 1, 3):
        small.assert_same(u=weights(1, D), x=weights(count, 8))
    if users is None:
        small.assert_same(u=weights(3, D), x=weights(0, 8))
        small.assert_both_fail(u=weights(3, D), x=weights(3, 8))


@pytest.mark.parametrize("flat", [False, True])
def test_each_user_of_a_batch_has_its_own_bias(flat):
    def build(u, x):
        joined = tf.concat([tf.tile(u[:, None], [1, tf.shape(x)[1], 1]), x], -1)
        return dense(tf.reshape(joined, [-1, D + 8]) if flat else joined, 256)

    small = after(PASSES, build, u=[None, D], x=[None, None, 8])
    assert sorted(product_rows(small)) == [256, 256 * 32]
    for users, count in [(2, 3), (0, 3), (2, 0)]:
        small.assert_same(u=weights(users, D), x=weights(users, count, 8))
    small.assert_both_fail(u=weights(1, D), x=weights(2, 3, 8))


def test_several_users_are_repeated_after_their_product():
    small = after(PASSES, lambda u, x: scorer(tf.repeat(u, 50, 0), x), u=[4, 512], x=[None, 8])
    assert sorted(product_rows(small)) == [4, 256]
    small.assert_same(u=weights(4, 512), x=weights(200, 8))
    small.assert_both_fail(u=weights(4, 512), x=weights(1, 8))


def test_parts_that_repeat_along_different_axes_must_still_fit():
    def build(u, x):
        across = tf.tile(u[:, None], [1, 9, 1])
        return scorer(across, tf.repeat(x, 2, 0))

    small = after(PASSES, build, u=[None, D], x=[None, 9, D])
    assert small.rules == ["once per request"]
    small.assert_same(u=weights(2, D), x=weights(1, 9, D))
    small.assert_both_fail(u=weights(1, D), x=weights(1, 9, D))


ITEMS = {
    "one user": lambda u: scorer(tf.tile(u, [300, 1]), weight(300, D)),
    "a batch of users": lambda u: scorer(
        tf.tile(u[:, None], [1, 300, 1]), tf.tile(weight(1, 300, D), [rows(u), 1, 1])
    ),
}


@pytest.mark.parametrize("name", ITEMS)
def test_fixed_items_are_multiplied_for_the_export(name):
    small = after(PASSES, ITEMS[name], u=[None, D])
    assert (small.rules, product_rows(small)) == (
        ["partly weights-only"],
        [1 if name == "one user" else 256],
    )
    small.assert_same(u=weights(1, D))
    if name == "one user":
        small.assert_both_fail(u=weights(2, D))
    else:
        small.assert_same(u=weights(3, D))
        small.assert_same(u=weights(0, D))


def look_up(i, count=50, width=D):
    return tf.reshape(tf.gather(weight(count, width), i), [-1, width])


def test_a_table_holds_its_part_of_the_product():
    def build(i, x):
        return scorer(look_up(i), x, look_up(i, 40_000, 16))

    small = after([shared_parts.LOOKED_UP], build, i=ints(None, 1), x=[None, 8])
    assert [each.detail for each in small.workspace.applied] == [
        "1 tables are multiplied by their part of the kernel ahead of time"
    ]
    small.assert_same(i=ids([[0], [49]]), x=weights(2, 8))
    small.assert_same(i=np.zeros([0, 1], "int32"), x=weights(0, 8))
    small.assert_both_fail(i=ids([[0], [50]]), x=weights(2, 8))
    small.assert_both_fail(i=ids([[0]]), x=weights(2, 8))


NOT_SPLIT = {
    "nothing shared": (lambda u, x: scorer(x, tf.tanh(x)), ""),
    "a narrow part": (lambda u, x: dense(tf.concat([tiled(u[:, :1], x), x], 1), 2), "it would"),
    "tiled columns": (lambda u, x: scorer(tf.tile(x, [1, 8]), x), ""),
    "a live kernel": (lambda u, x: tf.concat([tiled(u, x), x], 1) @ (weight(D + 8, D) * u), ""),
    "a step": (lambda u, x: tf.round(scorer(tiled(u, x), x)), "where rounding shows"),
    "a long table": (lambda u, x: scorer(look_up(tf.argmax(x, 1), 40_000, 16), x), "too little"),
    "a narrow table": (lambda u, x: scorer(look_up(tf.argmax(x, 1), width=4), x), ""),
    "integers": (
        lambda u, x: (
            tf.concat([tiled(tf.cast(u, tf.int32), x), tf.cast(x, tf.int32)], 1)
            @ tf.ones([D + 8, 256], tf.int32)
        ),
        "only in float32 and float64",
    ),
}


@pytest.mark.parametrize("name", NOT_SPLIT)
def test_a_product_stays_whole(name):
    build, reason = NOT_SPLIT[name]
    small = after([*PASSES, shared_parts.LOOKED_UP], build, u=[1, D], x=[None, 8])
    assert (small.rules, reason in small.reasons) == ([], True)
    small.assert_same(u=weights(1, D), x=weights(3, 8))


def embedded(u, x):
    return tf.gather(weight(20, D), tiled(u, x))


@pytest.mark.parametrize(
    "build",
    [
        lambda u, x: tower(embedded(u, x)[:, 0]),
        lambda u, x: tower(tf.reshape(embedded(u, x), [-1, D])),
    ],
    ids=["plain", "reshaped"],
)
def test_a_bad_id_that_is_repeated_no_time_does_not_fail(build):
    small = after(PASSES, build, u=ints(None, 1), x=[None, 1])
    assert small.rules == ["once per request"]
    assert max(product_rows(small)) <= 256
    small.assert_same(u=ids([[3], [4]]), x=weights(3, 1))
    small.assert_same(u=ids([[20]]), x=weights(0, 1))
    small.assert_both_fail(u=ids([[20]]), x=weights(3, 1))


@pytest.mark.parametrize("first", [tower, lambda x: x], ids=["work", "bias"])
def test_different_rows_that_are_repeated_no_time_still_fit(first):
    def build(u, v, x):
        users = first(tf.concat([tiled(u, x), tiled(v, x)], 1))
        return dense(tf.concat([users, x], 1), 512, inputs=D + 1)

    small = after(PASSES, build, u=[1, D // 2], v=[1, D // 2], x=[None, 1])
    assert set(small.rules) == {"once per request"}
    u, v = weights(1, D // 2), weights(2, D // 2)
    small.assert_same(u=u, v=v[1:], x=weights(3, 1))
    small.assert_same(u=u, v=v, x=weights(0, 1))
    small.assert_both_fail(u=u, v=v, x=weights(3, 1))
