import numpy as np
import pytest
import tensorflow as tf

from finalizer.runtime.meta_graph import all_nodes
from tests.small_models import weights

v1 = tf.compat.v1
AB = {"a": weights(40, 50) / 7, "b": weights(50, 40) / 7}


def request(n):
    return {"x": weights(2, 40), "n": np.array(n, "int32")}


def repeat(n, step, x):
    return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, step(y)), [0, x])[1]


def step(m):
    return lambda y: tf.sin(y @ tf.tanh(tf.matmul(m.a, m.b)))


SHAPES = {
    "loop": lambda m, x, n: repeat(n, step(m), x),
    "branch": lambda m, x, n: tf.cond(n > 0, lambda: step(m)(x), lambda: -x),
    "both branches": lambda m, x, n: tf.cond(n > 0, lambda: step(m)(x), lambda: -step(m)(x)),
    "loop in a loop": lambda m, x, n: repeat(n, lambda y: repeat(2, step(m), y), x),
    "branch in a loop": lambda m, x, n: repeat(
        n, lambda y: tf.cond(n > 1, lambda: step(m)(y), lambda: -y), x
    ),
    "loop in a branch": lambda m, x, n: tf.cond(n > 0, lambda: repeat(n, step(m), x), lambda: x),
}
TF2_SHAPES = {
    **SHAPES,
    "case": lambda m, x, n: tf.switch_case(n, [lambda: x, lambda: -x, lambda: step(m)(x)]),
    "call in a loop": lambda m, x, n: repeat(n, tf.function(step(m), autograph=False), x),
    "condition": lambda m, x, n: tf.while_loop(
        lambda i: i < tf.cast(n, "float32") * tf.norm(tf.tanh(m.a @ m.b)), lambda i: i + 20, [0.0]
    )[0],
}


def assert_hoisted(outcome):
    for n in (0, 1, 3):
        outcome.assert_same(request(n))
    assert "hoist" in outcome.rules
    assert all(node.op != "Tanh" for node in all_nodes(outcome.saved.meta_graph.graph_def))
    assert outcome.count("Tanh") == 0
    assert sorted(outcome.changes.dropped) == ["a", "b"]
    assert list(outcome.stored.values()) in ([[40, 40]], [[]])


@pytest.mark.parametrize("shape", TF2_SHAPES)
def test_work_leaves_loops_and_branches(rewritten, shape):
    outcome = rewritten(AB, TF2_SHAPES[shape], request(2), exact=True)
    assert_hoisted(outcome)
    fed = {key: tf.constant(value) for key, value in request(2).items()}
    loaded = tf.saved_model.load(str(outcome.folder))
    answer = loaded.signatures["serving_default"](**fed)["y"]
    np.testing.assert_allclose(answer, outcome.assert_same(request(2))["y"], atol=1e-5)


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_work_leaves_tf1_frames(rewritten_graph, tf1_control_flow, shape, resource):
    def build():
        m = tf.Module()
        m.a, m.b = (v1.get_variable(k, initializer=v, use_resource=resource) for k, v in AB.items())
        inputs = {"x": v1.placeholder(tf.float32, [None, 40]), "n": v1.placeholder(tf.int32, [])}
        return inputs, {"y": SHAPES[shape](m, **inputs)}

    outcome = rewritten_graph(build, request(2))
    assert any(node.op == "Switch" for node in outcome.source.meta_graph.graph_def.node)
    assert_hoisted(outcome)


def test_a_loop_on_weights_alone_is_cached_whole(rewritten):
    outcome = rewritten(AB, lambda m, x, n: x @ repeat(3, step(m), m.b[:40]), request(0))
    assert (outcome.products, outcome.count("Sin")) == (1, 0)


def test_a_weight_that_the_loop_changes_stays(rewritten):
    def serve(m, x, n):
        def body(i, y, w):
            return i + 1, y @ tf.tanh(w), w / 2

        return tf.while_loop(lambda i, *_: i < n, body, [0, x, m.a @ m.b])[1]

    outcome = rewritten(AB, serve, request(3))
    assert (outcome.rules, outcome.count("Tanh")) == ([], 3)


def test_a_variable_that_the_loop_writes_stays(rewritten):
    def serve(m, x, n):
        return repeat(n, lambda y: y @ tf.tanh(m.a.assign(m.a * 0.9) @ m.b), x)

    outcome = rewritten(AB, serve, request(3))
    assert (outcome.rules, outcome.count("Tanh")) == ([], 3)


def test_work_that_uses_the_counter_stays(rewritten):
    def serve(m, x, n):
        def body(i, y):
            return i + 1, y + tf.tanh(m.b[i])

        return tf.while_loop(lambda i, _: i < n, body, [0, x])[1]

    assert rewritten(AB, serve, request(3)).count("Tanh") == 3


def test_work_that_would_fail_stays_in_its_branch(rewritten):
    def serve(m, x, n):
        return tf.cond(n > 0, lambda: x @ tf.linalg.inv((m.a @ m.b) * 0), lambda: x)

    outcome = rewritten(AB, serve, request(0))
    assert "not invertible" in outcome.assert_same_error(request(1))
    assert "computing it fails" in outcome.reasons()
    assert sorted(outcome.changes.dropped) == ["a", "b"]


@pytest.mark.parametrize("options", [{"max_growth_bytes": 0}, {"forbid": ("*outer",)}])
def test_work_that_is_not_cached_stays_in_its_branch(rewritten, options):
    def serve(m, x, n):
        return tf.cond(n > 0, lambda: x @ tf.matmul(m.u, m.v, name="outer"), lambda: x)

    outcome = rewritten({"u": weights(40, 1), "v": weights(1, 40)}, serve, request(1), **options)
    assert (outcome.products, outcome.count("MatMul", request=request(0))) == (2, 0)


def test_an_assertion_in_a_loop_still_fires(rewritten):
    def serve(m, x, n):
        def guarded(y):
            tf.debugging.assert_less(n, 5, message="too many")
            return step(m)(y)

        return repeat(n, guarded, x)

    outcome = rewritten(AB, serve, request(2))
    assert_hoisted(outcome)
    assert "too many" in outcome.assert_same_error(request(7))
