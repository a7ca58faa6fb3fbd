import numpy as np
import pytest
import tensorflow as tf

from tests.rewrite.outcome import Outcome
from tests.small_models import spec, weights

X = {"x": weights(3, 32)}
SEQUENCES = {"x": weights(2, 5, 32)}
WIDE = {"a": weights(32, 48), "b": weights(48, 24), "c": weights(24, 40), "bias": weights(48)}
LORA = {"w": weights(32, 24), "a": weights(32, 2), "b": weights(2, 24), "bias": weights(24)}

CHAINS = {
    "two": (WIDE, lambda m, x: x @ m.a @ m.b),
    "three": (WIDE, lambda m, x: x @ m.a @ m.b @ m.c),
    "bias between": (WIDE, lambda m, x: tf.nn.bias_add(x @ m.a, m.bias) @ m.b),
    "scale between": (WIDE, lambda m, x: ((x @ m.a - 2) * m.bias / 3) @ m.b),
    "transposed": (WIDE, lambda m, x: tf.matmul(x @ m.a, m.a, transpose_b=True)),
    "einsum": (WIDE, lambda m, x: tf.einsum("...j,jk->...k", x @ m.a, m.b)),
    "lora": (LORA, lambda m, x: x @ m.w + 0.5 * (x @ m.a @ m.b)),
    "lora with bias": (LORA, lambda m, x: (x @ m.w + m.bias) - (x @ m.a * 2) @ m.b),
}


@pytest.mark.parametrize("request_", [X, SEQUENCES], ids=["rows", "sequences"])
@pytest.mark.parametrize("case", CHAINS)
def test_a_chain_becomes_one_product(rewritten, case, request_):
    outcome = rewritten(*CHAINS[case], request_)
    assert "matrix chain" in outcome.rules
    assert outcome.products == 1


def test_only_the_cheaper_part_of_a_chain_merges(rewritten):
    variables = {"a": weights(32, 2), "b": weights(2, 32), "c": weights(32, 32)}
    outcome = rewritten(variables, lambda m, x: x @ m.a @ m.b @ m.c, X)
    assert [tensor.shape for tensor in outcome.changes.cached] == [(2, 32)]


def test_a_chain_merges_in_each_signature_that_runs_it(rewritten):
    layer = tf.function(CHAINS["two"][1], autograph=False)
    other = (lambda m, x: {"y": tf.tanh(layer(m, x))}, {"x": spec(None, 32)})
    outcome = rewritten(WIDE, layer, X, others={"other": other})
    outcome.assert_same(X, "other")
    assert [tensor.shape for tensor in outcome.changes.cached] == [(32, 24)]


def inner_output(m, x):
    hidden = x @ m.a
    return {"hidden": hidden, "y": hidden @ m.b}


def half(variables):
    return {name: value.astype("float16") for name, value in variables.items()}


INFINITE = {**WIDE, "b": np.where(np.eye(48, 24) > 0, np.inf, WIDE["b"]).astype("float32")}
UNMERGED = {
    "low rank": (LORA, lambda m, x: x @ m.a @ m.b, "factors are cheaper"),
    "intermediate is an output": (WIDE, inner_output, "is also used by"),
    "shared kernels": (
        WIDE,
        lambda m, x: x @ m.a @ m.b + tf.tanh(tf.sin(x) @ m.a) @ m.b,
        "a kernel is shared",
    ),
    "half precision": (
        half(WIDE),
        lambda m, x: tf.cast(x, "float16") @ m.a @ m.b,
        "float16 would round",
    ),
    "integers": (
        {name: (value * 9).astype("int32") for name, value in WIDE.items()},
        lambda m, x: tf.cast(x, "int32") @ m.a @ m.b,
        "not int32",
    ),
    "infinite weights": (INFINITE, lambda m, x: x @ m.a @ m.b, "not finite"),
    "activation between": (WIDE, lambda m, x: tf.nn.relu(x @ m.a) @ m.b, ""),
    "different inputs": (LORA, lambda m, x: x @ m.w + tf.sin(x) @ tf.sin(m.w), ""),
    "scale by row": (WIDE, lambda m, x: ((x @ m.a) * m.b[:3, :1]) @ m.b, ""),
    "transposed input": (WIDE, lambda m, x: tf.matmul(x @ m.a, m.c[:3], transpose_a=True), ""),
}


@pytest.mark.parametrize("case", UNMERGED)
def test_a_chain_is_left_alone(rewritten, case):
    variables, serve, reason = UNMERGED[case]
    outcome = rewritten(variables, serve, X)
    assert "matrix chain" not in outcome.rules
    assert reason in outcome.reasons("matrix chain")


