"""Which searches get an index, and which requests it answers."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.index import budgets, top_k
from finalizer.rewrite.passes.index.partitions import partitioned
from finalizer.rewrite.passes.lower import kernel_layout
from tests.rewrite.index.catalogues import (
    COUNT,
    ITEMS,
    WIDTH,
    best,
    clustered,
    indexing,
    make_indexes_pay,
    recall,
)
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import spec

BUILT, QUERIES = {}, clustered(200, seed=1)
NO_RECALL = 0.01  # An effort at which the index's answers differ from the exact ones.
HARD = np.random.default_rng(0).normal(size=(200, WIDTH))  # Near no topic.


@pytest.fixture(autouse=True)
def prices(monkeypatch):
    make_indexes_pay(monkeypatch)


def scores_of(q, items=ITEMS):
    return tf.matmul(q, items, transpose_b=True)


def indexed(build, effort=6, passes=(kernel_layout.PASS,), **specs):
    decisions = indexing("ids", effort=effort, built=BUILT)
    small = SmallGraph(build, decisions=decisions, **{"q": [None, WIDTH]} | specs)
    return small.after(*passes, top_k.PASS)


def recall_of(small, **fed):
    return recall(*(each["ids"] for each in small.answers(**fed)))


@pytest.mark.parametrize("passes", [[kernel_layout.PASS], [kernel_layout.BATCHED], []])
def test_it_finds_most_items_however_they_are_stored(passes, monkeypatch):
    monkeypatch.setattr(kernel_layout, "_WORTH_BATCHING_BYTES", 0)
    monkeypatch.setattr(budgets, "_MOST_SHARE", 100)
    low, high = (indexed(lambda q: best(scores_of(q)), each, passes) for each in (NO_RECALL, 12))
    assert recall_of(low, q=HARD) < 0.9 and recall_of(high, q=QUERIES) > 0.97
    assert list(low.workspace.reduced_precision) == ["approximate top-k"]


def test_large_batches_large_k_and_nan_get_the_exact_search():
    small = indexed(lambda q, k: best(scores_of(q), k), NO_RECALL, k=spec(dtype=tf.int32))
    assert recall_of(small, q=HARD[:6], k=10) < 1
    small.assert_same(q=np.tile(HARD, (50, 1)), k=10)
    small.assert_same(q=HARD[:6], k=700)
    small.assert_same(q=HARD[:6], k=0)
    small.assert_same(q=[*HARD[:5], np.full(WIDTH, np.nan)], k=10)
    small.assert_both_fail(q=HARD[:1], k=COUNT + 1)


def test_a_mask_that_hides_many_items_or_promotes_any_gets_the_exact_search():
    small = indexed(lambda q, mask: best(scores_of(q) + mask), NO_RECALL, mask=[None, COUNT])
    mask, favourites = np.zeros((6, COUNT)), (HARD[:6] @ ITEMS.T).argsort()[:, -20:]
    np.put_along_axis(mask, favourites, -1e9, 1)
    exact, found = (each["ids"] for each in small.answers(q=HARD[:6], mask=mask))
    assert recall(exact, found) < 1 and recall(found, favourites) == 0
    for change in (np.arange(COUNT) == 7, -1e9 * (np.arange(COUNT) > 30)):
        small.assert_same(q=HARD[:6], mask=mask + 100 * change)
    small.assert_same(q=HARD[:1], mask=mask)


def test_a_negative_temperature_gets_the_exact_search():
    small = indexed(lambda q, t: best(scores_of(q) / t), NO_RECALL, t=[])
    assert recall_of(small, q=HARD[:6], t=0.5) < 1
    small.assert_same(q=HARD[:6], t=-0.5)


def test_equal_items_come_in_the_order_of_their_ids():
    twice = np.concatenate([ITEMS[: COUNT // 2]] * 2)
    ids = indexed(lambda q: best(scores_of(q, twice))).answers(q=ITEMS[:2] * 9)[1]["ids"]
    assert (ids[:, 0] + COUNT // 2 == ids[:, 1]).all()


def test_what_reads_the_shape_of_the_scores_does_not_compute_them():
    small = indexed(lambda q: best(s := scores_of(q)) | {"shape": tf.shape(s)})
    products = [node for node in small.usual_nodes if node.op == "MatMul"]
    assert [node.label.rpartition("/")[2] for node in products] == ["partition_scores"]
    assert small.answers(q=QUERIES[:2])[1]["shape"].tolist() == [2, COUNT]


def above_a_half(q):
    found = best(scores_of(q))
    return {"ids": tf.where(found["scores"] > 0.5, found["ids"], -1)}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda q: best(s := scores_of(q)) | {"all": s}, "needs the scores of all items"),
        (lambda q: best((s := scores_of(q)) - tf.reduce_mean(s)), "needs the scores of all items"),
        (lambda q: best(tf.nn.softmax(scores_of(q))), "pass through Softmax"),
        (lambda q: best(tf.abs(scores_of(q))), "pass through Abs"),
        (lambda q: best(1 / scores_of(q)), "pass through RealDiv"),
        (lambda q: best(tf.reshape(scores_of(q), [-1])), "pass through Reshape"),
        (lambda q: best(scores_of(q)[:, ::-1]), "pass through StridedSlice"),
        (lambda q: best(scores_of(q) + scores_of(q * q)), "no index can know"),
        (lambda q: best(scores_of(q) + weight(2, COUNT)), "no index can know"),
        (lambda q: best(-(scores_of(q) + tf.tile(q[:, :30], [1, 100]))), "after a mask"),
        (lambda q: best(scores_of(tf.cast(q, "float64"), ITEMS.astype(float))), "not float32"),
        (lambda q: best(scores_of(q, np.where(ITEMS > 0.9, np.nan, ITEMS))), "an item is NaN"),
        (lambda q: best(scores_of(q, ITEMS[:100])), "no faster"),
        (lambda q: best(scores_of(q), 1000), "no faster"),
        (lambda q: {"ids": q, "other": best(scores_of(q))["ids"]}, "no such output"),
        (above_a_half, "reaches Greater"),
        (lambda q: best(scores_of(q, tf.tile(q, [COUNT, 1]))), ""),
        (lambda q: best(tf.transpose(scores_of(q)), 1), ""),
    ],
)
def test_it_declines(build, reason):
    small = indexed(build, passes=())
    assert not small.rules and not small.workspace.reduced_precision
    assert reason in small.reasons


def test_at_the_usual_prices_it_pays_for_few_queries_in_a_large_catalogue(monkeypatch):
    monkeypatch.undo()
    assert 1 < budgets.budget(250_000, 384, 10, 4).queries < 100
    assert not budgets.budget(COUNT, WIDTH, 10, 4).queries
    assert not budgets.budget(250_000, 384, 10, 200).queries


@pytest.mark.parametrize("items", [ITEMS, ITEMS[:, :1], np.zeros((500, 8), "float32"), ITEMS[:1]])
def test_every_item_is_in_one_partition(items):
    found, again = (partitioned(items, np.zeros(len(items), "float32")) for _ in range(2))
    assert sorted(found.order) == list(range(len(items))) and found.sizes.sum() == len(items)
    assert found.sizes.all() and np.isfinite(found.centroids).all()
    assert found.links.min() >= 0 and found.links.max() < len(items)
    np.testing.assert_array_equal(found.links, again.links)
