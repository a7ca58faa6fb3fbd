"""Convolutions, and what stands around them."""

import tensorflow as tf


def _convolved(c, x, window=3, stride=1, padding="SAME", channels=None):
    kernel = c.weight(window, window, x.shape[-1], channels or c.width)
    return tf.nn.conv2d(x, kernel, stride, padding)


def _normalised(c, x):
    scale, offset, mean = (c.weight(x.shape[-1]) for _ in range(3))
    variance = c.weight(x.shape[-1], positive=True)
    if c.maybe(0.4):
        fused = tf.compat.v1.nn.fused_batch_norm
        return fused(x, scale, offset, mean, variance, is_training=False)[0]
    return tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)


def batch_norm(c):
    x = c.image()
    x = x[..., : c.pick(1, 3)] if c.maybe(0.5) else x
    x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]) if c.maybe() else x
    y = _convolved(c, x, c.pick(1, 3), c.pick(1, 2), c.pick("SAME", "VALID"))
    y = c.activated(_normalised(c, c.leaked(y)))
    return tf.nn.max_pool(y, 2, 2, "SAME") if c.maybe() else y


def input_scale(c):
    x = c.image()
    x = (x / 4 - c.weight(*c.pick([], [x.shape[-1]]))) * c.weight(x.shape[-1], positive=True)
    return c.activated(c.biased(_convolved(c, c.leaked(x), stride=c.pick(1, 2))))


def residual(c):
    x = c.image()
    branch = _convolved(c, x, channels=x.shape[-1])
    branch = _normalised(c, branch) if c.maybe(0.5) else c.biased(branch)
    shortcut = c.pick(
        lambda: x,
        lambda: x,
        lambda: c.input("batch", "height", "width", x.shape[-1]),
        lambda: tf.image.resize(x[:, ::2, ::2], [8, 8], "nearest"),
        lambda: tf.reduce_mean(x, [1, 2], keepdims=True),
    )()
    return c.activated(branch + shortcut)


def end_of_a_stage(c):
    x = c.image()
    y = tf.nn.relu(c.biased(_convolved(c, x, c.pick(3, 3, 2))))
    y = c.leaked(tf.nn.relu(c.biased(_convolved(c, y, 1, channels=x.shape[-1])) + x))
    one, other = (c.biased(_convolved(c, y, 1, 2, c.pick("SAME", "VALID"))) for _ in range(2))
    return one + other


def padded_depthwise(c):
    x, stride = c.image(), c.pick(1, 2, 2)
    amounts = c.pick([1, 1], [0, 1]) if stride > 1 else c.pick([1, 1], [1, 1], [0, 2])
    padded = tf.pad(x, [[0, 0], amounts, amounts, [0, 0]])
    kernel = c.weight(3, 3, x.shape[-1], 1)
    y = tf.nn.depthwise_conv2d(padded, kernel, [1, stride, stride, 1], "VALID")
    return c.activated(_normalised(c, y)) if c.maybe(0.5) else y


def hard_swish(c):
    y = _normalised(c, _convolved(c, c.image(), 1))
    return y * tf.nn.relu6(y + 3) / 6


def squeeze_and_excite(c):
    x = c.image()
    pixel = tf.reduce_mean(x, [1, 2], keepdims=True)
    pixel = tf.nn.avg_pool(x, 8, 8, "SAME") if c.maybe() else pixel
    hidden = c.pick(tf.nn.silu, tf.nn.relu)(c.biased(_convolved(c, pixel, 1, channels=4)))
    return x * tf.sigmoid(c.biased(_convolved(c, hidden, 1, channels=x.shape[-1])))


def grouped(c):
    x, padding = c.image(), c.pick("SAME", "VALID")
    depth = c.pick(*(each for each in (1, 1, 4) if x.shape[-1] % each == 0))
    convolve = tf.function(lambda x, k: tf.nn.conv2d(x, k, 1, padding), jit_compile=True)
    return c.biased(convolve(x, tf.identity(c.weight(3, 3, depth, x.shape[-1]))))
