"""The same work, given to the kernel that does it fastest."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.output import constants
from finalizer.rewrite.passes.fold import scale_shift
from finalizer.rewrite.passes.lower import head_transposes, kernel_layout
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import weights


@pytest.mark.parametrize("order", [[0, 2, 1, 3], [2, 0, 1, 3], [1, 0, 2, 3]])
def test_a_transpose_of_rows_keeps_every_bit(order):
    small = SmallGraph(lambda x: tf.transpose(x, order), x=[None, None, 2, 16])
    assert small.after(head_transposes.PASS).live_ops == ["Bitcast", "Transpose", "Bitcast"]
    x = weights(3, 5, 2, 16)
    x[0, 1, 0, :3] = np.nan, -0.0, 1e-44
    for request in (x, x[:0]):
        expected, actual = (each["y"] for each in small.answers(x=request))
        assert (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.transpose(x, [0, 1, 3, 2]),
        lambda x: tf.transpose(x[..., :3], [0, 2, 1, 3]),
        lambda x: tf.transpose(tf.cast(x, tf.float64), [0, 2, 1, 3]),
    ],
)
def test_other_transposes_stay(build):
    assert SmallGraph(build, x=[None, None, 2, 16]).after(head_transposes.PASS).changed == [False]


def scores(x, items=5000):
    return tf.matmul(x, weight(items, 64), transpose_b=True)


def test_a_large_kernel_that_stays_transposed_goes_to_the_batched_op():
    small = SmallGraph(scores, x=[None, 64]).after(kernel_layout.BATCHED)
    assert small.live_ops == ["ExpandDims", "BatchMatMulV2", "Squeeze"]
    for rows in (0, 1, 3):
        small.assert_same(x=weights(rows, 64))


@pytest.mark.parametrize(
    "build",
    [lambda x: scores(x, 50), lambda x: x @ weight(64, 5000), lambda x: tf.floor(scores(x))],
)
def test_other_products_stay(build):
    assert SmallGraph(build, x=[None, 64]).after(kernel_layout.BATCHED).changed == [False]


@pytest.mark.parametrize(("room", "fuses"), [(4 << 20, True), (1 << 20, False)])
def test_a_large_kernel_is_fused_only_if_it_can_be_a_constant(room, fuses, monkeypatch):
    def layer(x):
        flat = tf.reshape(x, [-1, 768]) @ weight(768, 768)
        return tf.nn.bias_add(tf.reshape(flat, [-1, 20, 768]), weight(768))

    monkeypatch.setattr(constants, "MOST_KERNEL_BYTES", room)
    small = SmallGraph(layer, x=[None, 20, 768]).after(scale_shift.PASS)
    assert (small.changed, "repack" in small.reasons) == ([fuses], not fuses)
