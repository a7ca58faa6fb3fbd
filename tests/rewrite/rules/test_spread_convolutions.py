"""Batch norm folds into dilated and transposed convolutions."""

import pytest
import tensorflow as tf

from finalizer.rewrite.passes.fold import scale_shift
from finalizer.rewrite.passes.lower import empty_images
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import weights


def dilated(x):
    kernel = weight(*[3] * (x.shape.rank - 2), 4, 6)
    return tf.nn.convolution(x, kernel, padding="SAME", dilations=2)


def transposed(x, channels=6):
    pixels = [tf.shape(x)[axis] * 2 for axis in range(1, x.shape.rank - 1)]
    kernel = weight(*[3] * len(pixels), 6, 4)
    return tf.nn.conv_transpose(x, kernel, tf.stack([tf.shape(x)[0], *pixels, channels]), 2)


def depthwise(x):
    return tf.nn.depthwise_conv2d(x, weight(3, 3, 4, 2), [1] * 4, "SAME", dilations=[2, 3])


def by_attribute(x):
    return tf.nn.conv2d(x, weight(3, 3, 4, 6), 1, "SAME", dilations=2)


def normalised(y):
    return y * weight(y.shape[-1], seed=1) + weight(y.shape[-1], seed=2)


def folded(build, pixels=2):
    graph = SmallGraph(build, x=[None, *[None] * pixels, 4])
    return graph.after(scale_shift.PASS, empty_images.PASS)


CASES = [(layer, pixels) for layer in (dilated, transposed) for pixels in (1, 2, 3)]


@pytest.mark.parametrize(("layer", "pixels"), [*CASES, (depthwise, 2), (by_attribute, 2)])
def test_it_folds(layer, pixels):
    graph = folded(lambda x: normalised(layer(x)), pixels)
    floats = [node.op for node in graph.usual_nodes if node.attr("T") == tf.float32]
    assert "Mul" not in floats
    assert "Conv" in floats[floats.index("BiasAdd") - 1]
    graph.assert_same(x=weights(2, *(7, 5, 6)[:pixels], 4))


def test_a_result_that_is_used_elsewhere_stays():
    graph = folded(lambda x: {"raw": (y := transposed(x)), "y": normalised(y)})
    assert graph.rules == []
    assert "is also used by" in graph.reasons


def test_a_scale_for_each_pixel_stays():
    graph = folded(lambda x: dilated(x) * weight(5, 1))
    assert graph.rules == []
    assert "does not run along" in graph.reasons


def test_channels_that_the_request_chooses_may_be_groups():
    graph = folded(lambda x: transposed(x, tf.shape(x)[1]) * weight(6))
    assert graph.rules == []


def test_blocks_that_move_channels_end_the_fold():
    def build(x):
        return normalised(tf.batch_to_space(by_attribute(x), [1, 1, 2], [[0, 0], [0, 0], [0, 6]]))

    assert folded(build).rules == []
