"""A server runs one kernel for several requests at once."""

import os
import subprocess
import sys

import pytest
import tensorflow as tf

from finalizer.runtime.session import server_environment
from tests.rewrite.outcome import Outcome
from tests.small_models import save_module, spec, weights

# In a process of its own, since a race corrupts memory.
CALLERS = """
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from finalizer.storage.saved_model import open_saved_model

with open_saved_model(sys.argv[1]).load() as model:
    def wrong_answers(seed):
        request = {"x": np.random.default_rng(seed).normal(size=(1, 4, 4, 8)).astype("float32")}
        first = model.run("serving_default", request)["y"]
        answers = (model.run("serving_default", request)["y"] for _ in range(1500))
        return sum(not np.allclose(each, first, atol=1e-4) for each in answers)

    with ThreadPoolExecutor(8) as pool:
        print(sum(pool.map(wrong_answers, range(8))))
"""


@pytest.mark.slow
def test_convolutions_that_add_a_shared_tensor_answer_concurrent_requests(tmp_path):
    def serve(m, x):
        layers = [tf.nn.conv2d(x, kernel, 1, "SAME") for kernel in tf.unstack(m.kernels)]
        return {"y": tf.stack([tf.nn.bias_add(each, m.bias) + x for each in layers])}

    held = {"kernels": weights(8, 3, 3, 8, 8), "bias": weights(8)}
    source = save_module(tmp_path / "m", held, serve, {"x": spec(None, 4, 4, 8)})
    outcome = Outcome(source, None, compare=False)
    assert outcome.rules.count("residual") == 8
    assert outcome.executed({"x": weights(1, 4, 4, 8)})["Snapshot"] == 8
    done = subprocess.run(
        [sys.executable, "-c", CALLERS, str(outcome.folder)],
        env=os.environ | server_environment(onednn=True),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.strip()) == (0, "0"), done.stderr[-500:]
