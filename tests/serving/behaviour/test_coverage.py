import json

from tests.serving.behaviour import test_loading, test_requests, test_rest, test_versions  # noqa: F401
from tests.serving.behaviour.harness import COVERED

ELSEWHERE = {
    "batching.": "the embedded server refuses batching by name",
    "warmup.with_batching": "the same",
    "fold.": "timings",
    "docker.": "the stand-in image of test_containers.py is built to these",
    "flags.defaults": "test_commands.py",
    "shutdown.sigterm": "test_servers.py",
    "load.extra_ops": "how the official binary is linked",
    "load.newer_tf_lstm": "needs a server older than the exporting TensorFlow",
}


def test_every_recorded_row_is_tested_with_its_outcome(shared):
    lines = (shared / "tf-serving-behaviour.jsonl").read_text().splitlines()
    recorded = {
        row["id"]: row["outcome"]
        for row in map(json.loads, lines)
        if not row["id"].startswith(tuple(ELSEWHERE))
    }
    assert {row: COVERED.get(row) for row in recorded} == recorded
