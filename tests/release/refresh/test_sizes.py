"""A refreshed model answers as one that was exported with the new weights and files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.serving.protocol.warmup import read_warmup, write_warmup
from finalizer.storage.saved_model import open_saved_model
from tests.release.refresh.models import (
    IDS,
    NEW,
    OLD,
    WIDTH,
    WORDS,
    answers,
    assert_as_if_exported,
    keras_export,
    refresh,
    refusal,
    table,
    tf1_vocabulary,
    tf2_vocabulary,
    words,
)
from tests.small_models import save_module, spec, weights
from tests.training import low_rank

v1 = tf.compat.v1


def retrieval(path, items):
    def serve(m, x):
        normal = tf.math.l2_normalize(m.items, axis=1)
        scores = tf.matmul(tf.gather(m.items, x) @ m.mix, normal, transpose_b=True)
        return {"scores": scores, "best": tf.math.top_k(scores, 3).indices}

    variables = {"items": items, "mix": weights(WIDTH, WIDTH), "unused": weights(3)}
    return save_module(path, variables, serve, IDS)


def test_new_items_enter_the_cache_and_the_signature_and_are_checked(cli):
    retrieval("source", table(OLD))
    np.save("items.npy", table(NEW))
    result = cli(
        "finalize", "source", "out", "--set", "items=items.npy", "--server=embedded", "--json"
    )
    report = json.loads(result.stdout)
    assert report["check"]["verdict"] == "matches" and report["cached"]
    assert (report["source"], report["check"]["reference"]) == (
        "source",
        "source with the replacements",
    )
    assert [(e["name"], e["before"], e["after"]) for e in report["replaced"]] == [
        ("items", [OLD, WIDTH], [NEW, WIDTH])
    ]
    assert_as_if_exported("out", retrieval("expected", table(NEW)), np.int32([0, NEW - 1]))
    outputs = open_saved_model("out").meta_graph.signature_def["serving_default"].outputs
    assert outputs["scores"].tensor_shape.dim[1].size == NEW
    assert f"had the size {OLD}, and has {NEW}" in report["notes"][0]
    assert sorted(each.name for each in Path().iterdir()) == [
        "expected",
        "items.npy",
        "out",
        "source",
    ]


def test_each_map_belongs_to_the_from_before_it(cli):
    retrieval("source", table(OLD))
    retrieval("expected", table(NEW))
    tf.train.Checkpoint(catalogue=tf.Variable(table(NEW))).write("a")
    line = "finalize --from a --map catalogue=items source --from=expected --map mix=mix out"
    result = cli(*line.split(), "--no-verify")
    assert f"items [{OLD}, {WIDTH}] -> [{NEW}, {WIDTH}], from catalogue" in result.stdout
    assert_as_if_exported("out", "expected", np.int32([NEW - 1]))


def keras_model(path, embeddings):
    layers = tf.keras.layers
    ids = tf.keras.Input((2,), dtype="int32")
    rows = layers.Embedding(*embeddings.shape, name="item")(ids)
    model = tf.keras.Model(ids, layers.Dense(3, name="head")(layers.Flatten()(rows)))
    model.set_weights([embeddings, weights(2 * WIDTH, 3), weights(3)])
    model.export(path)
    return path


def test_a_keras_embedding_grows_and_a_negative_id_counts_from_its_new_end():
    keras_model("source", table(OLD))
    keras_model("expected", table(NEW))
    finalizer.finalize("source", "out", values={"item/embeddings": table(NEW)}, verify=False)
    finalizer.finalize("source", "whole", checkpoints={"expected": {"": ""}}, verify=False)
    last = NEW - 1 if tf.__version__.startswith("2.15.") else -1  # Keras 2 takes no negative id.
    for folder in ("out", "whole"):
        assert_as_if_exported(folder, "expected", np.int32([[NEW - 1, last]]))


@pytest.mark.parametrize("export", [tf1_vocabulary, tf2_vocabulary])
def test_a_vocabulary_and_its_table_grow_together_or_not_at_all(export):
    export("source", OLD)
    new = {"values": {"emb": table(NEW + 2)}, "assets": {"words.txt": words(NEW)}}
    for option, value in new.items():
        message = refusal(**{option: value})
        assert "they share their ids" in message and "the last 2 for unknown words" in message
    report = finalizer.finalize("source", "out", **new, server="embedded")
    assert report.check.verdict == "matches"
    assert_as_if_exported("out", export("expected", NEW), WORDS)


def test_an_id_for_unknown_words_after_the_old_ones_fixes_the_size():
    tf2_vocabulary("source", OLD, unknown=OLD)
    message = refusal(values={"emb": table(NEW + 2)}, assets={"words.txt": words(NEW)})
    assert f"(LookupTableFindV2) takes the constant {OLD}" in message


def test_a_vocabulary_that_was_cut_on_purpose_stays_cut():
    tf1_vocabulary("source", OLD, rows=12, size=10)
    assert "reads the first 10" in refusal(assets={"words.txt": words(9)})
    report = finalizer.finalize("source", "out", assets={"words.txt": words(NEW)}, verify=False)
    assert "reads only the first 10 lines" in report.notes[0]
    assert_as_if_exported("out", "source", WORDS)


def test_a_partitioned_variable_is_replaced_whole_but_cannot_grow():
    tf1_vocabulary("source", OLD, partitioner=v1.fixed_size_partitioner(2))
    assert "emb/part_0 (VariableV2) is one part" in refusal(values={"emb": table(NEW)})
    finalizer.finalize("source", "out", values={"emb": table(OLD + 2)}, verify=False)
    assert_as_if_exported("out", tf1_vocabulary("expected", OLD), WORDS)


def best(m):
    return tf.math.top_k(tf.reduce_sum(m.items, 1), 2).indices


def compiled(function):
    return tf.function(lambda *values: function(*values), jit_compile=True)


def in_a_branch(m, x):
    return tf.cond(x[0] > 0, lambda: tf.gather(m.items, x % OLD), lambda: tf.zeros([1, WIDTH]))


def asserted(m, x):
    with tf.control_dependencies([tf.debugging.assert_less(x, OLD)]):
        return tf.gather(m.items, x)


def bucketed(m, x):
    return tf.gather(m.items, tf.raw_ops.Bucketize(input=x, boundaries=list(range(OLD - 1))))


def in_bags(m, x):
    bags = tf.sparse.from_dense(x[:, None])
    tables = (m.items, m.bias[:, None])
    return sum(tf.nn.safe_embedding_lookup_sparse(table, bags) for table in tables)


def floats(x):
    return tf.cast(x, tf.float32)


def through(m, ids):
    return tf.gather(m.items, tf.cast(ids, tf.int32))


def hashed(m, x, reserved=0):
    buckets = tf.strings.to_hash_bucket_fast(tf.strings.as_string(x), OLD - reserved)
    return tf.gather(m.items, buckets + reserved)


@pytest.mark.parametrize(
    ("serve", "named"),
    [
        (lambda m, x: tf.gather(m.items, x % OLD), "(FloorMod) takes the constant 20"),
        (
            lambda m, x: tf.gather(m.items, tf.minimum(x, OLD - 1)),
            "(Minimum) takes the constant 19",
        ),
        (lambda m, x: tf.gather(m.items, tf.range(OLD)), "(Range) takes the constant 20"),
        (lambda m, x: tf.gather(m.items, np.arange(OLD)), "Gather) takes the constant 19"),
        (hashed, "(StringToHashBucketFast) hashes into 20"),
        (lambda m, x: hashed(m, x, reserved=3), "never reach row 20"),
        (bucketed, "(Bucketize) sorts into 20"),
        (asserted, "(Less) takes the constant 20"),
        (lambda m, x: compiled(tf.add)(m.items, table(OLD)), "(AddV2) does not take the new shape"),
        (in_a_branch, "holds the old size, inside"),
        (lambda m, x: tf.one_hot(x, OLD) @ m.items, "(MatMul) does not take the new shape"),
        (lambda m, x: tf.reduce_sum(m.items, 1) + m.bias, "(AddV2) does not take the new shape"),
        (lambda m, x: m.items[:OLD], "(StridedSlice) takes the constant 20"),
        (lambda m, x: tf.reduce_sum(m.items, 0) / OLD, "(RealDiv) takes the constant 20"),
        (lambda m, x: through(m, tf.clip_by_value(floats(x), 0, 19)), "takes the constant 19"),
        (lambda m, x: through(m, tf.minimum(floats(x), 19.5)), "takes the constant 19.5"),
        (lambda m, x: through(m, tf.cast(x, tf.float64) % OLD), "takes the constant 20"),
        (lambda m, x: through(m, x % (OLD - 2) + 2), "(FloorMod) takes the constant 18"),
        (lambda m, x: through(m, tf.minimum(x, m.last)), "(Minimum) takes the constant 19"),
        (lambda m, x: through(m, tf.minimum(x, m.last // 2 * 2)), "takes the constant 18"),
        (lambda m, x: through(m, tf.where(x < OLD, x, 0)), "(Less) takes the constant 20"),
        (lambda m, x: through(m, OLD - 1 - x), "(Sub) takes the constant 19"),
        (lambda m, x: through(m, x) * floats(floats(x) < OLD)[:, None], "(Less) takes the"),
        (lambda m, x: through(m, x) + floats(x)[:, None] / OLD, "(RealDiv) takes the constant"),
        (lambda m, x: through(m, tf.minimum(floats(x) / 4, 4.75) * 4), "never reach row 20"),
        (lambda m, x: through(m, x % (OLD // 4)), "never reach row 20"),
        (lambda m, x: through(m, compiled(lambda i: tf.minimum(i, 19))(x)), "the constant 19"),
        (lambda m, x: through(m, tf.cond(x[0] > 0, lambda: x % OLD, lambda: x)), "inside"),
    ],
)
def test_an_op_that_fixes_the_rows_is_named(serve, named):
    variables = {"items": table(OLD), "bias": weights(OLD), "last": np.int32(OLD - 1)}
    save_module("source", variables, lambda m, x: {"y": serve(m, x)}, IDS)
    message = refusal(values={"items": table(NEW)})
    assert (
        message.startswith("Cannot change items from 20 to 27 rows: the op ") and named in message
    )


@pytest.mark.parametrize(
    "serve",
    [
        lambda m, x: tf.gather(m.items, x)[:, 0] + tf.gather(m.bias, x),
        lambda m, x: tf.gather(tf.concat([tf.zeros([1, WIDTH]), m.items], 0), x + 1),
        lambda m, x: tf.gather(m.bias, best(m)),
        in_bags,
        lambda m, x: compiled(tf.tanh)(m.items),
        lambda m, x: through(m, tf.minimum(x, m.last)),
        lambda m, x: through(m, tf.where(x < 3, 0, x)),
        lambda m, x: through(m, floats(x)),
        lambda m, x: tf.gather(m.items, tf.reshape(tf.tile(x, [OLD]), [-1, OLD])),
        lambda m, x: tf.cond(x[0] > 0, lambda: m.items * 2, lambda: m.items * 3),
        lambda m, x: tf.map_fn(lambda i: tf.gather(m.items, i), x, fn_output_signature=tf.float32),
    ],
)
def test_a_graph_that_does_not_fix_the_rows_grows_and_shrinks(serve):
    sizes = {"small": OLD, "large": NEW}
    for path, rows in sizes.items():
        variables = {"items": table(rows), "bias": weights(rows), "last": np.int32(rows - 1)}
        save_module(path, variables, lambda m, x: {"y": serve(m, x)}, IDS)
    for source, new in (("small", "large"), ("large", "small")):
        finalizer.finalize(source, f"{new}-out", checkpoints={new: {"": ""}}, verify=False)
        assert_as_if_exported(f"{new}-out", new, np.int32([sizes[new] - 1, 0]))


@pytest.mark.parametrize(
    ("serve", "named"),
    [
        (lambda m, x: through(m, tf.minimum(x, OLD - 1)), "takes the constant 19"),
        (lambda m, x: through(m, tf.minimum(floats(x) / 4, 4.75) * 4), "would take row 19 of 12"),
        (lambda m, x: hashed(m, x, reserved=3), "would take row 19 of 12"),
        (lambda m, x: tf.gather(m.items, [3, 15]), "holds the id 15"),
        (lambda m, x: tf.math.top_k(m.items[:, 0], 15).indices, "(TopKV2) does not take"),
    ],
)
def test_a_graph_that_counts_on_removed_rows_does_not_shrink(serve, named):
    save_module("source", {"items": table(OLD)}, lambda m, x: {"y": serve(m, x)}, IDS)
    assert named in refusal(values={"items": table(12)})


def test_warmup_requests_for_ids_that_are_gone_are_left_out():
    retrieval("source", table(OLD))
    write_warmup("source", [("serving_default", {"x": np.int32([n])}) for n in (OLD - 1, 3)])
    report = finalizer.finalize("source", "out", values={"items": table(12)}, server="embedded")
    (kept,) = read_warmup("out")
    assert tf.make_ndarray(kept.predict_log.request.inputs["x"]) == [3]
    assert any("Left out 1 of 2 warmup requests" in note for note in report.notes)


def test_ids_whose_dtype_cannot_reach_the_new_rows_are_refused():
    def serve(m, x):
        return {"y": through(m, x)}

    save_module("source", {"items": table(200)}, serve, {"x": spec(None, dtype=tf.uint8)})
    assert "never reach row 256: no uint8 id" in refusal(values={"items": table(300)})


def test_a_clip_of_keras_float_ids_fixes_the_size():
    ids, layers = tf.keras.Input(()), tf.keras.layers
    clipped = layers.Lambda(lambda x: tf.clip_by_value(x, 0, OLD - 1), output_shape=())(ids)
    keras_export("source", ids, layers.Embedding(OLD, WIDTH, name="emb")(clipped), table(OLD))
    assert "takes the constant 19" in refusal(values={"emb/embeddings": table(NEW)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": {"item": 0}}, "Closest names: items"),
        ({"values": {"unused": weights(3)}}, "No signature reads 'unused'"),
        ({"values": {"items": table(0)}}, "cannot be empty"),
        ({"values": {"items": weights(OLD, WIDTH + 1)}}, "does not take the new shape"),
        ({"values": {"items": weights(NEW, WIDTH + 1)}}, "Only the dimension that ids index"),
        ({"values": {"items": table(OLD) * np.nan}}, "not finite"),
        ({"values": [1]}, "must be a dict"),
        ({"assets": {"words.txt": "absent"}}, "has no asset 'words.txt'. It has none"),
        ({"checkpoints": {"absent": {"": ""}}}, "absent"),
    ],
)
def test_a_bad_replacement_is_refused(options, message):
    retrieval("source", table(OLD))
    assert message in refusal(**options)


def test_a_finalized_model_is_refused_whichever_release_wrote_it():
    finalizer.finalize(retrieval("source", table(OLD)), "finalized", verify=False)
    shutil.copytree(Path(__file__).parents[2] / "released/base/1", "released")
    shutil.rmtree("released/assets.extra")
    constants = save_module("tiny", {"mix": np.int32([2])}, lambda m, x: {"y": x * m.mix}, IDS)
    finalizer.finalize(constants, "without-variables", verify=False)
    for folder in ("finalized", "released", "without-variables"):
        assert "finalized already" in refusal(folder, values={"mix": weights(WIDTH, WIDTH)})


def test_a_version_from_the_callback_is_refreshed_from_its_plain_export():
    def train(base, rows):
        ids, layers = tf.keras.Input((), dtype="int32"), tf.keras.layers
        vectors = layers.Embedding(rows, WIDTH, name="item")(ids)
        model = tf.keras.Model(ids, layers.Dense(3, name="head")(vectors))
        model.compile("sgd", "mse")
        callback = finalizer.FinalizeCallback(base, verify=False)
        model.fit(np.arange(rows), weights(rows, 3), callbacks=[callback], verbose=0)
        return model.get_weights()

    _, kernel, bias = train("monday", OLD)
    report = finalizer.finalize(
        "monday/1", "out", values={"item/embeddings": table(NEW)}, server="embedded"
    )
    assert (report.source, report.check.verdict) == ("monday/1", "matches")
    (answer,) = answers("out", np.arange(NEW, dtype=np.int32)).values()
    np.testing.assert_allclose(answer, table(NEW) @ kernel + bias, atol=1e-5)
    train("tuesday", 12)
    finalizer.finalize("monday/1", "whole", checkpoints={"tuesday/1": {"": ""}}, verify=False)
    assert_as_if_exported("whole", "tuesday/1", np.arange(12, dtype=np.int32))
    for folder in ("out", "monday/.plain-exports"):
        shutil.rmtree(folder)
    assert "finalized already" in refusal("monday/1", values={"item/embeddings": table(NEW)})


@pytest.mark.estimator
def test_a_version_from_an_estimator_is_refreshed_with_nothing_stale():
    model_fn = low_rank.model_fn_of(lambda _: low_rank.precomputed())
    estimator = low_rank.estimator_of(Path("run").absolute(), model_fn)
    estimator.train(low_rank.batches(2))
    version = finalizer.export_estimator(estimator, "base", low_rank.receiver, verify=False)
    refresh(version, values={"A": weights(4, 3)})
    expected = low_rank.X @ weights(4, 3) @ low_rank.stored(Path("run").absolute())["B"]
    low_rank.assert_close(low_rank.answer("out"), expected)
