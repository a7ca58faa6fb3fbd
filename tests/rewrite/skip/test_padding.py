"""Padded positions are skipped where they provably affect nothing, and only there."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.check.options import CheckOptions
from finalizer.check.run import Checker
from finalizer.cli.rewrite_printing import print_finalize_report
from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.base import Editor
from finalizer.rewrite.passes.skip import packing, region
from finalizer.rewrite.passes.skip.padding import RULE
from finalizer.rewrite.pipeline import Rewriter
from finalizer.storage.saved_model import open_saved_model
from tests.rewrite.skip.encoders import (
    SPECS,
    WIDTH,
    Skipping,
    additive,
    dense,
    encoded,
    mean_pooled,
    request,
)
from tests.rewrite.small_graphs import weight
from tests.small_models import save_module, spec, weights

pytestmark = pytest.mark.usefixtures("at_any_size")
RIGHT = request("11......", "1111....", "1.......", "11111111")
REQUESTS = [
    RIGHT,
    request("......11", "....1111", ".......1"),
    request("1.1...1.", ".1....1.", "1......."),
    request("11......", "........", "111....."),
    request("........", "........"),
    request("1111", "1111"),
    request("1"),
]


def skips(small, **fed):
    """The share of the positions that is skipped, once the answer is found to be the source's."""
    small.assert_same(**fed)
    (needed,) = small.needed_shares(RULE, **fed)
    return pytest.approx(1 - needed)


def selected(scores, mask, penalty=1e9):
    return tf.where(tf.cast(mask, tf.bool)[:, None, None], scores, -penalty)


def of_queries_too(scores, mask, penalty=1e9):
    both = tf.cast(mask[:, None] * mask[:, :, None], tf.bool)[:, None]
    return tf.where(tf.fill(tf.shape(scores), True) & both, scores, -penalty)


def causal(scores, mask):
    places = tf.range(tf.shape(mask)[1])
    return additive(tf.where(places[:, None] >= places, scores, -1e4), mask)


def pooled(x, mask, **options):
    return mean_pooled(encoded(x, mask, **options), mask)


@pytest.mark.parametrize(
    "hide",
    [
        additive,
        selected,
        of_queries_too,
        causal,
        functools.partial(selected, penalty=np.inf),
        functools.partial(additive, penalty=np.finfo(np.float32).max),
    ],
)
def test_each_spelling_of_a_mask_skips_exactly_the_padding(hide):
    small = Skipping(functools.partial(pooled, hide=hide), **SPECS)
    assert skips(small, **RIGHT) == 17 / 32
    for each in REQUESTS:
        small.assert_same(**each)


@pytest.mark.parametrize(
    ("head", "skipped"),
    [
        (lambda x, mask: x[:, 0], 17),
        (lambda x, mask: x[:, -1], 14),
        (lambda x, mask: tf.gather(x, tf.reduce_sum(mask, 1) // 2, batch_dims=1), 17),
        (lambda x, mask: x * tf.cast(mask, tf.float32)[..., None], 17),
        (lambda x, mask: tf.reduce_mean(tf.where(mask[..., None] > 0, x, 0), 1), 17),
        (lambda x, mask: tf.reduce_max(tf.where(mask[..., None] > 0, x, -1e9), 1), 17),
        (lambda x, mask: {"first": x[:, 0], "mean": mean_pooled(x, mask)}, 17),
    ],
)
def test_each_head_gets_the_positions_that_it_reads(head, skipped):
    small = Skipping(lambda x, mask: head(encoded(x, mask), mask), **SPECS)
    assert skips(small, **RIGHT) == skipped / 32
    for each in REQUESTS:
        small.assert_same(**each)


def test_a_row_with_no_real_position_is_computed_whole():
    small = Skipping(lambda x, mask: encoded(x, mask)[:, 0], **SPECS)
    assert skips(small, **request("11......", "........")) == 6 / 16


def test_a_mask_may_hold_other_numbers_than_0_and_1():
    small, fed = Skipping(pooled, **SPECS), request("11......", "111.....")
    fed["mask"][0, 1], fed["mask"][1, 5] = 2, -1
    assert skips(small, **fed) == 10 / 16


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e16])
def test_a_padded_value_that_is_not_finite_or_near_overflow_keeps_its_effect(value):
    small, fed = Skipping(pooled, **SPECS), request("11......", "111.....")
    fed["x"][0, 6, 0] = value
    assert skips(small, **fed) == 0


