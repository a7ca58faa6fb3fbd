import json
import os
import subprocess
import sys
import tempfile
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import CheckError, InputError, MismatchError
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import weights
from tests.training.keras_models import X, keras, layers, regressor
from tests.training.sources.custom_layers import RefusesEagerly, Scaled, TracesWrongly

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
EMBEDDED = {"server": "embedded"}


def saved(path, *steps, shape=(4,), **details):
    model = keras.Sequential([keras.Input(shape, name="x", **details), *steps])
    model.save(str(path))
    return model


def answer(folder, **inputs):
    with open_saved_model(folder).load() as session:
        return session.run("serving_default", inputs)


def edited(source, path, change):
    """A copy of a .keras file, after `change` has had its members by name."""
    with zipfile.ZipFile(source) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)
    return path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("keras") / "model.keras"
    (model := regressor()).save(str(path))
    return model, path


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_file_is_finalized_and_answers_as_the_model_does(name, tmp_path):
    model = saved(path := tmp_path / name, layers.Dense(3), layers.BatchNormalization(), Scaled())
    report = finalizer.finalize(path, tmp_path / "new", **EMBEDDED)
    assert (report.source, report.check.reference) == (str(path), str(path))
    assert report.check.verdict == "matches"
    assert report.rewrites or report.cached
    assert "finalizer-" not in report.to_json()
    np.testing.assert_allclose(answer(tmp_path / "new", x=X)["output_0"], model(X), atol=1e-5)


def test_every_check_compares_with_keras_and_not_with_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    saved(path := tmp_path / "model.keras", layers.Dense(2, name="dense"), TracesWrongly())
    finalizer.finalize(path, unchecked := tmp_path / "unchecked", verify=False)
    request, bias = {"x": X}, {"parts/1": [1.0, 2.0]}
    calls = [
        lambda: finalizer.finalize(path, tmp_path / "new", request, **EMBEDDED),
        lambda: finalizer.finalize(path, tmp_path / "new", values=bias, **EMBEDDED),
        lambda: finalizer.verify(unchecked, path, request, **EMBEDDED),
        lambda: finalizer.verify(path, None, request, **EMBEDDED),
        lambda: finalizer.publish(path, tmp_path / "base", inputs=request, **EMBEDDED),
        lambda: finalizer.compare(unchecked, path, request, max_drift=0.005),
    ]
    for call in calls:
        with pytest.raises(MismatchError) as failure:
            call()
        assert str(scratch) not in str(failure.value) + failure.value.report.to_json()
    assert sorted(os.listdir(tmp_path)) == ["model.keras", "scratch", "unchecked"]
    assert not list(scratch.glob("finalizer-*/model.keras"))


def test_a_request_that_keras_refuses_is_not_checked_against_the_export(tmp_path):
    saved(path := tmp_path / "model.keras", layers.Dense(2), RefusesEagerly())
    with pytest.raises(CheckError, match=r"The Keras model fails .* no such value"):
        finalizer.verify(path, None, **EMBEDDED)


def test_the_other_functions_take_a_file(plain, tmp_path):
    model, path = plain
    assert finalizer.inspect(path).source == str(path)
    finalizer.publish(path, base := tmp_path / "base", **EMBEDDED)
    (version,) = finalizer.versions(base).versions
    assert (version.source, version.check) == ("model.keras", "matches")

    regressor().save(str(other := tmp_path / "other.keras"))
    report = finalizer.compare(other, path, {"x": X})
    assert (report.model, report.reference) == (str(other), str(path))
    assert report.outputs[0].measures["drift"].mean > 0.1

    donor = {path: {"parts": "parts"}}
    report = finalizer.finalize(other, tmp_path / "new", checkpoints=donor, verify=False)
    assert all(each.origin.endswith(f"in {path}") for each in report.replaced)
    np.testing.assert_allclose(answer(tmp_path / "new", x=X)["output_0"], model(X), atol=1e-5)


def test_a_benchmarks_page_names_the_file(plain, tmp_path):
    page = tmp_path / "page.html"
    finalizer.bench(plain[1], inputs={"x": X}, seconds=0.1, html=page, **EMBEDDED)
    assert str(plain[1]) in page.read_text()


def test_graft_takes_weights_from_a_file(plain, tmp_path):
    model, path = plain
    tf.train.Checkpoint(kernel=tf.Variable(tf.zeros([4, 3]))).save(tmp_path / "ckpt")
    grafted = finalizer.graft(tmp_path, {path: {"parts/0": "kernel"}})
    assert grafted.report.loaded[0].checkpoint == str(path)
    found = tf.train.load_variable(grafted, "kernel/.ATTRIBUTES/VARIABLE_VALUE")
    np.testing.assert_array_equal(found, model.get_weights()[0])


def test_named_inputs_strings_and_several_outputs(tmp_path):
    city = keras.Input((1,), dtype="string", name="City-Name")
    age = keras.Input((1,), name="age")
    ids = layers.StringLookup(vocabulary=["Bern", "Zürich"])(city)
    both = layers.Concatenate()([layers.Flatten()(layers.Embedding(3, 2)(ids)), age])
    keras.Model([city, age], {"score": layers.Dense(1)(both), "id": ids}).save(
        path := str(tmp_path / "model.keras")
    )
    report = finalizer.verify(path, None, **EMBEDDED)
    assert report.verdict == "matches"
    assert [each.name for each in report.signatures[0].outputs] == ["id", "score"]


