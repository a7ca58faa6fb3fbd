"""The gate against the newest version, in `publish` and in each exporter."""

import json
import logging
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.release.publishing.gate import Gate
from finalizer.storage.versioning.versions import list_versions
from tests.small_models import FACTORS, ROWS, X, save_module
from tests.training import low_rank
from tests.training.keras_models import keras

GATE = {"max_drift": 0.1, "server": "embedded"}


def numbers(base):
    return [number for number, _ in list_versions(str(base))]


def test_publish_holds_a_model_to_the_newest_version(cli, tmp_path):
    def publish(factor, *more):
        model = tmp_path / f"times {factor}"
        if not model.exists():
            save_module(model, {"a": FACTORS["a"] * factor}, lambda m, x: {"y": x @ m.a}, X)
        return cli("publish", model, base, "--server", "embedded", "--keep", 2, *more)

    base, gate = tmp_path / "base", ("--max-drift", 0.1, "--inputs", tmp_path / "rows.npz")
    np.savez(tmp_path / "rows.npz", **ROWS)
    assert json.loads(publish(1, *gate, "--json").stdout)["gate"] is None
    assert publish(3, "--no-verify").exit_code == 0

    refused = publish(1, *gate)
    assert (refused.exit_code, numbers(base)) == (1, [1, 2])
    assert f"Gate failed: {tmp_path / 'times 1'} against {base / '2'}" in refused.stdout
    assert "Nothing was published" in refused.stderr
    assert not list(base.glob(".finalizer-*"))

    report = json.loads(publish(3.1, *gate, "--json").stdout)
    assert (report["gate"]["verdict"], numbers(base)) == ("passed", [2, 3])

    ungated, gated = (each.gate for each in finalizer.versions(base).versions)
    assert ungated is None
    assert (gated["against"], gated["thresholds"]) == (2, {"max_drift": {"*": 0.1}})
    drift = report["gate"]["outputs"][0]["measures"]["drift"]
    assert gated["outputs"][0]["measures"]["drift"] == drift
    assert f"drift {drift['mean']:.4g} <= 0.1" in cli("versions", base).stdout


def scaled(path, factor):
    return save_module(path, {"a": FACTORS["a"] * factor}, lambda m, x: {"y": x @ m.a}, X)


@pytest.mark.parametrize(("rival", "lands"), [("rollback", False), (-1, False), (1.01, True)])
def test_the_gate_holds_against_the_version_that_it_follows(tmp_path, monkeypatch, rival, lands):
    base, apply = tmp_path / "base", Gate.apply
    for factor in (-2, 1):
        finalizer.publish(scaled(tmp_path / str(factor), factor), base, verify=False)

    def overtaken(gate):
        apply(gate)
        monkeypatch.undo()
        if rival == "rollback":
            finalizer.rollback(base)
        else:
            finalizer.publish(scaled(tmp_path / "rival", rival), base, verify=False)

    monkeypatch.setattr(Gate, "apply", overtaken)
    if lands:
        finalizer.publish(tmp_path / "1", base, **GATE)
        assert finalizer.versions(base).versions[-1].gate["against"] == 3
    else:
        with pytest.raises(finalizer.MismatchError, match="base/3"):
            finalizer.publish(tmp_path / "1", base, **GATE)
        assert numbers(base) == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drift": 0.1, "verify": False}, "part of the check"),
        ({"max_drift": {"z": 0.1}}, "no output 'z'"),
        ({"min_overlap": 0.5}, "applies to no output"),
        ({"min_agreement": 95}, "from 0 to 1"),
    ],
)
def test_a_gate_that_could_not_work_is_refused_at_the_first_version(
    exported, tmp_path, options, message
):
    with pytest.raises(finalizer.InputError, match=message):
        finalizer.publish(exported("product"), tmp_path / "base", server="embedded", **options)
    assert not (tmp_path / "base").exists()


def test_a_broken_keras_training_does_not_go_live(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.compile(keras.optimizers.SGD(100.0), "mse")
    model.optimizer.build(model.trainable_variables)
    accepted = model.get_weights()
    for _ in range(2):
        finalizer.export_model(model, tmp_path, **GATE)
    callback = finalizer.FinalizeCallback(tmp_path, **GATE)
    with pytest.raises(finalizer.MismatchError, match="the drift is") as failure:
        model.fit(ROWS["x"], np.ones((2, 3)), callbacks=[callback], verbose=0)
    assert numbers(tmp_path) == [1, 2]

    rejected, folder = model.get_weights(), tmp_path / "checkpoints"
    assert str(failure.value).endswith(callback.checkpoint_path)
    assert Path(callback.checkpoint_path).parent == folder / "failed"
    model.load_weights(tf.train.latest_checkpoint(folder) or max(folder.iterdir()))
    np.testing.assert_equal(model.get_weights(), accepted)
    model.load_weights(callback.checkpoint_path)
    np.testing.assert_equal(model.get_weights(), rejected)
    with pytest.raises(finalizer.InputError, match="part of the check"):
        finalizer.FinalizeCallback(tmp_path, verify=False, **GATE)


@pytest.mark.estimator
def test_an_exporter_passes_over_a_checkpoint_until_the_final_one(tmp_path, caplog):
    estimator, base = low_rank.estimator_of(tmp_path / "model"), tmp_path / "base"
    exporter = finalizer.FinalizeExporter("gated", low_rank.receiver, **GATE)

    def export(is_final):
        checkpoint = tf.train.latest_checkpoint(estimator.model_dir)
        return exporter.export(estimator, base, checkpoint, {}, is_final)

    estimator.train(low_rank.batches(), steps=1)
    assert export(False) == str(base / "1")
    estimator.train(low_rank.batches(), steps=20)
    with caplog.at_level(logging.WARNING, "finalizer"):
        assert export(False) is None
    assert "moved too far" in caplog.text
    assert not (base / ".checkpoints" / "failed").exists()
    with pytest.raises(finalizer.MismatchError, match="the drift is") as failure:
        export(True)
    assert numbers(base) == [1]

    (rejected,) = re.findall("kept apart, as (.*)", str(failure.value))
    (accepted,) = re.findall("copy (.*) as model_dir", str(failure.value))
    assert low_rank.stored(rejected)["global_step"] == 21
    resumed = low_rank.estimator_of(shutil.copytree(accepted, tmp_path / "next day"))
    assert resumed.train(low_rank.batches(), steps=1).get_variable_value("global_step") == 2

    finalizer.export_estimator(estimator, base, low_rank.receiver, verify=False)  # It was meant.
    assert low_rank.stored(accepted)["global_step"] == 21
    assert len(list(Path(accepted).glob("*.index"))) == 1


def test_a_kill_before_the_verdict_leaves_the_accepted_checkpoint_the_latest(tmp_path, monkeypatch):
    module = tf.Module()
    module.w = tf.Variable(FACTORS["a"])
    module.serve = tf.function(lambda x: x @ module.w, input_signature=[X["x"]], autograph=False)
    finalizer.export_model(module, tmp_path, **GATE)
    module.w.assign(-module.w)
    monkeypatch.setattr(Gate, "apply", lambda _: sys.exit())
    with pytest.raises(SystemExit):
        finalizer.export_model(module, tmp_path, **GATE)
    tf.train.Checkpoint(module).read(tf.train.latest_checkpoint(tmp_path / "checkpoints"))
    np.testing.assert_array_equal(module.w, FACTORS["a"])
