"""Variables from another model bring its vocabularies, and get the checks of any other value."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import InputError
from tests.release.refresh.models import (
    NEW,
    OLD,
    WIDTH,
    WORDS,
    answers,
    assert_as_if_exported,
    file_table,
    keras_export,
    keras_words,
    listed,
    names,
    refresh,
    refusal,
    table,
    tf2_vocabulary,
    words,
)
from tests.small_models import save_module, spec, weights

v1 = tf.compat.v1

WHOLE = {"checkpoints": {"tuesday": {"": ""}}}
EVERY = np.array([*names(NEW), "unknown", ""], "S").astype(object)


@pytest.mark.parametrize("monday_as", [list, lambda entries: listed(entries, "monday/v.txt")])
@pytest.mark.parametrize("tuesday_as", [list, lambda entries: listed(entries, "files/v.txt")])
def test_the_vocabulary_comes_along_from_a_file_or_a_graph(monday_as, tuesday_as):
    options = {"num_oov_indices": 2, "mask_token": ""}
    keras_words("source", monday_as(names(OLD)), table(OLD + 3), **options)
    keras_words("tuesday", tuesday_as(names(NEW)[::-1]), table(NEW + 3), **options)
    report = refresh(**WHOLE)
    assert [(e.kind, e.origin) for e in report.replaced][1:] == [("asset", "tuesday")]
    assert_as_if_exported("out", "tuesday", EVERY)


def test_a_vocabulary_that_starts_at_another_row_is_refused():
    keras_words("source", names(OLD), table(OLD + 1))
    keras_words("tuesday", names(OLD - 1), table(OLD + 1, 1), num_oov_indices=2)
    assert "trained with 'w0' at id 2, and lookup has it at 1" in refusal(**WHOLE)


def test_a_given_vocabulary_must_be_the_one_that_was_trained_with():
    keras_words("source", names(OLD), table(OLD + 1))
    keras_words("tuesday", names(OLD)[::-1], table(OLD + 1, 1))
    assert "Give the one that it was trained with" in refusal(
        **WHOLE, assets={"lookup": words(OLD)}
    )


def test_a_bare_checkpoint_needs_the_vocabulary_to_be_given():
    tf2_vocabulary("source", OLD)
    tf.train.Checkpoint(emb=tf.Variable(table(OLD + 2, 1))).write("tuesday")
    message = refusal(**WHOLE)
    assert (
        "emb has a row for each entry of words.txt" in message
        and "words.txt too (--asset)" in message
    )
    refresh(**WHOLE, assets={"words.txt": "source/assets/words.txt"})
    np.testing.assert_array_equal(answers("out", WORDS[:1])["y"], table(OLD + 2, 1)[:1])


def two_towers(path, entries, seed):
    def serve(m, x):
        ids = m.lookup.lookup(x)
        best = tf.math.top_k(tf.gather(m.seen, ids) @ m.mix @ tf.transpose(m.items), 2).indices
        return {"y": tf.gather(m.titles, best), "own": tf.gather(m.items, ids)}

    members = {
        "seen": table(OLD, seed),
        "items": table(OLD, seed + 1),
        "mix": weights(WIDTH, WIDTH, seed=seed),
        "titles": np.array([each.upper() for each in entries]),
        "lookup": file_table(path, entries, 0),
    }
    save_module(path, members, serve, {"x": spec(None, dtype=tf.string)})


def test_a_part_of_a_model_brings_all_that_shares_its_ids_or_is_refused():
    two_towers("source", names(OLD), 0)
    two_towers("tuesday", names(OLD)[::-1], 2)

    def taking(*scopes):
        return {"checkpoints": {"tuesday": {each: each for each in scopes}}}

    assert "Replace titles too (--set)" in refusal(**taking("items", "seen"))
    assert "Replace seen too (--set)" in refusal(**taking("items", "titles"))
    assert [each.name for each in refresh(**taking("mix")).replaced] == ["mix"]
    shutil.rmtree("out")
    refresh(**taking("items", "seen", "titles", "mix"))
    assert_as_if_exported("out", "tuesday", EVERY)


def normalized(x, mean):
    scaled = tf.keras.layers.Normalization(mean=[mean, 1], variance=[1, 4])(x)
    return tf.keras.layers.Dense(3, use_bias=False, name="head")(scaled)


def bucketed(x, boundary):
    ids = tf.keras.layers.Discretization([boundary])(x)
    return tf.keras.layers.Embedding(2, 3, name="head")(ids)


@pytest.mark.parametrize("layers", [normalized, bucketed])
def test_weights_that_were_trained_on_other_statistics_are_refused(layers):
    for path, learned in (("source", 0.5), ("tuesday", 2.5), ("alike", 0.5)):
        x = tf.keras.Input((2,))
        keras_export(path, x, layers(x, learned), weights(2, 3, seed=len(path)))
    assert "trained on other preprocessing" in refusal(checkpoints={"tuesday": {"head": "head"}})
    refresh(checkpoints={"alike": {"head": "head"}})
    assert_as_if_exported("out", "alike", weights(4, 2))


def test_a_diverged_checkpoint_is_refused_as_a_given_value_is():
    tf2_vocabulary("source", OLD)
    tf.train.Checkpoint(emb=tf.Variable(table(OLD + 2) * np.nan)).write("tuesday")
    tf.train.Checkpoint(emb=tf.Variable(table(OLD + 2))).save("run/ckpt")
    assert "is not finite" in refusal(**WHOLE)
    with pytest.raises(InputError, match="is not finite"):
        finalizer.graft("run", WHOLE["checkpoints"])
