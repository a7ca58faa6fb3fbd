"""Row-wise work runs once for each distinct row of the inputs that it needs."""

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.skip import region, repeated_rows
from finalizer.rewrite.passes.skip.repeated_rows import RULE
from tests.rewrite.skip.encoders import SPECS, Skipping, dense, encoded, mean_pooled, request
from tests.rewrite.skip.test_padding import checked
from tests.rewrite.small_graphs import weight
from tests.small_models import save_module, spec, weights

pytestmark = pytest.mark.usefixtures("at_any_size")
PAIR = {"user": spec(None, 8), "item": spec(None, 8)}


def tower(x, seed=0):
    return dense(tf.nn.relu(dense(tf.nn.relu(dense(x, seed, 512)), seed + 1, 512)), seed + 2, 8)


def ranker(user, item, between=lambda x: x):
    return dense(tf.tanh(tf.concat([tower(between(dense(user, 7))), item], 1)), 9, 1)


def pairs(*users):
    return {"user": weights(9, 8)[list(users)], "item": weights(len(users), 8, seed=1)}


def towers_in(small):
    details = (each.detail for each in small.workspace.applied if each.rule == RULE)
    return [each.partition(" row of ")[2] for each in details]


def distinct(small, **fed):
    small.assert_same(**fed)
    (share,) = small.needed_shares(RULE, **fed)
    return pytest.approx(share)


@pytest.mark.parametrize(
    "users", [[0] * 8, [0, 0, 0, 1, 1, 2, 2, 2], [3, 1, 3, 1, 0, 1], [0, 1], [4]]
)
def test_each_distinct_row_is_computed_once_in_any_order(users):
    small = Skipping(ranker, **PAIR)
    assert distinct(small, **pairs(*users)) == len(set(users)) / len(users)
    assert towers_in(small) == ["user"]


def test_an_empty_batch_and_inputs_that_do_not_fit_fare_as_in_the_source():
    small = Skipping(ranker, **PAIR)
    small.assert_same(**pairs())
    small.assert_both_fail(user=pairs(0, 0, 0)["user"], item=weights(2, 8))


def test_rows_are_the_same_only_if_all_their_bits_are():
    small, fed = Skipping(ranker, **PAIR), pairs(0, 0, 0, 0)
    fed["user"][:, 0] = [0.0, -0.0, 0.0, 0.0]
    assert distinct(small, **fed) == 2 / 4
    fed["user"][:, 0] = np.nan
    assert distinct(small, **fed) == 1


def test_rows_with_one_hash_are_still_compared(monkeypatch):
    def colliding(at, tower):
        numbers = row_numbers(at, tower)
        for node in list(at.graph.nodes.values()):
            if node.op == "Unique":
                at.graph.connect(node, [at.build.op("ZerosLike", node.inputs)])
        return numbers

    row_numbers = repeated_rows._row_numbers
    monkeypatch.setattr(repeated_rows, "_row_numbers", colliding)
    assert distinct(Skipping(ranker, **PAIR), **pairs(0, 0, 0, 1)) == 1


def test_a_tower_of_ids_and_text_with_several_results():
    def model(ids, city, item):
        cities = tf.gather(weight(7, 8), tf.strings.to_hash_bucket_fast(city, 7))
        user = tower(tf.reshape(tf.gather(weight(9, 4), ids), [-1, 8]) * cities)
        return {"score": dense(user * item, 1, 1), "user": tf.tanh(user)}

    specs = {"ids": spec(None, 2, dtype=tf.int64), "city": spec(None, dtype=tf.string)}
    small = Skipping(model, **specs, item=PAIR["item"])
    fed = {"ids": np.array([[1, 2]] * 4), "item": weights(4, 8)}
    assert distinct(small, **fed, city=np.array([b"a", b"a", b"b", b"a"], object)) == 2 / 4
    small.assert_both_fail(ids=[[1, 9]] * 4, city=[b"a"] * 4, item=fed["item"])


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x - tf.reduce_mean(x, 0),
        lambda x: x * tf.cast(tf.range(tf.shape(x)[0]), tf.float32)[:, None],
        lambda x: x / tf.cast(tf.shape(x)[0], tf.float32),
        lambda x: tf.cumsum(x),
        lambda x: tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x,
    ],
)
def test_work_that_depends_on_other_rows_or_on_a_rows_place_sees_every_row(between):
    small = Skipping(lambda user, item: ranker(user, item, between), **PAIR)
    small.assert_same(**pairs(0, 0, 0, 1, 0, 0))


