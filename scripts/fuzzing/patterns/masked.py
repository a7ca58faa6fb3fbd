"""Sequences with padding, and rows that repeat."""

import tensorflow as tf


def _tokens_and_mask(c):
    """Floats of [batch, length, width], and booleans that are true at real positions."""
    kind = c.pick("mask", "mask", "ids", "lengths", "zeros", "inverted")
    if kind == "ids":
        ids = c.ids(40, "length")
        return tf.gather(c.table(40, c.width), ids), tf.not_equal(ids, 0)
    x = c.sequence()
    if kind == "lengths":
        return x, tf.sequence_mask(c.ids("length") + 1, tf.shape(x)[1])
    if kind == "zeros":
        return x, tf.reduce_any(tf.not_equal(x, 0), -1)
    mask = c.input("batch", "length", dtype=c.pick("bool", "int32"))
    return x, tf.cast(mask, tf.bool) if kind == "mask" else tf.equal(tf.cast(mask, tf.int32), 0)


def _normalised(c, x):
    if c.maybe(0.3):
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-5)
    if c.maybe(0.3):  # As Keras 2 spells it.
        shape = tf.shape(x)
        rows = shape[0] * shape[1]
        normal = tf.compat.v1.nn.fused_batch_norm(
            tf.reshape(x, [1, rows, shape[2], 1]),
            tf.ones([rows]),
            tf.zeros([rows]),
            data_format="NCHW",
        )[0]
        return tf.reshape(normal, shape) * c.weight(x.shape[-1]) + c.weight(x.shape[-1])
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    beta, gamma = c.weight(x.shape[-1]), c.weight(x.shape[-1], positive=True)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-5)


def _penalised(c, scores, mask):
    """With a penalty that is now and then too light to hide anything."""
    penalty, floats = c.pick(1e4, 1e4, 1e9, 1e30, float("inf"), 3.0), tf.cast(mask, tf.float32)
    if penalty == float("inf") or c.maybe(0.3):
        return tf.where(mask, scores, -penalty)
    return c.pick(
        lambda: scores + (1 - floats) * -penalty + 1e-9,
        lambda: scores - penalty * (1 - floats),
        lambda: scores * floats + (floats - 1) * penalty,
        lambda: tf.where(tf.fill(tf.shape(scores), True) & mask, scores, -penalty) / 2,
        lambda: tf.where(~mask, tf.ones_like(scores) * -penalty, scores),
    )()


def _self_attention(c, x, mask):
    width, length = x.shape[-1], c.size(x, 1)
    shape = [tf.shape(x)[0], c.pick(-1, length), 2, c.width // 2]
    q, k, v = (tf.reshape(c.dense(x), shape) for _ in range(3))
    allowed = c.pick(
        lambda: mask[:, None, None],
        lambda: tf.reshape(mask, [tf.shape(x)[0], 1, 1, length]),
        lambda: (mask[:, None] & mask[:, :, None])[:, None],
        lambda: mask[:, None, None] & (tf.range(length)[:, None] >= tf.range(length)),
    )()
    is_einsum = c.maybe(0.4)
    if is_einsum:
        scores = tf.einsum("bqhd,bkhd->bhqk", q, k)
    else:
        q, k, v = (tf.transpose(each, [0, 2, 1, 3]) for each in (q, k, v))
        scores = tf.matmul(q, k, transpose_b=True)
    shares = c.leaked(tf.nn.softmax(_penalised(c, scores / 4, allowed)))
    shares = tf.where(allowed, shares, 0.0) if c.maybe() else shares
    if is_einsum:
        mixed = tf.einsum("bhqk,bkhd->bqhd", shares, v)
    else:
        mixed = tf.transpose(tf.matmul(shares, v), [0, 2, 1, 3])
    return x + c.dense(tf.reshape(mixed, [tf.shape(x)[0], -1, c.width]), width)


def _near_miss(c, x):
    """Work that depends on a position's place, its neighbours or the other rows."""
    places = tf.range(tf.shape(x)[1])
    return c.pick(
        lambda: x + tf.gather(c.table(70, x.shape[-1]), places),
        lambda: x * tf.cast(places, tf.float32)[:, None],
        lambda: x / tf.cast(tf.shape(x)[c.pick(0, 1)], tf.float32),
        lambda: x - tf.reduce_mean(x, c.pick(0, 1, [0, 1]), keepdims=True),
        lambda: tf.cumsum(x, c.pick(0, 1)),
        lambda: tf.reverse(x, [1]),
        lambda: x + x[:, :1],
        lambda: x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), -1, True)),
    )()


