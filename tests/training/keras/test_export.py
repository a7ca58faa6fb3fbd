import json
import os
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import export_model
from finalizer.training.keras.internals import IS_KERAS_3
from tests.small_models import spec, weights
from tests.training.keras_models import (
    FEATURES,
    UNCHECKED,
    Towers,
    X,
    Y,
    answers,
    assert_close,
    assert_serves,
    executed,
    keras,
    layers,
    ports,
    randomize,
    regressor,
)


class Product(tf.Module):
    def __init__(self):
        self.a, self.b, self.scale = tf.Variable(weights(4, 6)), tf.Variable(weights(6, 3)), 1.0

    @tf.function(input_signature=[])
    def matrix(self):
        return self.a @ self.b * self.scale

    @tf.function(input_signature=[spec(None, 4)])
    def __call__(self, x):
        return {"y": x @ self.matrix()}

    def expected(self):
        return X @ self.a.numpy() @ self.b.numpy() * self.scale


def test_a_module_is_checkpointed_finalized_checked_and_published(tmp_path):
    model = Product()
    version = export_model(model, tmp_path, server="embedded")

    assert version == str(tmp_path / "1")
    assert sorted(os.listdir(tmp_path)) == [".plain-exports", "1", "checkpoints"]
    assert_close(answers(version, {"x": X})["y"], model.expected())
    assert sum(n for op, n in executed(version, {"x": X}).items() if "MatMul" in op) == 1
    report = json.loads(Path(version, "assets.extra", "finalizer_report.json").read_text())
    assert report["check"]["verdict"] == "matches"
    assert report["source"] == os.path.basename(
        tf.train.latest_checkpoint(tmp_path / "checkpoints")
    )
    restored = Product()
    restored.a.assign(tf.zeros_like(restored.a))
    tf.train.Checkpoint(restored).read(tf.train.latest_checkpoint(tmp_path / "checkpoints"))
    np.testing.assert_array_equal(restored.a, model.a)


def test_no_earlier_trace_or_export_makes_the_next_one_stale(tmp_path):
    model = Product()
    model(X)
    tf.saved_model.save(model, str(tmp_path / "stock"))
    first, before = export_model(model, tmp_path, verify=False), model.expected()
    model.a.assign_add(tf.ones_like(model.a))
    old, model.b, model.scale = model.b, tf.Variable(weights(6, 3, seed=5)), 3.0
    second = export_model(model, tmp_path, verify=False)

    assert not np.allclose(old, model.b)
    assert_close(answers(first, {"x": X})["y"], before)
    assert_close(answers(second, {"x": X})["y"], model.expected())
    assert len(list((tmp_path / "checkpoints").glob("*.index"))) == 2


def test_a_keras_model_is_unchanged_and_trains_on_and_its_checkpoint_resumes(tmp_path, caplog):
    model = regressor("adam")
    model.fit(X, Y, verbose=0)
    state = [each.numpy() for each in [*model.weights, *model.optimizer.variables]]
    attributes = set(vars(model))
    version = export_model(model, tmp_path, inputs={"x": X}, server="embedded")

    assert_serves(version, model)
    assert set(vars(model)) == attributes
    assert "lacks" not in caplog.text
    np.testing.assert_equal(
        [v.numpy() for v in [*model.weights, *model.optimizer.variables]], state
    )
    resumed = regressor("adam")
    resumed.optimizer.build(resumed.trainable_weights)
    saved = tf.train.latest_checkpoint(tmp_path / "checkpoints")
    resumed.load_weights(saved or next((tmp_path / "checkpoints").iterdir()))
    for each in (model, resumed):
        each.fit(X, Y, verbose=0, shuffle=False)
    assert not np.array_equal(model.get_weights()[0], state[0])
    assert_close(resumed(X), model(X))
    assert_serves(export_model(model, tmp_path, **UNCHECKED), model)


def test_a_module_that_holds_a_keras_model_runs_in_a_session(tmp_path):
    module = tf.Module()
    module.towers = Towers()
    module.towers(FEATURES)
    inputs = [{"id": spec(None, dtype=tf.int64), "x": spec(None, 4)}]
    module.serve = tf.function(lambda features: module.towers(features), input_signature=inputs)
    assert_serves(export_model(module, tmp_path, server="embedded"), module.towers, FEATURES)

    restored = tf.Module()
    restored.towers = Towers()
    restored.towers(FEATURES)
    prefix = tf.train.latest_checkpoint(tmp_path / "checkpoints")
    tf.train.Checkpoint(restored).read(prefix).expect_partial()
    if IS_KERAS_3:
        restored.towers.load_weights(f"{prefix}.{module.towers.name}.weights.h5")
    np.testing.assert_equal(restored.towers.get_weights(), module.towers.get_weights())


def test_a_subclassed_model_takes_its_ids_as_integers_and_drops_nothing_out(tmp_path):
    model = Towers()
    model(FEATURES)
    version = export_model(model, tmp_path, **UNCHECKED)
    assert ports(version) == {"id": ("int64", (None,)), "x": ("float32", (None, 4))}
    assert_serves(version, model, FEATURES)


