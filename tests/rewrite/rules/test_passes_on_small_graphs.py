"""What each pass leaves live. The other files here export real models."""

import pytest
import tensorflow as tf

from finalizer.graph.patterns import op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes import order
from finalizer.rewrite.passes.base import Pass
from finalizer.rewrite.passes.canonical import single_kernel, tensordot
from finalizer.rewrite.passes.fold import id_tables, low_rank, matrix_chains, scale_shift
from finalizer.rewrite.passes.lower import flat_matmuls, kernel_layout
from finalizer.rewrite.passes.rule import Replacement, rule
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import weights


def ids(x):
    return tf.argmax(x, -1)


CASES = {
    "tensordot": (
        tensordot,
        lambda x: tf.tensordot(x[None], weight(128, 4), 1),
        ["StridedSlice", "Einsum"],
    ),
    "low rank": (low_rank, lambda x: x @ (weight(128, 2) @ weight(2, 4000)), ["MatMul", "MatMul"]),
    "matrix chain": (
        matrix_chains,
        lambda x: x @ weight(128, 8) @ weight(8, 4),
        ["Sub", "AddV2", "MatMul"],
    ),
    "per-id table": (
        id_tables,
        lambda x: tf.tanh(tf.gather(weight(128, 4), ids(x))),
        ["ArgMax", "GatherV2"],
    ),
    "layout": (
        kernel_layout,
        lambda x: tf.matmul(x, weight(16, 128), transpose_b=True),
        ["MatMul"],
    ),
    "scale and shift": (
        scale_shift,
        lambda x: x @ weight(128, 4) * weight(4) - 2.0,
        ["MatMul", "BiasAdd"],
    ),
    "flat product": (
        flat_matmuls,
        lambda x: x[:, None] @ weight(128, 128),
        ["StridedSlice", "Reshape", "Shape", "MatMul", "StridedSlice", "ConcatV2", "Reshape"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_rewrites_its_pattern_once(name):
    module, build, live = CASES[name]
    small = SmallGraph(build, x=[None, 128]).after(module.PASS, module.PASS)
    assert (module.PASS.name, small.changed) == (name, [True, False])
    assert sorted(small.live_ops) == sorted(live)
    small.assert_same(x=weights(3, 128))


@pytest.mark.parametrize(
    ("shape", "copies", "changes"),
    [([2, 3, 4], 1, True), ([3, 4], 1, False), ([2, 3, 4], 2, False)],
)
def test_a_stack_of_one_kernel_is_that_kernel_unless_it_adds_an_axis(shape, copies, changes):
    small = SmallGraph(lambda x: x @ tf.stack([weight(4, 5)] * copies), x=shape)
    assert small.after(single_kernel.PASS).changed == [changes]
    small.assert_same(x=weights(*shape))


def test_no_pass_claims_a_change_where_there_is_nothing_to_do():
    small = SmallGraph(lambda x: tf.tanh(tf.tanh(x @ weight(4, 4)) @ weight(4, 2)), x=[None, 4])
    assert not any(small.after(*order.PASSES).changed)


def test_a_pass_that_repeats_runs_to_a_fixed_point():
    def halve_one_chain(editor):
        node = next(editor.workspace.live_nodes({"Neg"}), None)
        if node and (user := editor.graph.users(node.name)[0]).op == "Neg":
            editor.commit(user, editor.change(user, node.inputs[0]), "two negations cancel", ())

    def build(x):
        for _ in range(7):
            x = -x
        return x

    for repeats, left in ((False, 5), (True, 1)):
        halving = Pass("negations", Numerics.EXACT, halve_one_chain, repeats=repeats)
        assert SmallGraph(build, x=[2]).after(halving).live_ops == ["Neg"] * left


STEPS = {
    "Floor": tf.floor,
    "Round": tf.round,
    "a cast to integer": lambda y: tf.cast(y, tf.int32),
    "FakeQuant": lambda y: tf.quantization.fake_quant_with_min_max_args(y, 0, 6),
    "Bucketize": lambda y: tf.raw_ops.Bucketize(input=y, boundaries=[0.0, 1.0]),
    "Equal": lambda y: tf.equal(y, 1.0),
    "Greater at": lambda y: y > 0.9,
    "LessEqual": lambda y: tf.where(y <= 0, 1.0, y),
    "Sign": tf.sign,
    "Floor inside cond": lambda y: tf.cond(tf.size(y) > 0, lambda: tf.floor(y), lambda: y),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"tensordot"}))
def test_a_rounding_pass_declines_ahead_of_a_step(name, step):
    module, build, _ = CASES[name]
    inner = tf.sin if name != "flat product" else lambda y: y[:, 0]
    small = SmallGraph(lambda x: STEPS[step](inner(build(x)) + x[:, :1]), x=[None, 128])
    assert small.after(module.PASS).changed == [False]
    assert f"its result reaches {step}" in small.reasons


@pytest.mark.parametrize(
    "bend",
    [lambda y: tf.where(y > 0, y, 0.1 * y), lambda y: tf.where(y <= 0, 2 * tf.nn.elu(y), y)],
)
def test_a_comparison_that_only_bends_a_curve_is_no_step(bend):
    small = SmallGraph(lambda x: bend(x @ weight(4, 4) * weight(4)), x=[None, 4])
    assert small.after(scale_shift.PASS).changed == [True]


def test_a_step_on_another_path_or_on_a_shape_declines_nothing():
    def build(x):
        y = x @ weight(4, 4) * weight(4)
        return {"y": y, "n": tf.floor(tf.cast(tf.shape(y), tf.float32)), "z": tf.floor(x)}

    def without_shape(x):
        return {"y": tf.round(x) @ weight(4, 4) * weight(4)}

    for each in (build, without_shape):
        assert SmallGraph(each, x=[None, 4]).after(scale_shift.PASS).changed == [True]


def test_a_rewrite_that_is_no_faster_leaves_no_trace():
    @rule(op("Square", "x"))
    def square_slowly(at, found):
        result = at.build.op("Abs", [at.build.mul(found["x"], found["x"])])
        return Replacement(result, "slower", if_faster=True)

    small = SmallGraph(tf.square, x=[None, 4]).after(Pass("slow", Numerics.EXACT, square_slowly))
    assert (small.changed, small.live_ops, small.reasons) == (
        [False],
        ["Square"],
        "it would not be faster",
    )
