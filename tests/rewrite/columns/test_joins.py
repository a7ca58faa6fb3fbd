"""Many features become one op, and each keeps its own table, buckets and errors."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.columns import joined_features, joined_lookups, shared_ids
from finalizer.rewrite.passes.hoist import functions
from tests.rewrite.columns.features import (
    EARLY_PASSES,
    ID,
    WORD,
    column,
    hashed,
    sparse,
)
from tests.rewrite.small_graphs import SmallGraph, weight

EXACT = (*EARLY_PASSES, joined_lookups.CONCATENATED, joined_features.IDS)
ALL = (*EXACT[:-1], joined_lookups.SUMMED, joined_features.IDS, joined_features.NUMBERS)
COUNTS = dict(zip("abcdefghijkl", [5, 7, 5, 12, 9, 3] * 2, strict=True))
WORDS = {name: column(b"x", b"", name.encode(), b"y" * count) for name, count in COUNTS.items()}
IDS = {name: column(0, count - 1, 2) for name, count in COUNTS.items()}
NUMBERS = {name: column(count / 7, -1.0, np.inf, np.nan) for name, count in COUNTS.items()}


def rewritten(build, spec, passes=ALL):
    return SmallGraph(lambda **fed: build(fed), **dict.fromkeys(COUNTS, spec)).after(*passes)


def rows(fed, width=3):
    return [
        tf.gather(weight(COUNTS[name], width, seed=seed), ids)
        for seed, (name, ids) in enumerate(fed.items())
    ]


def flat(tensors):
    return [tf.reshape(each, [tf.shape(each)[0], each.shape[-1]]) for each in tensors]


def embedding_columns(fed, width):
    return [
        tf.nn.safe_embedding_lookup_sparse(
            weight(count, width, seed=seed), hashed(sparse(fed[name]), count)
        )
        for seed, (name, count) in enumerate(COUNTS.items())
    ]


def test_the_wide_and_the_deep_side_share_one_hash():
    def build(fed):
        deep = tf.concat(embedding_columns(fed, 3), 1)
        return {"deep": deep, "wide": tf.add_n(embedding_columns(fed, 1)[::-1])}

    graph = rewritten(build, WORD)
    assert graph.live_ops.count("StringToHashBucketFast") == graph.live_ops.count("NotEqual") == 1
    assert graph.live_ops.count("GatherV2") == 2
    graph.assert_same(**WORDS)
    graph.assert_same(**{name: words[:0] for name, words in WORDS.items()})
    graph.assert_both_fail(**WORDS | {"c": WORDS["c"][:1]})


@pytest.mark.parametrize(
    "join",
    [
        lambda each: tf.reduce_sum(tf.concat(each, 1), 2),
        lambda each: tf.squeeze(tf.concat(each, -1), 1) @ weight(36, 2),
        lambda each: tf.concat(flat(each), 1),
        lambda each: tf.stack(flat(each), 1),
        lambda each: tf.concat([each[0] * 2, *each[1:]], 2),
    ],
)
def test_an_id_outside_its_own_table_finds_no_neighbours_row(join):
    graph = rewritten(lambda fed: join(rows(fed)), ID, EXACT)
    assert graph.rules[0] == "joined look-ups"
    graph.assert_same(0, **IDS)
    for outside in (-1, COUNTS["c"]):
        graph.assert_both_fail(**IDS | {"c": column(0, outside, 0)})


def test_columns_stay_apart_where_vectors_would_get_an_answer_of_their_own():
    graph = rewritten(lambda fed: tf.concat(rows(fed), 1), ID, EXACT)
    assert not graph.rules


def test_features_that_share_a_table_keep_one_copy_of_it():
    def build(fed):
        table = weight(12, 3)
        return tf.concat([tf.gather(table, ids[:, 0]) for ids in fed.values()], 1)

    graph = rewritten(build, ID, EXACT)
    assert graph.live_ops.count("GatherV2") == 1
    graph.assert_same(0, **IDS)
    graph.assert_both_fail(**IDS | {"a": column(0, 12, 0)})


@pytest.mark.parametrize(
    "build",
    [
        lambda fed: tf.concat(rows(fed), 0),
        lambda fed: tf.stack(flat(rows(fed)), -1),
        lambda fed: tf.concat(rows(fed)[:3], 1),
        lambda fed: tf.concat([rows(fed, 2 + index % 2)[index] for index in range(12)], -1),
        lambda fed: {"y": tf.concat(each := rows(fed), 1), "also": tf.tanh(sum(each[::3]))},
        lambda fed: tf.concat(rows({k: tf.tile(v, [1, 2]) for k, v in fed.items()}), -1),
    ],
    ids=["rows", "last axis", "few", "widths", "also an output", "two ids a row"],
)
def test_other_concatenations_are_left_alone(build):
    graph = rewritten(build, ID)
    assert not graph.rules
    graph.assert_same(0, **IDS)


def test_a_sum_that_may_broadcast_is_left_alone():
    graph = rewritten(lambda fed: sum(flat(rows(fed))), ID)
    assert "may have one row" in graph.reasons
    graph.assert_same(0, **IDS | {"c": column(1)})


def test_a_stack_in_a_branch_does_not_show_equal_batches():
    def build(fed):
        wide = sum(tf.gather(weight(n, 1, seed=n), fed[name]) for name, n in COUNTS.items())
        deep = tf.cond(fed["a"][0] > 0, lambda: tf.size(tf.stack([*fed.values()], 1)), lambda: 1)
        return wide * tf.cast(deep, tf.float32)

    graph = rewritten(build, tf.TensorSpec([None], tf.int64), (functions.PASS, *ALL))
    assert graph.workspace.regions.opened and "may have one row" in graph.reasons


@pytest.mark.parametrize("is_one_output", [True, False])
def test_a_concatenation_shows_equal_batches_only_if_it_always_runs(is_one_output):
    def build(fed):
        wide, deep = sum(flat(rows(fed, 1))), tf.concat(flat(rows(fed)), -1)
        return wide * deep if is_one_output else {"wide": wide, "deep": deep}

    graph = rewritten(build, ID)
    assert ("summed look-ups" in graph.rules) == is_one_output
    graph.assert_same(**IDS)


def test_hashes_with_no_common_multiple_stay_apart():
    def build(fed):
        pairs = enumerate(fed.values())
        return tf.concat([tf.strings.to_hash_bucket_fast(x, 2**31 + i) for i, x in pairs], 1)

    graph = rewritten(build, WORD)
    assert not graph.rules
    graph.assert_same(**WORDS)


@pytest.mark.parametrize("step", [0, 1])
def test_buckets_join_if_their_boundaries_are_equal(step):
    def build(fed):
        pairs = enumerate(fed.values())
        buckets = [tf.raw_ops.Bucketize(input=x, boundaries=[0, 1 + i * step]) for i, x in pairs]
        return tf.concat(buckets, 1)

    graph = rewritten(build, [None, 1], EXACT)
    assert graph.live_ops.count("Bucketize") == (len(COUNTS) if step else 1)
    graph.assert_same(**NUMBERS)


def normalised(fed):
    return [(x - weight(1, 1, seed=i)) / (i + 2.0) for i, x in enumerate(fed.values())]


def test_numbers_are_normalised_together_unless_rounding_must_stay():
    def build(fed):
        return tf.concat(normalised(fed), 1) * weight(12)

    graph = rewritten(build, [None, 1])
    assert graph.live_ops == ["ConcatV2", "Sub", "RealDiv", "Mul"]
    graph.assert_same(**NUMBERS)
    assert not rewritten(build, [None, 1], EXACT).rules
    assert "Floor" in rewritten(lambda fed: tf.floor(build(fed)), [None, 1]).reasons


@pytest.mark.parametrize(
    "step",
    [
        lambda x, fed: x - tf.reduce_mean(x),
        lambda x, fed: x * fed["a"],
        lambda x, fed: x + tf.random.uniform([], 0, 1e-9),
    ],
    ids=["mixes rows", "broadcasts", "random"],
)
def test_steps_with_another_live_operand_stay_apart(step):
    graph = rewritten(
        lambda fed: tf.concat([step(fed[k], fed) for k in "bcdefghijkl"], 1), [None, 1]
    )
    assert not graph.rules
    graph.assert_same(**dict.fromkeys("bcdefghijkl", column(1.0, 2.0)), a=column(3.0))


@pytest.mark.parametrize(
    ("make_ids", "is_dropped"),
    [
        (lambda x: tf.strings.to_hash_bucket_fast(tf.as_string(x), 7), True),
        (lambda x: x % 7, True),
        (lambda x: tf.where((x < 0) | (x >= 7), tf.cast(3, tf.int64), x), True),
        (lambda x: x, False),
        (lambda x: x % 7 - 1, False),
        (lambda x: tf.cast(tf.cast(x % 300, tf.int8), tf.int64), False),
    ],
)
def test_ids_that_cannot_be_negative_need_no_wrapping(make_ids, is_dropped):
    def build(x):
        ids = make_ids(x)
        return tf.where(ids < 0, ids + 7, ids, name="wrapped")

    graph = SmallGraph(build, x=ID).after(shared_ids.PASS)
    assert ("AddV2" not in graph.live_ops) == is_dropped
    graph.assert_same(x=column(-8, -1, 0, 7, 200))
