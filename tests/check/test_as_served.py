"""The check loads and runs a model as TF Serving does."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from finalizer import CheckError, InputError, MismatchError, verify
from finalizer.runtime.private import onednn_is_on
from finalizer.runtime.protos import saved_model_pb2
from finalizer.runtime.session import SessionModel
from finalizer.serving.servers import BINARY
from tests.small_models import FACTORS, X, save_graph, save_module, spec, weights

v1 = tf.compat.v1
SERVERS = [
    "embedded",
    pytest.param(
        "binary",
        marks=pytest.mark.skipif(not shutil.which(BINARY), reason=f"there is no {BINARY} on PATH"),
    ),
]


def compare(model, reference, server="embedded", **options):
    return verify(model, reference, server=server, **options)


def kinds(report):
    return [flag.kind for flag in report.flags]


def test_only_a_changed_graph_is_served_with_both_settings(exported, tmp_path):
    source = exported("product")
    changed = save_module(tmp_path / "changed", FACTORS, lambda m, x: {"y": x @ m.a @ m.b}, X)
    report = compare(changed, source)
    assert sorted(report.onednn) == sorted(report.signatures[0].onednn) == ["off", "on"]
    assert len(report.runtimes) == len(report.signatures) == 1
    assert len(compare(shutil.copytree(source, tmp_path / "copy"), source).onednn) == 1


def run_script(folder, text):
    """As a user's script: a file with no __main__ guard. Returns what it printed, as JSON."""
    (folder / "script.py").write_text(textwrap.dedent(text))
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("server", SERVERS)
def test_a_fault_of_one_setting_is_caught_unless_the_source_has_it_too(server, tmp_path):
    def export(name, first_bias):
        """oneDNN's fused ReLU turns a NaN into 0, as it does a very negative number."""

        def serve(m, x):
            return {"y": tf.nn.relu(tf.nn.bias_add(x @ m.a, m.c))}

        bias = np.float32([first_bias, *weights(5)])
        return save_module(tmp_path / name, {"a": FACTORS["a"], "c": bias}, serve, X)

    faulty = export("faulty", np.nan)
    with pytest.raises(
        MismatchError, match="Only with oneDNN off" if onednn_is_on() else "Got nan"
    ):
        compare(faulty, export("sound", -1e9), server)
    (signature,) = compare(faulty, export("faulty too", np.nan), server).signatures
    assert any("The reference itself answers differently" in note for note in signature.notes)


def test_rounding_is_learnt_from_the_two_settings_where_no_input_is_a_float(tmp_path, monkeypatch):
    def export(name, factor):
        table = weights(9, 40) * np.float32(factor)
        ids = {"ids": spec(None, dtype=tf.int32)}
        return save_module(
            tmp_path / name, {"t": table}, lambda m, ids: {"y": tf.gather(m.t, ids)}, ids
        )

    reference, near, far = (
        export("reference", 1),
        export("near", 1 + 3e-5),
        export("far", 1 + 1.5e-4),
    )
    with pytest.raises(MismatchError):
        compare(near, reference)
    run = SessionModel.run

    def with_coarser_kernels(self, *arguments, **options):
        """In this process only, so not with the other setting."""
        answer = run(self, *arguments, **options)
        return {k: v * np.float32(1 - 1e-5) if k == "y" else v for k, v in answer.items()}

    monkeypatch.setattr(SessionModel, "run", with_coarser_kernels)
    assert "widened" in compare(near, reference).signatures[0].notes[-1]
    with pytest.raises(MismatchError):
        compare(far, reference)