def test_dict_inputs_lookup_layers_and_nested_outputs(tmp_path):
    inputs = {
        "Word-1": keras.Input((), dtype="string", name="Word-1"),
        "id": keras.Input((), dtype="int64", name="id"),
    }
    word = layers.StringLookup(vocabulary=["ant", "bee"])(inputs["Word-1"])
    number = layers.IntegerLookup(vocabulary=[2**40, 7])(inputs["id"])
    rows = layers.Embedding(3, 2)
    model = keras.Model(inputs, {"word": rows(word), "number": [rows(number), number]})
    request = {"Word-1": np.array([b"bee", b"?"], object), "id": np.array([7, 2**40])}
    version = export_model(model, tmp_path, inputs=request, server="embedded")

    served, table = answers(version, request), rows.get_weights()[0]
    assert served.keys() == {"word", "number_0", "number_1"}
    assert_close(served["word"], table[[2, 0]])
    assert served["number_1"].tolist() == [2, 1]


def test_a_new_vocabulary_reaches_the_next_export(tmp_path):
    lookup, words = layers.StringLookup(vocabulary=["ant", "bee"]), np.array([b"bee"], object)
    inputs = keras.Input((), dtype="string", name="x")
    model = keras.Model(inputs, lookup(inputs))
    first = export_model(model, tmp_path, **UNCHECKED)
    lookup.set_vocabulary(["bee", "ant"])
    second = export_model(model, tmp_path, **UNCHECKED)
    assert [answers(each, {"x": words})["output_0"] for each in (first, second)] == [2, 1]


def test_a_sparse_input_keeps_its_name(tmp_path):
    inputs = keras.Input((4,), sparse=True, name="counts")
    version = export_model(keras.Model(inputs, layers.Dense(2)(inputs)), tmp_path, **UNCHECKED)
    assert ports(version).keys() == {"counts", "counts_1", "counts_2"}


@pytest.mark.keras3
def test_a_lora_adapter_stays_apart_in_memory(tmp_path):
    model = regressor()
    model.layers[0].enable_lora(2)
    before = randomize(model).get_weights()
    assert_serves(export_model(model, tmp_path, verify=False), model)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.keras3
def test_a_variable_that_keras_leaves_out_of_the_checkpoint_is_named(tmp_path, caplog):
    model = regressor()
    model.layers[0].gain = tf.Variable(2.0, name="gain")
    export_model(model, tmp_path, verify=False)
    assert "lacks gain:0" in caplog.text


def test_a_list_of_inputs_keeps_its_order(tmp_path):
    left, right = keras.Input((4,), name="z"), keras.Input((4,), name="a")
    model = keras.Model([left, right], layers.Subtract()([left, right]))
    version = export_model(model, tmp_path, **UNCHECKED)
    assert_close(answers(version, {"z": X, "a": 3 * X})["output_0"], -2 * X)


@pytest.mark.parametrize(
    "given",
    [
        [tf.TensorSpec([None, 4], name="rows")],
        tf.TensorSpec([None, 4], name="rows"),
        [layers.InputSpec("float32", (None, 4), name="rows")],
        [keras.Input((4,), name="rows")],
    ],
)
def test_the_forms_of_an_input_signature(tmp_path, given):
    model = keras.Sequential([layers.Dense(2)])
    model(X)
    version = export_model(model, tmp_path, input_signature=given, **UNCHECKED)
    assert_serves(version, model, name="rows")


def test_the_forms_of_signatures(tmp_path):
    model, outside = regressor(), tf.Variable(2.0)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [4]), -1)
    three = tf.constant(3.0)

    @tf.function(input_signature=[spec(None, 4), spec()])
    def scaled(x, scale=three):
        return model(x) * scale * outside

    def branch(x):
        if tf.reduce_sum(x) > 0:
            x = -x
        return x

    signatures = {
        "serving_default": (model, [tf.TensorSpec([None, 4], name="x")]),
        "scaled": scaled,
        "concrete": tf.function(lambda x: model(x) + 1).get_concrete_function(spec(None, 4)),
        "branch": (branch, [spec(None)]),
        "lookup": (lambda word: table.lookup(word), [spec(None, dtype=tf.string)]),
        "ragged": (lambda rows: tf.reduce_sum(rows, 1), [tf.RaggedTensorSpec([None, None])]),
    }
    version = export_model(model, tmp_path, signatures=signatures, **UNCHECKED)

    def output(signature, **request):
        return answers(version, request, signature)["output_0"]

    assert_serves(version, model)
    assert_close(output("scaled", x=X), model(X) * 6)
    assert_close(output("concrete", x=X), model(X) + 1)
    assert output("branch", x=np.float32([1])) == -1
    assert output("lookup", word=np.array([b"a"], object)) == 4
    assert output("ragged", rows=np.float32([1, 2]), rows_1=np.int64([0, 2])) == 3


