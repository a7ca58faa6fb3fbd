"""--top-k: the recall that it reports, the faults that its check finds, and refreshes."""

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import InputError, MismatchError
from finalizer.cli.rewrite_printing import print_finalize_report
from finalizer.release.candidates import indexing
from finalizer.release.candidates.held_out import split_queries
from finalizer.rewrite.passes.index import probing, top_k
from finalizer.storage.saved_model import open_saved_model
from tests.rewrite.index.catalogues import COUNT, ITEMS, WIDTH, clustered, make_indexes_pay, recall
from tests.small_models import save_module, spec

QUERIES = clustered(300, seed=1)
NAMES = np.array([f"item {each}".encode() for each in range(COUNT)], object)
ASKED = {"top_k": "approximate", "within": {"min_overlap": 0.9}, "server": "embedded"}


def keras_rs(m, queries):
    """The ops of `keras_rs.layers.BruteForceRetrieval`."""
    scores, places = tf.math.top_k(queries @ tf.transpose(m.items), 10)
    places = tf.where(places < 0, places + COUNT, places)
    return {"scores": scores, "ids": tf.gather(m.numbers, places)}


def recommenders(m, queries, exclusions, k):
    """The ops of `query_with_exclusions` in TensorFlow Recommenders' `BruteForce`."""
    scores = tf.matmul(queries, m.items, transpose_b=True)
    scores, places = tf.math.top_k(scores, k + exclusions.shape[1])
    names = tf.gather(m.names, places)
    is_excluded = tf.reduce_any(tf.equal(names[:, :, None], exclusions[:, None]), -1)
    adjusted = scores - tf.cast(is_excluded, tf.float32) * 1e5
    kept = tf.math.top_k(adjusted, tf.minimum(k, tf.shape(scores)[1])).indices
    rows = tf.tile(tf.range(tf.shape(kept)[0])[:, None], [1, tf.shape(kept)[1]])
    pairs = tf.concat([tf.reshape(rows, (-1, 1)), tf.reshape(kept, (-1, 1))], 1)
    found = {"scores": scores, "ids": names}
    return {key: tf.reshape(tf.gather_nd(v, pairs), tf.shape(kept)) for key, v in found.items()}


@pytest.fixture(autouse=True)
def prices(monkeypatch):
    make_indexes_pay(monkeypatch)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    variables = {"items": ITEMS, "numbers": np.arange(COUNT, dtype="int32")}
    folder = tmp_path_factory.mktemp("top_k") / "source"
    return save_module(folder, variables, keras_rs, {"queries": spec(None, WIDTH)})


def ids_from(folder, requests):
    with open_saved_model(folder).load() as session:
        return np.concatenate([session.run("serving_default", each)["ids"] for each in requests])


def overlap_of(report):
    (ids,) = (each for each in report.precision.comparison.outputs if each.name == "ids")
    return ids.measures["overlap"].mean


def test_a_refresh_builds_the_index_anew_and_reports_held_out_recall(source, tmp_path, capsys):
    items, inputs = clustered(COUNT, seed=2), {"queries": QUERIES}
    report = finalizer.finalize(source, tmp_path / "new", inputs, values={"items": items}, **ASKED)
    assert (report.check.verdict, report.reduced_precision) == (
        "within thresholds",
        ["approximate top-k"],
    )
    held_out = split_queries(open_saved_model(source), inputs).held_out["serving_default"]
    exact = np.argsort(-np.concatenate([each["queries"] for each in held_out]) @ items.T)[:, :10]
    measured = recall(exact, ids_from(tmp_path / "new", held_out))
    assert 0.9 <= measured < 0.995 and overlap_of(report) == pytest.approx(measured)
    print_finalize_report(report, False)
    assert "on 150 held-out queries" in capsys.readouterr().out
    with pytest.raises(InputError, match="finalized already"):
        finalizer.finalize(tmp_path / "new", tmp_path / "stale", values={"items": ITEMS})


