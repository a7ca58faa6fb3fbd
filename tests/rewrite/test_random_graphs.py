"""Random small programs of weights, inputs, state, randomness and control flow."""

import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from finalizer.rewrite.output import constants
from finalizer.rewrite.passes.base import Editor
from finalizer.rewrite.passes.lower import kernel_layout as layout
from tests.rewrite.outcome import Outcome
from tests.small_models import save_graph, save_module, spec, weights

v1 = tf.compat.v1
SIZE = 4
WEIGHTS = {f"w{seed}": weights(SIZE, SIZE, seed=seed, dtype="float64") / 2 for seed in range(5)}


def repeat(count, step, start):
    return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, step(y)), [0, start])[1]


def after(effect, value):
    with tf.control_dependencies([effect]):
        return tf.identity(value)


def guarded(c, a, b):
    return after(tf.debugging.assert_less(c.n, 3, message="n is too large"), a)


def write(c, a, b):
    c.last_write = after(c.last_write, c.m.state.assign(tf.sin(after(c.last_write, a))))
    return c.last_write


def read(c, a, b):
    with tf.control_dependencies([c.last_write]):
        c.last_write = c.m.state.read_value() + 0.0
    return c.last_write


def noise(c, a, b):
    """Random, yet known: only a cached or dropped draw would show."""
    draw = tf.random.uniform([SIZE, SIZE], 1, 2, tf.float64)
    c.draws.append(draw)
    return a * tf.sign(draw)


def batch_norm(c, a, b):
    y = a @ c.weight()
    return tf.nn.batch_normalization(y, c.m.w0[0], c.m.w1[0] ** 2, c.m.w2[0], b[0], 0.5)


# Each step makes a SIZE x SIZE matrix from two earlier ones.
PURE_STEPS = {
    "matmul": lambda c, a, b: a @ b,
    "matmul transposed": lambda c, a, b: tf.matmul(a, b, transpose_b=True),
    "einsum": lambda c, a, b: tf.einsum("ij,jk->ik", a, b),
    "add": lambda c, a, b: a + b,
    "subtract": lambda c, a, b: a - b,
    "multiply": lambda c, a, b: a * b,
    "scale columns": lambda c, a, b: a * b[0],
    "scale rows": lambda c, a, b: a * b[:, :1],
    "bias": lambda c, a, b: tf.nn.bias_add(a, b[1]),
    "tanh": lambda c, a, b: tf.tanh(a),
    "transpose": lambda c, a, b: tf.transpose(a),
    "normalise": lambda c, a, b: a * tf.math.rsqrt(tf.reduce_sum(b * b, 1, keepdims=True) + 1),
    "centre": lambda c, a, b: a - tf.reduce_mean(b, 0),
    "look up": lambda c, a, b: tf.gather(a, c.ids),
}
# A few that rules rewrite, to meet state and control flow. The fuzzer has every rule's pattern.
PATTERNS = {
    "tower": lambda c, a, b: tf.tanh(tf.gather(c.weight(), c.ids) @ c.weight()),
    "look-up times b": lambda c, a, b: tf.gather(c.weight(), c.ids) @ b,
    "batch norm": batch_norm,
    "dense transposed": lambda c, a, b: tf.matmul(a, c.weight(), transpose_b=True),
    "chain": lambda c, a, b: (a @ c.weight() + c.m.w0[1]) @ b,
    "scaled ReLU": lambda c, a, b: tf.nn.relu(a @ c.weight() * c.weight()[0] + c.weight()[1]),
    "tiled row": lambda c, a, b: b * tf.tanh(tf.tile(a[:1], [SIZE, 1]) @ c.weight()),
    "last row": lambda c, a, b: b + tf.tanh(a @ c.weight())[-1],
    "low rank": lambda c, a, b: a @ (c.weight()[:, :1] @ b[:1]),
}
STEPS = {**PURE_STEPS, **PATTERNS, "assert": guarded, "write": write, "read": read, "noise": noise}
WRAPPERS = {
    "plain": lambda c, step, a, b: step(c, a, b),
    "call": lambda c, step, a, b: c.call(lambda: step(c, a, b)),
    "branch": lambda c, step, a, b: tf.cond(c.n > 0, lambda: step(c, a, b), lambda: b + 0.0),
    "loop": lambda c, step, a, b: repeat(c.n, lambda y: tf.sin(y + step(c, a, b)), a + 0.0),
    "carried": lambda c, step, a, b: repeat(2, lambda y: tf.sin(step(c, y, b)), a + 0.0),
    "nested": lambda c, step, a, b: repeat(
        2, lambda y: y * WRAPPERS["branch"](c, step, a, b), b + 0.0
    ),
}

