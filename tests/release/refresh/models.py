"""Small catalogues, and how the tests of refresh judge them."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import InputError
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import save_graph, save_module, spec, weights

v1 = tf.compat.v1
OLD, NEW, WIDTH = 20, 27, 6
IDS = {"x": spec(None, dtype=tf.int32)}


def table(rows, seed=0):
    return weights(rows, WIDTH, seed=seed)


def words(count, path=None):
    path = Path(path or f"{count}.txt")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"w{index}\n" for index in range(count)))
    return str(path)


def answers(folder, x):
    with open_saved_model(folder).load() as session:
        (key,) = session.signatures["serving_default"].inputs
        return session.run("serving_default", {key: x})


def assert_as_if_exported(folder, expected, x):
    actual = answers(folder, x)
    for key, value in answers(expected, x).items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], value, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(actual[key], value)


def refusal(source="source", **options):
    before = sorted(Path().iterdir())
    with pytest.raises(InputError) as raised:
        finalizer.finalize(source, "out", verify=False, **options)
    assert sorted(Path().iterdir()) == before
    return str(raised.value)


def tf1_vocabulary(path, count, rows=None, size=-1, partitioner=None, buckets=2):
    def build():
        x = v1.placeholder(tf.string, [None])
        file = words(count, f"{path}-files/words.txt")
        initializer = tf.lookup.TextFileInitializer(
            file, tf.string, -2, tf.int64, -1, vocab_size=count if size == -1 else size
        )
        value = table(rows or count + buckets)
        start = None if partitioner else v1.constant_initializer(value)
        embeddings = v1.get_variable(
            "emb", value.shape, initializer=start, partitioner=partitioner, use_resource=False
        )
        ids = v1.lookup.StaticVocabularyTable(initializer, buckets).lookup(x)
        y = v1.nn.embedding_lookup(embeddings, ids, partition_strategy="div")
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        return {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}

    save_graph(path, build)
    return path


def tf2_vocabulary(path, count, unknown=None):
    file = words(count, f"{path}-files/words.txt")
    initializer = tf.lookup.TextFileInitializer(file, tf.string, -2, tf.int64, -1, vocab_size=count)
    lookup = tf.lookup.StaticVocabularyTable(initializer, 2)
    if unknown is not None:
        lookup = tf.lookup.StaticHashTable(initializer, unknown)
    return save_module(
        path,
        {"emb": table(count + 2), "lookup": lookup},
        lambda m, x: {"y": tf.gather(m.emb, m.lookup.lookup(x))},
        {"x": spec(None, dtype=tf.string)},
    )


WORDS = np.array([b"w0", f"w{NEW - 1}".encode(), b"unknown"], object)


def listed(entries, path="today.txt"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{each}\n" for each in entries), "utf-8")
    return str(path)


def names(count):
    return [f"w{index}" for index in range(count)]


def file_table(path, entries, default=-1, is_inverse=False):
    sides = [(tf.string, -2), (tf.int64, -1)][:: -1 if is_inverse else 1]
    file = listed(entries, f"{path}-files/{'names' if is_inverse else 'words'}.txt")
    initializer = tf.lookup.TextFileInitializer(file, *sides[0], *sides[1])
    return tf.lookup.StaticHashTable(initializer, "?" if is_inverse else default)


def keras_export(path, inputs, outputs, *values):
    model = tf.keras.Model(inputs, outputs)
    for variable, value in zip(model.trainable_weights, values, strict=True):
        variable.assign(value)
    model.export(path)
    return path


def keras_words(path, vocabulary, rows, **options):
    word, layers = tf.keras.Input((), dtype="string"), tf.keras.layers
    ids = layers.StringLookup(vocabulary=vocabulary, name="lookup", **options)(word)
    return keras_export(path, word, layers.Embedding(*rows.shape, name="emb")(ids), rows)


def refresh(source="source", **options):
    return finalizer.finalize(source, "out", verify=False, **options)