def test_random_work_differs_between_equal_rows():
    def noisy(x):
        return x + tf.random.normal(tf.shape(x))

    small, fed = Skipping(lambda user, item: ranker(user, item, noisy), **PAIR), pairs(0, 0, 0, 0)
    _, answer = small.answers(user=fed["user"], item=np.zeros_like(fed["item"]))
    assert len(np.unique(answer["y"])) == 4


def rules_for(model, *requests):
    rows = tuple({f"{key}:0": tuple(each) for key, each in r.items()} for r in requests)
    return towers_in(Skipping(model, options=RewriteOptions(request_rows=rows), **PAIR))


def test_the_users_requests_show_which_inputs_repeat():
    def towers(user, item):
        return tf.reduce_sum(tower(user) * tower(item, 3), 1)

    def joint(user, item):
        return tower(tf.tanh(user * item))

    assert sorted(rules_for(towers)) == ["item", "user"]
    assert rules_for(towers, {"user": [0, 0, 0], "item": [0, 1, 2]}) == ["user"]
    assert rules_for(towers, {"user": [0, 1, 2], "item": [0, 1, 2]}) == []
    assert rules_for(joint) == []
    assert rules_for(joint, {"user": [0, 0, 0], "item": [0, 0, 0]}) == ["item, user"]


def test_a_cheap_tower_gets_no_guard():
    assert rules_for(lambda user, item: tower(tf.tanh(dense(user, 0, 8) * item))) == []


def test_a_history_skips_its_padding_on_either_side_and_the_report_says_both(tmp_path):
    def serve(_, x, mask, item):
        return {"y": dense(tf.tanh(dense(mean_pooled(encoded(x, mask), mask), 0, 8) * item), 1, 1)}

    source = save_module(tmp_path / "m", {}, serve, SPECS | {"item": PAIR["item"]})
    users = request("11......", "1111....")
    fed = {key: value[[0, 0, 0, 0, 1, 1, 1, 1]] for key, value in users.items()}
    fed["item"] = weights(8, 8)
    report = finalizer.finalize(source, tmp_path / "out", fed, server="embedded")
    assert not report.notes
    assert {each.rule: each.share for each in report.skipped} == {RULE: 0.75, "skip padding": 0.625}
    assert [each.rule for each in report.rewrites].count("skip padding") == 2


def export(folder):
    return save_module(folder / "m", {}, lambda _, **fed: {"y": ranker(**fed)}, PAIR)


def test_the_check_fails_a_damaged_quick_side(tmp_path, monkeypatch):
    def sorted_numbers(self, tensor):
        self._numbers = self._build.op("ReverseV2", [self._numbers, [0]])
        return exit(self, tensor)

    exit = repeated_rows._OnDistinctRows.exit
    monkeypatch.setattr(repeated_rows._OnDistinctRows, "exit", sorted_numbers)
    with pytest.raises(finalizer.MismatchError):
        checked(export(tmp_path))


def test_the_check_fails_a_damaged_general_side(tmp_path, monkeypatch):
    def without_relu(graph, node, copies):
        copy = copied(graph, node, copies)
        if copy.op == "Relu":
            graph.replace(copy, "Elu", copy.inputs, T=tf.float32)
        return copy

    copied = region._copied
    monkeypatch.setattr(region, "_copied", without_relu)
    with pytest.raises(finalizer.MismatchError):
        checked(export(tmp_path))
