"""The check runs both sides of each guard, and a rewrite whose side never ran is left out."""

from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.check.guards.logs import read_log, with_log
from finalizer.check.guards.sides import GuardNotRunError
from finalizer.check.options import CheckOptions
from finalizer.check.reference.recording import record
from finalizer.check.run import Checker
from finalizer.check.unusual.requests import changed_requests
from finalizer.graph.patterns import constant, op
from finalizer.inputs.guard_requests import GENERAL, QUICK, Resized
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Decisions, Numerics
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes import order
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.canonical import grouped_convolutions
from finalizer.rewrite.passes.images import empty_results
from finalizer.rewrite.passes.rule import Replacement, require, rule
from finalizer.rewrite.passes.side_requests import at_least, exactly
from finalizer.rewrite.pipeline import Rewriter
from finalizer.runtime.meta_graph import signatures_of
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import save_module, spec, weights

W = {"k": weights(3, 3, 8, 8) / 8, "s": weights(8), "t": weights(8, seed=1), "a": weights(8, 8)}
W |= {"thin": weights(512, 4) / 22, "flat": weights(4, 512), "long": weights(400, 32)}
W |= {"wide": weights(512, 400) / 22, "depthwise": weights(3, 3, 8, 1)}
SEQUENCES, IMAGES = {"x": spec(None, None, 8)}, {"x": spec(None, None, None, 8)}


def export(folder, serve, specs=SEQUENCES, variables=W, **others):
    return save_module(
        folder / "m", variables, lambda m, **x: {"y": serve(m, **x)}, specs, **others
    )


def checked(source):
    """The check of one rewrite, with no search for a rewrite to leave out."""
    folder = str(source.with_name("rewritten"))
    made = Rewriter(open_saved_model(source), RewriteOptions()).run(Decisions(), folder)
    assert made.guards
    return Checker(source, CheckOptions(server="embedded")).check(folder, None, made.guards).report


@pytest.fixture
def single_position(monkeypatch):
    """Adds a rule: mean(x, 1) = x[:, 0] at a length of 1. Its parts can be spoiled."""
    usual, place = order.PASSES, order.PASSES.index(grouped_convolutions.PASS)

    def add(*, quick=1.0, general=1.0, length=1, true_on=None, false_on=None):
        @rule(op("Mean", "x", constant(1)))
        def rewrite(at, found):
            x, build = found["x"], at.build
            size = require(at.shapes.dims(x))[1]
            test = guards.Predicate(
                build.equal(build.index(build.op("Shape", [x]), [1]), length),
                exactly(at.workspace, size, 1) if true_on is None else true_on,
                at_least(at.workspace, size, 2) if false_on is None else false_on,
            )
            first = build.mul(build.index(x, [slice(None), 0]), quick)
            mean = build.mul(build.copy(at.node, at.node.inputs), general)
            return Replacement(at.editor.guard(at.node, guards.Guard(test, first, mean)), "sliced")

        added = Pass("single position", Numerics.ROUNDING, rewrite, Stage.ALGEBRA)
        monkeypatch.setattr(order, "PASSES", [*usual[:place], added, *usual[place:]])

    return add


def pooled(m, x):
    return tf.reduce_mean(x, 1) @ m.a


def single(m, x):
    """No request has more than one position at the mean."""
    return pooled(m, tf.reduce_max(x, 1, keepdims=True))


def test_a_quick_side_runs_on_the_request_of_its_rule(tmp_path, single_position):
    single_position()
    report = finalizer.finalize(export(tmp_path, pooled), tmp_path / "out", server="embedded")
    assert ([each.rule for each in report.rewrites], report.notes) == (["single position"], [])
    assert report.check.guards == 1


def test_a_damaged_quick_side_fails(tmp_path, single_position):
    single_position(quick=1.0002)  # Within the tolerance of an unusual request.
    with pytest.raises(finalizer.MismatchError, match="On a guard's own request"):
        checked(export(tmp_path, pooled))


def test_a_damaged_general_side_fails_though_no_request_reaches_it(tmp_path, single_position):
    single_position(general=1.0002)
    source = export(tmp_path, single)
    with pytest.raises(finalizer.MismatchError, match="forced to their general side"):
        checked(source)
    report = finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert not report.rewrites and "single position at Mean" in report.notes[0]


def test_a_side_is_judged_also_by_ranked_ids_alone(tmp_path, single_position):
    single_position(general=-1.0)
    with pytest.raises(finalizer.MismatchError, match="forced to their general side"):
        checked(export(tmp_path, lambda m, x: tf.argmax(single(m, x), 1)))


@pytest.mark.parametrize("spoiled", [{"true_on": ()}, {"length": -1}])
def test_a_side_that_never_ran_fails_and_is_left_out(tmp_path, single_position, spoiled):
    single_position(**spoiled)
    source = export(tmp_path, lambda m, x: pooled(m, x) @ m.a)
    with pytest.raises(GuardNotRunError, match=r"single position at Mean: .* the quick side"):
        checked(source)
    report = finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert [each.rule for each in report.rewrites] == ["matrix chain"]
    assert "single position" in report.notes[0] and "the quick side" in report.notes[0]
    assert any("the quick side" in each.reason for each in report.declined)


