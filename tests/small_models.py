"""One list of tiny models that every suite runs over. No weight is zero, one or repeated."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


@dataclass(frozen=True)
class SmallModel:
    export: Callable[[str], None]
    request: dict  # Valid inputs of serving_default.
    caches: bool = True  # Whether it has weights-only work.
    writes_state: bool = False
    random: bool = False


def weights(*shape, seed=0, dtype="float32"):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def spec(*shape, dtype=tf.float32):
    return tf.TensorSpec(shape, dtype)


def save_module(path, variables, serve, inputs, **others):
    """Saves serve(module, **inputs) as serving_default; `others` are more (function, inputs)."""
    module = tf.Module()
    for name, value in variables.items():
        is_value = isinstance(value, np.ndarray | np.generic)
        setattr(module, name, tf.Variable(value, name=name) if is_value else value)

    def concrete(function, specs):
        named = {key: tf.TensorSpec(each.shape, each.dtype, key) for key, each in specs.items()}
        traced = tf.function(lambda **fed: function(module, **fed), autograph=False)
        return traced.get_concrete_function(**named)

    functions = {"serving_default": (serve, inputs), **others}
    signatures = {name: concrete(*pair) for name, pair in functions.items()}
    tf.saved_model.save(module, str(path), signatures)
    return path


def save_graph(path, build):
    """Saves a TF1 graph. build() returns signature definitions by name."""
    with tf.Graph().as_default(), v1.Session() as session:
        signatures = build()
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            signatures,
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
    return path


FACTORS = {"a": weights(4, 6), "b": weights(6, 3)}
X = {"x": spec(None, 4)}
ROWS = {"x": weights(2, 4, seed=9)}


def product(path):
    save_module(path, FACTORS, lambda m, x: {"y": x @ (m.a @ m.b)}, X)


def nothing_to_cache(path):
    save_module(path, {"a": FACTORS["a"]}, lambda m, x: {"y": tf.tanh(x @ m.a)}, X)


def counter(path):
    def serve(m, x):
        return {"y": x @ (m.a @ m.b) * m.count.assign_add(1.0)}

    def read(m):
        return {"twice": m.count * 2}

    save_module(path, {**FACTORS, "count": np.float32(2)}, serve, X, read=(read, {}))


def noisy(path):
    def serve(m, x):
        y = x @ (m.a @ m.b)
        return {"y": y, "sample": y + tf.random.normal([3]) * tf.reduce_sum(m.b)}

    save_module(path, FACTORS, serve, X)


def vocabulary(path):
    with tempfile.TemporaryDirectory() as scratch:
        words = os.path.join(scratch, "words.txt")
        with open(words, "w") as file:
            file.write("ant\nbee\ncat\n")
        index = tf.lookup.TextFileIndex
        table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(
                words, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
            ),
            default_value=-1,
        )

        def serve(m, word):
            return {"y": tf.gather(tf.math.l2_normalize(m.rows, axis=1), m.table.lookup(word))}

        word = {"word": spec(None, dtype=tf.string)}
        save_module(path, {"rows": weights(3, 5), "table": table}, serve, word)


def top_k(path):
    def serve(m, x):
        items = tf.nn.relu(m.items @ m.tower)
        scores, ids = tf.math.top_k(tf.matmul(x, items, transpose_b=True), 3)
        return {"scores": scores, "ids": ids}

    save_module(path, {"items": weights(20, 6), "tower": weights(6, 4)}, serve, X)


def tf1_examples(path):
    """Reference and partitioned variables behind tf.Example; classify, regress and predict."""

    def build():
        serialized = v1.placeholder(tf.string, [None])
        x = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([4], tf.float32)})["x"]
        a = v1.get_variable("a", initializer=FACTORS["a"], use_resource=False)
        b = v1.get_variable(
            "b",
            (6, 3),
            initializer=v1.random_normal_initializer(seed=1),
            partitioner=v1.fixed_size_partitioner(2),
            use_resource=False,
        )
        y = x @ tf.matmul(a, b)
        classes = tf.tile([["u", "v", "w"]], [tf.shape(y)[0], 1])
        saved = v1.saved_model
        return {
            "serving_default": saved.predict_signature_def({"examples": serialized}, {"y": y}),
            "classify": saved.classification_signature_def(serialized, classes, tf.nn.softmax(y)),
            "regress": saved.regression_signature_def(serialized, y[:, 0]),
        }

    save_graph(path, build)


def example(**features):
    """A serialized tf.Example of float features."""
    message = tf.train.Example()
    for key, values in features.items():
        message.features.feature[key].float_list.value.extend(values)
    return message.SerializeToString()


MODELS = {
    "product": SmallModel(product, ROWS),
    "nothing_to_cache": SmallModel(nothing_to_cache, ROWS, caches=False),
    "counter": SmallModel(counter, ROWS, writes_state=True),
    "noisy": SmallModel(noisy, ROWS, random=True),
    "vocabulary": SmallModel(vocabulary, {"word": np.array([b"cat", b"ant"], object)}),
    "top_k": SmallModel(top_k, ROWS),
    "tf1_examples": SmallModel(
        tf1_examples, {"examples": np.array([example(x=row) for row in ROWS["x"]], object)}
    ),
}
