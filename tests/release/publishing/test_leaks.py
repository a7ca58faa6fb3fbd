"""A version holds the model's own files, and no request values or local paths."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.release.stored_report import store_report
from finalizer.serving.protocol.codec import decode
from finalizer.storage.files import list_files
from finalizer.storage.model_files import own_files
from finalizer.storage.versioning.version_record import REPORT_FILE
from tests.release.publishing.test_publish import warmup_of
from tests.small_models import example, save_graph, save_module, spec, weights

v1 = tf.compat.v1
SECRET = "private.address@example.com"


def holders(folder, text):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path.name for path in files if str(text).encode() in path.read_bytes()]


def test_warmup_has_the_shapes_of_the_requests_and_none_of_their_values(tmp_path):
    def serve(m, email, ids):
        users = tf.gather(m.rows, tf.strings.to_hash_bucket_fast(email, 9))
        return {"y": users + tf.reduce_sum(tf.gather(m.rows, ids), 1)}

    specs = {"email": spec(None, dtype=tf.string), "ids": spec(None, None, dtype=tf.int64)}
    model = save_module(tmp_path / "model", {"rows": weights(9, 2)}, serve, specs)
    inputs = {"email": [SECRET] * 2, "ids": np.full((2, 11), 7)}
    version = finalizer.publish(model, tmp_path / "base", inputs=inputs, server="embedded")
    ids = [decode(request.inputs["ids"]) for request in warmup_of(version)]
    assert [each.shape for each in ids] == [(1, 11), (2, 11)]
    assert not holders(version, SECRET) and not any((each == 7).all() for each in ids)
    assert finalizer.verify(version, model, server="embedded").verdict == "matches"


def test_warmup_for_serialized_examples(exported, tmp_path):
    real = example(x=[1.25, 2.5, 3.75, 5.125])
    inputs = {"examples": np.array([real] * 2, object)}
    version = finalizer.publish(
        exported("tf1_examples"), tmp_path, inputs=inputs, server="embedded"
    )
    sent = [text for r in warmup_of(version) for t in r.inputs.values() for text in t.string_val]
    assert sent and real not in sent


def test_a_model_that_accepts_only_real_requests_gets_them_only_on_request(cli, tmp_path, caplog):
    def serve(m, key):
        with tf.control_dependencies([tf.debugging.assert_equal(tf.strings.length(key), 27)]):
            return {"y": tf.gather(m.rows, tf.strings.to_hash_bucket_fast(key, 9))}

    specs = {"key": spec(None, dtype=tf.string)}
    model = save_module(tmp_path / "model", {"rows": weights(9, 2)}, serve, specs)
    (inputs := tmp_path / "keys.json").write_text(json.dumps({"instances": [SECRET]}))
    base = tmp_path / "base"
    assert warmup_of(finalizer.publish(model, base, inputs=inputs, server="embedded")) == []
    assert "is not warmed up" in caplog.text
    cli("publish", model, base, "--inputs", inputs, "--server", "embedded", "--real-warmup")
    assert holders(base / "2", SECRET) == ["tf_serving_warmup_requests"]


def test_stray_files_stay_behind(exported, tmp_path, caplog):
    model = shutil.copytree(exported("vocabulary"), tmp_path / "model")
    strays = ["train.csv", "variables/notes.txt", "assets/users.csv", "debug/info.pb", ".git/HEAD"]
    for name in (*strays, "assets.extra/labels.txt"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(SECRET)
    version = finalizer.publish(model, tmp_path / "base", verify=False)
    finalizer.finalize(model, tmp_path / "finalized", verify=False)
    assert holders(version, SECRET) == holders(tmp_path / "finalized", SECRET) == ["labels.txt"]
    assert set(list_files(str(exported("vocabulary")))) < set(list_files(version))
    assert "train.csv" in caplog.text and not holders(version, tmp_path)


def test_a_model_that_may_find_files_keeps_all_its_assets(shared):
    forest = str(shared / "models" / "tfdf-custom-ops")
    assert own_files(forest) == list_files(forest)


def lookup_module(words):
    module = tf.Module()
    initializer = tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(initializer, 0)
    module.rows = tf.Variable(weights(3, 300))
    module.serve = tf.function(
        lambda word: tf.gather(module.rows, module.table.lookup(word)),
        input_signature=[tf.TensorSpec([None], tf.string, "word")],
        autograph=False,
    )
    return module


def test_an_exporters_version_names_no_request_and_no_folder(tmp_path):
    (words := tmp_path / "words.txt").write_text("ant\nbee\ncat\n")
    options = {"inputs": {"word": [SECRET, "bee"]}, "server": "embedded", "max_drift": 0.1}
    options |= {"tables": "float16", "within": {"max_drift": 0.1}}
    for _ in range(2):
        version = finalizer.export_model(lookup_module(words), tmp_path / "base", **options)
    assert not holders(version, SECRET) and not holders(version, tmp_path)
    report = json.loads(Path(version, REPORT_FILE).read_text())
    assert report["check"]["signatures"][0]["status"] == "verified"
    assert report["precision"]["comparison"]["outputs"][0]["rows"] == 2


def test_a_finalized_tf1_graph_forgets_where_its_vocabulary_was(tmp_path):
    (words := tmp_path / "words.txt").write_text("ant\nbee\ncat\n")

    def build():
        initializer = tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1)
        word = v1.placeholder(tf.string, [None])
        ids = v1.lookup.StaticHashTable(initializer, -1).lookup(word)
        return {"serving_default": v1.saved_model.predict_signature_def({"w": word}, {"y": ids})}

    source = save_graph(tmp_path / "source", build)
    finalizer.finalize(source, tmp_path / "finalized", server="embedded")
    assert holders(source, tmp_path) and not holders(tmp_path / "finalized", tmp_path)
    serve = tf.saved_model.load(str(tmp_path / "finalized")).signatures["serving_default"]
    assert serve(w=tf.constant(["cat"]))["y"].numpy().tolist() == [2]


@pytest.mark.parametrize("is_real", [True, False])
def test_messages_in_a_stored_report(tmp_path, is_real):
    said = f"Cannot parse {SECRET} in /my runs/a/words.txt, nor in '/home/me/x.txt'"
    check = {
        "verdict": "matches",
        "flags": [{"message": said}],
        "not_exercised": [{"rows": [[0, 6]]}],
    }
    report = {"declined": [{"name": "a/b", "reason": "too large"}], "notes": [said], "check": check}
    store_report(str(tmp_path), report, saw_real_requests=is_real, places=["/my runs"])
    stored = json.loads(text := (tmp_path / REPORT_FILE).read_text())
    assert "runs" not in text and "home" not in text
    assert (SECRET in text, bool(stored["check"]["not_exercised"][0]["rows"])) == (not is_real,) * 2
    assert (stored["declined"], stored["check"]["verdict"]) == (report["declined"], "matches")


def test_a_copy_of_an_earlier_releases_version_drops_what_its_report_held(exported, tmp_path):
    old = shutil.copytree(exported("product"), tmp_path / "1")
    check = {
        "verdict": "matches",
        "runtimes": [],
        "signatures": [{"inputs": "given", "notes": [SECRET]}],
    }
    (old / REPORT_FILE).parent.mkdir()
    report = {"format_version": 1, "source": "/runs/a/model.ckpt-3", "check": check}
    (old / REPORT_FILE).write_text(json.dumps(report))
    for version in (
        finalizer.publish(old, tmp_path, verify=False),
        finalizer.rollback(tmp_path).version,
    ):
        assert not holders(version, SECRET) and not holders(version, "/runs")
        assert holders(version, "model.ckpt-3") == ["finalizer_report.json"]
