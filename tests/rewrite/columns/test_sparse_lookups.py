"""Embedding and indicator columns lose their sparse machinery, and no bit of their answers."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.options import RewriteOptions
from tests.rewrite.columns.features import (
    EARLY_PASSES,
    EXAMPLES,
    ID,
    SPARSE_MACHINERY,
    WORD,
    WORDS,
    column,
    examples,
    hashed,
    sparse,
)
from tests.rewrite.small_graphs import SmallGraph, weight

SOME_WORDS = column(b"a", b"", b"b", b"a", b"")
lookup = tf.nn.safe_embedding_lookup_sparse


def after_passes(build, **specs):
    return SmallGraph(build, **specs).after(*EARLY_PASSES)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_one_word_a_row_is_one_gather(combiner):
    graph = after_passes(lambda x: lookup(weight(7, 3), hashed(sparse(x)), None, combiner), x=WORD)
    assert sorted(graph.live_ops) == sorted(
        ["NotEqual", "StringToHashBucketFast", "SelectV2", "Squeeze", "GatherV2"]
    )
    for words in (SOME_WORDS, column(b""), SOME_WORDS[:0]):
        graph.assert_same(0, x=words)


def test_negative_ids_give_zeros_and_ids_past_the_table_fail():
    graph = after_passes(lambda x: lookup(weight(7, 3), sparse(x)), x=ID)
    assert not SPARSE_MACHINERY & set(graph.live_ops)
    graph.assert_same(0, x=column(0, -1, 6, -5))
    graph.assert_both_fail(x=column(0, 7))


def test_a_missing_value_gives_zeros_whatever_row_zero_holds():
    table = np.array([[np.nan], [1]], "float32")
    graph = after_passes(lambda x: lookup(tf.constant(table), sparse(x)), x=ID)
    graph.assert_same(0, x=column(-1, 1, 0))


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_examples_may_hold_no_value_or_many(combiner):
    def build(x):
        kinds = {"word": tf.io.VarLenFeature(tf.string), "id": tf.io.VarLenFeature(tf.int64)}
        parsed = tf.io.parse_example(x, kinds)
        ids = [hashed(parsed["word"]), parsed["id"]]
        return tf.concat([lookup(weight(7, 3), each, None, combiner) for each in ids], 1)

    graph = after_passes(build, x=EXAMPLES)
    assert not {"SparseReshape", "SparseFillEmptyRows", "Unique"} & set(graph.live_ops)
    many = {"word": [b"%d" % each for each in range(11)], "id": [3, -1, 3, 5]}
    rows = examples({}, {"word": [b""], "id": [-2]}, many, {"word": [b"a", b"a"]}, {})
    for fed in (rows, rows[:1], rows[:0]):
        graph.assert_same(0, x=fed)
    graph.assert_both_fail(x=examples({"id": [1, 7]}))


@pytest.mark.parametrize("shape", [[None, None], [None, 3], [None, None, None]])
def test_several_words_a_row_are_combined(shape):
    spec = tf.TensorSpec(shape, tf.string)
    graph = after_passes(lambda x: lookup(weight(7, 3), hashed(sparse(x))), x=spec)
    assert "SparseSegmentMeanWithNumSegments" in graph.live_ops
    words = np.array([[b"a", b"", b"c"], [b"", b"", b""]], object)
    graph.assert_same(0, x=words if len(shape) == 2 else np.stack([words, words[::-1]]))


def test_work_that_fails_on_a_missing_value_never_sees_one():
    def build(x):
        words = sparse(x)
        return lookup(weight(7, 3), words.with_values(tf.strings.to_number(words.values, tf.int64)))

    after_passes(build, x=WORD).assert_same(0, x=column(b"3", b"", b"6"))


def test_work_that_mixes_rows_stays_on_the_present_values():
    def build(x):
        ids = sparse(x)
        return lookup(weight(7, 3), ids.with_values(tf.cumsum(ids.values)))

    after_passes(build, x=ID).assert_same(0, x=column(2, -1, 3))


def test_a_linear_model_still_refuses_an_empty_batch():
    def term(ids, seed):
        ids = tf.sparse.reshape(ids, [tf.shape(ids)[0], -1])
        return lookup(weight(7, 1, seed=seed), ids, None, "sum")

    graph = after_passes(lambda x: tf.add_n([term(hashed(sparse(x)), i) for i in range(3)]), x=WORD)
    assert graph.live_ops.count("SparseReshape") == graph.live_ops.count("NotEqual") == 1
    graph.assert_same(x=SOME_WORDS)
    graph.assert_both_fail(x=SOME_WORDS[:0])


def test_an_assertion_on_the_sparse_ids_still_fires():
    def build(x):
        ids = sparse(x)
        with tf.control_dependencies([tf.debugging.assert_less(ids.values, tf.cast(5, tf.int64))]):
            ids = ids.with_values(tf.identity(ids.values))
        return lookup(weight(7, 3), ids)

    graph = after_passes(build, x=ID)
    assert graph.rules == ["sparse look-up"]
    graph.assert_same(0, x=column(4, -1))
    graph.assert_both_fail(x=column(5))


def test_sparse_ids_that_are_also_an_output_stay_sparse():
    def build(x):
        ids = hashed(sparse(x))
        return {"ids": ids.values, "y": lookup(weight(7, 3), ids)}

    after_passes(build, x=WORD).assert_same(0, x=SOME_WORDS)


def test_entries_in_any_order_are_left_alone():
    def build(places, ids):
        return lookup(weight(7, 3), tf.SparseTensor(places, ids, [3, 2]))

    specs = {"places": tf.TensorSpec([None, 2], tf.int64), "ids": tf.TensorSpec([None], tf.int64)}
    graph = after_passes(build, **specs)
    assert "any order" in graph.reasons
    graph.assert_same(0, places=[[2, 0], [0, 1]], ids=[1, 2])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda ids: {"sparse_weights": tf.cast(ids, tf.float32)}, "weights"),
        (lambda ids: {"max_norm": 0.5}, "clipped"),
        (lambda ids: {"default_id": 2}, ""),
    ],
)
def test_other_look_ups_are_left_alone(arguments, reason):
    graph = after_passes(lambda x: lookup(weight(7, 3), (ids := sparse(x)), **arguments(ids)), x=ID)
    assert not graph.rules
    assert reason in graph.reasons
    graph.assert_same(0, x=column(0, -1, 6))


def test_a_forbidden_look_up_is_left_alone():
    def build(x):
        return lookup(weight(7, 3), sparse(x), name="kept")

    options = RewriteOptions(forbid=["kept*"])
    assert not SmallGraph(build, options=options, x=ID).after(*EARLY_PASSES).rules


def multi_hot(ids):
    return tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(ids, -1), 7), -2)


def test_an_indicator_of_one_word_is_a_plain_one_hot():
    graph = after_passes(lambda x: multi_hot(hashed(sparse(x))) @ weight(7, 2), x=WORD)
    assert not (SPARSE_MACHINERY | {"Sum"}) & set(graph.live_ops)
    for words in (SOME_WORDS, SOME_WORDS[:0]):
        graph.assert_same(0, x=words)


def test_an_indicator_of_several_words_counts_them():
    graph = after_passes(lambda x: multi_hot(hashed(sparse(x))), x=WORDS)
    assert not SPARSE_MACHINERY & set(graph.live_ops)
    graph.assert_same(0, x=np.array([[b"a", b"", b"a"], [b"", b"", b""]], object))


@pytest.mark.parametrize(
    "change",
    [
        lambda ids: ids.with_values(ids.values[::-1]),
        lambda ids: tf.SparseTensor(ids.indices, ids.values, ids.dense_shape + 1),
    ],
)
def test_an_indicator_whose_values_move_stays_sparse(change):
    graph = after_passes(lambda x: multi_hot(change(sparse(x))), x=ID)
    assert "do not each follow" in graph.reasons
    graph.assert_same(0, x=column(2, -1, 3))


def parts(*sizes):
    return [weight(size, 2, seed=seed) for seed, size in enumerate(sizes)]


@pytest.mark.parametrize("strategy", ["div", "mod"])
def test_a_partitioned_table_is_one_table(strategy):
    graph = after_passes(
        lambda x: tf.compat.v1.nn.embedding_lookup(parts(3, 2, 2), x, strategy), x=ID
    )
    assert graph.rules == ["partitioned table"]
    graph.assert_same(0, x=column(*range(7)))
    for outside in (-1, 7):
        graph.assert_both_fail(x=column(outside))


def test_a_partitioned_embedding_column_is_one_gather():
    graph = after_passes(lambda x: lookup(parts(3, 2, 2), hashed(sparse(x))), x=WORD)
    assert len(graph.live_ops) == 5
    graph.assert_same(0, x=SOME_WORDS)


@pytest.mark.parametrize("strategy", ["div", "mod"])
def test_uneven_parts_are_left_alone(strategy):
    graph = after_passes(lambda x: tf.compat.v1.nn.embedding_lookup(parts(2, 5), x, strategy), x=ID)
    assert "not an even split" in graph.reasons
    graph.assert_same(0, x=column(0, 1))