def test_a_side_that_feeds_only_nan_has_not_run(tmp_path, single_position):
    def serve(m, x):
        return {"nan": single(m, x) * np.nan, "y": x @ m.a}

    single_position()
    with pytest.raises(GuardNotRunError, match="reached its guard"):
        checked(save_module(tmp_path / "m", W, serve, SEQUENCES))


@pytest.mark.parametrize("general", [1.0, 1.01])
def test_sides_run_in_a_signature_that_writes_state(tmp_path, single_position, general):
    def serve(m, x):
        return single(m, x) + pooled(m, x) * m.calls.assign_add(1.0)

    single_position(general=general)
    source = export(tmp_path, serve, variables=W | {"calls": np.float32(0)})
    if general == 1:
        assert checked(source).guards == 2
    else:
        with pytest.raises(finalizer.MismatchError):
            checked(source)


def in_a_branch(m, x):
    return tf.cond(tf.size(x) > 0, lambda: single(m, x), lambda: tf.zeros([0, 8]))


def in_a_loop(m, x):
    def body(i, total):
        return i + 1, total + tf.reduce_sum(single(m, x * tf.cast(i, x.dtype)), 0)

    return tf.while_loop(lambda i, _: i < 3, body, (1, tf.zeros(8)))[1]


@pytest.mark.parametrize("serve", [in_a_branch, in_a_loop])
def test_a_guard_in_a_function_is_seen_and_forced(tmp_path, single_position, serve):
    single_position()
    assert checked(export(tmp_path / "right", serve)).guards == 1
    graph = open_saved_model(tmp_path / "right" / "rewritten").meta_graph.graph_def
    assert "Merge" not in {node.op for node in graph.node}
    single_position(general=1.01)
    with pytest.raises(finalizer.MismatchError, match="forced to their general side"):
        checked(export(tmp_path / "wrong", serve))


def test_the_request_of_a_rule_reaches_into_a_branch(tmp_path, single_position):
    def serve(m, x):
        return tf.cond(tf.size(x) > 0, lambda: pooled(m, x), lambda: tf.zeros([0, 8]))

    single_position()
    assert checked(export(tmp_path, serve)).guards == 1


def test_a_guard_in_a_branch_that_no_request_takes_has_not_run(tmp_path, single_position):
    def serve(m, x):
        return tf.cond(tf.reduce_max(x) == 12345, lambda: single(m, x), lambda: x[:, 0])

    single_position()
    with pytest.raises(GuardNotRunError, match="reached its guard"):
        checked(export(tmp_path, serve))


@dataclass(frozen=True)
class Filled:
    """A kind of change that the check does not know."""

    value: float

    def apply(self, signature, request):
        return {"x": np.full_like(request["x"], self.value)}


def test_the_request_for_the_general_side_goes_to_the_servers(tmp_path, monkeypatch):
    @rule(op("Tanh", "x"))
    def rewrite(at, found):
        x, build = found["x"], at.build
        is_odd = build.equal(build.op("Max", [x, [0, 1, 2]]), 7.0)
        test = guards.Predicate(build.op("LogicalNot", [is_odd]), (), (Filled(7),))
        quick = build.copy(at.node, [x])
        general = build.where(is_odd, x, build.copy(at.node, [x]))  # Wrong only where it is taken.
        return Replacement(at.editor.guard(at.node, guards.Guard(test, quick, general)))

    monkeypatch.setattr(order, "PASSES", [Pass("odd", Numerics.EXACT, rewrite, Stage.ALGEBRA)])
    with pytest.raises(finalizer.MismatchError, match="inputs for one side of a guard"):
        checked(export(tmp_path, lambda m, x: tf.tanh(x) @ m.a))


def normalised(m, x):
    return tf.nn.relu(tf.nn.conv2d(x, m.k, 1, "SAME") * m.s + m.t)


def padded(m, x):
    x = tf.pad(x, [[0, 0], [0, 1], [0, 1], [0, 0]])
    return tf.nn.relu(tf.nn.depthwise_conv2d(x, m.depthwise, [1, 2, 2, 1], "VALID") * m.s + m.t)


def grouped(m, x):
    convolve = tf.function(lambda x, k: tf.nn.conv2d(x, k, 1, "VALID"), jit_compile=True)
    return convolve(x, m.k[:, :, :1])


def bag(m, i):
    return tf.reduce_sum(tf.one_hot(i, 400), 1) @ m.long


def picked(m, x, i):
    return tf.gather(x @ m.wide, i, axis=1)


def scored(m, x, i):
    return tf.gather(x @ m.wide, i, batch_dims=1)


def by_user(m, x, i):
    return tf.tanh(tf.gather(x, i) @ m.wide)


