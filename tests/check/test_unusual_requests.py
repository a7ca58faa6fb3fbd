"""The check sends what a server would pass on, and a rewrite that fails on it is left out."""

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.check.unusual.requests import unusual_requests
from finalizer.rewrite.passes import order
from finalizer.rewrite.passes.lower import barriers, keep_nan
from finalizer.runtime.meta_graph import signatures_of
from finalizer.runtime.private import onednn_is_on
from finalizer.storage.saved_model import open_saved_model
from tests.check.test_as_served import SERVERS
from tests.small_models import save_module, spec, weights

W = {"k": weights(3, 3, 8, 8) / 8, "s": weights(8), "t": weights(8, seed=1)}
W |= {"table": weights(50, 64), "w": weights(72, 512) / 8, "b": weights(512)}
W |= {"first": weights(8, 8), "second": weights(8, 8, seed=1)}


def export(folder, serve, **specs):
    return save_module(folder, W, lambda m, **x: {"y": serve(m, **x)}, specs)


def without(monkeypatch, rule):
    monkeypatch.setattr(order, "PASSES", [each for each in order.PASSES if each is not rule])


def normalised(m, x):
    return tf.nn.relu(tf.nn.conv2d(x, m.k, 1, "SAME") * m.s + m.t)


def looked_up(m, ids, x):
    return tf.nn.bias_add(tf.concat([tf.gather(m.table, ids), x], 1) @ m.w, m.b)


IMAGES = {"x": spec(None, 6, 6, 8)}
FEATURES = {"ids": spec(None, dtype=tf.int32), "x": spec(None, 8)}


def test_every_kind_is_made_from_one_ordinary_request(tmp_path):
    specs = {"ids": spec(None, 1, dtype=tf.int32), "x": spec(None, 8)}
    source = export(tmp_path, lambda m, ids, x: looked_up(m, ids[:, 0], x), **specs)
    signature = signatures_of(open_saved_model(source).meta_graph)["serving_default"]
    made = list(unusual_requests(signature, {"ids": np.int32([[3], [4]]), "x": weights(2, 8)}))
    shapes = {(each.inputs["ids"].shape, each.inputs["x"].shape) for each in made}
    assert {((0, 1), (0, 8)), ((1, 1), (3, 8)), ((3, 1), (2, 8)), ((2,), (2, 8))} <= shapes
    kinds = {"constant rows", "round numbers", "nan in 'x'", "-inf in 'x'", "-1 in 'ids'"}
    assert kinds <= {each.kind for each in made}


@pytest.mark.parametrize("server", SERVERS)
def test_sound_rewrites_pass_and_the_report_counts_the_requests(tmp_path, server):
    source = export(tmp_path / "m", normalised, **IMAGES)
    report = finalizer.finalize(source, tmp_path / "out", server=server)
    assert ([each.rule for each in report.rewrites], report.notes) == (["scale and shift"], [])
    assert report.check.signatures[0].unusual_requests >= 12


@pytest.mark.parametrize("server", SERVERS)
def test_a_reference_may_need_xla_where_its_finalized_form_does_not(tmp_path, server):
    def serve(m, x):
        grouped = tf.function(lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), jit_compile=True)
        return grouped(x, m.k[:, :, :1])

    source = export(tmp_path / "m", serve, **IMAGES)
    report = finalizer.finalize(source, tmp_path / "out", server=server)
    assert (report.check.verdict, report.check.flags, report.notes) == ("matches", [], [])
    assert report.check.signatures[0].unusual_requests > 5


@pytest.mark.parametrize("server", SERVERS)
def test_a_rewrite_that_loses_a_nan_is_left_out(tmp_path, monkeypatch, server):
    without(monkeypatch, keep_nan.PASS)
    source = export(tmp_path / "m", normalised, **IMAGES)
    report = finalizer.finalize(source, tmp_path / "out", server=server)
    assert (report.rewrites, report.check.verdict) == ([], "matches")
    assert "scale and shift" in report.notes[0] and "nan in 'x'" in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("server", SERVERS)
def test_a_rewrite_that_may_crash_the_server_is_left_out(tmp_path, monkeypatch, server):
    source = export(tmp_path / "m", looked_up, **FEATURES)
    assert "partly weights-only" in [each.rule for each in finalizer.inspect(source).rewrites]
    without(monkeypatch, barriers.SUMS)
    finalizer.finalize(source, tmp_path / "unchecked", verify=False)
    with pytest.raises(finalizer.MismatchError, match="With oneDNN on, a request with sizes that"):
        finalizer.verify(tmp_path / "unchecked", source, server=server)
    report = finalizer.finalize(source, tmp_path / "out", server=server)
    assert not report.rewrites and "partly weights-only" in report.notes[0]


def test_a_signature_that_cannot_be_run_gets_exact_rules_only(tmp_path):
    def chained(m, x):
        return {"y": x @ m.first @ m.second}

    def locked(m, x, word):
        tf.debugging.assert_equal(tf.strings.to_hash_bucket_fast(word, 2**40), key)
        return {"y": x @ m.w[:8] * m.b}

    key, rows = tf.strings.to_hash_bucket_fast("open", 2**40).numpy(), {"x": spec(None, 8)}
    other = (locked, rows | {"word": spec(dtype=tf.string)})
    source = save_module(tmp_path / "m", W, chained, rows, locked=other)
    report = finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert (report.check.verdict, report.check.not_verified) == ("partly matches", ["locked"])
    assert [each.rule for each in report.rewrites] == ["matrix chain"]
    assert "could not run locked" in report.notes[0]
    request = {"x": weights(5, 8), "word": np.array(b"open", object)}
    answers = [
        open_saved_model(f).load().run("locked", request) for f in (source, tmp_path / "out")
    ]
    assert answers[0]["y"].tobytes() == answers[1]["y"].tobytes()


@pytest.mark.skipif(not onednn_is_on(), reason="the source runs only with oneDNN on")
@pytest.mark.parametrize("server", SERVERS)
def test_a_model_that_needs_onednn_as_its_source_does_is_no_mismatch(tmp_path, server):
    def serve(m, x):
        hidden = tf.nn.conv2d(x, m.k * m.s, 1, "SAME", data_format="NCHW")
        return tf.nn.max_pool(hidden, 2, 2, "SAME", data_format="NCHW")

    source = export(tmp_path / "m", serve, x=spec(None, 8, 6, 6))
    check = finalizer.finalize(source, tmp_path / "out", server=server, exact=True).check
    assert (check.verdict, check.onednn) == ("matches", ["on"])
    assert "Like the reference, it does not run with oneDNN off." in check.signatures[0].notes
