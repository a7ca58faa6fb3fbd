"""`compare`, on models whose answers the tests set, so that each measure's value is known."""

import json

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.check.thresholds import Thresholds
from finalizer.measure.drift.comparer import Comparer
from finalizer.storage.saved_model import SavedModel
from tests.small_models import save_graph, weights

v1 = tf.compat.v1
USERS = {"user": np.arange(10)}
SCORE = np.full(10, 2, np.float32)
IDS = np.arange(50).reshape(10, 5)
CLASSES = np.tile(np.float32([0.7, 0.1, 0.2]), (10, 1))
EMBEDDING = -np.eye(10, 32, dtype=np.float32)
OLD = {
    "score": SCORE,
    "classes": CLASSES,
    "out": EMBEDDING,
    "label": np.array(["cat", "dog"] * 5),
    "top_ids": IDS,
}


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


NEW = {
    "score": changed(SCORE, 3, 3),
    "classes": changed(CLASSES, 4, [0.3, 0.5, 0.2]),
    "out": changed(EMBEDDING, 5, EMBEDDING[6]),
    "label": changed(OLD["label"], [6, 8], "dog"),
    "top_ids": changed(IDS[:, ::-1], (7, slice(0, 2)), [98, 99]),
}


def save_answers(path, tables):
    """A model that answers user i with row i of each table."""

    def build():
        user = v1.placeholder(tf.int64, [None])
        outputs = {name: tf.gather(tf.constant(table), user) for name, table in tables.items()}
        return {"serving_default": v1.saved_model.predict_signature_def({"user": user}, outputs)}

    return save_graph(path, build)


@pytest.fixture(scope="module")
def trainings(tmp_path_factory):
    root = tmp_path_factory.mktemp("trainings")
    return save_answers(root / "new", NEW), save_answers(root / "old", OLD)


@pytest.fixture
def compare_tables(tmp_path):
    def run(new, old, **options):
        models = save_answers(tmp_path / "new", new), save_answers(tmp_path / "old", old)
        return finalizer.compare(*models, USERS, **options)

    return run


@pytest.mark.parametrize(
    ("name", "kind", "measure", "mean", "worst", "row"),
    [
        ("score", "scores", "drift", 0.05, 0.5, 4),
        ("classes", "probabilities", "drift", 0.04, 0.4, 5),
        ("classes", "probabilities", "agreement", 0.9, 0, 5),
        ("out", "embedding", "cosine", 0.9, 0, 6),
        ("label", "labels", "agreement", 0.8, 0, 7),
        ("top_ids", "top-k", "overlap", 0.96, 0.6, 8),
    ],
)
def test_each_output_is_measured_by_its_kind(trainings, name, kind, measure, mean, worst, row):
    report = finalizer.compare(*trainings, USERS)
    output = next(each for each in report.outputs if each.name == name)
    found, moved = output.measures[measure], output.moved_most[0]
    assert (report.verdict, output.kind, output.rows) == ("compared", kind, 10)
    assert (found.mean, found.worst) == pytest.approx((mean, worst))
    assert (moved.request, moved.row, moved.inputs) == (1, row, f"user={row - 1}")
    assert moved.reference != moved.model


@pytest.mark.parametrize(
    ("option", "loose", "tight", "output"),
    [
        ("max_drift", 0.101, 0.099, "out"),
        ("min_cosine", 0.9, 0.91, "out"),
        ("min_agreement", 0.8, 0.81, "label"),
        ("min_overlap", 0.96, 0.97, "top_ids"),
    ],
)
def test_a_threshold_is_a_gate(trainings, option, loose, tight, output):
    others = {"top_ids": 0} if option == "min_agreement" else {}  # Its order is reversed.
    report = finalizer.compare(*trainings, USERS, **{option: {"*": loose, **others}})
    assert report.verdict == "passed"
    with pytest.raises(finalizer.MismatchError, match=f"serving_default/{output}:") as failure:
        finalizer.compare(*trainings, USERS, **{option: {"*": tight, **others}})
    assert len(failure.value.report.failures) == 1
    named = {option: {output: loose, "*": tight, **others}}
    assert finalizer.compare(*trainings, USERS, **named).verdict == "passed"


def test_a_model_has_not_moved_from_itself(small_model):
    description, folder = small_model
    report = finalizer.compare(folder, folder)
    moved = {output.name for output in report.outputs if output.moved_most}
    assert report.outputs
    assert report.inputs == "generated"
    assert moved == ({"sample"} if description.random else set())
    assert any("random" in note for note in report.notes) == description.random


def test_sorted_scores_and_their_ids(exported):
    report = finalizer.compare(exported("top_k"), exported("top_k"), min_overlap=1)
    measures = {
        output.name: (output.kind, next(iter(output.measures))) for output in report.outputs
    }
    assert measures == {"ids": ("top-k", "overlap"), "scores": ("scores", "drift")}


LOGITS = weights(10, 40)


