"""Dense layers, norms and attention."""

import math

import tensorflow as tf


def layers(c):
    return c.layer(c.layer(c.rows_or_sequence()))


def cached_kernel(c):
    x = c.rows_or_sequence()
    return c.activated(c.matmul(x, tf.tanh(c.weight(x.shape[-1], c.width)) * c.weight(c.width)))


def scale_and_shift(c):
    x = c.rows_or_sequence()
    y = c.leaked(c.dense(x) if c.maybe(0.5) else c.matmul(x, c.weight(x.shape[-1], c.width)))
    for _ in range(c.pick(1, 2, 3)):
        step = c.pick(tf.multiply, tf.divide, tf.add, tf.subtract)
        y = step(y, c.weight(*c.pick([c.width], [c.width], [1, c.width], []), positive=True))
    return c.layer(c.activated(y)) if c.maybe(0.5) else c.activated(y)


def chain(c):
    x = c.rows_or_sequence()
    wide = c.leaked(c.dense(x, c.pick(2, 4 * c.width, 4 * c.width)))
    y = c.activated(c.dense(wide))
    return c.layer(y) if c.maybe(0.4) else y


def adapter(c):
    x = c.rows_or_sequence()
    update = c.matmul(c.matmul(x, c.weight(x.shape[-1], 2)), c.weight(2, c.width))
    return c.activated(c.dense(x) + 0.5 * update)


def low_rank(c):
    x = c.rows_or_sequence()
    y = c.matmul(x, c.weight(x.shape[-1], 3) @ c.weight(3, 4 * c.width))
    y = c.activated(c.biased(y) if c.maybe(0.5) else y)
    return c.layer(y) if c.maybe(0.4) else y


def transposed_kernel(c):
    x = c.rows_or_sequence()
    return c.activated(tf.matmul(x, c.weight(8 * c.width, x.shape[-1]), transpose_b=True))


def tied_kernel(c):
    x = c.rows()
    kernel = c.weight(x.shape[-1], 8 * c.width)
    return tf.matmul(tf.tanh(x @ kernel), kernel, transpose_b=True)


def stacked_kernel(c):
    x = c.sequence()
    return x @ tf.stack([c.weight(x.shape[-1], c.width)])


def skip_connection(c):
    x = c.rows()
    other = c.input(c.pick("batch", "users"), x.shape[-1]) if c.maybe(0.6) else x
    scaled = c.dense(x, x.shape[-1]) * c.weight(x.shape[-1])
    return c.activated(scaled + other)


def gelu(c):
    y = c.leaked(c.dense(c.rows_or_sequence()))
    return c.pick(
        lambda: 0.5 * y * tf.math.erfc(-y * math.sqrt(0.5)),
        lambda: tf.nn.gelu(y),
        lambda: tf.nn.gelu(y, approximate=True),
        lambda: 0.5 * y * tf.math.erfc(-y * 0.6),
    )()


def layer_norm(c):
    x = c.pick(c.rows, c.sequence, c.sequence)()
    gamma, beta = c.weight(x.shape[-1]), c.weight(x.shape[-1])
    axis = -2 if x.shape.rank == 3 and c.maybe(0.1) else -1
    if c.maybe(0.5):  # This spelling is itself noisy on a constant row, unless epsilon is large.
        mean, variance = tf.nn.moments(x, [axis], keepdims=True)
        y = tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)
    else:
        centred = c.leaked(x - tf.reduce_mean(x, axis, keepdims=True))
        variance = tf.reduce_mean(tf.square(centred), axis, keepdims=True)
        is_input = x.op.type == "Placeholder"
        y = centred * tf.math.rsqrt(variance + (1e-12 if is_input else 1e-3)) * gamma + beta
    return c.layer(y) if c.maybe(0.5) else y


def attention(c):
    x, heads, size = c.sequence(), 2, c.width // 2
    batch = c.size(x, 0)

    def split(values):
        apart = tf.reshape(values, [batch, c.pick(-1, tf.shape(values)[1]), heads, size])
        return tf.transpose(apart, [0, 2, 1, 3])

    queries, keys, values = (split(c.dense(x)) for _ in range(3))
    scores = tf.matmul(queries, keys, transpose_b=True)
    scores = c.pick(lambda: scores / math.sqrt(size), lambda: scores * size**-0.5)()
    scores += (1 - tf.cast(_mask(c), tf.float32)) * -1e4
    shares = tf.nn.softmax(scores + 1e-9 if c.maybe(0.5) else scores)
    mixed = tf.transpose(shares @ values, [0, 2, 1, 3])
    return c.dense(tf.reshape(mixed, [batch, -1, heads * size]))


def _mask(c):
    def given(*axes):
        return c.input(*axes, dtype="bool")

    return c.pick(
        lambda: given("batch", "length")[:, None, None, :],
        lambda: given("batch", "length")[:, None, None, :],
        lambda: given("batch", "length", "length")[:, None],
        lambda: given("batch", "length")[:, None, :, None],
        lambda: given("users", "length", "length")[:, None],
    )()


def bare_attention(c):
    queries, keys = (c.input("batch", 2, "length", c.width) for _ in range(2))
    mask = c.input("batch", 1, c.pick(1, "length"), "length")
    return tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True) / 8 + mask + 1e-9)


def threshold(c):
    c.has_steps = True
    x = c.rows()
    scaled = c.matmul(x, c.weight(x.shape[-1], c.width)) * c.weight(c.width)
    step = c.pick(tf.floor, tf.sign, lambda y: tf.cast(y > 0.5, tf.float32))
    return c.dense(step(scaled))


def missing_values(c):
    x = c.input("batch", c.width)
    return c.layer(c.layer(tf.where(tf.math.is_finite(x), x, 0.0)) * c.weight(c.width))


def logarithm(c):
    """It makes NaN and infinity of finite inputs."""
    x = tf.math.log(tf.nn.relu(c.input("batch", c.width) + 2))
    return c.activated(c.dense(x) * c.weight(c.width))
