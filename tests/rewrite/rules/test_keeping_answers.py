"""Ways in which a correct-looking rewrite changes answers that ordinary inputs never show."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.rewrite import pipeline
from finalizer.rewrite.passes.base import Pass
from finalizer.runtime.meta_graph import all_nodes
from tests.small_models import save_module, spec, weights

f32 = np.float32

# What TensorFlow makes of arithmetic on constants, each with an input where that shows.
REGROUPED = {
    "reciprocal": (lambda m, x: tf.floor(x / m.a), [41, 0], [41, 82, 164]),
    "threshold": (lambda m, x: x / m.a >= 1, [55, 0], [55]),
    "two offsets": (lambda m, x: (x - m.a) - m.b, [1.7e9, 37.5], [1.7e9]),
    "an offset and a literal": (lambda m, x: (x - m.a) - 37.5, [1.7e9, 0], [1.7e9]),
    "two scales": (lambda m, x: x * m.a * m.b, [1e30, 1e30], [1e-30]),
    "times zero": (lambda m, x: x * m.a, [0, 0], [np.nan, 1]),
    "a cached divisor": (lambda m, x: tf.floor(x / (m.a + m.b)), [40, 1], [41, 82, 164]),
}


@pytest.mark.parametrize("case", REGROUPED)
def test_arithmetic_on_small_weights_is_not_regrouped(rewritten, case):
    serve, (a, b), x = REGROUPED[case]
    outcome = rewritten({"a": f32(a), "b": f32(b)}, serve, {"x": f32(x)}, compare=False)
    expected, actual = (
        m.run("serving_default", outcome.request) for m in (outcome.source, outcome.model)
    )
    np.testing.assert_array_equal(actual["y"], expected["y"])


def test_an_integer_that_is_cast_on_each_request_stays_a_variable(rewritten):
    def serve(m, x):
        return tf.floor(x / tf.cast(m.n, tf.float32, name="cast"))

    outcome = rewritten({"n": np.int32(41)}, serve, {"x": f32([41])}, forbid="cast")
    assert outcome.assert_same(outcome.request)["y"] == 1


def test_a_kernel_and_its_bias_become_constants_and_a_layer_norms_weights_do_not(rewritten):
    def serve(m, x):
        y = tf.nn.bias_add(x @ m.kernel, m.bias)
        mean, variance = tf.nn.moments(tf.tanh(y), [1], keepdims=True)
        return tf.nn.batch_normalization(tf.tanh(y), mean, variance, m.beta, m.gamma, 1e-12)

    variables = {
        "kernel": weights(4, 6),
        "bias": weights(6),
        "gamma": weights(6, seed=1),
        "beta": weights(6, seed=2),
    }
    outcome = rewritten(variables, serve, {"x": weights(2, 4)})
    assert sorted(key.partition("/")[0] for key in outcome.stored) == ["beta", "gamma"]


DIFFERENCES = f32(np.concatenate([np.eye(4), -np.eye(4)]))
CANCELLING = {
    "matrix chain": lambda m, x: (x @ m.d) @ m.w,
    "scale and shift": lambda m, x: (x @ m.d) * m.w[:, 0],
}


@pytest.mark.parametrize("rule", CANCELLING)
@pytest.mark.parametrize("factor", [1, 0.125])
def test_an_exact_cancellation_is_kept(rewritten, rule, factor):
    request = {"x": f32(1e6) + np.round(weights(4, 8) * 3)}
    outcome = rewritten(
        {"d": DIFFERENCES * f32(factor), "w": weights(4, 2)}, CANCELLING[rule], request
    )
    assert "exact differences" in outcome.reasons(rule)


def test_a_zero_adapter_is_no_cancellation(rewritten):
    variables = {"w": weights(8, 8), "a": weights(8, 2), "b": np.zeros((2, 8), "float32")}
    outcome = rewritten(variables, lambda m, x: x @ m.w + x @ m.a @ m.b, {"x": weights(2, 8)})
    assert outcome.products == 1


def in_a_process(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_nan_survives_a_folded_dense_layer_with_onednn_and_the_graph_is_reproducible(tmp_path):
    def serve(m, x):
        hidden = (x @ m.w) * m.gamma + m.beta
        wide = tf.tanh(tf.gather(m.w, tf.argmax(x, 1)) * m.gamma)
        return {
            "relu": tf.nn.relu(hidden),
            "relu6": tf.nn.relu6(x @ m.v * m.beta + 1),
            "wide": wide,
        }

    variables = {
        "w": weights(32, 64),
        "v": weights(32, 64, seed=1),
        "gamma": weights(64),
        "beta": weights(64, seed=1),
    }
    source = save_module(tmp_path / "source", variables, serve, {"x": spec(None, 32)})
    code = """if True:
        import sys, finalizer, numpy as np, tensorflow as tf
        finalizer.finalize(*sys.argv[1:], verify=False)
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            graph = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[2])
            signature = graph.signature_def["serving_default"]
            feed = {signature.inputs["x"].name: np.full((2, 32), np.nan)}
            outputs = [signature.outputs[key].name for key in ("relu", "relu6")]
            print(np.isnan(session.run(outputs, feed)).all())
    """
    other = tmp_path / "other"
    assert (
        in_a_process(code, source, other, TF_ENABLE_ONEDNN_OPTS="1", PYTHONHASHSEED="1") == "True\n"
    )
    report = finalizer.finalize(source, tmp_path / "here", verify=False)
    assert "scale and shift" in {each.rule for each in report.rewrites}
    assert (tmp_path / "here/saved_model.pb").read_bytes() == (
        other / "saved_model.pb"
    ).read_bytes()


BIG = {"a": weights(40, 40)}
X = {"x": weights(2, 40)}


@pytest.mark.parametrize("device", ["/gpu:3", "/job:ps/task:1", "/cpu:2"])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_pin_that_a_cpu_server_lacks_is_dropped(tmp_path, device, in_a_loop):
    def step(m, y):
        with tf.device(device):
            return tf.nn.relu(y @ (m.a @ m.a))

    def serve(m, x):
        if in_a_loop:
            return {
                "y": tf.while_loop(
                    lambda y: True, lambda y: [step(m, y)], [x], maximum_iterations=2
                )[0]
            }
        return {"y": step(m, x)}

    source = save_module(tmp_path / "source", BIG, serve, {"x": spec(None, 40)})
    report = finalizer.finalize(source, tmp_path / "out", verify=False)
    assert len(report.unpinned) == 1
    assert f"unpinned from {report.unpinned[0]}" in report.notes[-1]
    with (
        tf.Graph().as_default(),
        tf.compat.v1.Session(config=tf.compat.v1.ConfigProto()) as session,
    ):
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
    assert {node.device for node in all_nodes(meta_graph.graph_def)} <= {"", "/device:CPU:0"}


def test_an_op_with_no_cpu_kernel_stays_in_its_function(rewritten):
    def on_a_tpu(m, x):
        return {"y": x @ m.a, "core": tf.raw_ops.TPUOrdinalSelector()}

    others = {"tpu": (on_a_tpu, {"x": spec(None, 40)})}
    outcome = rewritten(BIG, lambda m, x: x @ (m.a @ m.a), X, others=others)
    assert outcome.products == 1
    assert "TPUOrdinalSelector has no CPU kernel" in outcome.reasons()


def test_work_in_a_batched_function_is_cached(rewritten_graph):
    def build():
        x, a = tf.compat.v1.placeholder(tf.float32, [None, 40]), tf.Variable(BIG["a"])
        batched = tf.nondifferentiable_batch_function(1, 64, 100)(lambda x: x @ (a @ a))
        return {"x": x}, {"y": batched(x)}

    outcome = rewritten_graph(build, X)
    assert (outcome.rules, outcome.reasons()) == (["hoist"], "")
    nodes = list(all_nodes(outcome.saved.meta_graph.graph_def))
    assert [node.op for node in nodes].count("MatMul") == 1


@pytest.mark.parametrize("writes", [False, True])
def test_a_dataset_function_is_a_writer_only_if_it_writes(rewritten, writes):
    def serve(m, x):
        def each(row):
            return row * m.a.assign_add(m.a)[0] if writes else row * m.a[0]

        rows = tf.data.Dataset.from_tensor_slices(x).map(each).batch(8).get_single_element()
        return rows @ (m.a @ m.a)

    outcome = rewritten(BIG, serve, X, compare=not writes)
    assert ("may write" in outcome.reasons(), bool(outcome.changes.cached)) == (writes, not writes)
    assert writes or "tf.data" in outcome.reasons()


def test_every_cached_name_works_in_force_and_forbid(tmp_path):
    def serve(m, x):
        table = tf.tanh(tf.gather(m.a, tf.argmax(x, 1)) @ m.b)
        return {"y": (x @ m.a) @ m.b, "z": table, "w": x @ tf.sin(m.b) * m.a[0]}

    variables = {**BIG, "b": weights(40, 40, seed=1)}
    source = save_module(tmp_path / "source", variables, serve, {"x": spec(None, 40)})
    names = [each.name for each in finalizer.inspect(source).cached]
    assert len(names) >= 2
    for name in names:
        assert name in [each.name for each in finalizer.inspect(source, force=name).cached]
        assert name not in [each.name for each in finalizer.inspect(source, forbid=name).cached]
    with pytest.raises(finalizer.InputError, match="no tensor named"):
        finalizer.inspect(source, forbid=f"{names[0]}x")


def test_all_failing_work_is_found_in_one_attempt(rewritten, monkeypatch):
    def serve(m, x):
        return tf.add_n([x * tf.gather(m.a, m.far + i) for i in range(5)])

    attempts, run_passes = [], pipeline.run_passes
    monkeypatch.setattr(pipeline, "run_passes", lambda w: attempts.append(run_passes(w)))
    outcome = rewritten({**BIG, "far": np.int32(50)}, serve, X, compare=False)
    assert (len(attempts), outcome.reasons().count("computing it fails")) == (2, 5)


def test_given_requests_set_the_sizes_that_are_priced(tmp_path):
    def serve(m, ids):
        return {"y": tf.tanh(tf.gather(m.table, ids) @ m.w)}

    variables = {"table": weights(4000, 64), "w": weights(64, 128)}
    source = save_module(tmp_path / "source", variables, serve, {"ids": spec(None, dtype=tf.int32)})
    for rows, rules in ((1, []), (2000, ["per-id table"])):
        report = finalizer.inspect(source, inputs={"ids": np.zeros(rows, "int32")})
        assert [each.rule for each in report.rewrites] == rules


def test_a_pass_with_a_bug_is_left_out_and_named(rewritten, monkeypatch, caplog):
    apply = Pass.apply

    def half_done(each, workspace):
        if each.name == "matrix chain":
            workspace.graph.remove(list(workspace.live_nodes({"MatMul"})))
            raise KeyError("gone")
        return apply(each, workspace)

    monkeypatch.setattr(Pass, "apply", half_done)
    variables = {"a": weights(8, 8), "b": weights(8, 8, seed=1)}
    outcome = rewritten(variables, lambda m, x: x @ m.a @ m.b * 2, {"x": weights(2, 8)})
    assert outcome.rules == ["scale and shift"]
    assert "KeyError('gone'), which is a bug" in outcome.reasons("matrix chain")
    assert "The rule 'matrix chain' is left out" in caplog.text