picks = st.integers(0, 11)
recent = st.integers(0, 1)
plain = st.just("plain")
instructions = st.one_of(
    st.tuples(st.sampled_from(list(STEPS)), plain, picks, picks),
    st.tuples(st.sampled_from(list(PATTERNS)), plain, recent, picks),
    st.tuples(st.sampled_from(["assert", "write", "read", "noise"]), plain, recent, picks),
    st.tuples(
        st.sampled_from([*PURE_STEPS, *PATTERNS]), st.sampled_from(list(WRAPPERS)), picks, picks
    ),
)
programs = st.lists(instructions, min_size=2, max_size=8)


class Context:
    def __init__(self, m, x, ids, n):
        self.m, self.ids, self.n, self.draws, self.last_write = m, ids, n, [], tf.constant(0)
        self.factors = itertools.count(1.0)

    def weight(self):
        return tf.sin(self.m.w4 * next(self.factors))

    def call(self, body):
        return tf.function(body, autograph=False)() if tf.inside_function() else body()


def run(program, m, x, ids, n):
    context = Context(m, x, ids, n)
    values = [*(getattr(m, name) for name in WEIGHTS), x]
    for step, wrapper, first, second in program:
        a, b = (values[-1 - pick % len(values)] for pick in (first, second))
        values.append(WRAPPERS[wrapper](context, STEPS[step], a, b))
    outputs = {"y": values[-1], "z": values[-1 - program[0][2] % len(program)]}
    outputs = {key: after(context.last_write, value) for key, value in outputs.items()}
    return outputs | {f"draw{index}": draw for index, draw in enumerate(context.draws)}


@pytest.fixture(autouse=True)
def treat_tiny_weights_as_large(monkeypatch):
    """Else no matrix here would be worth splitting or turning."""
    monkeypatch.setattr(Editor, "is_preferred", lambda *_, **__: True)
    monkeypatch.setattr(layout, "SMALL_BYTES", 0)
    monkeypatch.setattr(constants, "SMALL_BYTES", 64)


def export(path, program, other, style):
    variables = {**WEIGHTS, "state": weights(SIZE, SIZE, seed=9, dtype="float64")}
    specs = {
        "x": spec(SIZE, SIZE, dtype=tf.float64),
        "ids": spec(SIZE, dtype=tf.int32),
        "n": spec(dtype=tf.int32),
    }
    if style == "module":
        second = (lambda m, **fed: run(other, m, **fed), specs)
        return save_module(
            path, variables, lambda m, **fed: run(program, m, **fed), specs, other=second
        )

    def build():
        m = tf.Module()
        for name, value in variables.items():
            resource = name in ("state", "w0", "w4")
            setattr(m, name, v1.get_variable(name, initializer=value, use_resource=resource))
        fed = {key: v1.placeholder(each.dtype, each.shape) for key, each in specs.items()}
        define = v1.saved_model.predict_signature_def
        return {
            "serving_default": define(fed, run(program, m, **fed)),
            "other": define(fed, run(other, m, **fed)),
        }

    v1.disable_control_flow_v2()
    try:
        return save_graph(path, build)
    finally:
        v1.enable_control_flow_v2()


# (signature, n, last id). The last two may fail, and what a failed request wrote is not defined.
CALLS = [
    *(("serving_default", 2, 3), ("other", 0, 1), ("serving_default", 0, 0), ("other", 1, 2)),
    *(("serving_default", 3, 0), ("other", 1, SIZE)),
]


def answer(model, signature, request):
    try:
        return model.run(signature, request)
    except tf.errors.InvalidArgumentError:
        return None


@pytest.mark.slow
def test_the_finalized_model_equals_its_source():
    @settings(
        max_examples=int(os.environ.get("FINALIZER_RANDOM_GRAPHS", 50)),
        derandomize=True,
        phases=[Phase.generate],  # The programs are short already, and shrinking takes minutes.
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs, programs, st.sampled_from(["module", "module", "tf1"]), st.booleans())
    def on_random_programs(program, other, style, exact):
        assert_same_answers(program, other, style, exact)

    in_a_loop = [("batch norm", "loop", 0, 1)]
    for style in ("module", "tf1"):
        assert_same_answers(in_a_loop, in_a_loop, style, exact=False)
    on_random_programs()


def assert_same_answers(program, other, style, exact):
    with tempfile.TemporaryDirectory() as scratch:
        source = export(Path(scratch) / "source", program, other, style)
        outcome = Outcome(source, None, compare=False, exact=exact)
        draws = []
        for call, (signature, n, last_id) in enumerate(CALLS):
            request = {
                "x": weights(SIZE, SIZE, seed=call, dtype="float64"),
                "ids": np.array([2, 0, 2, last_id], "int32"),
                "n": np.array(n, "int32"),
            }
            expected, actual = (
                answer(m, signature, request) for m in (outcome.source, outcome.model)
            )
            assert (expected is None) == (actual is None)
            if expected is None or call > 4:
                continue
            draws += [value.tobytes() for key, value in actual.items() if key.startswith("draw")]
            for key in ("y", "z"):
                scale = max(1, np.abs(expected[key]).max())
                np.testing.assert_allclose(actual[key], expected[key], rtol=0, atol=1e-9 * scale)
        assert len(set(draws)) == len(draws)
