"""What the first release stored opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import finalizer
from finalizer.storage.checkpoint_state import CachedKeys, read_cached_keys, resolve_checkpoint
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.versioning.version_record import REPORT_FILE
from finalizer.storage.versioning.versions import plain_export_of
from finalizer.training.estimator.best_export import best_evaluation

RELEASED = Path(__file__).parent / "released"
EXPORT, PLAIN = RELEASED / "base" / "1", RELEASED / "base" / "2"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def test_a_final_checkpoint_lists_its_cached_keys(copy):
    reader = CheckpointReader(resolve_checkpoint(copy / "run"))
    assert read_cached_keys(reader) == CachedKeys(precompute=("C",))
    np.testing.assert_allclose(reader.read("C"), reader.read("A") @ reader.read("B"), atol=1e-6)
    assert finalizer.graft(copy / "run", values={"A": np.ones((4, 3))}).report.dropped == ["C"]


def test_the_best_evaluation():
    metrics = best_evaluation(str(RELEASED / "base"))
    np.testing.assert_equal(metrics, {"loss": 0.25, "global_step": 3, "per_class": [0.5, 1]})


def test_an_export_keeps_its_declared_list_and_a_report_its_fields(tmp_path):
    def missing(old, new):
        if isinstance(old, dict):
            nested = [key for name in old if name in new for key in missing(old[name], new[name])]
            return [*old.keys() - new.keys(), *nested]
        pairs = zip(old, new, strict=False) if isinstance(old, list) else ()
        return [key for pair in pairs for key in missing(*pair)]

    report = finalizer.finalize(EXPORT, tmp_path / "again", server="embedded")
    assert (report.declared, report.check.verdict) == (["C"], "matches")
    assert missing(json.loads((EXPORT / REPORT_FILE).read_text()), report.to_dict()) == []


def test_an_export_matches_on_its_own_warmup_requests():
    warmup = EXPORT / "assets.extra" / "tf_serving_warmup_requests"
    assert finalizer.verify(EXPORT, PLAIN, warmup, "embedded").verdict == "matches"


def test_versions_are_listed_with_what_is_known_and_roll_back(copy):
    assert finalizer.rollback(copy / "base").version == str(copy / "base" / "3")
    assert finalizer.publish(PLAIN, copy / "base", verify=False) == str(copy / "base" / "4")
    listed = finalizer.versions(copy / "base").versions
    assert [(each.source, each.step, each.check) for each in listed] == [
        (None, None, "matches"),
        (None, 3, None),
        (None, None, "matches"),
        ("2", 3, "not checked"),
    ]
    assert all(each.time and each.bytes and not each.problem for each in listed)


def test_recorded_versions_list_gate_and_roll_back(copy):
    base, rows = copy / "recorded", np.arange(24, dtype=np.float32).reshape(6, 4)
    listed = finalizer.versions(base).versions
    assert [(each.source, each.check, each.restores, each.rolled_back) for each in listed] == [
        ("ram://runs/monday", "serves", None, False),
        ("module", "matches", None, False),
        ("ram://runs/inverted", "not checked", None, True),
        ("module", "matches", 2, False),
    ]
    assert all(each.loadable and not each.problem and not each.gate for each in listed)
    assert plain_export_of(base / "2") is None

    gate = {"inputs": rows, "server": "embedded", "max_drift": 0.1}
    with pytest.raises(finalizer.MismatchError, match="recorded/4"):
        finalizer.publish(base / "3", base, **gate)
    assert finalizer.publish(base / "1", base, **gate) == str(base / "6")  # 5 was deleted.
    assert [finalizer.rollback(base).restored for _ in range(2)] == [4, 1]
    listed = finalizer.versions(base).versions
    assert (listed[4].gate["against"], listed[-1].source) == (4, "monday")
