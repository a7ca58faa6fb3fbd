import runpy
from pathlib import Path

import pytest

from tests.training.low_rank import assert_close, assert_fresh, exported_variables, stored

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.mark.estimator
def test_the_pipeline_and_the_scripted_export(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr("sys.argv", [script, *map(str, arguments), "--server", "embedded"])
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")
        return dict(line.split(": ") for line in capsys.readouterr().out.splitlines())

    monkeypatch.syspath_prepend(SCRIPTS)
    printed = run("example_estimator.py", tmp_path / "model")
    assert float(printed["Evaluation loss"]) < 0.01
    assert_fresh(printed["Final checkpoint"], 300)
    assert len(list(Path(printed["Best exports"]).glob("[!.]*"))) == 2

    version = run("example_export.py", tmp_path / "model", tmp_path / "served")["Published"]
    assert_close(exported_variables(version)["C"], stored(tmp_path / "model")["C"])