def test_exact_merges_nothing(rewritten):
    outcome = rewritten(*CHAINS["lora"], X, exact=True, tolerance=0)
    assert (outcome.rules, outcome.products) == ([], 3)


def test_an_assertion_between_merged_products_still_fires(rewritten):
    def serve(m, x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 100.0, message="too large")]):
            hidden = x @ m.a
        return hidden @ m.b

    outcome = rewritten(WIDE, serve, X)
    assert outcome.products == 1
    assert "too large" in outcome.assert_same_error({"x": X["x"] + 200})


THIN = {"a": weights(512, 8), "b": weights(8, 600), "v": weights(600, 8)}
LONG = {"x": weights(2, 512)}


def thin_product(m, x):
    return x @ tf.matmul(m.a, m.b, name="c")


SPLIT = {
    "plain": thin_product,
    "transposed factor": lambda m, x: x @ tf.matmul(m.a, m.v, transpose_b=True),
    "transposed product": lambda m, x: x @ tf.transpose(tf.matmul(m.v, m.a, transpose_b=True)),
    "transposed use": lambda m, x: tf.matmul(x, tf.matmul(m.v, m.a, transpose_b=True), False, True),
    "computed factors": lambda m, x: x[None] @ (tf.tanh(m.a) @ (m.b * 2)),
}


@pytest.mark.parametrize("case", SPLIT)
def test_a_low_rank_product_stays_in_its_factors(rewritten, case):
    outcome = rewritten(THIN, SPLIT[case], LONG)
    assert (outcome.rules[0], outcome.products) == ("low rank", 2)
    assert max(np.prod(shape) for shape in outcome.stored.values()) == 600 * 8


def whole_product_too(m, x):
    c = m.a @ m.b
    return {"y": x @ c, "c": c}


STORED = {
    "forced": (THIN, thin_product, {"force": ("c",)}, "c is forced"),
    "exact": (THIN, thin_product, {"exact": True}, ""),
    "also an output": (THIN, whole_product_too, {}, "needs the multiplied-out kernel"),
    "high rank": ({"a": weights(512, 256), "b": weights(256, 600)}, thin_product, {}, ""),
    "half precision": (
        half(THIN),
        lambda m, x: thin_product(m, tf.cast(x, "float16")),
        {},
        "float16",
    ),
}


@pytest.mark.parametrize("case", STORED)
def test_a_product_is_stored_whole(rewritten, case):
    variables, serve, options, reason = STORED[case]
    outcome = rewritten(variables, serve, LONG, **options)
    assert list(outcome.stored.values()) == [[512, 600]]
    assert reason in outcome.reasons("low rank")


ITEMS = {"items": weights(300, 32), "bias": weights(300)}


def scores(m, x):
    return tf.matmul(x, m.items, transpose_b=True)


TURNED = {
    "stored": scores,
    "computed": lambda m, x: tf.matmul(x, tf.tanh(m.items), transpose_b=True),
    "batched": lambda m, x: scores(m, x[None]),
    "einsum": lambda m, x: tf.einsum("bd,nd->bn", x, m.items),
    "used twice, then scaled": lambda m, x: scores(m, x) * m.bias * (scores(m, -x) * m.bias),
}


@pytest.mark.parametrize("case", TURNED)
def test_a_transposed_kernel_is_stored_turned(rewritten, case):
    outcome = rewritten(ITEMS, TURNED[case], X)
    assert "layout" in outcome.rules
    assert list(outcome.stored.values()) == [[32, 300]]
    assert Outcome(outcome.folder, X).rules == []


UNTURNED = {
    "tied": (ITEMS, lambda m, x: tf.tanh(scores(m, x)) @ m.items, {}, "shares the kernel"),
    "an output": (ITEMS, lambda m, x: {"y": scores(m, x), "all": m.items}, {}, "shares the kernel"),
    "half": (half(ITEMS), lambda m, x: scores(m, tf.cast(x, "float16")), {}, "float16"),
    "forced": (ITEMS, TURNED["computed"], {"force": ("Tanh",)}, "Tanh is forced"),
    "exact": (ITEMS, scores, {"exact": True}, ""),
}


@pytest.mark.parametrize("case", UNTURNED)
def test_a_transposed_kernel_stays(rewritten, case):
    variables, serve, options, reason = UNTURNED[case]
    outcome = rewritten(variables, serve, X, **options)
    assert "layout" not in outcome.rules
    assert reason in outcome.reasons("layout")


def test_a_kernel_that_stays_transposed_is_not_fused_with_its_bias(rewritten):
    outcome = rewritten(ITEMS, lambda m, x: {"y": scores(m, x) + m.bias, "all": m.items}, X)
    ops = {node.op for node in outcome.saved.meta_graph.graph_def.node}
    assert ops & {"AddV2", "BiasAdd"} == {"AddV2"}
