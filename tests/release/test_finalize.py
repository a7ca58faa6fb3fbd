import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.release.export import finalize_and_publish
from finalizer.release.options.shared import ExportOptions
from finalizer.rewrite import pipeline
from finalizer.runtime.protos import saved_model_pb2
from finalizer.storage.files import copy_folder
from finalizer.storage.saved_model import open_saved_model
from finalizer.storage.versioning.version_record import REPORT_FILE
from tests.small_models import FACTORS, ROWS, X, save_module, spec, weights

EMBEDDED = ("--server", "embedded")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_each_small_model_is_finalized_and_checked(small_model, tmp_path):
    description, source = small_model
    before = contents(source)
    report = finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert (report.check.verdict, report.check.not_verified) == ("matches", [])
    assert (bool(report.cached), report.exact) == (description.caches, False)
    assert any("Nothing to cache" in note for note in report.notes) != description.caches
    statuses = {output.status for each in report.check.signatures for output in each.outputs}
    assert ("random" in statuses) == description.random
    assert contents(source) == before
    assert os.listdir(tmp_path) == ["out"]
    assert finalizer.inspect(source).cached == report.cached


SHARED_MODELS = [
    *("serving-counter", "serving-half-plus-two-tf1", "serving-half-plus-two-tf2"),
    *("serving-with-config", "serving-matrix-no-vars", "tfx-taxi-estimator", "tfx-keras"),
    *("java-tf2-functions", "rust-train-signature", "hub-v1-mini", "vespa-blog-pbtxt"),
    *("zoltar-iris-estimator", "tfnet-lstm"),
]


@pytest.mark.parametrize("name", SHARED_MODELS)
def test_public_models_keep_their_answers(shared, tmp_path, name):
    source, tags = shared / "models" / name, "" if name == "hub-v1-mini" else None
    report = finalizer.finalize(source, tmp_path / "out", server="embedded", tags=tags)
    assert (report.check.verdict, report.check.not_verified, report.exact) == ("matches", [], False)
    for extra in source.glob("assets*/*"):
        assert (tmp_path / "out" / extra.relative_to(source)).read_bytes() == extra.read_bytes()
    signatures = tf.saved_model.load(str(tmp_path / "out")).signatures
    assert set(signatures) == {each.name for each in report.check.signatures}


@pytest.mark.parametrize(
    ("name", "options", "status", "message"),
    [
        ("tfdf-custom-ops", [], 2, "SimpleMLInferenceOpWithHandle"),
        ("tfx-transform-tf1", [], 2, "--tags 'transform'"),
        # It buckets a dtype for which TensorFlow has no kernel, so the source cannot run either.
        ("tfx-transform-tf1", ["--tags", "transform"], 1, "Bucketize"),
    ],
)
def test_public_models_are_refused_truly(cli, shared, tmp_path, name, options, status, message):
    result = cli("finalize", shared / "models" / name, tmp_path / "out", *options, *EMBEDDED)
    assert (result.exit_code, os.listdir(tmp_path)) == (status, [])
    assert message in result.stderr


def test_the_command_prints_the_verdict_first_and_the_rest_on_request(cli, exported, tmp_path):
    planned = cli("inspect", exported("counter"), "--all")
    done = cli("finalize", exported("counter"), tmp_path / "out", "--all", *EMBEDDED)
    for text in ("float32[4, 3]", "a, b", "144 FLOP", "may write it", "48 B added, 168 B dropped"):
        assert text in planned.stdout
        assert text in done.stdout
    assert re.fullmatch(r"Would save about \d+% .* -> .*dry run\).", planned.stdout.splitlines()[0])
    assert re.fullmatch(
        r"Saves .* -> .*; matches on the embedded server.", done.stdout.splitlines()[0]
    )
    assert "Latency of serving_default" in done.stdout


def test_a_large_model_fits_one_screen_and_its_biases_are_no_gain(cli, tmp_path):
    def serve(m, x):
        x = x @ tf.matmul(m.w, m.w, name="product")
        for layer in range(36):
            with tf.name_scope(f"encoder/a_layer_with_a_rather_long_name/number_{layer}"):
                x = tf.tanh(x @ m.w + m.b[layer])
        return {"y": x}

    variables = {"w": weights(200, 200) / 14, "b": weights(36, 200)}
    source = save_module(tmp_path / "source", variables, serve, {"x": spec(None, 200)})
    brief, whole = (cli("inspect", source, *flag).stdout for flag in ([], ["--all"]))
    assert len(brief.splitlines()) <= 12 < 72 < len(whole.splitlines())
    assert max(map(len, (brief + whole).splitlines())) <= 100
    assert "36 save next to nothing" in brief
    assert "scale and shift x36" in brief


