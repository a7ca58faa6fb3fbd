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


def _of_any_rank(c):
    """A sequence, an image or a volume. The last is two images, one behind the other."""
    rank = c.pick(3, 4, 4, 5)
    if rank == 3:
        return c.image()[:, 0]
    x = c.image()
    return x if rank == 4 else tf.stack([x, -x], 1)


def _normalised_anyhow(c, x):
    x = c.biased(x) if c.maybe(0.4) else x
    if x.shape.rank == 4:
        return _normalised(c, x)
    return x * c.weight(x.shape[-1]) + c.weight(x.shape[-1])


def dilated(c):
    x, padding = _of_any_rank(c), c.pick("SAME", "SAME", "VALID")
    pixels, channels = x.shape.rank - 2, x.shape[-1]
    kind = c.pick("plain", "attribute", "depthwise", "separable") if pixels == 2 else "plain"
    if kind == "plain":
        kernel = c.weight(*[1, 3, 2][-pixels:], channels, c.pick(channels, 6))
        y = tf.nn.convolution(x, kernel, padding=padding, dilations=[1, 2, 3][-pixels:])
    elif kind == "attribute":
        y = tf.nn.conv2d(x, c.weight(3, 3, channels, 6), 1, padding, dilations=2)
    else:
        kernel = c.weight(3, 3, channels, c.pick(1, 2))
        y = tf.nn.depthwise_conv2d(x, kernel, [1] * 4, padding, dilations=[2, 2])
        y = _convolved(c, y, 1) if kind == "separable" else y
    return c.activated(_normalised_anyhow(c, c.leaked(y)))


def _spread(c, x, kernel, layout):
    """A transposed convolution that doubles each size."""
    # In one order for each layout, so that a program's twin fixes the same sizes.
    sizes = {name: c.size(x, layout.index(name)) * 2 for name in "NCDHW" if name in layout}
    sizes |= {"N": tf.shape(x)[0], "C": kernel.shape[-2]}
    shape = tf.stack([sizes[name] for name in layout])
    return tf.nn.conv_transpose(x, kernel, shape, 2, "SAME", layout)


def transposed(c):
    x = _of_any_rank(c)
    pixels, channels = x.shape.rank - 2, x.shape[-1]
    x = x[:, :, :3, :2] if pixels == 3 else x  # Without oneDNN, a large volume takes minutes.
    kernel = c.weight(*[c.pick(2, 3)] * pixels, c.pick(channels, 6), channels)
    y = _spread(c, x, kernel, f"N{'DHW'[-pixels:]}C")
    y.set_shape([*y.shape[:-1], kernel.shape[-2]])
    return c.activated(_normalised_anyhow(c, c.leaked(y)))


def _to_first(x):
    return tf.transpose(x, [0, x.shape.rank - 1, *range(1, x.shape.rank - 1)])


def _to_last(x):
    return tf.transpose(x, [0, *range(2, x.shape.rank), 1])


def _in_some_layout(c, x, layer):
    """layer(x, layout) on a channels-first image: as it is, or between transposes as in Keras."""
    pixels, is_native = "DHW"[2 - x.shape.rank :], c.maybe(0.6)
    c.needs_onednn |= is_native
    if is_native and not c.avoids_onednn:
        return layer(x, f"NC{pixels}")
    return _to_first(layer(_to_last(x), f"N{pixels}C"))


def _first_convolved(c, x):
    pixels, channels, padding = x.shape.rank - 2, x.shape[1], c.pick("SAME", "SAME", "VALID")
    kind = c.pick("plain", "plain", "dilated", "transposed", "depthwise" if pixels == 2 else "")
    x = x[..., :3, :3] if (kind, pixels) == ("transposed", 3) else x
    window, width, stride = [1, 3, c.pick(1, 3)][-pixels:], c.pick(channels, 6), c.pick(1, 2)
    ends = {"transposed": (width, channels), "depthwise": (channels, c.pick(1, 2))}
    kernel = c.weight(*window, *ends.get(kind, (channels, width)))

    def layer(x, layout):
        if kind == "transposed":
            return _spread(c, x, kernel, layout)
        if kind == "depthwise":
            return tf.nn.depthwise_conv2d(x, kernel, [1] * 4, padding, layout)
        steps = (1, 2) if kind == "dilated" else (stride, 1)
        return tf.nn.convolution(x, kernel, steps[0], padding, layout, steps[1])

    y = _in_some_layout(c, x, layer)
    y.set_shape([None, channels * kernel.shape[-1] if kind == "depthwise" else width, *y.shape[2:]])
    return y