ROWS, IDS, LISTS = (
    {"x": spec(None, 512)},
    spec(None, dtype="int32"),
    spec(None, None, dtype="int32"),
)
RULES = {
    "keep NaN": (normalised, IMAGES),
    "padding": (lambda m, x: padded(m, tf.nn.max_pool(x, 2, 2, "SAME")), IMAGES),
    "grouped convolution": (grouped, {"x": spec(None, 6, 6, 8)}),
    "low rank": (lambda m, x: x @ (m.thin @ m.flat), ROWS),
    "one-hot look-up": (bag, {"i": LISTS}),
    "only what is read": (picked, ROWS | {"i": IDS}),
    "only what is read, for each row": (scored, ROWS | {"i": LISTS}),
    "once per request": (by_user, ROWS | {"i": IDS}),
}


def sides(session, made, request):
    try:
        session.run("serving_default", request)
    except tf.errors.InvalidArgumentError:
        read_log(session, made)
        return {}
    return read_log(session, made)


@pytest.mark.parametrize("name", RULES)
def test_the_requests_of_a_rule_take_their_sides(tmp_path, name):
    source = open_saved_model(export(tmp_path, *RULES[name]))
    sizes = {"x": (2, 512), "i": (200,)} if name == "once per request" else {}
    ports = signatures_of(source.meta_graph)["serving_default"].inputs
    priced = [{ports[key].tensor: shape for key, shape in sizes.items()}] * 2
    options = RewriteOptions(request_shapes=tuple(priced)) if sizes else RewriteOptions()
    made = Rewriter(source, options).run(Decisions(), str(tmp_path / "out")).guards
    guard = next(each for each in made if name.startswith(each.rule))
    probe = record(source, {}).probes["serving_default"]
    with with_log(open_saved_model(tmp_path / "out"), made, ()).load() as session:
        for side in (GENERAL, QUICK):
            logs = [sides(session, made, r) for r in changed_requests(probe, guard.requests[side])]
            assert any((guard, side) in each for each in logs)


def test_guards_inside_both_sides_of_a_guard_run_too(tmp_path):
    report = checked(export(tmp_path, padded, {"x": spec(None, 8, 8, 8)}))
    assert report.guards == 3


def test_one_request_serves_all_nan_guards(tmp_path):
    def deep(m, x):
        return normalised(m, normalised(m, normalised(m, x)))

    specs = {"x": spec(None, 6, 6, 8)}
    report = checked(source := export(tmp_path, deep, specs))
    plain = finalizer.verify(tmp_path / "rewritten", source, server="embedded")
    assert (report.guards, plain.guards) == (3, 0)
    assert report.signatures[0].unusual_requests == plain.signatures[0].unusual_requests


def test_a_side_that_gives_only_a_shape_must_give_the_right_one(tmp_path, monkeypatch):
    def serve(m, x):
        rows = tf.reshape(x, [tf.shape(x)[0], -1])  # So no empty batch reaches the guard.
        return tf.reduce_sum(grouped(m, tf.reshape(rows, [-1, 6, 6, 8])), [1, 2])

    assert checked(export(tmp_path / "right", serve, {"x": spec(None, 6, 6, 8)})).guards == 1
    if_empty = empty_results.if_empty
    monkeypatch.setattr(empty_results, "if_empty", lambda *given: if_empty(*given[:-1], 9))
    with pytest.raises(GuardNotRunError, match="the general side"):
        checked(export(tmp_path / "wrong", serve, {"x": spec(None, 6, 6, 8)}))


def test_a_nan_guard_that_never_ran_leaves_the_unfused_ops(tmp_path):
    def serve(m, x):  # The guard tests a sum of squares, which overflows in every request.
        large = tf.exp(tf.tanh(x) + 50.0)
        return tf.nn.relu(tf.nn.conv2d(large, m.k, 1, "SAME") * m.s + m.t)

    source = export(tmp_path, serve, {"x": spec(None, 6, 6, 8)})
    report = finalizer.finalize(source, tmp_path / "out", server="embedded")
    assert "scale and shift" in [each.rule for each in report.rewrites]
    assert "keep NaN" in report.notes[0] and report.check.guards == 0


@pytest.mark.parametrize(
    ("shape", "sizes", "expected"),
    [
        ((2, 5), range(1, 2), 1),
        ((2, 5), range(2, 99), 5),
        ((2, 5), range(3, 99, 4), 7),
        ((2, 5), range(9000, 9999), None),
        ((2, 5, 5, 3), range(1, 2), None),
    ],
)
def test_an_axis_takes_the_nearest_size_that_is_safe(tmp_path, shape, sizes, expected):
    source = open_saved_model(export(tmp_path, lambda m, x: x, {"x": tf.TensorSpec(None)}))
    signature = signatures_of(source.meta_graph)["serving_default"]
    change = Resized(signature.inputs["x"].tensor, 1, sizes)
    changed = change.apply(signature, {"x": weights(*shape)})
    assert [each.shape[1] for each in changed.values()] == ([expected] if expected else [])