def _pooled(c, x, mask):
    weights = tf.cast(mask, tf.float32)[..., None]
    count = tf.maximum(tf.reduce_sum(weights, 1), 1e-9)
    return c.pick(
        lambda: tf.reduce_sum(x * weights, 1) / count,
        lambda: tf.reduce_sum(x * (w := tf.broadcast_to(weights, tf.shape(x))), 1) + w[:, 0],
        lambda: tf.reduce_mean(tf.where(mask[..., None], x, 0.0), 1),
        lambda: tf.matmul(weights, x, transpose_a=True)[:, 0],
        lambda: tf.tanh(tf.reduce_max(_penalised(c, x, mask[..., None]), 1)),
        lambda: x[:, c.pick(0, 0, -1, 1, -2)],
        lambda: tf.concat([x[:, 0], tf.reduce_sum(x * weights, 1)], 1),
        lambda: tf.gather(x, c.ids("length"), batch_dims=1),
        lambda: x * weights,
        lambda: c.pick(x, tf.reduce_mean(x, 1)),
    )()


def masked_encoder(c):
    x, mask = _tokens_and_mask(c)
    x = _near_miss(c, x) if c.maybe(0.4) else x
    for _ in range(c.pick(1, 1, 2)):
        x = _self_attention(c, _normalised(c, x) if c.maybe(0.7) else x, mask)
        x = _near_miss(c, x) if c.maybe(0.15) else x
        x = c.leaked(x + c.dense(c.layer(x), x.shape[-1])) if c.maybe(0.6) else x
    return _pooled(c, x, mask)


def masked_pooling(c):
    x, mask = _tokens_and_mask(c)
    x = c.layer(_near_miss(c, c.layer(x)) if c.maybe(0.4) else x)
    return _pooled(c, x, mask)


def attended_history(c):
    """An item picks among a user's history."""
    history, mask = _tokens_and_mask(c)
    item = c.layer(c.rows(), history.shape[-1])[:, None]
    beside = tf.concat([history, tf.tile(item, [1, c.size(history, 1), 1]), history * item], -1)
    scores = c.dense(c.layer(beside), 1)
    scores = tf.transpose(scores, [0, 2, 1]) if c.maybe(0.5) else scores[:, None, :, 0]
    shares = tf.nn.softmax(_penalised(c, scores, mask[:, None]))
    return c.layer(tf.matmul(shares, c.layer(history))[:, 0])


def user_in_every_row(c):
    parts = [
        c.pick(
            lambda: c.layer(c.input("batch", c.width)),
            lambda: tf.reshape(tf.gather(c.table(20, 4), c.ids(20, 2)), [-1, 8]),
            lambda: tf.reduce_mean(_near_miss(c, c.layer(c.sequence())), 1),
            lambda: masked_encoder(c),
        )()
        for _ in range(c.pick(1, 2))
    ]
    parts = [each if each.shape.rank == 2 else tf.reduce_sum(each, 1) for each in parts]
    user, item = c.leaked(c.layer(tf.concat(parts, 1))), c.input("batch", c.width)
    if c.maybe(0.3):
        return c.layer(user) * c.layer(item) + user
    return c.layer(tf.concat([c.layer(user), item], 1))
