"""Real feature columns and Keras layers, exported and rewritten."""

import contextlib
import io

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.rewrite.columns.features import column, examples
from tests.rewrite.outcome import Outcome
from tests.small_models import save_graph, weights

v1 = tf.compat.v1
RAW = {
    "word": column(b"a", b"", b"unknown", b"b"),
    "tag": column(b"", b"c", b"a", b"unknown"),
    "id": column(3, -1, 9, 0),
    "other_id": column(-7, 2, 100, -1),
    "number": column(0.5, -3.0, 1.0, 7.0),
}
EXAMPLES = examples(
    {"word": [b"a", b"unknown", b"", b"a"], "tag": [b"c"], "id": [3, 4], "number": [0.5]},
    {},
    {"word": [b"unknown"], "tag": [b"unknown", b"b"], "other_id": [-7, 100, 2], "number": [9.0]},
)


def wide_and_deep_columns(folder):
    (folder / "tags.txt").write_text("a\nb\nc\n")
    fc = tf.feature_column
    number = fc.numeric_column("number", default_value=-1.0)
    buckets = fc.bucketized_column(number, [0.0, 1.0])
    categories = [
        fc.categorical_column_with_vocabulary_list("word", ["a", "b"]),
        fc.categorical_column_with_vocabulary_file(
            "tag", str(folder / "tags.txt"), 3, num_oov_buckets=2
        ),
        fc.categorical_column_with_identity("id", 10),
        fc.categorical_column_with_identity("other_id", 5, default_value=1),
        buckets,
        fc.crossed_column(["word", buckets], 11),
    ]
    embedded = [fc.embedding_column(each, 3) for each in categories]
    return categories, [number, buckets, *embedded, *map(fc.indicator_column, categories[:2])]


@pytest.mark.estimator
@pytest.mark.parametrize(("inputs", "parts"), [("raw", 1), ("raw", 2), ("examples", 1)])
def test_every_kind_of_column_keeps_its_answers(tmp_path, inputs, parts):
    request = RAW if inputs == "raw" else {"examples": EXAMPLES}

    def build():
        wide, deep = wide_and_deep_columns(tmp_path)
        features = fed = {
            name: v1.placeholder(tf.as_dtype(value.dtype), [None, *value.shape[1:]])
            for name, value in request.items()
        }
        if inputs == "examples":
            kinds = tf.feature_column.make_parse_example_spec(wide + deep)
            features = tf.io.parse_example(fed["examples"], kinds)
        with v1.variable_scope("model", partitioner=v1.fixed_size_partitioner(parts)):
            linear = v1.feature_column.linear_model(features, wide, units=2)
            outputs = {"y": tf.concat([linear, v1.keras.layers.DenseFeatures(deep)(features)], 1)}
        for seed, each in enumerate(v1.global_variables()):  # A linear model starts at zero.
            with tf.control_dependencies([each.initializer]):
                each._initializer_op = each.assign(weights(*each.shape, seed=seed))
        return {"serving_default": v1.saved_model.predict_signature_def(fed, outputs)}

    outcome = Outcome(save_graph(tmp_path / "model", build), request)
    assert outcome.assert_same(request)["y"][:, :2].std(0).all()
    assert outcome.count("SparseFillEmptyRows", "Unique", "Stitch") == 0
    assert outcome.count("LookupTableFind") == 2
    outcome.assert_same_error({name: value[:0] for name, value in request.items()})
    if inputs == "raw":
        assert outcome.count("SparseSegment") == 2  # The crossed column, on each side.
        outcome.assert_same_error(RAW | {"id": column(0, 10, 0, 0)})
        outcome.assert_same_error(RAW | {"tag": RAW["tag"][:, 0]})
        outcome.assert_same(RAW | {"number": RAW["number"][:, 0]})