@pytest.mark.parametrize(
    ("new", "old", "gate"),
    [
        pytest.param(-LOGITS, LOGITS, {"min_agreement": 0.5}, id="labels of logits"),
        pytest.param(-LOGITS, LOGITS, {"min_overlap": 0.1}, id="top ten of logits"),
        pytest.param(-SCORE, SCORE, {"min_agreement": 0.5}, id="one logit"),
        pytest.param(SCORE * 2e-9, SCORE * 1e-9, {"max_drift": 0.5}, id="tiny scores"),
        pytest.param(EMBEDDING * 0, EMBEDDING, {"min_cosine": 0.1}, id="dead embedding"),
        pytest.param(LOGITS[:, :30], LOGITS, {"max_drift": 9}, id="another width"),
        pytest.param(SCORE * np.nan, SCORE * np.nan, {"max_drift": 9}, id="no evidence"),
        pytest.param(
            changed(-LOGITS, np.s_[:, 4:], -1e9),
            changed(LOGITS, np.s_[:, 4:], -1e9),
            {"max_drift": 0.05},
            id="masks do not set the scale",
        ),
        pytest.param(
            changed(IDS + 100, np.s_[:, 2:], -1),
            changed(IDS, np.s_[:, 2:], -1),
            {"min_overlap": 0.1},
            id="padding is no id",
        ),
    ],
)
def test_changes_that_must_not_slip_through(compare_tables, new, old, gate):
    with pytest.raises(finalizer.MismatchError):
        compare_tables({"logits": new}, {"logits": old}, **gate)


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        ({"score": changed(SCORE, 0, np.nan), "top_ids": IDS}, "score has NaN"),
        ({"top_ids": IDS}, "the output 'score' is gone"),
        ({"score": IDS, "top_ids": IDS}, "'score' is int64, not float32"),
        ({"score": SCORE[:5], "top_ids": IDS}, "The model rejects request 1"),
    ],
)
def test_a_broken_model_fails_any_gate(compare_tables, new, problem):
    with pytest.raises(finalizer.MismatchError, match=problem):
        compare_tables(new, {"score": SCORE, "top_ids": IDS}, min_overlap=0)


@pytest.mark.parametrize(
    "idle", [USERS["user"], np.tile(["a", "b"], (10, 1))], ids=["key", "fixed"]
)
def test_labels_that_no_training_changes_do_not_stand_in_for_the_scores(compare_tables, idle):
    with pytest.raises(finalizer.MismatchError, match="logits: the agreement is 0"):
        compare_tables(
            {"logits": -LOGITS, "y": idle}, {"logits": LOGITS, "y": idle}, min_agreement=0.9
        )


def test_a_single_probability_agrees_by_its_side_of_a_half(compare_tables):
    with pytest.raises(finalizer.MismatchError, match="the agreement is 0"):
        compare_tables({"p": SCORE * 0.3}, {"p": SCORE * 0.2}, min_agreement=0.5)


def test_an_embedding_has_no_best_class_beside_scores(compare_tables):
    new, old = ({"logits": LOGITS, "embedding": sign * LOGITS} for sign in (-1, 1))
    assert compare_tables(new, old, min_agreement=1).verdict == "passed"


def test_infinite_masks_and_new_outputs_pass(compare_tables):
    masked = {"logits": changed(LOGITS, np.s_[:, 5:], -np.inf), "ids": IDS}
    assert compare_tables({**masked, "more": SCORE}, masked, max_drift=0).verdict == "passed"


def test_a_kind_can_be_named(compare_tables):
    new, old = ({"y": each["top_ids"].astype(np.float32)} for each in (NEW, OLD))
    report = compare_tables(new, old, kinds={"y": "top-k"})
    assert report.outputs[0].measures["overlap"].mean == pytest.approx(0.96)


def test_the_reference_runs_once_for_many_models(trainings, monkeypatch):
    new, old = trainings
    comparer, loaded, load = Comparer(old, USERS, Thresholds(max_drift=0.01)), [], SavedModel.load
    monkeypatch.setattr(SavedModel, "load", lambda self: loaded.append(self.folder) or load(self))
    assert [comparer.compare(each).verdict for each in (new, old)] == ["failed", "passed"]
    assert loaded == [str(new), str(old)]


def test_the_command(cli, trainings, tmp_path):
    np.savez(tmp_path / "users.npz", **USERS)
    start = (
        "compare",
        trainings[0],
        "--reference",
        trainings[1],
        "--inputs",
        tmp_path / "users.npz",
    )
    assert cli(*start).stdout.startswith("Compared")
    failed = cli(*start, "--min-agreement", "label=0.9")
    assert (failed.exit_code, failed.stdout[:11]) == (1, "Gate failed")
    assert "'cat' -> 'dog'" in failed.stdout
    assert "the agreement is 0.8, and --min-agreement is 0.9" in failed.stderr
    report = json.loads(cli(*start, "--max-drift", "0", "--json").stdout)
    assert (report["verdict"], len(report["failures"])) == ("failed", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-drift", "-1"], "of 0 or more"),
        (["--max-drift", "nan"], "of 0 or more"),
        (["--min-overlap", "90"], "from 0 to 1"),
        (["--min-cosine", "high"], "takes a number"),
        (["--max-drift", "z=1"], "no output 'z'. The outputs are: serving_default/ids"),
        (["--max-drift", "ids=1"], "applies to no output 'ids'"),
        (["--kind", "ids=list"], "one of scores"),
        (["--signature", "other"], "no signature 'other'"),
    ],
)
def test_bad_input(cli, exported, arguments, message):
    result = cli("compare", exported("top_k"), "--reference", exported("top_k"), *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_inputs_that_the_reference_rejects(trainings):
    with pytest.raises(finalizer.InputError, match="reference itself rejects request 2"):
        finalizer.compare(*trainings, [USERS, {"user": np.array([99])}])