def test_exclusions_and_k_as_an_input_and_only_what_the_index_answers_counts(tmp_path):
    specs = {"exclusions": spec(None, 3, dtype=tf.string), "k": spec(dtype=tf.int32)}
    variables = {"items": ITEMS, "names": NAMES}
    source = save_module(
        tmp_path / "source", variables, recommenders, specs | {"queries": spec(None, WIDTH)}
    )
    favourites = NAMES[np.argsort(-QUERIES @ ITEMS.T)[:, :3]]
    inputs = [
        {"queries": QUERIES[part], "exclusions": favourites[part], "k": np.int32(k)}
        for part, k in ((slice(200), 10), (slice(200, None), 900))
    ]
    report = finalizer.finalize(source, tmp_path / "new", inputs, **ASKED)
    index = report.precision.index
    assert index.tuning_queries + index.held_out_queries == 200 and 0.9 <= overlap_of(report) < 1
    assert report.unpriced and not report.work_saved  # The work depends on k.
    two = {"queries": QUERIES[:2], "exclusions": favourites[:2], "k": np.int32(7)}
    found = ids_from(tmp_path / "new", [two])
    assert found.shape == (2, 7) and recall(favourites[:2], found) == 0


def test_no_query_both_tunes_and_judges(source):
    found = split_queries(open_saved_model(source), [{"queries": QUERIES}] * 2)
    tuning, held_out = (
        [each["queries"].tobytes() for each in half["serving_default"]] for half in found[:2]
    )
    assert len(tuning) == len(held_out) == 150 and len({*tuning, *held_out}) == 300
    assert [len(each["queries"]) for each in found.checked["serving_default"]] == [
        32,
        32,
        1,
        1,
        1,
        1,
    ]


def inexact_scores(patch):
    exact = probing.Probe.exact_scores
    patch.setattr(
        probing.Probe, "exact_scores", lambda p, ids: p.at.build.mul(exact(p, ids), 1.001)
    )


def repeated_items(patch):
    def always(probe, places):
        return probe.at.build.equal(places, places)

    patch.setattr(probing.Probe, "_is_first", always)


def damaged_general_side(patch):
    guard = top_k.guards.Guard

    def swapped(test, quick, general):
        return guard(test, quick, damage.build.op("ReverseV2", [general, [-1]]))

    def damage(at):
        damage.build = at.build
        return exact(at)

    exact = top_k._exact
    patch.setattr(top_k, "_exact", damage)
    patch.setattr(top_k.guards, "Guard", swapped)


@pytest.mark.parametrize("damage", [inexact_scores, repeated_items, damaged_general_side])
def test_the_check_fails_if_either_side_is_damaged(source, tmp_path, monkeypatch, damage):
    damage(monkeypatch)
    monkeypatch.setattr(indexing, "_EFFORTS", [6])
    lax = ASKED | {"within": {"min_overlap": 0.05}}
    report = finalizer.finalize(source, tmp_path / "new", {"queries": QUERIES}, **lax)
    assert "stays exact: the check failed with it" in " ".join(report.notes)
    assert (report.check.verdict, report.reduced_precision) == ("matches", [])


def test_a_miss_on_the_held_out_queries_writes_nothing(source, tmp_path, monkeypatch):
    monkeypatch.setattr(indexing.Indexer, "_suffices", lambda *_: True)
    monkeypatch.setattr(indexing.Indexer, "_audit", lambda *_: None)
    strict = ASKED | {"within": {"min_overlap": 0.99}}
    with pytest.raises(MismatchError, match="missed them on 150 others"):
        finalizer.finalize(source, tmp_path / "new", {"queries": QUERIES}, **strict)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": {"queries": np.tile(QUERIES[:50], (9, 1))}}, "the inputs hold 50"),
        ({"inputs": None}, "real requests"),
        ({"within": {"max_drift": 0.1}}, "--min-overlap 0.95"),
        ({"top_k": "scann"}, "approximate"),
        ({"exact": True}, "--exact forbids what --top-k"),
    ],
)
def test_bad_options(source, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        finalizer.finalize(
            source, tmp_path / "new", **{"inputs": {"queries": QUERIES}} | ASKED | changes
        )
