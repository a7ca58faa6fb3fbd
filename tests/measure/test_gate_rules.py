"""What fails every gate, and which outputs a bare threshold covers."""

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.measure.drift.interface import breaking_changes
from finalizer.measure.drift.kinds import as_rows
from finalizer.measure.drift.measures import has_collapsed
from finalizer.runtime.meta_graph import signatures_of
from finalizer.runtime.protos import meta_graph_pb2
from tests.small_models import X, save_module, spec, weights

ROWS = {"x": weights(300, 4, seed=3)}
NOISE = weights(300, 50)
SPARSE = np.maximum(NOISE - 2.3, 0)
RARE = (NOISE[:, 0] > 2).astype(np.int64)
IS_MASKED = weights(300, 50, seed=1) > 0


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


COLLAPSED = {
    "sparse scores": (SPARSE, SPARSE * 0),
    "one row for all": (NOISE, NOISE[:1].repeat(300, 0)),
    "all but a trace": (NOISE, NOISE[:1] + NOISE * 1e-4),
    "behind a mask": (np.where(IS_MASKED, -1e9, NOISE), np.where(IS_MASKED, -1e9, 0.5)),
    "behind infinity": (np.where(IS_MASKED, -np.inf, NOISE), np.where(IS_MASKED, -np.inf, 0.5)),
    "a single request": (SPARSE.reshape(1, -1), np.zeros((1, SPARSE.size))),
    "half precision": (NOISE.astype("float16"), np.ones_like(NOISE, "float16")),
    "a rare label": (RARE, RARE * 0),
    "a rare word": (np.array([b"ok", b"spam"], object)[RARE], np.full(300, b"ok", object)),
    "one list for all": (NOISE.argsort()[:, :5], np.tile(np.arange(5), (300, 1))),
}
ALIVE = {
    "other sparse scores": (SPARSE, SPARSE[::-1]),
    "a tenth of the scale": (NOISE, NOISE / 10),
    "a softer mask": (np.where(IS_MASKED, -1e9, NOISE), np.where(IS_MASKED, -1e4, NOISE)),
    "a surer classifier": (softmax(NOISE.astype(float) * 10), softmax(NOISE.astype(float) * 30)),
    "constant but for rounding": (1 + NOISE * np.float32(1e-7), np.ones_like(NOISE)),
    "constant before": (RARE * 0, RARE * 0 + 1),
    "other rare labels": (RARE, RARE[::-1]),
}


@pytest.mark.parametrize("case", [*COLLAPSED, *ALIVE])
def test_a_collapse_is_told_from_a_change(case):
    old, new = ([as_rows(each, ROWS)] for each in (COLLAPSED | ALIVE)[case])
    assert has_collapsed(old, new) == (case in COLLAPSED)


@pytest.fixture
def compare(tmp_path):
    """Compares serve(w, x) with new(w), by default -w, in the place of w."""

    def run(serve, new=np.negative, width=5, inputs=ROWS, others=None, **options):
        w = weights(4, width)
        for name, value in {"old": w, "new": new(w)}.items():
            if not (tmp_path / name).exists():
                more = others or {}
                save_module(tmp_path / name, {"w": value}, lambda m, x: serve(m.w, x), X, **more)
        return finalizer.compare(tmp_path / "new", tmp_path / "old", inputs, **options)

    return run


def length(x):
    return tf.math.count_nonzero(x > 0, 1)


def test_a_collapse_fails_a_gate_that_is_about_another_output(compare):
    def serve(w, x):
        return {"alive": x @ w[:, :2], "dead": tf.nn.relu(x @ w[:, 2:] - 2)}

    with pytest.raises(finalizer.MismatchError, match="dead has collapsed"):
        compare(serve, lambda w: w * np.float32([1, 1, 0, 0, 0]), max_drift={"alive": 9})


def test_a_rare_class_that_is_never_the_best_any_more(compare):
    def serve(w, x):
        return {"p": tf.sigmoid(x @ w / np.linalg.norm(weights(4, 1)) - 1.8)}

    with pytest.raises(finalizer.MismatchError, match="predicts the same class") as failure:
        compare(serve, lambda w: w / 4, width=1, min_agreement=0.9)
    assert not failure.value.report.failures


def test_zeros_do_not_hide_the_drift_of_a_sparse_output(compare):
    with pytest.raises(finalizer.MismatchError, match="the drift is"):
        compare(lambda w, x: {"y": tf.nn.relu(x @ w - 6)}, width=200, max_drift=0.1)


