"""--tune keeps an alternative only if it is faster and passes the check.

The timer's answers are set here, since a test must not depend on the machine's speed.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.base.timing import Ratio
from finalizer.check import run
from finalizer.release.candidates import trials
from finalizer.rewrite.passes.fold import low_rank
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import save_module, spec, weights

CHECK = {"inputs": [{"x": weights(4, 512)}], "server": "embedded"}
FASTER, UNSURE = Ratio(1.3, 1.2, 1.4), Ratio(1.1, 0.95, 1.2)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its factors are nearly as dear as their product, and its last kernel is transposed."""

    def serve(m, x):
        hidden = tf.tanh(tf.matmul(x, m.a @ m.b, name="first"))
        return {"y": tf.matmul(hidden, m.c, transpose_b=True, name="last")}

    variables = {"a": weights(512, 200) / 300, "b": weights(200, 512), "c": weights(8, 512)}
    return save_module(tmp_path_factory.mktemp("tune"), variables, serve, {"x": spec(None, 512)})


def timer_says(monkeypatch, *ratios):
    answers = iter(ratios)
    monkeypatch.setattr(trials, "speedup_of", lambda *_: next(answers))


def products_in(folder):
    with open_saved_model(folder).load() as model:
        return sum(
            "MatMul" in op for _, op, _ in model.profile("serving_default", CHECK["inputs"][0])
        )


def outcomes(report):
    return [(each.change, each.outcome) for each in report.tuning.alternatives]


def test_faster_alternatives_build_on_each_other_and_the_reference_runs_once(
    source, tmp_path, monkeypatch
):
    recordings, record = [], run.record
    monkeypatch.setattr(run, "record", lambda *a, **k: recordings.append(a) or record(*a, **k))
    timer_says(monkeypatch, FASTER, FASTER)
    report = finalizer.finalize(source, tmp_path / "out", tune=True, **CHECK)
    assert report.tuning.chosen == ["with low rank at first", "without layout at last"]
    assert [each.rule for each in report.rewrites] == ["low rank"]
    assert products_in(tmp_path / "out") == 3 and report.check.verdict == "matches"
    assert len(recordings) == 1


def test_an_alternative_that_is_wrong_or_not_surely_faster_is_left(source, tmp_path, monkeypatch):
    factors = low_rank._factors
    monkeypatch.setattr(  # A product with the first factor's transpose has the right shape.
        low_rank, "_factors", lambda *a: [factors(*a)[0], (factors(*a)[0][0], True)]
    )
    timer_says(monkeypatch, FASTER, UNSURE)
    report = finalizer.finalize(source, tmp_path / "out", tune=True, **CHECK)
    assert [outcome for _, outcome in outcomes(report)] == ["failed the check", "not faster"]
    assert report.tuning.chosen == [] and products_in(tmp_path / "out") == 2


def test_the_time_limit_ends_it_and_the_report_has_the_timings(source, tmp_path, cli):
    np.savez(tmp_path / "x.npz", **CHECK["inputs"][0])
    options = ["--tune", "--tune-seconds=0.5", "--server=embedded", "--json"]
    result = cli("finalize", source, tmp_path / "out", "--inputs", tmp_path / "x.npz", *options)
    first, second = json.loads(result.stdout)["tuning"]["alternatives"]
    assert first["speedup"]["low"] < first["speedup"]["value"] < first["speedup"]["high"]
    assert (second["outcome"], second["speedup"]) == ("out of time", None)


def test_an_exporter_stores_the_choice(source, tmp_path, monkeypatch):
    timer_says(monkeypatch, FASTER, UNSURE)
    module = tf.saved_model.load(str(source))
    signatures = dict(module.signatures)
    version = finalizer.export_model(module, tmp_path, signatures=signatures, tune=True, **CHECK)
    stored = json.loads(Path(version, "assets.extra/finalizer_report.json").read_text())
    assert stored["tuning"]["chosen"] == ["with low rank at first"] and products_in(version) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": None}, "times real requests"),
        ({"verify": False}, "Drop --no-verify"),
        ({"tune_seconds": 0}, "above 0"),
        ({"tune": 60}, "tune_seconds"),
    ],
)
def test_tuning_that_cannot_be_done_is_refused(source, tmp_path, options, message):
    with pytest.raises(finalizer.InputError, match=message):
        finalizer.finalize(source, tmp_path / "out", **CHECK | {"tune": True} | options)
    assert not list(tmp_path.iterdir())