def test_a_loaded_model_keeps_its_signatures_tables_and_files(tmp_path, exported):
    shutil.copytree(exported("vocabulary"), tmp_path / "source")
    loaded = tf.saved_model.load(str(tmp_path / "source"))
    request = {"word": np.array([b"cat", b"ant"], object)}
    expected = answers(tmp_path / "source", request)["y"]
    version = export_model(loaded, tmp_path / "base", **UNCHECKED)
    shutil.rmtree(tmp_path / "source")
    assert_close(answers(version, request)["y"], expected)


def test_the_check_leaves_the_state_of_the_model_and_of_the_export_alone(tmp_path):
    module = tf.Module()
    module.count = tf.Variable(5.0)
    module.add = tf.function(lambda x: module.count.assign_add(x), input_signature=[spec()])
    version = export_model(module, tmp_path, server="embedded")
    assert module.count.numpy() == 5
    assert answers(version, {"x": np.float32(1)})["output_0"] == 6


def test_mixed_precision(tmp_path):
    dense = layers.Dense(2, dtype="mixed_float16")
    model = randomize(keras.Sequential([keras.Input((4,), name="x"), dense]))
    served = answers(export_model(model, tmp_path, server="embedded"), {"x": X})["output_0"]
    np.testing.assert_allclose(served, model(X), atol=1e-2)


def test_retention_extra_files_and_a_store_without_rename(tmp_path):
    (tmp_path / "card").write_text("about")
    base, model = f"ram://{uuid.uuid4().hex}/model", regressor()
    arguments = {"assets_extra": {"docs/card": tmp_path / "card"}, "exports_to_keep": 1}
    first, second = (export_model(model, base, verify=False, **arguments) for _ in range(2))
    assert not tf.io.gfile.exists(f"{first}/saved_model.pb")
    assert tf.io.gfile.GFile(f"{second}/assets.extra/docs/card").read() == "about"
    names = tf.io.gfile.listdir(f"{base}/checkpoints")
    assert len([name for name in names if name.endswith((".h5", ".index"))]) == 2


def test_a_failed_check_publishes_nothing_and_keeps_the_checkpoint(tmp_path):
    def never(x):
        with tf.control_dependencies([tf.Assert(tf.size(x) < 0, ["refused"])]):
            return tf.identity(x)

    with pytest.raises(finalizer.CheckError, match="No signature could be checked"):
        export_model(Product(), tmp_path, signatures=(never, [spec(None)]), server="embedded")
    assert os.listdir(tmp_path) == ["checkpoints"]


def test_only_the_chief_writes(tmp_path, monkeypatch):
    cluster = {"chief": ["localhost:1"], "worker": ["localhost:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker"}}))
    assert export_model(Product(), tmp_path / "base") is None
    assert not os.listdir(tmp_path)
    assert export_model(Product(), tmp_path, is_chief=True, **UNCHECKED) == str(tmp_path / "1")


class Lazy(tf.Module):
    weight = None

    def __call__(self, x):
        if self.weight is None:
            self.weight = tf.Variable(2.0, name="late")
        return x * self.weight


def holding(**attributes):
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


ROWS = [spec(None, 4)]
NEGATE = tf.function(lambda x: -x, input_signature=ROWS)
UNBUILT = keras.Sequential([layers.Dense(2)])


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (lambda: "a/folder", {}, "finalizer.finalize"),
        (Towers, {}, "not built"),
        (tf.Module, {}, "inputs are unknown"),
        (tf.Module, {"input_signature": ROWS}, "no __call__"),
        (lambda: holding(f=NEGATE, g=NEGATE), {}, "several functions to export: f, g"),
        (Lazy, {"input_signature": ROWS}, "'late', which was never trained"),
        (lambda: holding(inner=UNBUILT), {"signatures": (UNBUILT, ROWS)}, "never trained"),
        (regressor, {"input_signature": [spec(None, 5)]}, "fails on the inputs"),
        (regressor, {"input_signature": [X]}, "describes no tensor"),
        (Product, {"signatures": {}}, "empty"),
        (Product, {"signatures": lambda x: x}, "or a pair"),
        (Product, {"signatures": NEGATE, "input_signature": ROWS}, "not both"),
        (Product, {"signatures": (lambda x: None, ROWS)}, "returns no tensor"),
        (Product, {"signatures": (tf.add, [tf.TensorSpec([], name="x")] * 2)}, "two inputs"),
        (Product, {"signatures": (tf.abs, [tf.TensorSpec([], name="in")])}, "Python keyword"),
        (Product, {"inputs": {"typo": X, "x": X}}, "typo"),
        (Product, {"tolerances": {"typo": 1.0}}, "typo"),
        (Product, {"exakt": True}, "Unknown option 'exakt'"),
        (Product, {"server": "localhost:1"}, "server must be one of"),
        (Product, {"exports_to_keep": 0}, "1 or more"),
        (Product, {"checkpoint_dir": "base/7/weights"}, "for a version"),
        (Product, {"assets_extra": {"../up": __file__}}, "inside assets.extra"),
        (Product, {"assets_extra": {"card": "missing"}}, "not a file"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(
    tmp_path, monkeypatch, model, arguments, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(finalizer.InputError, match=message):
        export_model(model(), "base", **arguments)
    assert not os.listdir(tmp_path)