# It declares the few functions of TensorFlow's C API itself: their headers take long to compile.
OP_SOURCE = """
extern "C" {
void* TF_NewStatus();
void TF_DeleteStatus(void*);
void TF_DeleteTensor(void*);
void TF_GetInput(void*, int, void**, void*);
void TF_SetOutput(void*, int, void*, void*);
void* TF_NewOpDefinitionBuilder(const char*);
void TF_OpDefinitionBuilderAddInput(void*, const char*);
void TF_OpDefinitionBuilderAddOutput(void*, const char*);
void TF_RegisterOpDefinition(void*, void*);
void* TF_NewKernelBuilder(const char*, const char*, void*, void (*)(void*, void*), void*);
void TF_RegisterKernelBuilder(const char*, void*, void*);
}

static void pass_on(void*, void* context) {
  void* status = TF_NewStatus();
  void* tensor;
  TF_GetInput(context, 0, &tensor, status);
  TF_SetOutput(context, 0, tensor, status);
  TF_DeleteTensor(tensor);
  TF_DeleteStatus(status);
}

static bool registered = [] {
  void* status = TF_NewStatus();
  void* op = TF_NewOpDefinitionBuilder("PassOn");
  TF_OpDefinitionBuilderAddInput(op, "x: float");
  TF_OpDefinitionBuilderAddOutput(op, "y: float");
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder(
      "PassOn", TF_NewKernelBuilder("PassOn", "CPU", nullptr, pass_on, nullptr), status);
  return true;
}();
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++ to compile an op with")
def test_a_custom_op_is_flagged_and_reaches_the_second_process(tmp_path):
    (tmp_path / "op.cc").write_text(OP_SOURCE)
    flags = tf.sysconfig.get_link_flags()
    subprocess.run(
        ["g++", "-shared", "-fPIC", "op.cc", "-o", "op.so", *flags], cwd=tmp_path, check=True
    )
    script = """
        from finalizer.base.imports import quick_imports
        with quick_imports():
            import finalizer, json, tensorflow as tf
        library = tf.load_op_library("./op.so")
        for name, double in {"one": lambda x: x * 2, "other": lambda x: x + x}.items():
            serve = tf.function(lambda x: library.pass_on(double(x)), [tf.TensorSpec([None])])
            tf.saved_model.save(tf.Module(), name, serve)
        report = finalizer.verify("one", "other", server="embedded").to_dict()
        from finalizer.serving.embedded.worker import worker
        print(json.dumps([report, worker(False).start().pid]))
    """
    report, child = run_script(tmp_path, script)
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
    assert sorted(report["onednn"]) == ["off", "on"]
    assert [(flag["kind"], "PassOn" in flag["message"]) for flag in report["flags"]] == [
        ("custom_op", True)
    ]


def edited(source, path, edit):
    """A copy of a model, after edit(graph_def)."""
    file = shutil.copytree(source, path) / "saved_model.pb"
    proto = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    edit(proto.meta_graphs[0].graph_def)
    file.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("device", ["/gpu:3", "/job:ps/task:1"])
def test_a_pinned_model_is_a_reference_but_cannot_be_served(server, device, exported, tmp_path):
    def pin(graph_def):
        next(node for node in graph_def.node if node.op == "MatMul").device = device

    pinned = edited(exported("tf1_examples"), tmp_path / "pinned", pin)
    assert compare(exported("tf1_examples"), pinned, server).verdict == "matches"
    with pytest.raises(CheckError, match="which a CPU server lacks") as caught:
        compare(pinned, None, server)
    assert (caught.value.blames_model, kinds(caught.value.report)) == (True, ["device"])


@pytest.mark.parametrize("server", SERVERS)
def test_an_unknown_op_matters_only_where_it_can_run(server, tmp_path):
    def rename(op):
        def edit(graph_def):
            for function in graph_def.library.function:
                for node in function.node_def:
                    node.op = "NoSuchOp" if node.op == op else node.op

        return edited(source, tmp_path / op, edit)

    unused = tf.function(lambda x: tf.sin(x), input_signature=[spec(None)])
    source = save_module(tmp_path / "source", {"unused": unused}, lambda m, x: {"y": tf.cos(x)}, X)
    assert compare(rename("Sin"), source, server).verdict == "matches"
    with pytest.raises(InputError, match="NoSuchOp"):
        compare(rename("Cos"), source, server)


@pytest.mark.parametrize("server", SERVERS)
def test_an_xla_op_outside_jit_compile_gets_the_flag(server, tmp_path):
    def serve(m, x):
        return {"y": xla.dynamic_update_slice(x, -x[:, :1], tf.constant([0, 1]))}

    assert kinds(compare(save_module(tmp_path, {}, serve, X), None, server)) == ["xla"]


def test_batching_warns_of_inputs_whose_length_varies(tmp_path):
    save_module(tmp_path, {}, lambda m, x: {"y": -x}, {"x": spec(None, None)})
    assert kinds(compare(tmp_path, None)) == []
    (flag,) = compare(tmp_path, None, batching=True).flags
    assert (flag.kind, "'x' can vary" in flag.message) == ("batching", True)


def test_a_request_that_fails_is_reported_with_its_cause(exported, tmp_path):
    def serve(m, x):
        tf.debugging.assert_less(tf.shape(x)[0], 2, message="one row at most")
        return {"y": x @ (m.a @ m.b)}

    with pytest.raises(
        MismatchError, match=r"(?s)^A request failed on the server.*one row at most"
    ):
        compare(save_module(tmp_path, FACTORS, serve, X), exported("product"))


@pytest.mark.parametrize("server", SERVERS)
def test_classify_on_raw_text_is_checked_over_predict(server, tmp_path):
    def build():
        text = v1.placeholder(tf.string, [None])
        scores = tf.gather(weights(9, 2), tf.strings.to_hash_bucket_fast(text, 9))
        return {"serving_default": v1.saved_model.classification_signature_def(text, None, scores)}

    (signature,) = compare(save_graph(tmp_path / "model", build), None, server).signatures
    assert (signature.status, signature.methods) == ("verified", ["Predict"])


@pytest.mark.parametrize("server", SERVERS)
def test_a_dropped_nan_is_a_warning_that_names_the_output(server, tmp_path):
    def export(name, clean):
        return save_module(tmp_path / name, {}, lambda m, x: {"y": clean(x), "z": -x}, X)

    keeps = export("keeps", lambda x: x * np.float32(1))
    drops = export("drops", lambda x: tf.where(tf.math.is_nan(x), 0.0, x))
    report = compare(drops, keeps, server)
    ((flag,), verdict) = report.flags, report.verdict
    assert (verdict, flag.kind, flag.is_fatal) == ("matches", "unusual_request", False)
    assert [word in flag.message for word in ("'y'", "nan in 'x'", "'z'")] == [True, True, False]


@pytest.mark.parametrize("server", SERVERS)
def test_a_nan_that_the_source_drops_too_is_no_finding(server, tmp_path):
    def export(name):
        def serve(m, x):
            return {"y": tf.nn.relu(tf.nn.bias_add(x @ m.a, m.c)) @ m.b}

        return save_module(tmp_path / name, {**FACTORS, "c": weights(6)}, serve, X)

    assert compare(export("one"), export("other"), server).flags == []