def test_sparse_inputs_and_outputs(tmp_path):
    x = keras.Input((6,), sparse=True, name="x")
    keras.Model(x, {"y": layers.Dense(2)(x), "same": x}).save(path := str(tmp_path / "model.keras"))
    dataset = tf.data.Dataset.from_tensors(tf.sparse.from_dense(np.eye(3, 6, dtype="float32")))
    report = finalizer.finalize(path, tmp_path / "new", dataset, **EMBEDDED)
    assert (report.check.verdict, report.check.signatures[0].inputs) == ("matches", "given")


def test_a_stateful_model_is_compared_from_the_state_that_it_was_loaded_in(tmp_path):
    layer = layers.SimpleRNN(2, stateful=True)
    saved(path := tmp_path / "model.keras", layer, shape=(3, 4), batch_size=2)
    request = {"x": weights(2, 3, 4)}
    report = finalizer.verify(path, None, request, **EMBEDDED)
    assert report.verdict == "matches"
    assert report.signatures[0].writes_state
    assert finalizer.compare(path, path, request).outputs[0].measures["drift"].worst == 0


def test_dropout_that_stays_on_passes(tmp_path):
    x = keras.Input((4,), name="x")
    y = layers.Dropout(0.5)(layers.Dense(8)(x), training=True)
    keras.Model(x, y).save(path := str(tmp_path / "model.keras"))
    assert finalizer.verify(path, None, {"x": X}, **EMBEDDED).verdict == "matches"


@pytest.mark.slow
def test_import_registers_custom_layers(tmp_path):
    saved(path := tmp_path / "model.keras", Scaled())
    command = [sys.executable, "-m", "finalizer", "inspect", path, "--json", "--import"]
    run = subprocess.run([*command, Scaled.__module__], capture_output=True, check=True)
    assert json.loads(run.stdout)["source"] == str(path)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_an_unknown_layer_names_the_fix(name, tmp_path):
    class Unknown(layers.Layer):
        def call(self, x):
            return x

    saved(path := tmp_path / name, Unknown())
    with pytest.raises(InputError, match=r"(?s)Unknown.*--import MODULE"):
        finalizer.inspect(path)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_is_never_loaded(name, tmp_path):
    inner = keras.Sequential([layers.Lambda(lambda x: x * 2, name="twice")])
    saved(path := tmp_path / name, inner)
    with pytest.raises(InputError, match=r"The layer 'twice' in .* holds Python code"):
        finalizer.inspect(path)


@pytest.mark.parametrize(("module", "name"), [("this", "s"), ("builtins", "print")])
def test_a_config_cannot_name_any_function(module, name, plain, tmp_path):
    def change(members):
        entry = {"module": module, "class_name": "function", "config": name}
        members["config.json"] = (
            members["config.json"].decode().replace('"tanh"', json.dumps(entry))
        )

    with pytest.raises(InputError, match=f"uses '{name}' from the module '{module}'"):
        finalizer.inspect(edited(plain[1], tmp_path / "model.keras", change))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda members: members.update({"model.weights.npz": b""}), "may unpickle"),
        (lambda members: members.pop("model.weights.h5"), "Keras cannot load"),
        (lambda members: members.pop("config.json"), "damaged or not a Keras file"),
        (lambda members: members.update({"config.json": "[" * 100_000}), "damaged"),
    ],
)
def test_a_bad_archive_is_refused(change, words, plain, tmp_path):
    with pytest.raises(InputError, match=words):
        finalizer.inspect(edited(plain[1], tmp_path / "model.keras", change))


def test_weights_alone_and_half_a_file_are_refused(plain, tmp_path):
    with zipfile.ZipFile(plain[1]) as archive, pytest.raises(InputError, match="but no model"):
        finalizer.inspect(archive.extract("model.weights.h5", tmp_path))
    (half := tmp_path / "half.keras").write_bytes(plain[1].read_bytes()[:2000])
    with pytest.raises(InputError, match="truncated"):
        finalizer.inspect(half)


def test_twin_signatures_make_one_row_of_a_gate(plain, tmp_path, cli):
    regressor().save(str(other := tmp_path / "other.keras"))
    np.save(requests := tmp_path / "x.npy", X)
    command = ("compare", other, "--reference", plain[1], "--inputs", requests, "--max-drift")
    result = cli(*command, "0.001")
    assert (result.stdout.count("FAILED"), result.stderr.count("the drift is")) == (1, 1)
    report = json.loads(cli(*command, "100", "--json").stdout)
    assert report["twins"] == {"serve": "serving_default"}
    # A threshold of the twin's own keeps its row, and still gates.
    result = cli(*command, "100", "--max-drift", "serve/output_0=0.001")
    assert result.exit_code == 1
    assert "serve/output_0: the drift is" in result.stderr
