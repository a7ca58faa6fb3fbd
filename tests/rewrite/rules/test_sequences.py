import numpy as np
import pytest
import tensorflow as tf

from tests.rewrite.outcome import Outcome
from tests.small_models import save_module, spec, weights

VARIABLES = {"table": weights(300, 6), "w": weights(6, 6), "v": weights(6, 6, seed=1)}
X = {"x": weights(2, 3, 6)}


def dense(x, kernel):
    return tf.tensordot(x, kernel, [[2], [0]])


def outcome_of(tmp_path, serve, shape, request=X):
    inputs = {"x": spec(*shape, dtype=request["x"].dtype)}
    source = save_module(tmp_path / "model", VARIABLES, lambda m, x: {"y": serve(m, x)}, inputs)
    return Outcome(source, request)


@pytest.mark.parametrize("shape", [(None, 3, 6), (None, None, 6)])
def test_dense_layers_on_a_sequence_merge(tmp_path, shape):
    outcome = outcome_of(tmp_path, lambda m, x: dense(dense(x, m.w), m.v), shape)
    assert (outcome.products, outcome.rules) == (1, ["matrix chain"])
    assert Outcome(outcome.folder, X).rules == []
    outcome.assert_same_error({"x": weights(2, 3, 5)})


def test_a_reshape_to_the_signatures_sizes_still_decides_what_is_answered(tmp_path):
    outcome = outcome_of(tmp_path, lambda m, x: dense(dense(x, m.w), m.v), (2, 3, 6))
    outcome.assert_same({"x": weights(3, 2, 6)})
    outcome.assert_same_error({"x": weights(4, 3, 6)})


@pytest.mark.parametrize("shape", [(None, 2), (None, None)])
def test_dense_layers_after_a_look_up_become_a_table(tmp_path, shape):
    def serve(m, x):
        return dense(tf.tanh(dense(tf.gather(m.table, x), m.w)), m.v)

    outcome = outcome_of(tmp_path, serve, shape, {"x": np.array([[0, 299], [5, 7], [1, 1]])})
    assert (outcome.products, outcome.count("Tanh"), outcome.count("Gather")) == (0, 0, 1)


def flat(m, x):
    return tf.reshape(x, [-1, 6]) @ m.w


def used_twice(m, x):
    rows = flat(m, x)
    return tf.reshape(rows, tf.shape(x)) + tf.reduce_sum(rows)


def swapped(m, x):
    shape = tf.concat([tf.gather(tf.shape(x), [1, 0]), [6]], 0)
    return tf.reshape(flat(m, x), shape)


DECLINED = {
    "other leading axes": (lambda m, x: tf.reshape(flat(m, x), [-1, 2, 6]), (None, 3, 6)),
    "rows cut up": (
        lambda m, x: tf.reshape(tf.reshape(x, [-1, 3]) @ m.w[:3], [2, 6, 6]),
        (2, 3, 6),
    ),
    "unknown sizes swapped": (swapped, (None, None, 6)),
    "intermediate used twice": (used_twice, (None, 3, 6)),
}


@pytest.mark.parametrize("case", DECLINED)
def test_other_reshapes_stay(tmp_path, case):
    first, shape = DECLINED[case]
    outcome = outcome_of(tmp_path, lambda m, x: first(m, x) @ m.v, shape)
    assert (outcome.products, outcome.rules) == (2, [])


def test_a_tensordot_along_another_axis_keeps_its_transpose(tmp_path):
    outcome = outcome_of(tmp_path, lambda m, x: tf.tensordot(x, m.w[:3], [[1], [0]]), (None, 3, 6))
    assert outcome.count("Transpose") == 1


WIDE = {"w": weights(128, 160), "bias": weights(160), "turned": weights(160, 128)}
SEQUENCES = {"x": weights(2, 3, 128)}
FLATTENED = {
    "batched": lambda m, x: x @ m.w,
    "transposed": lambda m, x: tf.matmul(x, m.turned, transpose_b=True),
    "einsum": lambda m, x: tf.einsum("...i,io->...o", x, m.w),
    "four axes": lambda m, x: x[:, None] @ m.w,
}


@pytest.mark.parametrize("case", FLATTENED)
def test_sequences_share_one_product_that_is_fused_with_its_bias(rewritten, case):
    outcome = rewritten(WIDE, lambda m, x: FLATTENED[case](m, x) + m.bias, SEQUENCES)
    assert "flat product" in outcome.rules
    assert (outcome.products, outcome.count("FusedMatMul")) == (1, 1)
    outcome.assert_same({"x": weights(0, 3, 128)})
    outcome.assert_same_error({"x": weights(2, 4, 64)})
    assert Outcome(outcome.folder, SEQUENCES).rules == []


UNFLATTENED = {
    "one sequence": lambda m, x: tf.reshape(x, [1, -1, 128]) @ m.w,
    "small kernel": lambda m, x: x @ m.w[:, :8],
    "a kernel for each sequence": lambda m, x: x @ tf.stack([m.w, -m.w]),
    "half precision": lambda m, x: tf.cast(x, "float16") @ tf.cast(tf.tile(m.w, [1, 2]), "float16"),
}


@pytest.mark.parametrize("case", UNFLATTENED)
def test_a_batched_product_stays(rewritten, case):
    assert "flat product" not in rewritten(WIDE, UNFLATTENED[case], SEQUENCES).rules
