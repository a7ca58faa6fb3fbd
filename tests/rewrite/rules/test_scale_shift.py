import numpy as np
import pytest
import tensorflow as tf

from tests.small_models import weights

RULE = "scale and shift"
VARIABLES = {
    "dense": weights(6, 6),
    "heads": weights(6, 4, 6),
    "conv": weights(3, 3, 6, 6),
    "depthwise": weights(3, 3, 6, 1),
    "doubled": weights(3, 3, 3, 2),
    **{name: weights(6, seed=seed) for seed, name in enumerate(["bias", "gamma", "beta", "mean"])},
    "variance": weights(6, seed=9) ** 2 + 0.1,
}
IMAGES = {"x": weights(2, 6, 6, 6)}
LAYERS = {
    "dense": lambda m, x: x[:, 0, 0] @ m.dense,
    "transposed": lambda m, x: tf.matmul(x[:, 0, 0], m.dense, transpose_b=True),
    "batched": lambda m, x: x @ m.dense,
    "einsum": lambda m, x: tf.einsum("abc,cde->abde", x[:, 0], m.heads),
    "conv": lambda m, x: tf.nn.conv2d(x, m.conv, 1, "SAME"),
    "conv1d": lambda m, x: tf.nn.conv1d(x[:, 0], m.conv[0], 1, "SAME"),
    "depthwise": lambda m, x: tf.nn.depthwise_conv2d(x, m.depthwise, [1] * 4, "SAME"),
    "multiplier": lambda m, x: tf.nn.depthwise_conv2d(x[..., :3], m.doubled, [1] * 4, "VALID"),
}
conv = LAYERS["conv"]


def arithmetic_norm(m, y):
    return tf.nn.batch_normalization(y, m.mean, m.variance, m.beta, m.gamma, 1e-3)


def fused_norm(m, y, training=False, data_format="NHWC"):
    return tf.compat.v1.nn.fused_batch_norm(
        y, m.gamma, m.beta, m.mean, m.variance, 1e-3, data_format, is_training=training
    )[0]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_batch_norm_folds_into_the_kernel(rewritten, layer, bias):
    def serve(m, x):
        y = LAYERS[layer](m, x)
        return tf.nn.relu(arithmetic_norm(m, tf.nn.bias_add(y, m.bias) if bias else y))

    outcome = rewritten(VARIABLES, serve, IMAGES)
    assert outcome.rules == [RULE]
    assert (outcome.executed()["Mul"], outcome.executed()["Sub"]) == (0, 0)


STEPS = {
    "fused": fused_norm,
    "subtracted from": lambda m, y: m.beta - y / m.variance,
    "negated": lambda m, y: -(y + 1.0) * 3.0 - m.mean[None, None, None],
    "two shifts": lambda m, y: tf.nn.bias_add(y, m.bias) + m.beta,
}


@pytest.mark.parametrize("steps", STEPS)
def test_the_result_is_one_op_that_the_runtime_fuses_with_its_activation(rewritten, steps):
    outcome = rewritten(VARIABLES, lambda m, x: tf.nn.relu(STEPS[steps](m, conv(m, x))), IMAGES)
    assert outcome.count("FusedConv2D") == 1
    assert outcome.count("Relu", "BatchNorm", "Mul", "Add", "Sub", "Div", "Neg") == 0


def test_a_scale_over_two_einsum_axes(rewritten):
    def serve(m, x):
        return tf.einsum("abc,cde->aebd", x[:, 0], m.heads) * m.dense[:, None, :4] + m.bias[:4]

    outcome = rewritten(VARIABLES, serve, IMAGES)
    assert (outcome.rules, outcome.executed()["Mul"]) == ([RULE], 0)


def inner_output(m, x):
    y = conv(m, x)
    return {"raw": y, "y": arithmetic_norm(m, y)}


def in_half(m, x):
    kernel, scale = tf.cast(m.conv, "float16"), tf.cast(m.gamma, "float16")
    return tf.nn.conv2d(tf.cast(x, "float16"), kernel, 1, "SAME") * scale


ACROSS = "does not run along the kernel's output channels"
DECLINED = {
    "shared kernel": (lambda m, x: conv(m, tf.sin(conv(m, x) * m.gamma)), "shares the kernel"),
    "two scales of one kernel": (
        lambda m, x: conv(m, tf.sin(conv(m, x) * m.gamma)) * m.beta,
        "shares the kernel",
    ),
    "intermediate is an output": (inner_output, "is also used by"),
    "scale along the width": (lambda m, x: conv(m, x) * m.gamma[:, None], ACROSS),
    "scale along the height": (lambda m, x: conv(m, x) * m.gamma[:, None, None], ACROSS),
    "scale by position": (lambda m, x: (x @ m.dense) * m.dense[::-1], ACROSS),
    "scale along an einsum input": (
        lambda m, x: tf.einsum("abc,cde->adeb", x[:, 0], m.heads) * m.gamma,
        ACROSS,
    ),
    "scale that adds an axis": (
        lambda m, x: conv(m, x) * m.gamma[None, None, None, None],
        "adds axes",
    ),
    "channels first after channels last": (
        lambda m, x: tf.raw_ops.BiasAdd(value=conv(m, x), bias=m.bias, data_format="NCHW") * 2,
        ACROSS,
    ),
    "batch statistics": (lambda m, x: fused_norm(m, conv(m, x), True), "statistics of each batch"),
    "half precision": (in_half, "float16"),
    "infinite scale": (lambda m, x: conv(m, x) * (m.gamma / 0), "not finite"),
    "padding after the norm": (lambda m, x: conv(m, arithmetic_norm(m, x)), ""),
    "padding before the norm": (
        lambda m, x: arithmetic_norm(m, tf.pad(conv(m, x), [[0, 0], [1, 1], [1, 1], [0, 0]])),
        "",
    ),
    "activation between": (lambda m, x: arithmetic_norm(m, tf.nn.relu(conv(m, x))), ""),
    "divided into": (lambda m, x: m.gamma / conv(m, x), ""),
    "squared": (lambda m, x: (lambda y: y * y)(conv(m, x)), ""),
    "live scale": (lambda m, x: conv(m, x) * x[0, 0, 0], ""),
    "reshape that moves channels": (lambda m, x: tf.reshape(conv(m, x), [-1, 4]) * m.bias[:4], ""),
    "kernel on the left": (lambda m, x: (m.dense @ x[0, 0]) * m.gamma, ""),
    "cast between": (lambda m, x: tf.cast(tf.cast(conv(m, x), "int32"), "float32") * m.gamma, ""),
}


@pytest.mark.parametrize("case", DECLINED)
def test_nothing_folds(rewritten, case):
    serve, reason = DECLINED[case]
    outcome = rewritten(VARIABLES, serve, IMAGES)
    assert RULE not in outcome.rules
    assert reason in outcome.reasons(RULE)


def test_a_zero_scale_folds(rewritten):
    variables = {**VARIABLES, "gamma": np.array([0, 1, -2, 0, 3, 4], "float32")}
    outcome = rewritten(variables, lambda m, x: fused_norm(m, conv(m, x)), IMAGES)
    assert outcome.rules == [RULE]
