import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

SCRIPT = Path(__file__).parents[2] / "scripts" / "example_after_export.py"


@pytest.mark.slow
def test_the_day_after_the_export(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "run"
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, str(folder), "--server", "embedded"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    printed = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert "with low rank" in printed["Tuned"] and "x to " in printed["Against the plain export"]
    assert printed["Refreshed"] == "seen (4100, 32), items (4100, 32), items.txt (4100,)"
    assert 90 < int(printed["Against Monday"].partition("%")[0]) < 100
    assert int(printed["With int8 tables"].partition("%")[0]) < 70
    assert printed["Version 2"] == "within thresholds, int8 tables, rolled back"

    def recommended(version):
        model = tf.saved_model.load(str(folder / "served" / str(version)))
        history = tf.constant([[f"item{row + index}" for index in range(5)] for row in range(99)])
        return model.signatures["serving_default"](history=history)["item_ids"].numpy()

    assert recommended(1).max() < 4000 <= recommended(2).max()
    np.testing.assert_array_equal(recommended(3), recommended(1))
