"""What stands around a convolution moves into it."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.output import constants
from finalizer.rewrite.passes.fold import early_strides, input_scales
from finalizer.rewrite.passes.lower import padding, residuals, single_pixels
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import weights


def conv(x, size=3, padding="SAME", strides=1):
    return tf.nn.conv2d(x, weight(size, size, 4, 4), strides, padding)


def layer(x, size=3, strides=1):
    return tf.nn.bias_add(conv(x, size, strides=strides), weight(4))


def pad(x, before, after):
    return tf.pad(x, [[0, 0], [before, after], [before, after], [0, 0]])


def depthwise(x, stride):
    return tf.nn.depthwise_conv2d(x, weight(3, 3, 4, 1), [1, stride, stride, 1], "VALID")


def pooled(x):
    return tf.reduce_mean(x, [1, 2], keepdims=True)


def both(first, second):
    return {"first": first, "second": second}


APPLIES = [
    (input_scales, lambda x: conv((x / 255 - weight(1, 1, 1, 4)) / weight(4)), "RealDiv"),
    (input_scales, lambda x: conv(pad(x * 0.3 + 5, 1, 2), padding="VALID"), "Mul"),
    (input_scales, lambda x: conv(weight(4) * x), "Mul"),
    (padding, lambda x: depthwise(pad(x, 1, 1), 1), "Pad"),
    (padding, lambda x: depthwise(pad(x, 0, 1), 2), "Pad"),
    (residuals, lambda x: tf.nn.relu(x + layer(x)), "AddV2"),
    (residuals, lambda x: layer(x) + layer(x, 1), "AddV2"),
    (single_pixels, lambda x: conv(pooled(x), 1), "Conv2D"),
]
DECLINES = [
    (input_scales, lambda x: conv(x * weight(6, 1))),
    (input_scales, lambda x: conv(x[..., :1] * weight(4))),
    (input_scales, lambda x: conv(x * tf.random.uniform([4]))),
    (input_scales, lambda x: both(y := x * weight(4), conv(y))),
    (input_scales, lambda x: conv(x + weight(4))),
    (padding, lambda x: depthwise(pad(x, 1, 1), 2)),
    (padding, lambda x: depthwise(pad(x, 0, 2), 1)),
    (padding, lambda x: both(y := pad(x, 1, 1), depthwise(y, 1))),
    (residuals, lambda x: layer(x) + pooled(x)),
    (residuals, lambda x: layer(x) + x[:1]),
    (residuals, lambda x: both(y := layer(x), y + x)),
    (single_pixels, lambda x: conv(x, 1)),
    (single_pixels, lambda x: conv(pooled(x), 3)),
]


@pytest.mark.parametrize(("rule", "build", "gone"), APPLIES)
def test_it_applies(rule, build, gone):
    graph = SmallGraph(build, x=[None, 6, 6, 4]).after(rule.PASS)
    assert graph.changed == [True]
    assert gone not in graph.live_ops
    graph.assert_same(x=weights(2, 6, 6, 4))
    assert [len(each["y"]) for each in graph.answers(x=weights(0, 6, 6, 4))] == [0, 0]


@pytest.mark.parametrize(("rule", "build"), DECLINES)
def test_it_declines(rule, build):
    assert SmallGraph(build, x=[None, 6, 6, 4]).after(rule.PASS).changed == [False]


def test_a_swish_of_one_pixel_is_not_left_to_onednn(rewritten):
    x = np.float32([[-np.inf], [-200], [-1], [0], [1], [200], [np.nan]]) * weights(7, 4) ** 2
    outcome = rewritten({}, lambda m, x: tf.nn.silu(layer(pooled(x), 1)), {"x": x[:, None, None]})
    assert outcome.count("Swish", "Conv") == 0


def block(x):
    return tf.nn.relu(layer(tf.nn.relu(layer(x)), 1) + x)


@pytest.mark.parametrize("size", [(32, 32), (33, 30)])
@pytest.mark.parametrize("stride", [2, 3])
def test_a_stride_moves_up(size, stride):
    def build(x):
        y = block(x)
        return both(layer(y, 1, stride), -layer(y, 1, stride))

    graph = SmallGraph(build, x=[None, *size, 4]).after(early_strides.PASS)
    assert graph.rules == ["early stride"]
    graph.assert_same(x=weights(2, *size, 4))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: layer(block(x), 3, 2),
        lambda x: both(y := block(x), layer(y, 1, 2)),
        lambda x: both(layer(y := block(x), 1, 2), layer(y, 1, 3)),
        lambda x: layer(layer(x) * weight(32, 1), 1, 2),
        lambda x: layer(layer(x, 2), 1, 2),
        lambda x: layer(tf.nn.softmax(layer(x), 1), 1, 2),
    ],
)
def test_a_stride_stays(build):
    assert SmallGraph(build, x=[None, 32, 32, 4]).after(early_strides.PASS).changed == [False]


def test_an_image_that_same_would_pad_otherwise_keeps_its_own_padding(rewritten):
    outcome = rewritten({}, lambda m, x: depthwise(pad(x, 0, 1), 2), {"x": weights(1, 6, 6, 4)})
    for size, pads in [((6, 6), 0), ((10, 4), 0), ((7, 6), 1), ((6, 9), 1)]:
        outcome.assert_same(request := {"x": weights(2, *size, 4)})
        assert outcome.count("Pad", request=request) == pads


def test_a_scale_of_zero_stays_before_the_kernel(rewritten):
    variables = {"s": np.float32([1, 0, 2, 3]), "t": weights(4)}
    outcome = rewritten(variables, lambda m, x: conv(x * m.s + m.t), {"x": weights(1, 6, 6, 4)})
    assert not outcome.rules
    assert outcome.reasons("input scale")


KERNELS = {"near": weights(3, 3, 16, 16), "far": weights(3, 3, 16, 16, seed=1)}


def two_layers(m, x):
    return tf.nn.conv2d(tf.nn.relu(tf.nn.conv2d(x, m.near, 1, "SAME")), m.far, 2, "SAME")


@pytest.mark.parametrize(
    ("shape", "room", "is_constant"),
    [((1, 32, 256), 1 << 20, True), ((1, 32, 256), 300_000, False), ((1, 256), 1 << 20, False)],
)
def test_dense_kernels_become_constants_for_sequences_if_all_fit(
    rewritten, monkeypatch, shape, room, is_constant
):
    def serve(m, x):
        return tf.tanh(x @ m.first + m.bias) @ m.second + m.bias

    monkeypatch.setattr(constants, "MOST_KERNEL_BYTES", room)
    kernels = {"first": weights(256, 256) / 16, "second": weights(256, 256, seed=1)}
    outcome = rewritten({**kernels, "bias": weights(256)}, serve, {"x": weights(*shape)})
    assert list(outcome.stored.values()).count([256, 256]) == (0 if is_constant else 2)


@pytest.mark.parametrize(
    ("size", "room", "options", "stored"),
    [
        (4, 1 << 20, {}, 0),
        (4, 10_000, {}, 1),
        (80, 1 << 20, {}, 1),
        (4, 1 << 20, {"exact": True}, 2),
    ],
)
def test_kernels_become_constants_within_bounds(
    rewritten, monkeypatch, size, room, options, stored
):
    monkeypatch.setattr(constants, "MOST_KERNEL_BYTES", room)
    outcome = rewritten(KERNELS, two_layers, {"x": weights(1, size, size, 16)}, **options)
    assert len(outcome.stored) == stored
