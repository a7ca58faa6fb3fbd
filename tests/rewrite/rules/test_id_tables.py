import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.cache import evaluate
from tests.small_models import weights

RULE = "per-id table"
VARIABLES = {
    "table": weights(300, 8),
    "second": weights(300, 2),
    "long": weights(30_000, 8),
    "shorter": weights(200, 8),
    "w1": weights(8, 16),
    "w2": weights(16, 8),
    "heads": weights(8, 2, 4),
    "bias": weights(16),
}
IDS = {"ids": np.array([[0, 199, 7, 7, 3, 2, 150, 9], [5, 1, 8, 120, 4, 6, 10, 11]])}


def rows(m, ids):
    return tf.gather(m.table, ids)


def tower(m, ids):
    return tf.tanh(tf.nn.relu(tf.nn.bias_add(rows(m, ids) @ m.w1, m.bias)) @ m.w2)


def layer_norm(m, ids):
    mean, variance = tf.nn.moments(rows(m, ids), [-1], keepdims=True)
    return (rows(m, ids) - mean) * tf.math.rsqrt(variance + 1e-3)


def two_outputs(m, ids):
    hidden = tf.tanh(rows(m, ids) @ m.w1)
    return {"hidden": hidden, "y": tf.tanh(hidden @ m.w2)}


TABULATED = {
    "tower": tower,
    "flat ids": lambda m, ids: tower(m, ids[0]),
    "normalised": lambda m, ids: tf.math.l2_normalize(rows(m, ids), axis=2),
    "layer norm": layer_norm,
    "softmax": lambda m, ids: tf.nn.softmax(rows(m, ids)),
    "einsum": lambda m, ids: tf.einsum("abc,cde->abde", rows(m, ids), m.heads),
    "adapter": lambda m, ids: rows(m, ids) + tf.gather(m.second, ids) @ m.w2[:2],
    "concatenated": lambda m, ids: tf.tanh(tf.concat([rows(m, ids), tf.gather(m.second, ids)], -1)),
    "computed table": lambda m, ids: tf.tanh(tf.gather(tf.sin(m.table), ids) @ tf.sin(m.w1)),
    "to a scalar": lambda m, ids: tf.reduce_max(rows(m, ids) @ m.w1, axis=-1),
    "two outputs": two_outputs,
}


@pytest.mark.parametrize("case", TABULATED)
def test_a_request_only_looks_up(rewritten, monkeypatch, case):
    monkeypatch.setattr(evaluate, "_CHUNK_BYTES", 4500)  # Several chunks, and a shorter last one.
    outcome = rewritten(VARIABLES, TABULATED[case], IDS)
    assert RULE in outcome.rules
    plumbing = {"NoOp", "Const", "_Arg", "_Retval", "Identity", "IdentityN", "StridedSlice"}
    plumbing |= {"PlaceholderWithDefault", "EnsureShape"}  # The check of the input's rank.
    plumbing |= {"Reshape", "Min", "Max", "GreaterEqual", "Less", "LogicalAnd", "Assert"}  # Of ids.
    assert set(outcome.executed()) - plumbing <= {"VarHandleOp", "ResourceGather", "GatherV2"}
    outcome.assert_same({"ids": np.arange(304).reshape(38, 8)[::-1] % 300})
    outcome.assert_same({"ids": np.full((1, 8), 299)})
    assert "300" in outcome.assert_same_error({"ids": np.full((1, 8), 300)})
    outcome.assert_same_error({"ids": np.full((1, 8), -1)})


def test_the_table_ends_where_rows_begin_to_mix(rewritten):
    outcome = rewritten(VARIABLES, lambda m, ids: tf.reduce_mean(tower(m, ids), 1) @ m.w1, IDS)
    assert (outcome.products, outcome.count("Tanh"), outcome.count("Mean")) == (1, 0, 1)


def scaled_and_tied(m, ids):
    return tf.matmul(tf.reduce_sum(tf.gather(m.long, ids) * 3.0, 1), m.long, transpose_b=True)


