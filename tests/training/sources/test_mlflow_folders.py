import os
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf
import yaml

import finalizer
from finalizer import InputError, MismatchError
from tests.training.keras_models import X, keras, layers, regressor
from tests.training.sources.custom_layers import Scaled, TracesWrongly

QUICK = {"pip_requirements": ["tensorflow"]}  # Else MLflow infers them in a child process.


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("DO_NOT_TRACK", "true")
        patch.setenv("MLFLOW_TRACKING_URI", tmp_path_factory.mktemp("mlruns").as_uri())
        import mlflow.keras
        import mlflow.pyfunc
        import mlflow.tensorflow

        yield mlflow


@pytest.fixture(scope="module")
def logged(mlflow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow") / "model"
    model = keras.Sequential([keras.Input((4,), name="x"), layers.Dense(2), Scaled()])
    mlflow.tensorflow.save_model(model, str(folder), metadata={"team": "ranking"}, **QUICK)
    return model, folder


def test_a_finalized_model_loads_in_mlflow_and_in_a_server(mlflow, logged, tmp_path):
    model, folder = logged
    report = finalizer.finalize(folder, new := tmp_path / "new", server="embedded")
    assert (report.source, report.check.verdict) == (str(folder), "matches")
    assert "returns a dict of output_0" in report.notes[-1]
    loaded = mlflow.pyfunc.load_model(str(new))
    assert loaded.metadata.metadata == {"team": "ranking"}
    for request in (X, {"x": X}):
        np.testing.assert_allclose(loaded.predict(request)["output_0"], model(X), atol=1e-5)
    signature = mlflow.tensorflow.load_model(str(new))
    np.testing.assert_allclose(signature(x=tf.constant(X))["output_0"], model(X), atol=1e-5)
    assert (new / "requirements.txt").read_text() == (folder / "requirements.txt").read_text()

    version = finalizer.publish(new, tmp_path / "base", reference=folder, server="embedded")
    assert os.path.exists(os.path.join(version, "saved_model.pb"))
    finalizer.finalize(new, again := tmp_path / "again", verify=False)
    assert mlflow.pyfunc.load_model(str(again)).metadata.signature == loaded.metadata.signature


@pytest.mark.keras3
@pytest.mark.parametrize("is_exported", [False, True])
def test_the_keras_flavor(is_exported, mlflow, tmp_path):
    model, folder = regressor(), str(tmp_path / "model")
    signature = mlflow.models.infer_signature(X)
    mlflow.keras.save_model(model, folder, is_exported, signature=signature, pip_requirements=[])
    report = finalizer.finalize(folder, new := str(tmp_path / "new"), verify=False)
    assert report.notes[-1].startswith("Add tensorflow to")
    (found,) = mlflow.pyfunc.load_model(new).predict(X).values()
    np.testing.assert_allclose(found, model(X), atol=1e-5)


def test_a_module_with_strings(mlflow, tmp_path):
    module = tf.Module()
    module.greeting = tf.Variable("hello ")
    greet = tf.function(lambda name: {"text": tf.strings.upper(module.greeting) + name})
    signatures = greet.get_concrete_function(tf.TensorSpec([None], tf.string, "name"))
    mlflow.tensorflow.save_model(
        module,
        folder := str(tmp_path / "m"),
        saved_model_kwargs={"signatures": signatures},
        **QUICK,
    )
    finalizer.finalize(folder, new := str(tmp_path / "new"), verify=False)
    loaded = mlflow.pyfunc.load_model(new)
    for names in (np.array(["Ada"]), np.array(["Ada"], object)):
        assert loaded.predict({"name": names}) == {"text": [b"HELLO Ada"]}


def test_the_check_compares_with_the_keras_model(mlflow, tmp_path):
    model = keras.Sequential([keras.Input((4,), name="x"), TracesWrongly()])
    folder, as_h5 = str(tmp_path / "model"), {"save_format": "h5"}
    mlflow.tensorflow.save_model(model, folder, keras_model_kwargs=as_h5, **QUICK)
    with pytest.raises(MismatchError):
        finalizer.finalize(folder, tmp_path / "new", {"x": X}, server="embedded")


def test_nothing_is_unpickled(logged, tmp_path, caplog):
    folder = shutil.copytree(logged[1], tmp_path / "model")
    (pickled,) = folder.glob("data/*.cloudpickle")
    pickled.write_text(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    finalizer.finalize(folder, tmp_path / "new", verify=False)
    assert not (tmp_path / "ran").exists()
    assert not list((tmp_path / "new").rglob("*pickle"))
    assert "are pickled, so they are not loaded" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("flavors: [", "not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        ("flavors: !!python/name:os.getcwd", "not valid YAML"),
        ("", "lists no flavors"),
        ("#" * (2 << 20), "over the limit"),
        (yaml.dump({"flavors": {"sklearn": {}}}), "without a tensorflow or keras flavor"),
        (yaml.dump({"flavors": {"tensorflow": {"saved_model_dir": "../x"}}}), "not inside"),
        (yaml.dump({"flavors": {"keras": {"data": "data"}}}), "is missing"),
    ],
    ids=range(8),
)
def test_a_bad_description_is_refused(text, words, tmp_path):
    (tmp_path / "MLmodel").write_text(text)
    with pytest.raises(InputError, match=words):
        finalizer.inspect(tmp_path)


def test_the_folder_is_never_changed(logged):
    with pytest.raises(InputError, match="lies inside the MLflow model"):
        finalizer.finalize(logged[1], logged[1] / "finalized")


def test_a_missing_extra_is_named(logged, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(InputError, match=r"tf-finalizer\[mlflow\]"):
        finalizer.inspect(logged[1])
