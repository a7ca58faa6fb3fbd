"""Convolutions that Keras compiles with XLA become plain ops."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.canonical import grouped_convolutions
from finalizer.rewrite.passes.images import empty_results
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import weights


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)


def lowered(shape, kernel, after=tf.identity, dtype=tf.float32, **settings):
    def build(x):
        convolve = tf.nn.conv2d if isinstance(settings.get("padding"), list) else tf.nn.convolution
        function = compiled(lambda x, k: convolve(x, k, **{"padding": "SAME", **settings}))
        return after(function(x, tf.cast(weight(*kernel), dtype)))

    specs = {"x": tf.TensorSpec([None, *shape], dtype)}
    return SmallGraph(build, **specs).after(grouped_convolutions.PASS, empty_results.PASS)


EXPLICIT = [[0, 0], [2, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("shape", "kernel", "settings", "op", "count"),
    [
        ((6, 5, 4), (3, 3, 1, 4), {}, "DepthwiseConv2dNative", 1),
        ((6, 5, 4), (3, 2, 1, 12), {"strides": 2}, "DepthwiseConv2dNative", 1),
        ((6, 5, 4), (3, 3, 1, 4), {"dilations": 2}, "DepthwiseConv2dNative", 1),
        ((6, 5, 4), (3, 3, 1, 4), {"padding": EXPLICIT, "strides": 1}, "DepthwiseConv2dNative", 1),
        ((4, 6, 5), (3, 3, 1, 8), {"data_format": "NCHW"}, "DepthwiseConv2dNative", 1),
        ((9, 4), (3, 1, 4), {"strides": 2}, "DepthwiseConv2dNative", 1),
        ((6, 5, 4), (3, 3, 1, 4), {"strides": (1, 2)}, "Conv2D", 4),
        ((6, 5, 6), (3, 3, 2, 12), {"padding": "VALID"}, "Conv2D", 3),
        ((3, 4, 5, 4), (2, 2, 2, 2, 6), {}, "Conv3D", 2),
    ],
)
def test_it_runs_on_plain_ops(shape, kernel, settings, op, count):
    graph = lowered(shape, kernel, **settings)
    assert graph.live_ops.count(op) == count
    assert not graph.workspace.graph.functions_used(graph.workspace.graph.nodes.values())
    graph.assert_same(x=weights(2, *shape))
    graph.assert_same(x=weights(0, *shape))


@pytest.mark.parametrize(
    ("shape", "kernel", "settings", "reason"),
    [
        ((4, 4, 4), (3, 3, 1, 4), {"after": tf.floor}, "reaches Floor"),
        ((4, 4, 4), (3, 3, 1, 4), {"dtype": tf.float16}, "float16"),
        ((4, 4, 130), (1, 1, 2, 65), {}, "65 groups"),
        ((4, 4, None), (3, 3, 1, 4), {}, "channels is not known"),
    ],
)
def test_it_declines(shape, kernel, settings, reason):
    graph = lowered(shape, kernel, **settings)
    assert not any(graph.changed)
    assert reason in graph.reasons


@pytest.mark.parametrize("more", [tf.nn.relu, lambda y: y + tf.random.uniform([])])
def test_a_function_that_the_user_compiled_stays(more):
    function = compiled(lambda x: more(tf.nn.conv2d(x, weight(3, 3, 1, 4), 1, "SAME")))
    graph = SmallGraph(lambda x: function(x), x=[None, 4, 4, 4])
    assert graph.after(grouped_convolutions.PASS).changed == [False]


@pytest.mark.parametrize("groups", [2, 4])
def test_a_keras_layer_needs_no_xla(rewritten, groups):
    layer = tf.keras.layers.Conv2D(8, 3, groups=groups, bias_initializer="random_normal")
    layer.build((None, 5, 5, 4))
    variables = {"weights_": [getattr(w, "_value", w) for w in layer.weights]}
    outcome = rewritten(variables, lambda m, x: layer(x), {"x": weights(2, 5, 5, 4)})
    assert "grouped convolution" in outcome.rules
    assert not outcome.saved.meta_graph.graph_def.library.function


def test_a_kernel_that_requests_write_is_read_after_the_write(rewritten):
    def serve(m, x):
        m.kernel.assign_add(tf.ones_like(m.kernel))
        return compiled(lambda x: tf.nn.conv2d(x, m.kernel, 1, "SAME"))(x)

    outcome = rewritten({"kernel": weights(3, 3, 1, 4)}, serve, {"x": weights(2, 5, 5, 4)})
    assert "grouped convolution" in outcome.rules
    first, second = (outcome.assert_same(outcome.request)["y"] for _ in range(2))
    assert not np.allclose(first, second)


def test_a_shift_after_a_native_grouped_convolution_is_no_bias_add(rewritten):
    """Without oneDNN, the two would be fused into an op that rejects groups."""
    variables = {"k": weights(3, 3, 2, 4), "s": weights(4), "t": weights(4, seed=1)}

    def serve(m, x):
        return tf.nn.conv2d(x, m.k, 1, "SAME") * m.s + m.t

    outcome = rewritten(variables, serve, {"x": weights(2, 5, 5, 4)})
    assert outcome.rules == ["scale and shift"]
    assert "BiasAdd" not in {node.op for node in outcome.saved.meta_graph.graph_def.node}
