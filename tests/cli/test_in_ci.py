"""What a script relies on: the keys of --json, a quick start, and a quiet log."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import typer

from finalizer import publish
from finalizer.cli.app import app
from finalizer.cli.json_output import REPORT_OF, SLOW_REPORT_OF
from tests.release.publishing.test_gate import scaled
from tests.small_models import ROWS, save_module

# Prints the exit status of each command, and whether TensorFlow had been imported by then.
IN_A_NEW_PROCESS = """
import json, sys
from typer.testing import CliRunner
from finalizer.cli.app import app
for line in sys.argv[1:]:
    status = CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code
    print(json.dumps([line, status, "tensorflow" in sys.modules]))
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return [scaled(root / str(factor), factor) for factor in (1, 3)]


def test_every_command_with_json_has_a_shape():
    commands = typer.main.get_command(app).commands
    assert {*REPORT_OF, *SLOW_REPORT_OF} == commands.keys() - {"serve"}


def test_a_failure_has_the_keys_of_a_success(cli, models, tmp_path, monkeypatch):
    def run(status, *words):
        result = cli(*words, "--json")
        assert result.exit_code == status, result.stderr
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    good, other = models
    check, config = "--server=embedded", ("--model-config=models.config", "--wait=0")
    passed = {
        "inspect": run(0, "inspect", good),
        "finalize": run(0, "finalize", good, "out", "--no-verify"),
        "compare": run(0, "compare", good, "--reference", other),
        "publish": run(0, "publish", good, "base", "--no-verify", "--label=canary", *config),
        "versions": run(0, "versions", "base"),
    }
    gated = run(1, "publish", other, "base", check, "--max-drift=0.1")
    assert (gated["version"], gated["check"]["verdict"]) == (None, "serves")
    assert gated["gate"]["verdict"] == "failed" and ".finalizer-" not in json.dumps(gated)
    wrong = run(1, "publish", other, "base", check, "--reference", good)
    assert (wrong["check"]["verdict"], wrong["gate"]) == ("failed", None)
    assert list(gated) == list(wrong) == [*passed["publish"], "error"]

    run(0, "publish", other, "base", "--no-verify", "--label=canary", *config)
    passed |= {name: run(0, name, "base", *config) for name in ("promote", "rollback")}
    for name, report in passed.items():
        for fault in (["absent"], ["absent", "out"], ["--colour"], ["--config=absent"]):
            assert list(run(2, name, *fault)) == [*report, "error"], (name, fault)


def test_these_do_not_import_tensorflow(exported, tmp_path):
    config = {"model_config": tmp_path / "models.config", "label": "canary", "wait": 0}
    for name in ("vocabulary", "product"):
        publish(exported(name), tmp_path / "plain", verify=False)
        publish(exported(name), tmp_path / "base", verify=False, **config)
    expected = {
        "versions plain": 0,
        "rollback plain": 0,
        "rollback plain --json": 2,
        "versions plain --quick --json": 0,
        "promote base --model-config models.config": 0,
        "rollback base --model-config models.config": 0,
        "versions base": 0,
        "versions absent": 2,
        "inspect absent": 2,
        "finalize absent out": 2,
        "finalize absent out --json": 2,
        "graft base --from absent --map = --json": 2,
        "publish absent base --json": 2,
        "verify base/1 --reference absent": 2,
        "bench base/1 --inputs absent.npz": 2,
        "finalize base/1 out --asset words.txt=absent": 2,
        "graft base --from absent --map =": 2,
        "serve --model_base_path absent": 2,
    }
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, *expected]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert found == [[line, status, False] for line, status in expected.items()], done.stderr


@pytest.mark.estimator
@pytest.mark.slow
def test_tensorflows_own_log_stays_out(tmp_path):
    """TensorFlow 2.15 warns that it cannot predict the cost of a softmax of unknown rank."""
    model, inputs = tmp_path / "model", tmp_path / "rows.npz"
    save_module(model, {}, lambda _, x: {"y": tf.nn.softmax(x) * 2 + 1}, {"x": tf.TensorSpec(None)})
    np.savez(inputs, **ROWS)
    command = [sys.executable, "-m", "finalizer", "compare", model, "--reference", model]
    done = subprocess.run([*command, "--inputs", inputs], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_only_inspect_dwells_on_what_was_left_alone(cli, exported, tmp_path):
    flags = (exported("product"), "--max-growth=0", "--forbid=*")
    assert "Declined" in cli("inspect", *flags).stdout
    assert "Declined" not in cli("finalize", *flags, tmp_path / "a", "--no-verify").stdout
    assert "Declined" in cli("finalize", *flags, tmp_path / "b", "--no-verify", "--all").stdout
