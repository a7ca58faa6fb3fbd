"""Whole models, through the public functions and the check."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.check.server_limits import refused_module
from finalizer.storage.saved_model import open_saved_model
from tests.jax_exports.exports import export, jax, jax2tf, live_ops, module_nodes, product
from tests.small_models import save_module, spec, weights

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "scripts" / "example_jax.py"
HAS_TF_SERVING = shutil.which("tensorflow_model_server") is not None
SERVER = "binary" if HAS_TF_SERVING else "embedded"
pytestmark = pytest.mark.slow


def assert_recommends(folder, recommend):
    """Only the user's tower and the product with the catalogue are left."""
    assert live_ops(open_saved_model(folder))["dot_general"] == 3
    assert len(tf.train.list_variables(str(folder / "variables" / "variables"))) == 5
    served = tf.saved_model.load(str(folder)).signatures["serving_default"]
    for rows in (1, 7, 64):
        users = weights(rows, 32, seed=rows)
        expected, actual = recommend(users), served(user=tf.constant(users))
        np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-5)
        assert np.mean(actual["items"].numpy() == expected["items"]) > 0.99  # Less any near tie.


def test_the_example_through_orbax(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(tmp_path), "--server", SERVER])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert printed["Cached"] == "float32[5000, 32], from 5 variables"
    assert printed["Check"].startswith("matches")
    assert printed["From JAX"] == printed["From the export"]
    plain = tf.saved_model.load(str(tmp_path / "plain")).signatures["serving_default"]
    assert_recommends(tmp_path / "finalized", lambda users: plain(user=tf.constant(users)))
    (node,) = module_nodes(open_saved_model(tmp_path / "finalized"))
    assert b"StableHLO_v1.8.0" in node.attr["module"].s[:32]


def test_the_same_model_through_jax2tf(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    parameters = example["TwoTower"]().init(jax.random.key(1), weights(1, 32))
    variables = jax.tree.map(tf.Variable, parameters)
    recommend = jax2tf.convert(example["recommend"], polymorphic_shapes=[None, "b, _"])
    source = save_module(
        tmp_path / "plain",
        {"weights": jax.tree.leaves(variables)},
        lambda _, user: recommend(variables, user),
        {"user": spec(None, 32)},
    )
    report = finalizer.finalize(source, tmp_path / "finalized", verify=False)
    assert not report.declined and report.work_saved > 0.8
    assert_recommends(tmp_path / "finalized", lambda x: example["recommend"](parameters, x))


def test_keras_on_the_jax_backend():
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/jax_exports/keras_on_jax.py"]
    result = subprocess.run(
        [sys.executable, *command],
        cwd=ROOT,
        env=os.environ | {"KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:]


def test_a_plain_export_of_version_10_is_refused_and_its_finalized_form_is_not(tmp_path):
    source = export(tmp_path / "m", product, with_gradient=False)
    with pytest.raises(finalizer.CheckError, match=r"has version 10.*`finalize` writes an older"):
        finalizer.verify(source, source, server="embedded")
    report = finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert [flag.kind for flag in report.check.flags] == ["xla"]


def test_a_module_that_stays_too_new_is_refused_with_the_cause(tmp_path):
    source = export(tmp_path / "m", product, with_gradient=False)
    with pytest.raises(finalizer.CheckError, match="has version 10"):
        finalizer.finalize(source, tmp_path / "out", server="embedded", forbid=["*XlaCallModule"])
    assert not (tmp_path / "out").exists()


def test_a_servers_refusal_is_put_into_words():
    said = "XlaCallModuleOp with version 10 is not supported by this build. Must be <= 9"
    assert "this server takes at most 9" in refused_module(f"INVALID_ARGUMENT: {said}")
    assert "StableHLO is newer" in refused_module("Cannot deserialize computation [[{{node x}}]]")
    assert refused_module("indices[0] = 9 is not in [0, 3)") is None


@pytest.mark.skipif(not HAS_TF_SERVING, reason="tensorflow_model_server is not on PATH")
def test_tf_serving_takes_a_default_export_once_it_is_finalized(tmp_path):
    report = finalizer.finalize(export(tmp_path / "m", product), tmp_path / "out", server="binary")
    assert (report.check.verdict, report.check.on_tf_serving) == ("matches", True)
    assert report.check.signatures[0].unusual_requests
