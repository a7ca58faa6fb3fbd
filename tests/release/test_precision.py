"""--tables and --products: what they store, what they leave alone, and what they claim."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import InputError
from finalizer.base.timing import Ratio
from finalizer.release.candidates import trials
from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.lower import bfloat16_matmuls, quantised_tables
from finalizer.storage.saved_model import open_saved_model
from tests.rewrite.small_graphs import SmallGraph, weight
from tests.small_models import save_module, spec, weights

ROWS = 3000
IDS = spec(None, dtype=tf.int32)
REQUESTS = [{"x": np.arange(0, ROWS, 50, dtype="int32")}]
CHECK = {"inputs": REQUESTS, "server": "embedded"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def narrowed(build, x=IDS, **options):
    small = SmallGraph(build, options=RewriteOptions(**options), x=x)
    small.workspace.decisions = Decisions(judged=frozenset({"serving_default"}))
    return small.after(quantised_tables.PASS, bfloat16_matmuls.PASS)


@pytest.mark.parametrize("row", [(32,), (8,), (4, 8)])
@pytest.mark.parametrize(("tables", "error"), [("float16", 2**-11), ("int8", 0.004)])
def test_each_row_keeps_its_own_precision(row, tables, error):
    table = weights(ROWS, *row)
    table[1], table[2], table[3] = 0, table[2] * 1000, table[3] / 100
    small = narrowed(lambda x: tf.gather(table, x), tables=tables)
    expected, actual = (each["y"] for each in small.answers(x=np.arange(ROWS)))
    errors, peaks = (np.abs(each).reshape(ROWS, -1).max(1) for each in (actual - expected, table))
    assert errors.any() and (errors <= error * peaks).all()
    assert small.answers(x=np.int32([]))[1]["y"].shape == (0, *row)
    small.assert_both_fail(x=[ROWS])


def test_a_bag_of_ids_reads_the_narrow_table():
    small = narrowed(
        lambda x: tf.sparse.segment_mean(weight(ROWS, 32), x, [0, 0, 2]), tables="int8"
    )
    assert small.rules == ["narrow table"]
    small.assert_same(0.01, x=[5, 9, 5])


@pytest.mark.parametrize("pool", [tf.reduce_mean, tf.reduce_sum, tf.reduce_max])
def test_a_shared_scale_needs_one_gather_and_follows_a_sum(pool):
    small = SmallGraph(
        lambda x: pool(tf.gather(weight(ROWS, 32), x), 0),
        options=RewriteOptions(tables="int8"),
        decisions=Decisions(judged=frozenset({"serving_default"}), shares_scales=True),
        x=IDS,
    ).after(quantised_tables.SHARED, quantised_tables.PASS)
    assert small.live_ops[:2] == ["GatherV2", "Cast"] and len(small.live_ops) == 4
    assert (small.live_ops[-1] == "Mul") == (pool is not tf.reduce_max)
    small.assert_same(0.02, x=[5, 9, 5])
    small.assert_both_fail(x=[ROWS])


def test_rows_of_unlike_size_keep_their_own_scales_though_no_request_reads_them():
    uneven = weights(ROWS, 32)
    uneven[1::50] /= 100
    report = finalizer.finalize(
        two_tables(uneven), "out", tables="int8", within={"max_drift": 0.05}, **CHECK
    )
    rules = {each.name: each.rule for each in report.rewrites}
    assert rules == {"large": "shared scale", "fine": "narrow table"}
    assert [each.reason for each in report.declined] == ["its rows differ too much in size"]


def whole(x):
    table = weight(ROWS, 32)
    return tf.matmul(tf.gather(table, x), table, transpose_b=True)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (whole, "reads the whole table"),
        (lambda x: tf.floor(tf.gather(weight(ROWS, 32), x)), "reaches Floor"),
        (lambda x: tf.gather(weight(ROWS * 10, 2), x), "too short"),
        (lambda x: tf.gather(weight(10, 32), x), ""),
        (lambda x: tf.gather(weight(32, ROWS), x, axis=1), ""),
    ],
)
def test_a_table_that_would_not_gain_or_not_round_smoothly_stays(build, reason):
    small = narrowed(build, tables="int8")
    assert not small.rules and reason in small.reasons


def dense(x):
    return tf.nn.bias_add(x @ weight(256, 256), weight(256))


def gelu(x):
    return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))


def test_a_value_that_is_read_besides_its_activation_is_widened_first():
    small = narrowed(lambda x: tf.nn.relu(y := dense(x)) - y, [None, 256], products="bfloat16")
    assert small.live_ops == ["Cast", "MatMul", "BiasAdd", "Cast", "Relu", "Sub"]


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (dense, [None, 256]),
        (lambda x: tf.nn.relu(dense(x)), [None, 256]),
        (lambda x: gelu(dense(x)), [None, 256]),
        (lambda x: x @ weight(256, 256), [None, 3, 256]),
        (lambda x: tf.einsum("abc,dc->abd", x, weight(256, 256)), [None, 3, 256]),
    ],
)
def test_a_large_product_runs_in_bfloat16(build, x):
    small = narrowed(build, x, products="bfloat16")
    assert small.rules == ["narrow product"] and small.live_ops[0] == small.live_ops[-1] == "Cast"
    assert "Einsum" not in small.live_ops
    small.assert_same(0.02, x=weights(2, *x[1:]))
    assert not narrowed(lambda x: x @ weight(256, 8), x, products="bfloat16").rules


def two_tables(second, **others):
    variables = {"large": weights(ROWS, 64), "fine": second}

    def serve(m, x):  # The reversal keeps the slice from moving into the table.
        return {"a": tf.gather(m.large, x), "b": tf.reverse(tf.gather(m.fine, x), [1])[:, :-1]}

    return save_module("source", variables, serve, {"x": IDS}, **others)


def test_int8_tables_are_small_and_nothing_says_that_they_match(cli):
    two_tables(weights(ROWS, 32))
    np.savez("requests.npz", **REQUESTS[0])
    line = (
        "finalize source out --tables int8 --max-drift 0.02 --inputs requests.npz --server embedded"
    )
    printed = cli(*line.split()).stdout
    assert "within thresholds" in printed and "int8 tables" in printed and "match" not in printed
    sizes = [
        sum(f.stat().st_size for f in Path(each).glob("variables/*")) for each in ("out", "source")
    ]
    assert sizes[0] < 0.3 * sizes[1]

    with pytest.raises(finalizer.MismatchError, match="gave up precision"):
        finalizer.publish("out", "base", reference="source", **CHECK)
    finalizer.publish("out", "base", reference="source", tolerances=0.05, **CHECK)
    finalizer.finalize("out", "again", verify=False)
    finalizer.publish("again", "base", verify=False)
    finalizer.rollback("base")
    listed = json.loads(cli("versions", "base", "--json").stdout)["versions"]
    assert [each["check"] for each in listed] == [
        "within tolerances",
        "not checked",
        "within tolerances",
    ]
    assert all(each["reduced_precision"] == ["int8 tables"] for each in listed)


def test_the_twin_signatures_of_a_keras_export_are_both_judged():
    module = tf.Module()
    module.table = tf.Variable(weights(ROWS, 32))
    serve = tf.function(lambda x: tf.gather(module.table, x)).get_concrete_function(IDS)
    tf.saved_model.save(module, "source", {"serve": serve, "serving_default": serve})
    report = finalizer.finalize("source", "out", tables="int8", within={"max_drift": 0.05}, **CHECK)
    assert report.precision.comparison.twins and report.reduced_precision == ["int8 tables"]


def test_full_precision_stays_where_the_threshold_demands_it():
    coarse = weights(ROWS, 32)
    coarse[:, 0] = 1000  # It sets the scale, so that the other columns round to 0.
    report = finalizer.finalize(
        two_tables(coarse), "out", tables="int8", within={"max_drift": 0.02}, **CHECK
    )
    assert [each.name for each in report.rewrites] == ["large"]
    assert [(each.name, each.reason) for each in report.declined] == [
        ("fine", "the thresholds need full precision here")
    ]
    drifts = [each.measures["drift"].mean for each in report.precision.comparison.outputs]
    assert 0 < drifts[0] <= 0.02 and drifts[1] == 0
    assert report.check.verdict == "within thresholds"


def test_what_cannot_be_stored_or_measured_stays_and_so_matches():
    other = (lambda m, y: {"a": tf.gather(m.large, y)}, {"y": spec(2, 2, dtype=tf.int64)})
    two_tables(weights(ROWS, 32) * 1e6, other=other)
    report = finalizer.finalize("source", "out", tables="float16", within={"max_drift": 1}, **CHECK)
    reasons = {each.name: each.reason for each in report.declined}
    assert "signature other reads it" in reasons["large"] and "too large" in reasons["fine"]
    assert report.precision.reduced == [] and report.check.verdict == "matches"


def test_thresholds_that_full_precision_misses_fail_the_check():
    def serve(m, x):
        rows = tf.gather(m.table, x)
        return {"rows": rows, "noisy": rows + tf.random.normal(tf.shape(rows))}

    save_module("source", {"table": weights(ROWS, 32)}, serve, {"x": IDS})
    with pytest.raises(finalizer.MismatchError, match=r"(?s)Even in full precision.*random"):
        finalizer.finalize("source", "out", tables="int8", within={"max_drift": 0.02}, **CHECK)
    assert not Path("out").exists()


def test_tables_and_products_share_one_threshold(monkeypatch):
    monkeypatch.setattr(trials, "speedup_of", lambda *_: Ratio(1.5, 1.4, 1.6))
    variables = {"table": weights(ROWS, 256), "a": weights(256, 256), "b": weights(256, 256)}
    variables["b"] += 100  # Its differences are lost in bfloat16, and the output is those.

    def serve(m, x):
        rows = tf.cumsum(tf.gather(m.table, x))
        offset = rows @ m.b
        return {"plain": rows @ m.a, "steps": offset[:, 1:] - offset[:, :-1]}

    save_module("source", variables, serve, {"x": IDS})
    options = {"tables": "float16", "products": "bfloat16", "within": {"max_drift": 0.02}}
    report = finalizer.finalize("source", "out", **options, **CHECK)
    assert report.reduced_precision == ["float16 tables", "bfloat16 products"]
    assert [each.rule for each in report.declined if "thresholds" in each.reason] == [
        "narrow product"
    ]
    assert finalizer.compare("out", "source", REQUESTS, max_drift=0.02).verdict == "passed"


@pytest.mark.estimator
def test_an_estimators_embedding_column_is_narrowed():
    columns = tf.feature_column
    column = columns.embedding_column(columns.categorical_column_with_identity("x", ROWS), 32)
    estimator = tf.estimator.DNNRegressor([8], [column], model_dir="run")
    ids = REQUESTS[0]["x"][:, None].astype("int64")
    estimator.train(lambda: ({"x": tf.constant(ids)}, tf.ones(len(ids))), steps=1)

    def receiver():
        fed = {"x": tf.compat.v1.placeholder(tf.int64, [None, 1])}
        return tf.estimator.export.ServingInputReceiver(fed, fed)

    options = {"tables": "int8", "within": {"max_drift": 0.05}, "server": "embedded"}
    finalizer.export_estimator(estimator, "base", receiver, inputs=[{"x": ids}], **options)
    (listed,) = finalizer.versions("base").versions
    assert (listed.check, listed.reduced_precision) == ("within thresholds", ["int8 tables"])


class Network(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(weights(256, 256))

    @tf.function(input_signature=[spec(None, 256)])
    def __call__(self, x):
        return {"embedding": x @ self.kernel}


@pytest.mark.parametrize("speedup", [Ratio(1.5, 1.4, 1.6), Ratio(1.05, 0.9, 1.2)])
def test_an_exporter_keeps_bfloat16_only_if_it_is_faster(speedup, monkeypatch):
    monkeypatch.setattr(trials, "speedup_of", lambda *_: speedup)
    version = finalizer.export_model(
        Network(),
        "base",
        inputs=[{"x": weights(8, 256)}],
        server="embedded",
        products="bfloat16",
        within={"min_cosine": 0.999},
    )
    (listed,) = finalizer.versions("base").versions
    kinds = {node.op for node in open_saved_model(version).meta_graph.graph_def.node}
    has_casts = "Cast" in kinds
    stored = Path(version, "assets.extra/finalizer_report.json").read_text()
    assert ".finalizer-" not in stored
    if speedup.low > 1:
        assert has_casts and listed.check == "within thresholds"
        assert listed.reduced_precision == ["bfloat16 products"]
        assert "VarHandleOp" not in kinds  # oneDNN packs a constant kernel only once.
    else:
        assert not has_casts and listed.check == "matches" and "not measurably faster" in stored


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tables": "int4"}, "takes float16 or int8"),
        ({"products": "float16"}, "takes bfloat16"),
        ({"tables": "int8", "within": {"max_drift": 0.1}, "inputs": None}, "real requests"),
        ({"tables": "int8"}, "say how far"),
        ({"tables": "int8", "within": {"drift": 0.1}}, "has no key 'drift'"),
        ({"tables": "int8", "within": 0.1}, "takes a dict"),
        ({"tables": "int8", "within": {"max_drift": {"c": 0.1}}}, "no output 'c'"),
        ({"tables": "int8", "within": {"max_drift": 0.1}, "verify": False}, "Drop --no-verify"),
        ({"tables": "int8", "within": {"max_drift": 0.1}, "exact": True}, "--exact forbids"),
        ({"within": {"max_drift": 0.1}}, "Add one of them"),
    ],
)
def test_a_loss_that_could_not_be_judged_is_refused(options, message):
    two_tables(weights(ROWS, 32))
    with pytest.raises(InputError, match=message):
        finalizer.finalize("source", "out", **CHECK | options)
    assert [each.name for each in Path().iterdir()] == ["source"]
