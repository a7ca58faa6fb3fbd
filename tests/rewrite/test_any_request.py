"""A finalized model answers as its source does, whatever a server passes to it."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.runtime.session import SessionModel
from tests.rewrite.outcome import Outcome
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import save_module, spec, weights

W = {name: weights(32, 32, seed=seed) / 6 for seed, name in enumerate("abcd")}
W |= {"s": weights(32), "t": weights(32, seed=1), "k": weights(3, 3, 32, 32) / 17}
W |= {"table": weights(600, 32), "wide": weights(32, 4000), "thin": weights(512, 4) / 22}
W |= {"flat": weights(4, 512), "long": weights(2000, 32)}


@pytest.fixture
def finalized(tmp_path):
    def run(serve, **shapes):
        specs = {k: s if isinstance(s, tf.TensorSpec) else spec(*s) for k, s in shapes.items()}
        source = save_module(tmp_path / "m", W, lambda m, **x: {"y": serve(m, **x)}, specs)
        return Outcome(source, None, compare=False, tolerance=1e-4)

    return run


def ids(*shape):
    return spec(*shape, dtype=tf.int32)


def some_ids(count, *shape):
    return np.random.default_rng(0).integers(0, count, shape, "int32")


def experts(m, x):
    layers = [tf.nn.relu(x @ each) for each in (m.a, m.b, m.c, m.d)]
    return tf.reduce_mean(tf.stack(layers, -2), [1, 2])


def test_the_sizes_of_the_signature_are_not_baked_in(finalized):
    outcome = finalized(experts, x=[None, 16, 32])
    assert "siblings" in outcome.rules
    for shape in [(1, 16), (4, 16), (2, 8), (3, 5), (0, 16)]:
        outcome.assert_same({"x": weights(*shape, 32)})


def test_a_signature_of_one_row_still_takes_a_batch(finalized):
    outcome = finalized(experts, x=[1, 32])
    assert "siblings" in outcome.rules
    outcome.assert_same({"x": weights(4, 32)})


@pytest.mark.parametrize("shape", [(2, 32), (2, 16, 31), (2, 16, 1, 32)])
def test_another_rank_or_width_is_refused_by_the_name_of_the_input(finalized, shape):
    outcome = finalized(lambda m, pixels: experts(m, pixels), pixels=[None, 16, 32])
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape_of_input/pixels"):
        outcome.model.run("serving_default", {"pixels": weights(*shape)})


def test_a_model_that_is_only_cached_refuses_nothing_more(finalized):
    outcome = finalized(lambda m, x: x @ (m.a @ m.b), x=[None, 3, 32])
    outcome.assert_same({"x": weights(2, 32)})
    assert not outcome.count("EnsureShape", request={"x": weights(2, 32)})


def tower(m, x):
    return tf.tanh(tf.tanh(tf.gather(m.table, x) @ m.a) @ m.b)


@pytest.mark.parametrize(
    ("serve", "is_tabulated", "is_answered"),
    [
        (lambda m, x: tower(m, tf.reshape(x, [-1])), True, True),
        (lambda m, x: tower(m, tf.squeeze(x[:, :, None], [1, 2])), True, False),
        (tower, False, True),
    ],
    ids=["as a column", "refused", "an answer of its own"],
)
def test_a_vector_for_a_column_fares_as_in_the_source(finalized, serve, is_tabulated, is_answered):
    outcome = finalized(serve, x=ids(None, 1))
    assert ("per-id table" in outcome.rules) == is_tabulated
    outcome.assert_same({"x": some_ids(600, 3, 1)})
    (outcome.assert_same if is_answered else outcome.assert_same_error)({"x": some_ids(600, 3)})


def test_a_vector_for_a_normalised_column_fits_one_row_only(finalized):
    def serve(m, **x):
        parts = [(each - m.s[None, :1]) / m.t[None, :1] for each in x.values()]
        return tf.concat(parts, 1) @ m.a[: len(x)]

    names = "uvwxyz"
    outcome = finalized(serve, **{name: [None, 1] for name in names})
    assert "joined numbers" in outcome.rules
    outcome.assert_same({name: weights(1) for name in names})
    outcome.assert_same_error({name: weights(3) for name in names})


def convolved(m, x):
    return tf.nn.conv2d(x, m.k, 1, "SAME") * m.s + m.t


@pytest.mark.parametrize("other", [(1, 4, 4), (2, 1, 1), (3, 4, 4), (2, 8, 8), (0, 4, 4)])
def test_a_sum_of_unproved_shapes_is_not_left_to_a_kernel_that_checks_none(finalized, other):
    outcome = finalized(lambda m, x, y: convolved(m, x) + y, x=[2, 4, 4, 32], y=[2, 4, 4, 32])
    request = {"x": weights(2, 4, 4, 32), "y": weights(*other, 32)}
    (outcome.assert_same if 1 in other else outcome.assert_same_error)(request)


def test_a_sum_of_proved_shapes_still_fuses_at_any_image_size(finalized):
    def serve(m, x):
        halved = tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), m.k * 2, 2, "VALID")
        return convolved(m, halved) + tf.nn.max_pool(x, 2, 2, "SAME")

    outcome = finalized(serve, x=[None, 8, 8, 32])
    assert "residual" in outcome.rules
    outcome.assert_same({"x": weights(2, 7, 10, 32)})


NON_FINITE = {
    "convolution": (lambda m, x: tf.nn.relu(convolved(m, x)), (4, 4, 32)),
    "residual": (lambda m, x: tf.nn.relu6(convolved(m, x) + x), (4, 4, 32)),
    "dense": (lambda m, x: tf.nn.relu(x @ m.a * m.s + m.t), (32,)),
    "on a sequence": (lambda m, x: tf.nn.relu(x @ m.wide * 2.0 + 1.0), (3, 32)),
    "GELU": (lambda m, x: tf.nn.gelu(x @ m.a * m.s + m.t), (32,)),
    "low rank": (lambda m, x: tf.tanh(x @ (m.thin @ m.flat)), (512,)),
    "made inside": (lambda m, x: tf.nn.relu(tf.math.log(x) @ m.a * m.s + m.t), (32,)),
    "handled": (
        lambda m, x: tf.nn.relu(tf.where(tf.math.is_finite(x), x, 0.0) @ m.a * m.s + m.t),
        (32,),
    ),
}


@pytest.mark.parametrize("name", NON_FINITE)
def test_nan_and_infinity_get_the_answer_of_the_source(finalized, name):
    serve, shape = NON_FINITE[name]
    outcome = finalized(serve, x=[None, *shape])
    assert outcome.rules
    for value in (1.0, 0.0, np.nan, np.inf, -np.inf):
        x = np.abs(weights(2, *shape)) + 0.1
        x[1].flat[5] = value
        outcome.assert_same({"x": x})


def test_a_merged_chain_gives_nan_and_no_other_number_for_an_infinity(finalized):
    outcome = finalized(lambda m, x: tf.tanh(x @ m.a @ m.b), x=[None, 32])
    assert outcome.rules == ["matrix chain"]
    x = weights(2, 32)
    x[1, 3] = np.inf
    assert np.isnan(outcome.assert_same({"x": x})["y"]).all(1).tolist() == [False, True]


def test_a_constant_row_gets_exactly_beta(finalized):
    def serve(m, x):
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + 1e-12) * m.s + m.t

    outcome = finalized(serve, x=[None, 8192, 32])
    assert outcome.rules == ["layer norm"]
    answer = outcome.assert_same({"x": np.full((1, 8192, 32), -1, "float32")})
    assert (answer["y"] == W["t"]).all()


def bag(m, x):
    return tf.math.bincount(x, None, 2000, 2000, tf.float32, axis=-1) @ m.long


def test_many_ids_keep_the_matmul_and_both_ways_share_the_kernel(finalized):
    outcome = finalized(bag, x=ids(None, None))
    assert list(outcome.stored.values()) == [[2000, 32]]
    for shape, multiplies in [((32, 8), 0), ((1, 300), 0), ((32, 300), 1)]:
        outcome.assert_same(request := {"x": some_ids(2100, *shape)})
        assert outcome.count("Bincount", request=request) == multiplies


def candidates(m, x, picks):
    return tf.gather(x @ m.wide, picks, batch_dims=1)


def test_many_candidates_keep_the_matmul(finalized):
    outcome = finalized(candidates, x=[None, 32], picks=ids(None, None))
    for count, looks_up in [(10, 1), (0, 1), (1000, 0)]:
        outcome.assert_same(request := {"x": weights(64, 32), "picks": some_ids(4000, 64, count)})
        assert outcome.count("BatchMatMul", request=request) == looks_up


def test_a_model_with_choices_loads_in_python_and_can_be_finalized_again(finalized):
    outcome = finalized(lambda m, x: tf.nn.relu(convolved(m, x)), x=[None, 4, 4, 32])
    serve = tf.saved_model.load(str(outcome.folder)).signatures["serving_default"]
    assert serve.structured_outputs["y"].shape.as_list() == [None, 4, 4, 32]
    assert serve.structured_input_signature[1]["x"].shape.as_list() == [None, 4, 4, 32]
    for value in (1.0, np.nan):
        x = np.full((2, 4, 4, 32), value, "float32")
        expected = Outcome(outcome.folder, {"x": x}).assert_same({"x": x})["y"]
        np.testing.assert_allclose(serve(x=tf.constant(x))["y"], expected, atol=1e-5)


def as_on_a_gpu(saved):
    """Its gathers give zeros for an id that is out of range: here, row 0."""
    graph_def = saved.meta_graph.graph_def
    for node in [n for n in graph_def.node if n.op in ("GatherV2", "ResourceGather")]:
        dtype = node.attr["Tindices"].type
        zeros = graph_def.node.add(name=f"{node.name}/gpu", op="ZerosLike", input=[node.input[1]])
        zeros.attr["T"].type, node.input[1] = dtype, zeros.name
    return SessionModel(saved.folder, saved.meta_graph)


@pytest.mark.parametrize("bad", [-1, 4000])
@pytest.mark.parametrize("serve", [lambda m, x, picks: tower(m, picks), candidates])
def test_a_moved_gather_fails_on_a_bad_id_though_the_gather_itself_does_not(finalized, serve, bad):
    outcome = finalized(serve, x=[None, 32], picks=ids(None, None))
    request = {"x": weights(1, 32), "picks": np.int32([[0, bad]])}
    with as_on_a_gpu(outcome.saved) as model:
        model.run("serving_default", request | {"picks": np.int32([[0, 1]])})
        with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
            model.run("serving_default", request)


def test_a_share_of_the_work_is_given_only_if_all_of_it_is_priced(finalized):
    def serve(m, x):
        start, n = (0, x @ (m.a @ m.b)), tf.cast(x[0, 0], tf.int32)  # A constant count is priced.
        return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.tanh(y @ m.c)), start)[1]

    changes = finalized(serve, x=[None, 32]).changes
    assert (changes.work_saved, changes.unpriced) == (0, ["while"])


def test_an_assertion_hides_no_work(finalized):
    def serve(m, x):
        tf.debugging.assert_less(x, 99.0)
        return x @ (m.a @ m.b)

    assert finalized(serve, x=[None, 32]).changes.work_saved > 0


@pytest.mark.parametrize("activation", [tf.identity, tf.nn.relu, tf.nn.silu])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_empty_image_does_not_come_back_with_its_own_channels(finalized, channels, activation):
    def serve(m, x):
        return activation(tf.nn.conv2d(x, m.k[:, :, :channels], 1, "SAME") * m.s + m.t)

    def reply(model):
        try:
            return model.run("serving_default", {"x": weights(0, 4, 4, channels)})["y"].shape
        except tf.errors.InvalidArgumentError:
            return "refused"

    outcome = finalized(serve, x=[None, 4, 4, channels])
    assert "scale and shift" in outcome.rules
    assert reply(outcome.model) == reply(outcome.source)
    outcome.assert_same({"x": weights(2, 4, 4, channels)})


def test_an_einsum_of_unproved_width_takes_no_matmuls_place(finalized):
    def serve(m, x):
        x = x[:, 3:]
        return tf.einsum("...i,io->...o", x, m.a) + x @ m.b

    outcome = finalized(serve, x=[None, 35])
    assert "matrix chain" not in outcome.rules  # Without oneDNN, an einsum answers a width of 0.
    outcome.assert_same({"x": weights(4, 35)})
    outcome.assert_same_error({"x": weights(4, 0)})


def test_a_part_of_unproved_width_is_not_split_from_behind_a_reshape(finalized):
    def serve(m, x):
        users = tf.tile(x[:, None, :-3], [1, 600, 1])
        items = tf.tile(m.table[None, :, :16], [tf.shape(x)[0], 1, 1])
        return tf.reshape(tf.concat([users, items], 2), [-1, 32]) @ m.a

    outcome = finalized(serve, x=[None, 19])
    for width in (19, 1):
        outcome.assert_same({"x": weights(4, width)})


def test_a_relu_that_a_control_edge_kept_from_fusing_keeps_its_nan(finalized):
    def serve(m, x):
        hidden = tf.nn.relu(tf.nn.bias_add(x @ m.a, m.t))
        with tf.control_dependencies([hidden]):
            kernel = tf.tanh(m.b)
        return hidden @ kernel

    x = weights(2, 32)
    x[1, 3] = np.nan
    assert np.isnan(finalized(serve, x=[None, 32]).assert_same({"x": x})["y"][1]).all()


def test_an_assertion_before_one_of_two_fused_relus_turns_no_nan_into_another_number(finalized):
    def serve(m, x):
        with tf.control_dependencies([tf.Assert(tf.shape(x)[0] < 9, ["too many rows"])]):
            x = tf.identity(x)
        hidden = tf.nn.relu(tf.nn.bias_add(x @ m.a, m.t))
        return tf.nn.relu(tf.nn.bias_add(hidden @ tf.tanh(m.b), m.s))

    x = weights(2, 32)
    x[1, 3] = np.nan
    row = finalized(serve, x=[None, 32]).model.run("serving_default", {"x": x})["y"][1]
    assert np.isnan(row).all()


def test_a_part_of_unknown_rank_beside_features_breaks_no_rule():
    def model(x, anything):
        return tf.concat([x, tf.tanh(anything)], 1) @ weight(8, 2)

    small = SmallGraph(model, x=[None, 4], anything=tf.TensorSpec(None))
    assumed = {tensor.node: each.shape for tensor, each in small.workspace.assumed.items()}
    assert assumed == {"anything": None, "x": (None, 4)}
