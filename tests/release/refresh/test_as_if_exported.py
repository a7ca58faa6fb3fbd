"""For any catalogue, a refreshed model answers as one that was exported afresh with it."""

import os
import tempfile
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import finalizer
from tests.release.refresh.models import (
    WIDTH,
    assert_as_if_exported,
    keras_words,
    listed,
)
from tests.small_models import save_graph, save_module, spec, weights

v1 = tf.compat.v1

POOL = [f"item{number}" for number in range(30)]
TEXT = {"x": spec(None, dtype=tf.string)}
REQUEST = np.array([*POOL, "unknown"], "S").astype(object)


def rows_of(entries, day):
    """An entry keeps its vector wherever it moves, unless it is trained again on another day."""
    return np.stack([weights(WIDTH, seed=zlib.crc32(f"{day}{e}".encode())) for e in entries])


def retrieval(path, entries, day):
    """A file of words with buckets for unknown ones, a bias, and titles in a variable."""

    def serve(m, x):
        query = tf.gather(m.queries, m.lookup.lookup(x))
        scores = tf.matmul(query, tf.math.l2_normalize(m.items, 1), transpose_b=True) + m.bias
        return {"scores": scores, "best": tf.gather(m.titles, tf.math.top_k(scores, 2).indices)}

    file = listed(entries, f"{path}-files/words.txt")
    initializer = tf.lookup.TextFileInitializer(file, tf.string, -2, tf.int64, -1)
    items = rows_of(entries, day)
    values = {
        "queries": rows_of([*entries, "first bucket", "second bucket"], day + 2),
        "items": items,
        "bias": items[:, 0],
        "titles": np.array([each.title() for each in entries]),
    }
    lookup = tf.lookup.StaticVocabularyTable(initializer, 2)
    save_module(path, {**values, "lookup": lookup}, serve, TEXT)
    return {"values": values, "assets": {"words.txt": file}}


def keras_lookup(path, entries, day):
    """A vocabulary inside the graph."""
    rows = rows_of(["[UNK]", *entries], day)
    keras_words(path, entries, rows)
    return {
        "values": {"emb/embeddings": rows},
        "assets": {"lookup": listed(entries, f"{path}.txt")},
    }


def tf1_list(path, entries, day):
    """TensorFlow 1, with the words and their inverse as constants."""
    rows = rows_of(entries, day)

    def build():
        x, keys = v1.placeholder(tf.string, [None]), tf.constant(entries, name="words")
        initializer = tf.lookup.KeyValueTensorInitializer(
            keys, tf.range(len(entries), dtype=tf.int64)
        )
        ids = v1.lookup.StaticHashTable(initializer, 0).lookup(x)
        items = v1.get_variable("items", initializer=rows, use_resource=False)
        scores = tf.matmul(tf.gather(items, ids), items, transpose_b=True)
        outputs = {"scores": scores, "best": tf.gather(keys, tf.argmax(scores, 1))}
        return {"serving_default": v1.saved_model.predict_signature_def({"x": x}, outputs)}

    save_graph(path, build)
    return {"values": {"items": rows}, "assets": {"words": listed(entries, f"{path}.txt")}}


catalogues = st.lists(st.sampled_from(POOL), min_size=3, max_size=len(POOL), unique=True)


@pytest.mark.parametrize("export", [retrieval, keras_lookup, tf1_list])
@settings(
    max_examples=int(os.environ.get("FINALIZER_RANDOM_CATALOGUES", 5)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(old=catalogues, new=catalogues, day=st.integers(0, 1), by_hand=st.booleans())
@example(old=POOL[:9], new=POOL[:14], day=0, by_hand=True)
@example(old=POOL[:9], new=POOL[:9:2], day=0, by_hand=True)
@example(old=POOL[:9], new=POOL[8::-1], day=1, by_hand=False)
def test_grown_shrunk_or_reordered(export, old, new, day, by_hand):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        source, fresh, out = (f"{folder}/{name}" for name in ("source", "fresh", "out"))
        export(source, old, 0)
        replacements = export(fresh, new, day)
        options = replacements if by_hand else {"checkpoints": {fresh: {"": ""}}}
        finalizer.finalize(source, out, verify=False, **options)
        assert_as_if_exported(out, fresh, REQUEST)
