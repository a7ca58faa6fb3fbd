"""Shapes, costs and rules inside the bodies of branches and loops."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.hoist import functions
from finalizer.rewrite.pipeline import Rewriter
from finalizer.runtime.meta_graph import all_nodes
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import spec, weights

W = {name: weights(32, 32, seed=seed) / 6 for seed, name in enumerate("abcd")}
W |= {"s": weights(32), "t": weights(32, seed=1), "table": weights(600, 32)}


def request(n, rows=3, width=32):
    return {"x": weights(rows, width), "n": np.array(n, "int32")}


def repeat(n, step, x, **options):
    return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, step(y)), [0, x], **options)[1]


def normalised(m, x):
    return tf.tanh(x @ m.a * m.s + m.t)


PLACES = {
    "branch": lambda f, x, n: tf.cond(n > 0, lambda: f(x), lambda: -x),
    "both sides": lambda f, x, n: tf.cond(n > 0, lambda: f(x), lambda: -f(x)),
    "case": lambda f, x, n: tf.switch_case(n, [lambda: x, lambda: f(x), lambda: -x]),
    "loop": lambda f, x, n: repeat(n, f, x),
    "loop invariant": lambda f, x, n: repeat(n, lambda y: y + f(x), x),
    "branch in a loop": lambda f, x, n: repeat(n, lambda y: PLACES["branch"](f, y, n - 1), x),
    "loop in a branch": lambda f, x, n: PLACES["branch"](lambda y: repeat(n, f, y), x, n),
    "after a branch": lambda f, x, n: f(PLACES["branch"](tf.sin, x, n)),
    "after a loop": lambda f, x, n: f(repeat(n, tf.sin, x)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_rule_fires_in_each_place(rewritten, place):
    outcome = rewritten(
        W, lambda m, x, n: PLACES[place](lambda y: normalised(m, y), x, n), request(1)
    )
    assert "scale and shift" in outcome.rules
    assert not any(node.op == "Mul" for node in all_nodes(outcome.saved.meta_graph.graph_def))
    for n, rows in [(0, 3), (2, 1), (3, 0), (7, 5), (-1, 2)]:
        outcome.assert_same(request(n, rows))
    fed = {key: tf.constant(value) for key, value in request(2).items()}
    answer = (loaded := tf.saved_model.load(str(outcome.folder))).signatures["serving_default"](
        **fed
    )
    np.testing.assert_allclose(answer["y"], outcome.assert_same(request(2))["y"], atol=1e-5)
    del loaded


def tower(m, ids):
    return tf.tanh(tf.tanh(tf.gather(m.table, ids) @ m.a) @ m.b)


def test_work_and_failures_stay_in_their_side(rewritten):
    def serve(m, ids, n):
        return tf.cond(n > 0, lambda: tower(m, ids), lambda: tf.zeros([1, 32]))

    def given(n, *ids):
        return {"ids": np.array(ids, "int32"), "n": np.array(n, "int32")}

    outcome = rewritten(W, serve, given(1, 5, 7))
    assert "per-id table" in outcome.rules
    assert outcome.count("Gather", request=given(0, 5)) == 0
    outcome.assert_same(given(0, 600))
    outcome.assert_same_error(given(1, 600))


def test_what_one_side_assumes_of_an_input_binds_no_other(rewritten):
    outcome = rewritten(
        W, lambda m, x, n: PLACES["branch"](lambda y: normalised(m, y), x, n), request(1)
    )
    outcome.assert_same(request(0, width=5))
    assert "shape_of_input/x" in outcome.assert_same_error(request(1, width=5))


def test_a_loop_variable_whose_shape_changes_is_not_taken_at_its_word():
    def build(x, y):
        return repeat(2, lambda h: tf.concat([h[:, :4], y[:, :4]], 1), x @ weight(8, 8))

    small = SmallGraph(build, x=[None, 8], y=[None, 8]).after(functions.PASS)
    workspace = small.workspace
    variables = [each.tensor for each, _ in workspace.regions.carried()]
    assert (None, 8) in map(workspace.declared_shapes.partial, variables)
    assert set(map(workspace.shapes.partial, variables)) == {(), (None, None)}


def test_rounding_that_the_next_trip_takes_to_a_step_is_kept(rewritten):
    def serve(m, x, n):
        def body(i, y, total):
            return i + 1, y @ m.a * m.s, total + tf.floor(y)

        return tf.while_loop(lambda i, *_: i < n, body, [0, x, x])[2]

    outcome = rewritten(W, serve, request(3))
    assert "scale and shift" not in outcome.rules
    assert "Floor" in outcome.reasons("scale and shift")


def test_a_step_in_one_side_leaves_the_other_to_the_rules(rewritten):
    def serve(m, x, n):
        return tf.cond(n > 0, lambda: normalised(m, x), lambda: tf.floor(x))

    assert "scale and shift" in rewritten(W, serve, request(1)).rules


def test_a_side_that_does_not_fit_its_input_stays_as_it_is(rewritten):
    def serve(m, x, n):
        @tf.function(input_signature=[tf.TensorSpec(None)], autograph=False)
        def any_rank(y):
            return tf.cond(tf.rank(y) == 3, lambda: y[:, :, 0] @ m.a, lambda: y @ m.a)

        return PLACES["branch"](lambda y: normalised(m, y), any_rank(x), n)

    outcome = rewritten(W, serve, request(1))
    assert "do not fit" in outcome.reasons("hoist")
    assert "scale and shift" in outcome.rules


def test_a_write_in_a_side_happens_only_there_and_in_order(rewritten):
    def serve(m, x, n):
        def side():
            m.t.assign_add(tf.ones([32]))
            return x @ m.a * m.s + m.t

        return tf.cond(n > 0, side, lambda: x) + m.t

    outcome = rewritten(W, serve, request(1))
    for n in (0, 1, 1, 0):
        outcome.assert_same(request(n))


def test_a_constant_from_outside_is_not_folded_into_a_division(rewritten):
    def serve(m, x, n):
        limit = tf.constant(41.0)
        return tf.cond(n > 0, lambda: tf.floor(x / limit) @ (m.a @ m.b), lambda: x)

    rewritten(W, serve, request(1)).assert_same(request(1) | {"x": np.full((3, 32), 41, "float32")})


def flops(build):
    return (
        SmallGraph(build, x=[None, 256], n=spec(dtype=tf.int32))
        .after(functions.PASS)
        .workspace.source_work.flops
    )


def test_a_branch_costs_its_costlier_side_and_a_loop_each_trip():
    def layer(x):
        return x @ weight(256, 256)

    once = flops(lambda x, n: layer(x))
    assert flops(lambda x, n: PLACES["both sides"](layer, x, n)) == pytest.approx(once, rel=0.01)
    assert flops(lambda x, n: repeat(5, layer, x)) == pytest.approx(5 * once, rel=0.01)
    nested = flops(lambda x, n: repeat(2, lambda y: repeat(3, layer, y), x))
    assert nested == pytest.approx(6 * once, rel=0.01)


@pytest.mark.parametrize(("trips", "is_priced"), [(lambda n: 3, True), (lambda n: n, False)])
def test_only_a_loop_of_known_length_gets_an_estimate(rewritten, trips, is_priced):
    outcome = rewritten(
        W, lambda m, x, n: repeat(trips(n), lambda y: y @ tf.tanh(m.a @ m.b), x), request(2)
    )
    assert (outcome.changes.work_saved > 0, outcome.changes.unpriced) == (
        is_priced,
        [] if is_priced else ["while"],
    )


def test_a_vetoed_branch_stays_closed(rewritten):
    outcome = rewritten(
        W, lambda m, x, n: PLACES["branch"](lambda y: normalised(m, y), x, n), request(1)
    )
    rewriter = Rewriter(outcome.original, RewriteOptions())
    (site,) = (each for each in rewriter.run(Decisions()).sites if each.rule == "hoist")
    assert rewriter.run(Decisions().with_vetoes({site: "no"})).changes.rewrites == []


def test_a_rewrite_of_both_sides_keeps_each_assertion_in_its_own(rewritten):
    def side(m, user, limit):
        with tf.control_dependencies([tf.debugging.assert_less(user, limit, message="too large")]):
            users = tf.tile(user, [500, 1])
        return tf.tanh(tf.tanh(users @ m.a) @ m.b)

    def serve(m, x, n):
        return tf.cond(n > 0, lambda: side(m, x, 100.0), lambda: side(m, x, -100.0))

    outcome = rewritten(W, serve, request(1))
    assert "once per request" in outcome.rules
    assert "too large" in outcome.assert_same_error(request(0))