def test_a_padded_query_with_only_infinite_penalties_keeps_its_nan():
    hide = functools.partial(of_queries_too, penalty=np.inf)
    small = Skipping(functools.partial(pooled, hide=hide), **SPECS)
    assert np.isnan(small.answers(**RIGHT)[0]["y"]).any()
    assert skips(small, **RIGHT) == 0


def test_scores_that_may_outweigh_the_penalty_keep_their_effect():
    def unnormalised(x, mask):
        scores = tf.matmul(dense(x, 0), dense(x, 1), transpose_b=True)[:, None]
        return mean_pooled(tf.nn.softmax(additive(scores, mask))[:, 0] @ dense(x, 2), mask)

    small, fed = Skipping(unnormalised, **SPECS), request("11......", "111.....")
    fed["x"] /= 4
    assert skips(small, **fed) == 11 / 16
    fed["x"][:, 5:] *= 1e5
    assert skips(small, **fed) == 0


def test_inputs_that_broadcast_or_do_not_fit_fare_as_in_the_source():
    small = Skipping(pooled, **SPECS)
    assert skips(small, x=RIGHT["x"], mask=RIGHT["mask"][:1]) == 0
    assert skips(small, x=RIGHT["x"], mask=RIGHT["mask"][:, :1]) == 0
    small.assert_both_fail(x=RIGHT["x"], mask=RIGHT["mask"][:3])
    small.assert_both_fail(x=RIGHT["x"], mask=RIGHT["mask"][:, :5])


def test_a_bad_id_or_a_nan_row_at_a_padded_position_keeps_its_effect():
    def model(table):
        specs = {"ids": SPECS["mask"], "mask": SPECS["mask"]}
        return Skipping(lambda ids, mask: pooled(tf.gather(table, ids), mask), **specs)

    table, ids = weights(9, WIDTH), RIGHT["mask"] * 3
    small = model(table)
    assert skips(small, ids=ids, mask=RIGHT["mask"]) == 17 / 32
    small.assert_both_fail(ids=np.where(ids, ids, 9), mask=RIGHT["mask"])
    table[0] = np.nan
    assert skips(model(table), ids=ids, mask=RIGHT["mask"]) == 0


def test_a_position_keeps_its_own_embedding_and_the_true_length():
    def model(x, mask):
        length = tf.shape(x)[1]
        places = tf.gather(weight(8, WIDTH), tf.range(length))
        return pooled(x, mask, between=lambda x: x * places / tf.cast(tf.shape(x)[1], tf.float32))

    small = Skipping(model, **SPECS)
    assert skips(small, **REQUESTS[2]) == 18 / 24


def test_a_length_and_a_batch_that_the_graph_holds_as_constants():
    def model(x, mask):
        x = tf.reshape(x + weight(1, 8, WIDTH), [1, 8, WIDTH])
        return pooled(x, tf.reshape(mask, [1, 8]))

    small = Skipping(model, x=spec(1, 8, WIDTH), mask=spec(1, 8, dtype=tf.int32))
    assert skips(small, **request("1.11....")) == 5 / 8
    small.assert_both_fail(**RIGHT)


def test_a_first_token_head_that_was_exported_for_one_row(monkeypatch):
    monkeypatch.setattr(Editor, "is_preferred", lambda *_, **__: True)
    specs = {"x": spec(1, 8, WIDTH), "mask": spec(1, 8, dtype=tf.int32)}
    small = Skipping(lambda x, mask: encoded(x, mask)[:, 0], **specs)
    assert "only what is read" in {each.rule for each in small.workspace.applied}
    assert skips(small, **request("1.11....")) == 5 / 8
    small.assert_both_fail(**RIGHT)


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x - tf.reduce_mean(x, [0, 1]),
        lambda x: tf.cumsum(x, 1),
        lambda x: tf.reverse(x, [1]),
        lambda x: tf.nn.conv1d(x, weight(3, WIDTH, WIDTH) / 10, 1, "SAME"),
    ],
)
def test_work_that_mixes_padded_positions_in_stays_whole(between):
    small = Skipping(functools.partial(pooled, between=between), **SPECS)
    graph = small.workspace.graph
    softmaxes = [node for node in graph.order() if node.op == "Softmax"]
    assert RULE not in softmaxes[0].tags
    for each in REQUESTS:
        small.assert_same(**each)