def _first_normalised(c, x):
    channels, pixels = x.shape[1], [1] * (x.shape.rank - 2)
    x = tf.nn.bias_add(x, c.weight(channels), "NC...") if c.maybe(0.5) else x
    if x.shape.rank == 4 and c.maybe(0.5):
        vectors = [c.weight(channels, positive=True) for _ in range(4)]
        fused = tf.compat.v1.nn.fused_batch_norm
        return fused(x, *vectors, data_format="NCHW", is_training=False)[0]
    return x * c.weight(1, channels, *pixels) + c.weight(channels, *pixels)


def _first_rearranged(c, x):
    pixels, pool = list(range(2, x.shape.rank)), c.pick(tf.nn.max_pool, tf.nn.avg_pool)
    amounts = [[0, 0], [0, 0], *[[1, 0]] * len(pixels)]
    return c.pick(
        lambda: _in_some_layout(c, x, lambda x, layout: pool(x, 2, 2, "SAME", layout)),
        lambda: tf.pad(x, amounts, c.pick("CONSTANT", "SYMMETRIC")),
        lambda: tf.concat([x, -x], c.pick(1, -1)),
        lambda: tf.subtract(*tf.split(x, 2, 1)) if x.shape[1] % 2 == 0 else x,
        lambda: x[:, 1:, 1:],
        lambda: x * tf.sigmoid(tf.reduce_mean(x, pixels, keepdims=True)),
        lambda: x * tf.reshape(tf.reduce_sum(x, pixels), [-1, x.shape[1], *[1] * len(pixels)]),
        lambda: x - tf.reduce_mean(x, 1, keepdims=True),
        lambda: x + tf.reduce_mean(x, [0, 1]),
        lambda: x + tf.roll(x, 1, 2),
        lambda: x / tf.cast(1 + tf.shape(x)[2], "float32"),
        lambda: tf.nn.softmax(x, 1),
        lambda: _to_first(tf.image.resize(_to_last(x), [9, 8])) if len(pixels) == 2 else x,
    )()


def channels_first(c):
    x = _to_first(_of_any_rank(c))
    for _ in range(c.pick(1, 2)):
        x = _first_rearranged(c, x) if c.maybe(0.5) else x
        x = c.activated(_first_normalised(c, _first_convolved(c, x)))
    x = _first_rearranged(c, x)
    return tf.reduce_mean(x, list(range(2, x.shape.rank))) if c.maybe(0.4) else _to_last(x)


def compiled_channels_first(c):
    """A residual block, as Keras 3 writes it on a CPU."""

    def layer(x, window, width, stride=1, padding="SAME"):
        def convolve(x, kernel):
            return tf.nn.convolution(x, kernel, stride, padding, "NCHW", dilation)

        dilation = c.pick(1, 1, 2) if stride == 1 else 1
        kernel = tf.identity(c.weight(window, window, x.shape[1], width))
        y = tf.function(convolve, jit_compile=True, autograph=False)(x, kernel)
        y.set_shape([None, width, None, None])
        return _first_normalised(c, y)

    x = _to_first(c.image())
    y = tf.pad(x, [[0, 0], [0, 0], [1, 1], [1, 1]]) if c.maybe(0.4) else x
    y = c.activated(layer(y, 3, 6, padding="SAME" if y is x else "VALID"))
    y = tf.nn.relu(layer(y, 1, x.shape[1]) + x)
    return _to_last(layer(y, c.pick(1, 1, 3), 6, 2, c.pick("SAME", "VALID")))