MIXES = "it mixes rows"
DECLINED = {
    "mean over ids": (lambda m, ids: tf.reduce_mean(rows(m, ids), 1) @ m.w1, MIXES),
    "mean over the batch": (lambda m, ids: tf.reduce_mean(rows(m, ids), 0), MIXES),
    "attention": (lambda m, ids: tf.matmul(rows(m, ids), rows(m, ids), transpose_b=True), MIXES),
    "softmax over ids": (lambda m, ids: tf.nn.softmax(tf.gather(m.table[:, 0], ids)), MIXES),
    "product over ids": (lambda m, ids: tf.gather(m.table[:, 0], ids) @ m.w1, MIXES),
    "einsum over ids": (lambda m, ids: tf.einsum("abc,bd->adc", rows(m, ids), m.w1), MIXES),
    "joined along ids": (lambda m, ids: tf.concat([rows(m, ids), rows(m, ids)], 1), MIXES),
    "position embedding": (lambda m, ids: rows(m, ids) + m.w2[:8], "position of an id"),
    "cheap work on a tied table": (scaled_and_tied, "too little work"),
    "dequantised": (
        lambda m, ids: tf.cast(tf.gather(tf.cast(m.long * 9, "int8"), ids), "float32"),
        "too little work",
    ),
    "columns": (lambda m, ids: tf.tanh(tf.gather(m.table, ids % 8, axis=1)), ""),
    "tables of two lengths": (lambda m, ids: rows(m, ids) + tf.gather(m.shorter, ids), ""),
    "other ids": (lambda m, ids: rows(m, ids) * rows(m, ids + 1), ""),
    "live operand": (lambda m, ids: rows(m, ids) * tf.cast(ids[0], "float32"), ""),
}


@pytest.mark.parametrize("case", DECLINED)
def test_no_table_is_made(rewritten, case):
    serve, reason = DECLINED[case]
    outcome = rewritten(VARIABLES, serve, IDS)
    assert RULE not in outcome.rules
    assert reason in outcome.reasons(RULE)


@pytest.mark.parametrize("width", [12, 16])
def test_a_table_over_the_budget_is_not_made(rewritten, width):
    def serve(m, ids):
        return tf.tanh(rows(m, ids) @ m.w1[:, :width])

    outcome = rewritten(VARIABLES, serve, IDS, max_growth_bytes=4000 if width == 12 else 0)
    assert RULE not in outcome.rules
    assert "size budget" in outcome.reasons(RULE)


def test_retrieval_stores_the_users_tower_but_no_score_matrix(rewritten):
    def serve(m, ids):
        users = tf.tanh(tf.gather(m.users, ids) @ m.w)
        return tf.math.top_k(tf.matmul(users, m.items, transpose_b=True), 10).values

    variables = {"users": weights(2000, 64), "items": weights(20_000, 64), "w": weights(64, 64)}
    outcome = rewritten(variables, serve, {"ids": np.array([0, 1999])})
    assert sorted(outcome.stored.values()) == [[64, 20_000], [2000, 64]]
    assert "too little work" in outcome.reasons(RULE)


def test_the_saving_is_that_of_a_request_not_of_the_whole_table(rewritten):
    (table,) = rewritten(VARIABLES, lambda m, ids: rows(m, ids) @ m.w1, IDS).changes.cached
    assert table.flops_saved == 8 * 2 * 8 * 16  # One row of eight ids.


def test_work_that_fails_for_an_id_fails_only_for_that_id(rewritten):
    def serve(m, ids):
        return tf.pow(tf.constant(2), tf.gather(m.powers, ids))

    outcome = rewritten({"powers": np.array([1, -1, 3], "int32")}, serve, {"ids": np.array([0, 2])})
    outcome.assert_same_error({"ids": np.array([1])})
    assert "computing it fails" in outcome.reasons(RULE)
