"""Channels-first networks become channels-last, and get the rules that their twins get."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.rewrite.passes.images import channels_last
from finalizer.rewrite.passes.images.layouts import is_channels_first
from finalizer.rewrite.passes.order import PASSES
from finalizer.runtime.private import onednn_is_on
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import save_module, spec, weights

pytestmark = pytest.mark.skipif(not onednn_is_on(), reason="the sources run only with oneDNN on")
layers = keras.layers
OPEN = [None, 4, None, None]


def conv(x, padding="SAME", **settings):
    return tf.nn.conv2d(x, weight(3, 3, x.shape[1], 4), 1, padding, "NCHW", **settings)


def to_last(x):
    return tf.transpose(x, [0, 2, 3, 1])


def to_first(x):
    return tf.transpose(x, [0, 3, 1, 2])


def are_channels_last(graph):
    return not any(map(is_channels_first, graph.usual_nodes))


def doubled(x):
    sizes = tf.shape(x) * [1, 1, 2, 2]
    y = tf.nn.conv2d_transpose(x, weight(3, 3, 4, 4), sizes, 2, data_format="NCHW")
    return tf.ensure_shape(y, OPEN)


def norm(x):
    vectors = [tf.abs(weight(4, seed=seed)) for seed in range(4)]
    return tf.compat.v1.nn.fused_batch_norm(x, *vectors, data_format="NCHW", is_training=False)[0]


BETWEEN = {
    "bias": lambda x: tf.nn.bias_add(x, weight(4), "NCHW"),
    "batch norm": norm,
    "lower rank": lambda x: x * weight(4, 1, 1) + tf.reduce_max(x),
    "swish": lambda x: x * tf.sigmoid(x),
    "max pool": lambda x: tf.nn.max_pool(x, [3, 2], [2, 1], "SAME", "NCHW"),
    "average pool": lambda x: tf.nn.avg_pool(x, 2, 2, "SAME", "NCHW"),
    "explicit padding": lambda x: conv(x, [[0, 0], [0, 0], [2, 0], [1, 3]]),
    "dilations": lambda x: conv(x, dilations=[2, 1]),
    "blocks": lambda x: tf.nn.convolution(x, weight(3, 3, 4, 4), 1, "SAME", "NCHW", [2, 3]),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x, weight(3, 2, 4, 1), [1] * 4, "SAME", "NCHW"),
    "transposed": doubled,
    "pad": lambda x: tf.pad(x, [[0, 0], [0, 1], [2, 0], [0, 3]], "REFLECT"),
    "concat": lambda x: tf.concat([x, -x], -3),
    "split": lambda x: tf.split(x, [1, 3], 1)[1],
    "crop": lambda x: x[:, 1:, ::2, :-1],
    "tile": lambda x: tf.tile(x, [1, 2, 1, 3]),
    "flip": lambda x: tf.reverse(x, [3]),
    "mean of channels": lambda x: x - tf.reduce_mean(x, 1, keepdims=True),
    "excitation": lambda x: x * tf.reshape(tf.reduce_mean(x, [2, 3]), [-1, 4, 1, 1]),
    "rows": lambda x: tf.expand_dims(tf.reduce_sum(x, 2), 3),
    "resize": lambda x: to_first(tf.compat.v1.image.resize(to_last(x), tf.shape(x)[2:] * 2)),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_transposes_remain_only_at_the_ends(name):
    def build(x):
        y = BETWEEN[name](conv(x))
        y.set_shape([None, y.shape[1] or 4, None, None])
        return conv(y)

    graph = SmallGraph(build, x=OPEN).after(channels_last.PASS)
    assert (graph.live_ops.count("Transpose"), are_channels_last(graph)) == (2, True)
    graph.assert_same(x=weights(2, 4, 7, 6))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: tf.cumsum(x, 2),
        lambda x: tf.nn.softmax(x),
        lambda x: tf.reshape(x, [-1, 4, 6, 7]),
        lambda x: x + tf.reduce_mean(x, 1)[0] + tf.reduce_mean(x, 0),
        lambda x: tf.batch_to_space(tf.concat([x, -x], 0), [2, 1, 1], [[0, 0]] * 3),
    ],
)
def test_other_ops_get_their_channels_first(between):
    graph = SmallGraph(lambda x: conv(between(conv(x))), x=OPEN).after(channels_last.PASS)
    assert graph.live_ops.count("Transpose") > 2
    assert are_channels_last(graph)
    graph.assert_same(x=weights(2, 4, 7, 6))


def test_outputs_shapes_and_assertions_are_those_of_the_source():
    def build(x, other):
        hidden = conv(x)
        with tf.control_dependencies([tf.debugging.assert_less(tf.shape(hidden)[2], 8)]):
            y = tf.nn.relu(hidden + other)
        return {"hidden": hidden, "sizes": tf.shape(y), "y": tf.reduce_mean(conv(y), [2, 3])}

    graph = SmallGraph(build, x=OPEN, other=[None, None]).after(channels_last.PASS)
    assert are_channels_last(graph)
    graph.assert_same(x=weights(2, 4, 7, 6), other=weights(7, 1))
    graph.assert_both_fail(x=weights(2, 4, 8, 6), other=weights(8, 1))
    graph.assert_both_fail(x=weights(2, 4, 7, 6), other=weights(6, 7))


def test_a_nan_survives_the_relu_as_it_does_on_an_old_server():
    graph = from_tensorflow_2_15(lambda x: tf.nn.relu(BETWEEN["bias"](conv(x))), OPEN, PASSES)
    _, actual = graph.answers(x=np.full((1, 4, 5, 5), np.nan))
    assert np.isnan(actual["y"]).all()


def from_tensorflow_2_15(build, shape, passes=(channels_last.PASS,)):
    graph = SmallGraph(build, x=shape)
    graph.workspace.model.versions.producer = 1645
    return graph.after(*passes)


@pytest.mark.parametrize("name", ["max pool", "average pool"])
def test_an_old_server_cannot_take_a_pool_for_that_of_the_source(name):
    graph = from_tensorflow_2_15(lambda x: BETWEEN[name](conv(x)), OPEN)
    assert [op[-2:] for op in graph.live_ops if "Pool" in op] == ["3D"]
    for batch in (0, 2, 2, 2):
        graph.assert_same(x=weights(batch, 4, 7, 6))


def test_an_old_pool_of_a_volume_stays():
    graph = from_tensorflow_2_15(lambda x: tf.nn.max_pool(x, 2, 2, "SAME", "NCDHW"), [*OPEN, 4])
    assert graph.changed == [False]
    assert "no channels-last form" in graph.reasons


def test_it_declines_ahead_of_a_step():
    graph = SmallGraph(lambda x: tf.floor(conv(x)), x=OPEN).after(channels_last.PASS)
    assert graph.changed == [False]
    assert "reaches Floor" in graph.reasons


@pytest.mark.parametrize("after", [tf.identity, lambda y: tf.stack(tf.split(y, 2, 1))])
def test_a_channels_last_network_gets_no_more_transposes(after):
    def build(x):
        return after(to_first(tf.nn.conv2d(x, weight(3, 3, 4, 4), 1, "SAME")))

    graph = SmallGraph(build, x=[None, 6, 6, 4])
    assert graph.after(channels_last.PASS).changed == [False]


def network(pixels, layout):
    """With every kind of convolution, each before a batch norm."""
    first, keras_layout = layout == "first", {"data_format": f"channels_{layout}"}

    def layer(name, *arguments, **settings):
        return getattr(layers, name.format(pixels))(*arguments, **settings, **keras_layout)

    stack = [layer("ZeroPadding{}D") if pixels > 1 else layers.Activation("tanh")]
    convolutions = [
        layer("Conv{}D", 6, 3),
        layer("Conv{}D", 6, 3, padding="same", dilation_rate=2),
        layer("Conv{}DTranspose", 5, 3, strides=2, padding="same"),
    ]
    if pixels < 3:
        convolutions.append(layer("DepthwiseConv{}D", 3, padding="same", dilation_rate=2))
        convolutions.append(layer("SeparableConv{}D", 6, 3, dilation_rate=2))
    for each in convolutions:
        stack += [each, layers.BatchNormalization(1 if first else -1), layers.Activation("relu")]
    stack += [layer("MaxPooling{}D", 2), layer("GlobalAveragePooling{}D")]
    shape = [4, *[6] * pixels] if first else [*[6] * pixels, 4]
    model = keras.Sequential([keras.Input(shape), *stack])
    given = [weights(*each.shape, seed=seed) for seed, each in enumerate(model.weights)]
    model.set_weights([np.abs(each) if each.ndim == 1 else each for each in given])
    return model, shape


@pytest.mark.parametrize("pixels", [1, 2, 3])
def test_a_keras_network_runs_the_ops_of_its_twin(rewritten, pixels):
    executed = {}
    # In one process, TensorFlow 2.15 confuses two pools that differ only in their layout.
    for layout, batch in (("first", 2), ("last", 3)):
        model, shape = network(pixels, layout)
        variables = {"weights_": [getattr(w, "_value", w) for w in model.weights]}
        request = {"x": weights(batch, *shape)}
        outcome = rewritten(variables, lambda m, x, model=model: model(x), request)
        assert outcome.rules.count("scale and shift") == (3 if pixels == 3 else 5)
        executed[layout] = [outcome.count(op) for op in ("Conv", "Fused", "Transpose")]
    assert executed["first"] == [*executed["last"][:2], 1]


def compiled_block(x):
    def layer(x, window, width, stride=1, padding="SAME"):
        def convolve(x, kernel):
            return tf.nn.conv2d(x, kernel, stride, padding, "NCHW")

        kernel = weight(window, window, x.shape[1], width)
        y = tf.function(convolve, jit_compile=True, autograph=False)(x, kernel)
        return y * weight(width, 1, 1) + weight(width, 1, 1, seed=1)

    y = tf.nn.relu(layer(tf.pad(x, [[0, 0], [0, 0], [1, 1], [1, 1]]), 3, 6, padding="VALID"))
    return layer(tf.nn.relu(layer(y, 1, 4) + x), 1, 8, stride=2)


@pytest.mark.parametrize("sizes", [(2, 4, 5, 6), (0, 4, 5, 6), (2, 4, 0, 6)])
def test_compiled_convolutions_fuse_and_keep_the_shapes_of_empty_results(sizes):
    graph = SmallGraph(compiled_block, x=OPEN).after(*PASSES)
    assert graph.rules.count("scale and shift") == 3
    assert "residual" in graph.rules
    graph.assert_same(x=weights(*sizes))


@pytest.mark.parametrize("layout", ["NCW", "NCHW"])
def test_compiled_dilations_of_any_size_fold_in_each_of_two_heads(rewritten, layout):
    pixels = len(layout) - 2

    def serve(m, x):
        def head(kernel):
            def convolve(x):
                return tf.nn.convolution(x, kernel, 1, "SAME", layout, 2)

            return tf.function(convolve, jit_compile=True, autograph=False)(open_x) * m.scale

        open_x = x[..., : tf.shape(x)[0] + 3]
        return {"one": head(m.one), "other": head(m.other)}

    shape = *[3] * pixels, 4, 6
    variables = {"one": weights(*shape), "other": weights(*shape, seed=1)}
    variables["scale"] = weights(6, *[1] * pixels)
    outcome = rewritten(variables, serve, {"x": weights(2, 4, *[7] * pixels)})
    assert outcome.rules.count("scale and shift") == 2
    outcome.assert_same({"x": weights(0, 4, *[7] * pixels)})


def test_the_check_passes_it_with_onednn_off_too(tmp_path):
    def serve(m, x):
        y = tf.nn.bias_add(tf.nn.conv2d(x, m.kernel, 1, "SAME", "NCHW"), m.bias, "NCHW")
        y = tf.nn.max_pool(tf.nn.relu(y), 2, 2, "SAME", "NCHW")
        return {"y": tf.reduce_mean(y, [2, 3])}

    variables = {"kernel": weights(3, 3, 4, 6), "bias": weights(6)}
    save_module(tmp_path / "source", variables, serve, {"x": spec(None, 4, 6, 6)})
    report = finalizer.finalize(tmp_path / "source", tmp_path / "new", server="embedded")
    assert "channels last" in [each.rule for each in report.rewrites]
    assert (report.check.verdict, report.check.onednn) == ("matches", ["on", "off"])