@pytest.mark.parametrize("kind", ["list", "file"])
@pytest.mark.parametrize(("other", "look_ups"), [("ab", 1), ("ba", 2)])
def test_only_equal_vocabularies_are_shared(rewritten_graph, tmp_path, kind, other, look_ups):
    def table(words, name):
        (path := tmp_path / f"{words}.txt").write_text("\n".join(words))
        entries = tf.lookup.KeyValueTensorInitializer(list(words), np.arange(2))
        if kind == "file":
            entries = tf.lookup.TextFileInitializer(str(path), tf.string, -2, tf.int64, -1)
        return tf.lookup.StaticHashTable(entries, 2, name)

    def build():
        x = v1.placeholder(tf.string, [None, 1])
        ids = {"wide": table("ab", "wide").lookup(x), "deep": table(other, "deep").lookup(x)}
        return {"x": x}, {name: tf.gather(weights(3, 2), each) for name, each in ids.items()}

    assert rewritten_graph(build, {"x": RAW["word"]}).count("LookupTableFind") == look_ups


def test_a_vector_still_passes_for_a_numeric_column(rewritten_graph):
    def build():
        x = v1.placeholder(tf.float32, [None, 1])
        return {"x": x}, {"y": tf.reshape(x, [tf.shape(x)[0], 1]) @ weights(1, 2)}

    outcome = rewritten_graph(build, {"x": weights(3)})
    assert outcome.count("StridedSlice", "Pack") == 0
    outcome.assert_same_error({"x": weights(3, 2)})


@pytest.mark.estimator
def test_a_cross_refuses_a_vector_so_its_column_keeps_its_rank(rewritten_graph):
    def build():
        fed = {key: v1.placeholder(tf.string, [None, 1]) for key in ("word", "tag")}
        fc = tf.feature_column
        columns = [fc.categorical_column_with_hash_bucket("word", 7), fc.crossed_column([*fed], 9)]
        return fed, {"y": v1.feature_column.linear_model(fed, columns)}

    outcome = rewritten_graph(build, {key: RAW[key] for key in ("word", "tag")})
    assert outcome.count("SparseSegment") == 1
    outcome.assert_same_error({"word": RAW["word"][:, 0], "tag": RAW["tag"]})


def test_keras_preprocessing_layers_share_one_look_up(tmp_path):
    layers = keras.layers
    fed = {
        name: keras.Input([1], dtype=tf.as_dtype(value.dtype).name, name=name)
        for name, value in RAW.items()
    }
    ids = [
        layers.Hashing(6)(fed["word"]),
        layers.Hashing(6, mask_value="")(fed["tag"]),
        layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=2)(fed["word"]),
        layers.StringLookup(vocabulary=["a", "c"], mask_token="")(fed["tag"]),
        layers.IntegerLookup(vocabulary=[2, 100])(fed["other_id"]),
        layers.Discretization([0.0, 1.0])(fed["number"]),
    ]
    deep = [layers.Flatten()(layers.Embedding(6, 3)(each)) for each in ids]
    deep += [layers.Normalization(mean=i, variance=2.0 + i)(fed["number"]) for i in range(4)]
    deep += [layers.Flatten()(layers.Embedding(10, 2)(fed["id"]))]
    wide = [layers.Flatten()(layers.Embedding(6, 1)(each)) for each in ids]
    model = keras.Model(fed, layers.Add()([layers.Dense(1)(layers.Concatenate()(deep)), *wide]))
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(str(tmp_path / "model"))

    request = RAW | {"id": np.abs(RAW["id"])}
    outcome = Outcome(tmp_path / "model", request)
    assert {"joined look-ups", "summed look-ups", "joined numbers"} <= set(outcome.rules)
    assert outcome.count("Gather") <= 5
    outcome.assert_same_error(RAW | {"id": column(0, 10, 0, 0)})


def test_the_taxi_estimator_keeps_its_answers(shared, tmp_path):
    source = tmp_path / "taxi"
    source.symlink_to(shared / "models" / "tfx-taxi-estimator")
    trip = {"company": [b"Taxi Affiliation Services"], "fare": [9.5], "trip_start_hour": [5]}
    request = {"examples": examples(trip, {}, {"payment_type": [b"?"], "trip_start_hour": [99]})}
    outcome = Outcome(source, request, compare=False)
    outcome.assert_same(request, "predict")
    assert "SparseFillEmptyRows" not in outcome.executed(signature="predict")