def test_random_work_is_drawn_once_and_for_every_position():
    def noisy(x):
        return x + tf.random.normal(tf.shape(x))

    graph = Skipping(functools.partial(pooled, between=noisy), **SPECS).workspace.graph
    (draw,) = (node for node in graph.order() if node.op == "RandomStandardNormal")
    assert RULE not in draw.tags


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (encoded, "padded positions reach an output"),
        (lambda x, mask: tf.reduce_mean(encoded(x, mask), 1), "padded positions reach Mean"),
        (
            functools.partial(pooled, hide=functools.partial(selected, penalty=8)),
            "no mask fully hides padded positions from Softmax",
        ),
    ],
)
def test_it_declines_and_says_why(model, reason):
    small = Skipping(model, **SPECS)
    assert RULE not in small.rules and reason in small.reasons


def export(folder, serve=pooled):
    return save_module(folder / "m", {}, lambda _, **fed: {"y": serve(**fed)}, SPECS)


def test_it_declines_a_penalty_that_the_weights_can_outweigh(tmp_path):
    def loud(scores, mask):
        return additive(scores * 100, mask)

    source = export(tmp_path, functools.partial(pooled, hide=loud))
    report = finalizer.finalize(source, tmp_path / "out", verify=False)
    reasons = [each.reason for each in report.declined if each.rule == RULE]
    assert "a mask of 10000 does not fully mask scores, which may reach" in reasons[0]
    assert RULE not in [each.rule for each in report.rewrites]


def test_the_report_gives_the_share_of_padding_and_the_gain(tmp_path, capsys):
    source, timed = export(tmp_path), {"measure_latency": True}
    report = finalizer.finalize(source, tmp_path / "out", RIGHT, server="embedded", **timed)
    assert not report.notes and report.check.guards >= 2
    for each in (report, finalizer.inspect(source, inputs=RIGHT)):
        (skipped,) = each.skipped
        assert (skipped.rule, skipped.share) == (RULE, pytest.approx(17 / 32, abs=1e-4))
        assert skipped.speedup.low <= skipped.speedup.value <= skipped.speedup.high
    print_finalize_report(report)
    assert "In your requests, 53% of the positions are padding. Skipping" in capsys.readouterr().out


def checked(source):
    folder = str(source.with_name("rewritten"))
    made = Rewriter(open_saved_model(source), RewriteOptions()).run(Decisions(), folder)
    return Checker(source, CheckOptions(server="embedded")).check(folder, None, made.guards)


def test_the_check_fails_a_damaged_quick_side(tmp_path, monkeypatch):
    def from_the_first_row(self, at, needed):
        number(self, at, needed)
        self._source_places = self._token_positions

    number = packing.Packing._number
    monkeypatch.setattr(packing.Packing, "_number", from_the_first_row)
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


@pytest.mark.parametrize("given", ["mask_zero", "attention_mask"])
def test_keras_attention_and_pooling(tmp_path, given):
    layers = keras.layers
    embedding = layers.Embedding(50, 64, mask_zero=given == "mask_zero")
    attend, norm = layers.MultiHeadAttention(2, 32), layers.LayerNormalization()
    wide, narrow = layers.Dense(256, "gelu"), layers.Dense(64)

    def serve(_, ids):
        x, mask = embedding(ids), ids != 0
        options = {} if given == "mask_zero" else {"attention_mask": mask[:, None]}
        x = norm(x + attend(x, x, **options))
        return {"y": layers.GlobalAveragePooling1D()(x + narrow(wide(x)), mask=mask)}

    ids = RIGHT["mask"] * np.arange(1, 9, dtype=np.int32)
    serve(None, tf.constant(ids))
    own = [each for layer in (embedding, attend, norm, wide, narrow) for each in layer.weights]
    held = {"weights": [each if isinstance(each, tf.Variable) else each.value for each in own]}
    source = save_module(tmp_path / "m", held, serve, {"ids": SPECS["mask"]})
    report = finalizer.finalize(source, tmp_path / "out", {"ids": ids}, server="embedded")
    assert [each.share for each in report.skipped] == [pytest.approx(17 / 32, abs=1e-4)]
    assert [each.name.rpartition("/")[2] for each in report.rewrites if each.rule == RULE] == [
        "Softmax"
    ]