def test_an_output_of_zeros_has_not_drifted(compare):
    assert compare(lambda w, x: {"y": x @ w * 0}, max_drift=0).verdict == "passed"


def test_a_signature_without_given_requests_is_named_and_may_not_collapse(compare):
    options = {
        "serve": lambda w, x: {"y": x @ w[:, :2]},
        "new": lambda w: w * np.float32([1, 1, 0, 0, 0]),
        "others": {"embed": (lambda m, z: {"e": z[:, :4] @ m.w[:, 2:]}, {"z": spec(None, 7)})},
    }
    with pytest.raises(finalizer.MismatchError, match="embed/e has collapsed") as failure:
        compare(**options, max_drift=0.1)
    assert failure.value.report.ungated == ["embed/e"]
    assert compare(**options, max_drift=0.1, signatures="serving_default").verdict == "passed"


@pytest.mark.parametrize(
    ("side", "width", "gate"),
    [
        (lambda w, x: length(x), 5, {"min_agreement": 0.9}),
        (lambda w, x: tf.argmax(tf.abs(x @ w), 1), 40, {"min_agreement": 0.9}),
        (lambda w, x: tf.math.top_k(tf.abs(x @ w), 3).indices, 40, {"min_overlap": 0.9}),
        (lambda w, x: tf.abs(x @ w), 5, {"min_cosine": 0.9, "kinds": {"side": "embedding"}}),
    ],
)
def test_no_other_output_takes_a_bare_threshold_from_the_logits(compare, side, width, gate):
    with pytest.raises(finalizer.MismatchError, match="output_0: the"):
        compare(lambda w, x: {"output_0": x @ w, "side": side(w, x)}, width=width, **gate)


def test_a_threshold_that_suits_only_what_no_weight_affects_is_refused(compare):
    def serve(w, x):
        price = tf.cond(x[0, 0] < 99, lambda: x @ w, lambda: x @ w * 2)
        return {"price": price, "length": length(x) + tf.shape(price, tf.int64)[1]}

    with pytest.raises(finalizer.InputError, match=r"length \(labels, no weights\)"):
        compare(serve, width=1, min_agreement=0.9)
    report = compare(serve, min_agreement={"length": 0.9})
    assert (report.verdict, report.ungated) == ("passed", ["serving_default/price"])


def test_an_answer_of_another_shape_fails_though_nothing_gates_it(compare):
    def serve(w, x):
        undeclared = tf.reshape(x @ w, tf.stack([tf.shape(x)[0], -1]))
        return {"y": undeclared, "first": x @ w[:, :1]}

    with pytest.raises(finalizer.MismatchError, match=r"y has the shape \[300, 4\], not"):
        compare(serve, lambda w: w[:, :4], max_drift={"first": 0})


def signature(inputs=None, outputs=None, method="tensorflow/serving/classify", **defaults):
    meta_graph = meta_graph_pb2.MetaGraphDef()
    definition = meta_graph.signature_def["s"]
    definition.method_name = method
    for side, shapes in (
        (definition.inputs, {"x": [None, 4], "k": []} | (inputs or {})),
        (definition.outputs, {"y": [None, 3]} | (outputs or {})),
    ):
        for key, shape in shapes.items():
            side[key].name, side[key].dtype = key, tf.float32.as_datatype_enum
            side[key].tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    for key, value in ({"k": 5.0} | defaults).items():
        if value is not None:
            definition.defaults[key].CopyFrom(tf.make_tensor_proto(value))
    return signatures_of(meta_graph)["s"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": {"x": [300, 4]}}, "the input 'x' has the shape [300, 4], not [None, 4]"),
        ({"inputs": {"x": [None, 4, 1]}}, "the input 'x' has the shape"),
        ({"inputs": {"z": []}}, "'z' is new"),
        ({"outputs": {"y": [None, 2]}}, "the output 'y' has the shape"),
        ({"outputs": {"y": [None]}}, "the output 'y' has the shape"),
        ({"outputs": {"more": []}}, "a second output"),
        ({"method": "tensorflow/serving/predict"}, "its method"),
        ({"k": None}, "lost its default"),
        ({"k": 6.0}, "a different default"),
        ({"inputs": {"x": [None, None]}}, None),
        ({"inputs": {"x": None}, "outputs": {"y": None}}, None),
        ({"inputs": {"z": []}, "z": 1.0}, None),
    ],
)
def test_changes_to_a_signature(change, message):
    found = list(breaking_changes(signature(**change), signature()))
    assert [message in each for each in found] == ([True] if message else [])