def test_json_is_the_report_alone(cli, exported, tmp_path):
    planned = json.loads(cli("inspect", exported("product"), "--json").stdout)
    result = cli("finalize", exported("product"), tmp_path / "out", "--json", *EMBEDDED)
    done = json.loads(result.stdout)
    assert (planned["destination"], planned["check"], planned["format_version"]) == (None, None, 1)
    assert planned["cached"] == done["cached"]
    assert done["destination"] == done["check"]["model"] == str(tmp_path / "out")
    assert done["check"]["signatures"][0]["model_ms"] > 0


def test_options_reach_the_rewrite(cli, exported):
    def report(*options):
        return json.loads(cli("inspect", exported("product"), "--json", *options).stdout)

    assert report("--forbid", "matmul")["cached"] == []
    assert report("--max-growth", "1.5MiB")["budget_bytes"] == 1_572_864
    assert report("--max-growth", "2kB", "--exact")["exact"]
    assert "not a size" in report("--max-growth", "lots")["error"]
    assert "Cannot force" in report("--force", "matmul_1")["error"]


def test_a_real_process_prints_no_noise(exported):
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, "-m", "finalizer", "inspect", exported("product"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["dropped"] == ["a", "b"]


def test_a_wrong_cached_value_writes_nothing(cli, exported, tmp_path, monkeypatch):
    evaluate = pipeline.evaluate_lazily
    monkeypatch.setattr(
        pipeline, "evaluate_lazily", lambda *given: [(k, v * 1.01) for k, v in evaluate(*given)]
    )
    result = cli("finalize", exported("product"), tmp_path / "new" / "out", "--json", *EMBEDDED)
    assert (result.exit_code, os.listdir(tmp_path)) == (1, [])
    assert json.loads(result.stdout)["check"]["verdict"] == "failed"


def test_only_the_rewrites_at_fault_are_left_out(tmp_path):
    def serve(m, x):
        outputs = {f"good{i}": x @ (m.a + i) * m.scale for i in range(5)}
        for i in range(2):  # The source itself rounds these to steps of 1/16.
            outputs[f"bad{i}"] = (tf.matmul(x, m.a - i - 1, name=f"bad{i}") + m.offset) - m.offset
        return outputs

    variables = {"a": FACTORS["a"], "offset": weights(6) + 1e6, "scale": weights(6)}
    source = save_module(tmp_path / "source", variables, serve, X)
    assert len(finalizer.inspect(source).rewrites) == 7
    report = finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert (report.exact, len(report.rewrites), report.check.verdict) == (False, 5, "matches")
    blamed = {each.name for each in report.declined if each.reason == "the check failed with it"}
    assert blamed == {"bad0", "bad1"}
    assert "scale and shift at bad" in report.notes[0]


def picky(m, x):
    tf.debugging.assert_equal(x[0, 0], 12345.0)
    return {"y": x @ (m.a @ m.b)}


def test_a_signature_that_cannot_be_run_is_listed(cli, tmp_path):
    source = save_module(
        tmp_path / "source", FACTORS, lambda m, x: {"y": x @ m.a}, X, picky=(picky, X)
    )
    result = cli("finalize", source, tmp_path / "out", *EMBEDDED)
    assert result.exit_code == 0
    assert "picky: not verified" in result.stdout


def test_with_no_signature_checked_nothing_is_written(tmp_path):
    source = save_module(tmp_path / "source", FACTORS, picky, X)
    with pytest.raises(finalizer.CheckError, match="--no-verify"):
        finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert os.listdir(tmp_path) == ["source"]
    unchecked = finalizer.finalize(source, tmp_path / "out", verify=False)
    assert (unchecked.check, unchecked.notes) == (None, ["Not checked: the check was turned off."])
    inputs = {"x": np.full((1, 4), 12345, "float32")}
    assert finalizer.finalize(source, tmp_path / "given", inputs, server="embedded").check


def test_source_and_destination_in_an_object_store(tmp_path):
    variables = {"a": weights(40, 50), "b": weights(50, 60)}
    local = save_module(
        tmp_path / "a", variables, lambda m, x: {"y": x @ (m.a @ m.b)}, {"x": spec(None, 40)}
    )
    copy_folder(str(local), source := f"ram://{tmp_path.name}/source")
    report = finalizer.finalize(source, f"ram://{tmp_path.name}-out", server="embedded")
    assert finalizer.verify(report.destination, local, server="embedded").verdict == "matches"
    assert os.listdir(tmp_path) == ["a"]
    assert not os.path.exists("ram:")


def test_a_published_version_carries_its_report(exported, tmp_path):
    version = finalize_and_publish(
        exported("product"), tmp_path / "base", ExportOptions(server="embedded")
    )
    with open(os.path.join(version, REPORT_FILE)) as file:
        report = json.load(file)
    assert (report["dropped"], report["check"]["verdict"]) == (["a", "b"], "matches")
    with open_saved_model(version).load() as model:
        answer = model.run("serving_default", ROWS)["y"]
    np.testing.assert_allclose(answer, ROWS["x"] @ FACTORS["a"] @ FACTORS["b"], rtol=1e-4)


DATA = "variables/variables.data-00000-of-00001"


def cut(name, keep):
    def damage(model):
        (model / name).write_bytes((model / name).read_bytes()[:keep])
        return model

    return damage


def without(name):
    def damage(model):
        (shutil.rmtree if (model / name).is_dir() else os.remove)(model / name)
        return model

    return damage


def file_named(name):
    def make(model):
        model.with_name(name).write_bytes(b"PK")
        return model.with_name(name)

    return make


def versions(model):
    for number in ("9", "10"):
        shutil.copytree(model, model.with_name("base") / number)
    return model.with_name("base")


def flipped_byte(model):
    data = bytearray((model / DATA).read_bytes())
    data[5] ^= 1
    (model / DATA).write_bytes(data)
    return model


def other_variables(model):
    tf.train.Checkpoint(z=tf.Variable(1.0)).write(str(model / "variables" / "variables"))
    return model


def edited(change):
    def damage(model):
        proto = saved_model_pb2.SavedModel.FromString((model / "saved_model.pb").read_bytes())
        change(proto.meta_graphs[0])
        (model / "saved_model.pb").write_bytes(proto.SerializeToString())
        return model

    return damage


BAD_SOURCES = {
    "absent": (lambda model: model / "nowhere", "does not exist"),
    "other folder": (without("saved_model.pb"), "has no saved_model.pb"),
    "graph file": (lambda model: model / "saved_model.pb", "Pass its folder"),
    "keras file": (file_named("model.keras"), "not a Keras file"),
    "h5 file": (file_named("model.h5"), "not a Keras file"),
    "checkpoint": (lambda model: model / "variables" / "variables", "is a checkpoint"),
    "checkpoint folder": (lambda model: model / "variables", "is a checkpoint folder"),
    "versions": (versions, "base/10"),
    "empty graph": (cut("saved_model.pb", 0), "holds no graph"),
    "truncated graph": (cut("saved_model.pb", 500), "truncated"),
    "no variables": (without("variables"), "variables.index is missing"),
    "no data": (without(DATA), "missing"),
    "truncated data": (cut(DATA, -3), "truncated"),
    "truncated index": (cut("variables/variables.index", 30), "truncated"),
    "another model's variables": (other_variables, "belong to another model"),
    "other tags": (edited(lambda g: g.meta_info_def.tags.append("gpu")), "--tags 'gpu,serve'"),
    "unknown op": (edited(lambda g: g.graph_def.node.add(name="n", op="Exotic")), "Exotic. Import"),
    "lost node": (edited(lambda g: g.graph_def.node.pop(0)), "nodes that its graph lacks"),
}


@pytest.mark.parametrize("case", [*BAD_SOURCES, "flipped byte"])
def test_a_bad_source_gets_one_clear_message(cli, exported, tmp_path, case):
    damage, message = BAD_SOURCES.get(case, (flipped_byte, "hecksum"))
    source = damage(shutil.copytree(exported("product"), tmp_path / "model"))
    before = contents(tmp_path)
    results = [cli("finalize", source, tmp_path / "new" / "out", *EMBEDDED)]
    if case in BAD_SOURCES:  # A dry run reads no weights.
        results.append(cli("inspect", source))
    for result in results:
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr.splitlines()[-1]
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("model", [], "lies inside the source"),
        ("model/deep/out", [], "lies inside the source"),
        ("link/out", [], "lies inside the source"),
        ("empty", [], "exists already"),
        ("file", [], "exists already"),
        ("file/out", [], "Cannot write"),
        ("out", ["--server", "127.0.0.1:1"], "cannot hold an unpublished model"),
        ("out", ["--server", "cloud"], "embedded"),
        ("out", ["--import", "no_such_package"], "Cannot import"),
        ("out", ["--inputs", "nowhere.json"], "nowhere.json"),
    ],
)
def test_bad_arguments_change_nothing(cli, exported, tmp_path, destination, options, message):
    source = shutil.copytree(exported("product"), tmp_path / "model")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    result = cli("finalize", source, tmp_path / destination, *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert contents(tmp_path) == before


def test_import_loads_a_package_first(cli, exported, tmp_path, monkeypatch):
    (tmp_path / "my_ops.py").write_text("LOADED = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("inspect", exported("product"), "--import", "my_ops").exit_code == 0
    assert sys.modules.pop("my_ops").LOADED
