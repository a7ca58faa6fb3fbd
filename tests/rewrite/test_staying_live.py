"""What must never be cached, and effects that must survive."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.graph import ops
from finalizer.rewrite.analysis.resources import classify_resources
from finalizer.rewrite.load import load_model
from finalizer.storage.saved_model import SavedModel
from tests.rewrite.outcome import Outcome
from tests.rewrite.small_graphs import meta_graph_of
from tests.small_models import save_graph, spec, weights

v1 = tf.compat.v1
AB = {"a": weights(4, 6), "b": weights(6, 3)}
X = {"x": weights(2, 4)}


def product(m, x):
    return x @ (m.a @ m.b)


def function(body):
    return tf.function(body, autograph=False)


def bump(m):
    m.a.assign_add(tf.ones_like(m.a))
    return tf.constant(1)


WRITERS = {
    "directly": bump,
    "in nested functions": lambda m: function(lambda: function(lambda: bump(m))())(),
    "in a branch": lambda m: tf.cond(m.b[0, 0] < 99, lambda: bump(m), lambda: tf.constant(0)),
    "in a case": lambda m: tf.switch_case(tf.rank(m.b) - 1, [lambda: 0, lambda: bump(m)]),
    "in a loop": lambda m: tf.while_loop(lambda i: i < 2, lambda i: i + bump(m), [0])[0],
    "in a loop's condition": lambda m: tf.while_loop(lambda i: i < bump(m), lambda i: i + 1, [0])[
        0
    ],
    "by scatter": lambda m: m.a.scatter_nd_add([[0, 0]], [1.0]),
    "under XLA": lambda m: tf.function(lambda: bump(m), jit_compile=True)(),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_variable_that_another_signature_writes(rewritten, writer):
    write = (lambda m: {"done": WRITERS[writer](m)}, {})
    outcome = rewritten(AB, product, X, others={"write": write})
    before = outcome.assert_same(X)["y"]
    outcome.assert_same({}, "write")
    assert not np.allclose(outcome.assert_same(X)["y"], before)
    assert "the signature write may write it" in outcome.reasons()


def test_a_variable_written_through_a_handle_that_a_branch_returns(rewritten):
    def write(m, x):
        handle = tf.cond(x > 0, lambda: m.a.handle, lambda: m.spare.handle)
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=m.a * 2)]):
            return {"done": tf.identity(x)}

    variables = {**AB, "spare": weights(4, 6, seed=1)}
    outcome = rewritten(variables, product, X, others={"write": (write, {"x": spec()})})
    outcome.assert_same({"x": np.array(1, "float32")}, "write")
    outcome.assert_same(X)
    assert "a" in [each.name for each in outcome.changes.declined]


def add_to(handle):
    with tf.control_dependencies([tf.raw_ops.AssignAddVariableOp(resource=handle, value=1.0)]):
        return tf.constant(1)


def loop(body, *values):
    """Unlike tf.while_loop, it lets a handle change places. It runs `body` twice."""
    specs = [tf.TensorSpec([], tf.int32), *(tf.TensorSpec([], tf.resource) for _ in values)]
    test = function(lambda i, *_: i < 2).get_concrete_function(*specs)
    step = function(lambda i, *rest: (i + 1, *body(*rest))).get_concrete_function(*specs)
    return tf.raw_ops.While(input=[0, *values], cond=test, body=step)[1:]


def write_first_and_swap(p, q):
    add_to(p)
    return q, p


def in_dataset(use):
    return tf.data.Dataset.range(2).map(lambda _: use()).reduce(0, lambda total, _: total + 1)


HANDLE_ROUTES = {
    "swapped in a loop": (lambda a, b: loop(write_first_and_swap, b.handle, a.handle), set()),
    "past an idle loop": (
        lambda a, b: add_to(loop(lambda p, q: (q, q), a.handle, b.handle)[0]),
        set(),
    ),
    "beside a written one": (
        lambda a, b: add_to(loop(lambda *both: both, a.handle, b.handle)[1]),
        {"a"},
    ),
    "written by a dataset": (lambda a, b: in_dataset(lambda: add_to(a.handle)), {"b"}),
    "read by a dataset": (lambda a, b: in_dataset(a.read_value), {"a", "b"}),
    "given to an unknown op": (lambda a, b: tf.raw_ops.Pack(values=[a.handle]), {"b"}),
}


@pytest.mark.parametrize(("route", "fixed"), HANDLE_ROUTES.values(), ids=HANDLE_ROUTES)
def test_only_a_handle_whose_every_use_is_a_read_is_fixed(route, fixed):
    def build(x):
        a, b = (tf.Variable(1.0, name=name) for name in "ab")
        with tf.control_dependencies(tf.nest.flatten(route(a, b))):
            return x * (a + b)

    model = load_model(SavedModel("small", meta_graph_of(build, x=[])), None)
    model.variables = dict.fromkeys("ab")
    assert classify_resources(model).fixed == fixed


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_tf1_writes_keep_their_order(rewritten_graph, resource, gated, tf1_control_flow):
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        a = v1.get_variable("a", initializer=AB["a"], use_resource=resource)

        def write():
            return tf.reduce_sum(v1.scatter_add(a, [0], tf.ones([1, 6])))

        with tf.control_dependencies(
            [tf.cond(x[0, 0] < 99, write, lambda: 0.0) if gated else write()]
        ):
            return {"x": x}, {"y": x @ (a.read_value() @ AB["b"])}

    outcome = rewritten_graph(build, X)
    assert not np.allclose(outcome.assert_same(X)["y"], outcome.assert_same(X)["y"])


def test_a_variable_that_the_init_op_writes(tmp_path):
    def build():
        x, a = v1.placeholder(tf.float32, [None, 4]), tf.Variable(AB["a"], name="a")
        v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, a.assign(a * 2).op)
        outputs = {"y": x @ (a @ AB["b"])}
        return {"serving_default": v1.saved_model.predict_signature_def({"x": x}, outputs)}

    outcome = Outcome(save_graph(tmp_path / "model", build), X)
    np.testing.assert_allclose(outcome.assert_same(X)["y"], 2 * X["x"] @ AB["a"] @ AB["b"], 1e-4)
    assert "written while the model loads" in outcome.reasons()


def test_a_second_handle_to_a_variable_is_the_same_variable(rewritten_graph):
    def build():
        x, a = v1.placeholder(tf.float32, [None, 4]), tf.Variable(AB["a"], name="a")
        alias = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[4, 6], shared_name="a")
        write = tf.raw_ops.AssignAddVariableOp(resource=alias, value=tf.ones([4, 6]))
        with tf.control_dependencies([write]):
            return {"x": x}, {"y": x @ (a.read_value() @ AB["b"])}

    outcome = rewritten_graph(build, X)
    assert not np.allclose(outcome.assert_same(X)["y"], outcome.assert_same(X)["y"])


def test_random_values_differ_between_requests(rewritten):
    outcome = rewritten(AB, lambda m, x: x @ (tf.nn.dropout(m.a, 0.5) @ m.b), X, compare=False)
    answers = {outcome.model.run("serving_default", X)["y"].tobytes() for _ in range(5)}
    assert len(answers) > 1
    assert "it is random" in outcome.reasons()


def test_a_file_is_read_where_the_model_runs(rewritten, tmp_path):
    path = tmp_path / "scale"
    path.write_text("2")
    outcome = rewritten(
        AB, lambda m, x: x @ (m.a * tf.strings.to_number(tf.io.read_file(str(path)))), X
    )
    path.write_text("5")
    answer = outcome.saved.load().run("serving_default", X)["y"]
    np.testing.assert_allclose(answer, 5 * X["x"] @ AB["a"], rtol=1e-4)
    assert "reads a file" in outcome.reasons()


def test_a_table_from_a_file_outside_the_model_is_read_at_each_load(tmp_path):
    words = tmp_path / "words"
    words.write_text("a\nb\n")

    def build():
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64, shared_name="t")
        fill = tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table, filename=str(words), key_index=-2, value_index=-1
        )
        v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, fill)
        row = tf.raw_ops.LookupTableFindV2(table_handle=table, keys="a", default_value=np.int64(0))
        outputs = {"y": tf.gather(tf.Variable(AB["a"]), row)}
        return {
            "serving_default": v1.saved_model.predict_signature_def({"x": tf.constant(0)}, outputs)
        }

    outcome = Outcome(save_graph(tmp_path / "model", build), {"x": np.array(0, "int32")})
    words.write_text("b\na\n")
    answer = outcome.saved.load().run("serving_default", outcome.request)["y"]
    np.testing.assert_array_equal(answer, AB["a"][1])


def test_a_mutable_table_keeps_its_contents_and_stays_writable(rewritten):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    table.insert("scale", 3.0)

    def write(m):
        m.table.insert("scale", 7.0)
        return {"size": m.table.size()}

    def serve(m, x):
        return product(m, x) * m.table.lookup(tf.constant("scale"))

    outcome = rewritten({**AB, "table": table}, serve, X, others={"write": (write, {})})
    before = outcome.assert_same(X)["y"]
    outcome.assert_same({}, "write")
    np.testing.assert_allclose(outcome.assert_same(X)["y"], before * 7 / 3, rtol=1e-5)
    assert "mutable table" in outcome.reasons()
    assert np.abs(before).min() > 0
    assert Outcome(outcome.folder, X).changes.cached == []


@pytest.mark.parametrize("fed", ["default", "computed", "variable"])
def test_a_tensor_that_a_signature_names_as_an_input(rewritten_graph, fed):
    def build():
        a = v1.get_variable("a", initializer=AB["a"], use_resource=False)
        given = {
            "default": v1.placeholder_with_default(a * 2, [4, 6]),
            "computed": tf.tanh(a),
            "variable": tf.convert_to_tensor(a),
        }[fed]
        return {"given": given}, {"y": given @ AB["b"]}

    request = {"given": weights(4, 6, seed=5)}
    answer = rewritten_graph(build, request).assert_same(request)["y"]
    np.testing.assert_allclose(answer, request["given"] @ AB["b"], rtol=1e-4)


def guard_input(m, x):
    tf.debugging.assert_less(x, 100.0, message="too large")
    return product(m, x)


def guard_only_the_weights_side(m, x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 100.0, message="too large")]):
        return m.a @ m.b


def guard_in_a_function(m, x):
    @function
    def guard():
        tf.debugging.assert_less(x, 100.0, message="too large")

    guard()
    return function(lambda: m.a @ m.b)()


@pytest.mark.parametrize("serve", [guard_input, guard_only_the_weights_side, guard_in_a_function])
def test_assertions_still_fire(rewritten, serve):
    outcome = rewritten(AB, serve, X)
    assert len(outcome.changes.cached) == 1
    assert "too large" in outcome.assert_same_error({"x": X["x"] + 200})


def test_an_assertion_on_the_weights_still_fails(rewritten):
    def serve(m, x):
        tf.debugging.assert_positive(m.a @ m.b, message="not positive")
        return product(m, x)

    assert "not positive" in rewritten(AB, serve, X, compare=False).assert_same_error(X)


def test_weights_only_work_that_fails_still_fails(rewritten):
    broken = (lambda m: {"y": tf.linalg.inv(m.a[:, :4] * 0)}, {})
    outcome = rewritten(AB, product, X, others={"broken": broken})
    assert "not invertible" in outcome.assert_same_error({}, "broken")
    assert "computing it fails" in outcome.reasons()
    assert outcome.products == 1


def test_an_xla_call_passes_through_untouched(rewritten):
    def serve(m, x):
        return tf.function(lambda x: x @ (m.a @ m.b), jit_compile=True)(x @ tf.tanh(m.c))

    outcome = rewritten({**AB, "c": weights(4, 4)}, serve, X)
    assert [tensor.name for tensor in outcome.changes.cached] == ["Tanh"]
    assert "XLA" in outcome.reasons()
    (kept,) = outcome.saved.meta_graph.graph_def.library.function
    assert kept in outcome.source.meta_graph.graph_def.library.function


@pytest.mark.parametrize(
    "op",
    [
        *("ReadFile", "MatchingFiles", "PyFuncStateless", "PlaceholderWithDefault", "Assign"),
        *("AssignAdd", "ScatterUpdate", "ApplyAdam", "FractionalMaxPool", "Timestamp"),
        "SomeoneElsesOp",
    ],
)
def test_ops_that_only_look_pure(op):
    assert not ops.is_pure(op)


@pytest.mark.parametrize("target", [lambda m: m.big @ m.big, lambda m: m.big.value()])
def test_a_tensor_that_an_op_changes_in_place(rewritten, target):
    def serve(m, x):
        return tf.raw_ops.InplaceAdd(x=target(m), i=[0], v=x) + 0.5 * tf.reduce_sum(m.big)

    outcome = rewritten({"big": weights(40, 40)}, serve, {"x": weights(1, 40)}, compare=False)
    assert "changes it in place" in outcome.reasons()
    assert "matmul" not in [tensor.name for tensor in outcome.changes.cached]


def test_a_function_called_from_tf1_waits_for_all_its_inputs(rewritten_graph):
    def build():
        x, a = v1.placeholder(tf.float32, [None, 4]), tf.Variable(AB["a"], name="a")
        slow = tf.reduce_sum(tf.linalg.inv(weights(300, 300) + x[0, 0]))
        with tf.control_dependencies([slow]):
            written = tf.sin(a.assign_add(tf.ones([4, 6])))
        return {"x": x}, {"y": function(lambda _: a * 2)(written)}

    outcome = rewritten_graph(build, X, compare=False)
    answer = outcome.model.run("serving_default", X)["y"]
    np.testing.assert_allclose(answer, (AB["a"] + 1) * 2, rtol=1e-6)


def test_work_behind_a_tf1_assertion_is_cached(rewritten_graph, tf1_control_flow):
    def build():
        x, m = v1.placeholder(tf.float32, [None, 4]), tf.Module()
        m.a, m.b = (tf.Variable(value, name=name) for name, value in AB.items())
        return {"x": x}, {"y": guard_only_the_weights_side(m, x)}

    outcome = rewritten_graph(build, X)
    assert outcome.products == 0
    assert "too large" in outcome.assert_same_error({"x": X["x"] + 200})


def test_an_assertion_in_a_branch_of_a_tf1_graph_still_fires(rewritten_graph):
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        with tf.control_dependencies([tf.debugging.assert_less(x, 100.0, message="too large")]):
            return {"x": x}, {"y": x * 2}

    assert "too large" in rewritten_graph(build, X).assert_same_error({"x": X["x"] + 200})


def test_a_branch_that_adds_a_tensor_to_its_guarded_copy(rewritten):
    def serve(m, x):
        with tf.control_dependencies([tf.debugging.assert_less(x[0, 0], 100.0)]):
            copy = tf.identity(x)
        return tf.cond(x[0, 0] < 50, lambda: copy + x, lambda: -x)

    np.testing.assert_allclose(rewritten(AB, serve, X).assert_same(X)["y"], 2 * X["x"])
