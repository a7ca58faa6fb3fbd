"""What stays in a JAX module, and the reason that the report gives."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

import finalizer
from finalizer.rewrite.analysis import modules
from finalizer.rewrite.stablehlo import process
from finalizer.storage.saved_model import open_saved_model
from tests.jax_exports.exports import (
    FACTORS,
    X,
    assert_answers_as_jax,
    converted,
    export,
    jax,
    jax2tf,
    live_ops,
    module_nodes,
    product,
)
from tests.rewrite.outcome import Outcome
from tests.small_models import save_module, spec

jnp = jax.numpy
RULE = "split module"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return export(tmp_path_factory.mktemp("plain") / "m", product, with_gradient=False)


def assert_untouched(outcome):
    (before,) = module_nodes(open_saved_model(outcome.source_folder))
    (after,) = module_nodes(outcome.saved)
    assert before.attr["module"].s == after.attr["module"].s
    assert [each.rule for each in outcome.changes.declined] == [RULE]


def reasons_of(source):
    report = finalizer.inspect(source)
    return report, " | ".join(each.reason for each in report.declined)


def test_what_each_platform_computes_in_its_own_way_stays(tmp_path):
    def model(p, x):
        shared = p["a"] @ p["b"]
        # The branches differ only in an attribute of one op.
        mask = jax.lax.platform_dependent(shared, tpu=lambda w: w < 0, default=lambda w: w > 0)
        return x @ (shared * mask)

    source = export(tmp_path / "m", model, native_serialization_platforms=("tpu", "cpu"))
    outcome = Outcome(source, X)
    assert_answers_as_jax(outcome, model)
    assert live_ops(outcome.saved)["dot_general"] == 1
    assert [each.dtype for each in outcome.changes.cached] == ["float32", "bool", "bool"]
    assert (
        outcome.reasons(RULE) == "it depends on the platform (CPU, GPU or TPU) that runs the module"
    )
    assert module_nodes(outcome.saved)[0].attr["platforms"].list.s == [b"TPU", b"CPU"]


def test_a_module_that_is_not_for_the_cpu_stays(tmp_path):
    report, reasons = reasons_of(
        export(tmp_path / "m", product, native_serialization_platforms=("tpu",))
    )
    assert not report.cached and "exported for TPU only" in reasons


def test_a_custom_call_stays_and_what_leads_to_it_is_cached(tmp_path):
    def model(p, x):
        return x @ jnp.linalg.cholesky(p["a"] @ p["a"].T + jnp.eye(8))

    report, reasons = reasons_of(export(tmp_path / "m", model))
    assert (8, 8) in [each.shape for each in report.cached]
    assert "lapack_spotrf_ffi is a custom call" in reasons


def test_random_bits_stay(tmp_path):
    def model(p, x):
        bits = jax.lax.rng_bit_generator(p["key"], (8,))[1]
        return product(p, x) + bits % 3 + jax.lax.rng_uniform(p["a"].min(), p["a"].max(), (8,))

    variables = FACTORS | {"key": np.arange(4, dtype="uint32")}
    source = export(tmp_path / "m", model, variables, with_gradient=False)
    outcome = Outcome(source, X, compare=False)
    ops = live_ops(outcome.saved)
    assert (ops["rng_bit_generator"], ops["rng"], ops["dot_general"]) == (1, 1, 1)
    assert "random numbers" in outcome.reasons(RULE)
    first, second = (outcome.model.run("serving_default", X)["y"] for _ in range(2))
    assert (first != second).any()


def test_state_that_requests_advance_stays(tmp_path):
    def model(p, x):
        key, next_key = jax.random.split(p["key"])
        return {"y": product(p, x) + jax.random.normal(key, (8,)), "key": next_key}

    variables = FACTORS | {"key": np.array([0, 7], "uint32")}

    def serve(m, x):
        results = converted(model, variables)(m, x)
        m.key.assign(results["key"])
        return {"y": results["y"]}

    outcome = Outcome(save_module(tmp_path / "m", variables, serve, {"x": spec(None, 8)}), X)
    assert (outcome.assert_same(X)["y"] != outcome.assert_same(X)["y"]).all()
    assert [each.variables for each in outcome.changes.cached] == [["a", "b"]]
    assert [(each.name, each.reason) for each in outcome.changes.declined] == [
        ("key", "the signature serving_default may write it")
    ]


@pytest.mark.parametrize("target, other_write", [("a", False), ("a", True), ("c", False)])
def test_writing_a_weight_back_is_no_write_unless_it_may_change_it(tmp_path, target, other_write):
    variables = FACTORS | {"c": 2 * FACTORS["a"]}

    def model(p, x):
        return {"y": product(p, x) + jnp.exp(p["c"][:, 0]), "a": p["a"]}

    def serve(m, x):
        results = converted(model, variables)(m, x)
        if other_write:
            m.a.assign(2 * m.a)
        getattr(m, target).assign(results["a"])
        return {"y": results["y"]}

    outcome = Outcome(save_module(tmp_path / "m", variables, serve, {"x": spec(None, 8)}), X)
    outcome.assert_same(X)
    written = [each.name for each in outcome.changes.declined]
    assert written == ([] if (target, other_write) == ("a", False) else [target])


def test_an_ordered_effect_stays(tmp_path):
    def serve(m, x):
        def count(x):
            m.calls.assign_add(1.0)
            return x

        def model(p, x):
            counted = jax2tf.call_tf(
                count, ordered=True, call_tf_graph=True, output_shape_dtype=x_type
            )
            return product(p, counted(x))

        return converted(model, FACTORS, None, with_gradient=False)(m, x)

    x_type = jax.ShapeDtypeStruct((5, 8), "float32")
    variables = FACTORS | {"calls": np.float32(0)}
    source = save_module(tmp_path / "m", variables, serve, {"x": spec(5, 8)})
    outcome = Outcome(source, X, compare=False)
    ops = live_ops(outcome.saved)
    assert (ops["tf.call_tf_function"], ops["dot_general"]) == (1, 1)
    assert "its effects stay" in outcome.changes.rewrites[0].detail


def test_a_sharded_module_stays(tmp_path):
    mesh = jax.sharding.AbstractMesh((2,), ("rows",))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    exported = jax.export.export(jax.jit(jnp.matmul))(
        jax.ShapeDtypeStruct((8, 3), "float32", sharding=rows), FACTORS["b"]
    )

    def serve(m, x):
        module = {"module": exported.mlir_module_serialized, "version": 10, "platforms": ["CPU"]}
        (w,) = xla.call_module([m.a, m.b], Tout=[tf.float32], Sout=[(8, 8)], **module)
        return {"y": x @ w}

    report, reasons = reasons_of(save_module(tmp_path / "m", FACTORS, serve, {"x": spec(None, 8)}))
    assert not report.cached and len(report.declined) == 1
    assert "sharded over several devices" in reasons


def test_a_module_with_a_sharding_annotation_stays(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))

    def model(p, x):
        return x @ jax.lax.with_sharding_constraint(p["a"] @ p["b"], rows)

    report, reasons = reasons_of(export(tmp_path / "m", model, with_gradient=False))
    assert not report.cached and "sharding annotations" in reasons


def test_without_jaxlib_the_report_says_what_to_install(plain, monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    outcome = Outcome(plain, X)
    assert_untouched(outcome)
    assert "pip install 'tf-finalizer[jax]'" in outcome.reasons(RULE)


@pytest.mark.parametrize(
    "fault, cause", [("crash", "status -11"), ("divide_by_zero", "ZeroDivisionError")]
)
def test_a_crash_in_the_bindings_costs_only_the_split(plain, monkeypatch, fault, cause):
    monkeypatch.setattr(modules, "_summaries", {})
    monkeypatch.setattr(process, "_MAIN", f"tests.base.children:{fault}")
    outcome = Outcome(plain, X)
    assert_untouched(outcome)
    assert f"jaxlib failed on it ({cause}" in outcome.reasons(RULE)


def test_the_bindings_stay_out_of_the_caller(plain):
    assert finalizer.inspect(plain).cached
    assert "finalizer.rewrite.stablehlo.program" not in sys.modules
