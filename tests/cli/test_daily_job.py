"""Runs docs/how-to/daily-job.md for three days, against a server."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import finalizer
from finalizer.serving.launch.process import free_port
from tests.training.keras_models import keras

PAGE = (Path(__file__).parents[2] / "docs/how-to/daily-job.md").read_text()
OPTIONS, JOB, PROMOTION = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
ROWS = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")


def train(path, labels):
    layer = keras.layers.Dense(2, "softmax", kernel_initializer="zeros", name="classes")
    model = keras.Sequential([keras.Input((4,), name="x"), layer], name="ranker")
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(ROWS, labels.astype("int32"), shuffle=False, verbose=0)
    model.save(path)


@pytest.mark.slow
def test_a_good_model_is_promoted_and_a_bad_one_never_served(cli, tmp_path, monkeypatch):
    def run(script, day="", labels=None):
        Path(day).mkdir(exist_ok=True)
        for line in script.replace("$RUN", day).removeprefix("set -e\n").splitlines():
            command, _, output = line.partition(" > ")
            program, *words = shlex.split(command)
            if program == "python":
                train(words[1], labels)
                continue
            result = cli(*words)
            for path in shlex.split(output):
                Path(path).write_text(result.stdout)
            if result.exit_code:
                return result.exit_code
        return 0

    def served(label):
        with finalizer.Client(address, "ranker", label=label) as client:
            return client.metadata().version

    monkeypatch.chdir(tmp_path)
    options = OPTIONS.replace("8500", str(port := free_port()))
    Path("pyproject.toml").write_text(f'{options}server = "embedded"')
    np.savez("requests.npz", x=ROWS)
    assert run(JOB, "monday", ROWS[:, 0] > 0) == 0
    with finalizer.serve(
        port=port,
        model_config_file="models.config",
        model_config_file_poll_wait_seconds=0.05,
        allow_version_labels_for_unavailable_models=True,
    ) as address:
        assert run(JOB, "tuesday", ROWS[:, 0] > 0.02) == 0
        assert (served("stable"), served("canary")) == (1, 2)
        assert run(PROMOTION) == 0
        assert run(JOB, "wednesday", ROWS[:, 0] < 0) == 1
        assert (served("stable"), served("canary")) == (2, 2)
    assert json.loads(Path("wednesday/report.json").read_text())["gate"]["verdict"] == "failed"
