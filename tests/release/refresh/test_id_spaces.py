"""All that shares its ids agrees after a refresh, in length and in order."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.release.refresh.models import (
    IDS,
    NEW,
    OLD,
    WIDTH,
    WORDS,
    answers,
    assert_as_if_exported,
    file_table,
    keras_export,
    listed,
    names,
    refresh,
    refusal,
    table,
    tf1_vocabulary,
    words,
)
from tests.small_models import save_graph, save_module, spec, weights

v1 = tf.compat.v1

TEXT = {"x": spec(None, dtype=tf.string)}
TURNED = np.roll(np.arange(OLD), 1)
KNOWN = np.array([*names(OLD), "unknown"], "S").astype(object)


def turned(entries):
    return np.asarray(entries)[TURNED]


def by_word(path, serve, entries=None, default=0, **variables):
    lookup = file_table(path, entries or names(OLD), default)
    members = {"emb": table(OLD), "lookup": lookup, **variables}
    return save_module(path, members, lambda m, x: {"y": serve(m, m.lookup.lookup(x))}, TEXT)


def gathered(m, ids):
    return tf.gather(m.emb, ids)


def in_a_loop(m, ids):
    return tf.map_fn(lambda i: gathered(m, i), ids, fn_output_signature=tf.float32)


@pytest.mark.parametrize(
    "serve",
    [
        gathered,
        in_a_loop,
        lambda m, ids: tf.one_hot(ids, OLD) @ m.emb,
        lambda m, ids: tf.einsum("bn,nd->bd", tf.one_hot(ids, OLD), m.emb),
        lambda m, ids: tf.gather(tf.transpose(tf.tanh(m.emb)), ids, axis=1),
        lambda m, ids: tf.gather(tf.concat([tf.zeros([3, WIDTH]), m.emb], 0), ids + 3),
        lambda m, ids: tf.gather_nd(m.emb, ids[:, None]),
        lambda m, ids: tf.nn.safe_embedding_lookup_sparse(
            m.emb, tf.RaggedTensor.from_tensor(ids[:, None]).to_sparse()
        ),
        lambda m, ids: tf.cast(ids[:, None] == tf.range(OLD, dtype=tf.int64), tf.float32) @ m.emb,
    ],
)
def test_a_known_word_moves_only_with_its_row(serve):
    by_word("source", serve)
    assets = {"words.txt": listed(turned(names(OLD)))}
    assert "moves 'w0' from id 0 to 1, but emb is still laid out" in refusal(assets=assets)
    assert "emb does not move its entry" in refusal(assets=assets, values={"emb": table(OLD)})
    assert "emb moves a row from id 0 to 1" in refusal(values={"emb": turned(table(OLD))})
    refresh(assets=assets, values={"emb": turned(table(OLD))})
    assert_as_if_exported("out", "source", KNOWN[:-1])


def test_a_new_word_takes_no_old_words_row_but_may_take_a_spare_one():
    by_word("source", gathered, emb=table(NEW))
    message = refusal(assets={"words.txt": listed(["new", *names(OLD)[1:]])})
    assert "gives id 0 to 'new', in place of 'w0'" in message
    assert "has 28 ids and emb has 27 rows" in refusal(assets={"words.txt": words(NEW + 1)})
    refresh(assets={"words.txt": words(NEW)})
    np.testing.assert_array_equal(answers("out", WORDS[:2])["y"], table(NEW)[[0, -1]])


def test_rows_appended_to_the_old_table_do_not_fit_a_sorted_vocabulary():
    by_word(
        "source", lambda m, ids: gathered(m, ids)[:, 0] + tf.gather(m.bias, ids), bias=weights(OLD)
    )
    assets = {"words.txt": listed(sorted(names(NEW)))}
    for name, old in {"emb": table(OLD), "bias": weights(OLD)}.items():
        values = {"emb": table(NEW, 1), "bias": weights(NEW, seed=1)}
        values[name][:OLD] = old
        assert f"{name} does not move its entry" in refusal(assets=assets, values=values)


def test_buckets_for_unknown_words_keep_their_rows():
    tf1_vocabulary("source", OLD, rows=100)
    assert "buckets come after the last id of words.txt" in refusal(
        assets={"words.txt": words(NEW)}
    )


def test_a_partitioned_table_is_laid_out_by_its_vocabulary_too():
    tf1_vocabulary("source", OLD, partitioner=v1.fixed_size_partitioner(2))
    assert "emb is still laid out" in refusal(assets={"words.txt": listed(turned(names(OLD)))})


def crossed(ids):
    column = tf.RaggedTensor.from_tensor(ids[:, None]).to_sparse()
    return tf.sparse.cross_hashed([column, column], num_buckets=50).values


@pytest.mark.parametrize("computed", [crossed, tf.sort, lambda ids: ids * 7 % 50])
def test_a_second_table_whose_ids_are_computed_from_the_words_is_replaced_too(computed):
    def build():
        x = v1.placeholder(tf.string, [None])
        ids = file_table("source", names(OLD), 0).lookup(x)
        emb, other = tf.Variable(table(OLD), name="emb"), tf.Variable(table(50), name="other")
        y = tf.gather(emb, ids) + tf.gather(other, computed(ids))
        return {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}

    save_graph("source", build)
    assets = {"words.txt": listed(turned(names(OLD)))}
    assert "other is still laid out" in refusal(assets=assets, values={"emb": table(OLD, 1)})


def test_a_multi_hot_encoding_fixes_the_vocabularys_size():
    x, layers = tf.keras.Input((2,), dtype="string"), tf.keras.layers
    lookup = layers.StringLookup(vocabulary=names(OLD), output_mode="multi_hot", name="lookup")
    head = layers.Dense(WIDTH, use_bias=False, name="head")
    keras_export("source", x, head(lookup(x)), table(OLD + 1))
    new = {"values": {"head/kernel": table(NEW + 1)}, "assets": {"lookup": words(NEW)}}
    assert "takes the constant 21" in refusal(**new)


def test_a_word_that_the_graph_singles_out_stays_on_its_line():
    entries = ["[UNK]", *names(OLD - 1)]
    by_word("source", gathered, entries)
    by_word("banning", lambda m, ids: gathered(m, tf.where(tf.equal(ids, 7), ids * 0, ids)))
    values = {"emb": turned(table(OLD))}
    message = refusal(values=values, assets={"words.txt": listed(turned(entries))})
    assert "takes the id 0 as a constant, and words.txt moves '[UNK]'" in message
    message = refusal("banning", values=values, assets={"words.txt": listed(turned(names(OLD)))})
    assert "(Equal) takes the id 7 as a constant" in message


def best(m, x):
    return tf.math.top_k(tf.matmul(tf.gather(m.items, x), m.items, transpose_b=True), 3).indices


def in_bags(m, x):
    bags = tf.sparse.from_dense(x[:, None])
    return sum(tf.nn.safe_embedding_lookup_sparse(t, bags) for t in (m.items, m.other[:, None]))


@pytest.mark.parametrize(
    ("other", "serve"),
    [
        (weights(OLD), lambda m, x: tf.gather(m.items, x)[:, 0] + tf.gather(m.other, x)),
        (weights(OLD), in_bags),
        (weights(OLD), lambda m, x: tf.gather(m.items, x[:, None]) + tf.gather(m.other, x[0])),
        (weights(OLD + 1), lambda m, x: tf.gather(m.items, x)[:, 0] + tf.gather(m.other, x + 1)),
        (np.array(names(OLD)), lambda m, x: tf.gather(m.other, best(m, x))),
        (np.arange(OLD) * 7, lambda m, x: tf.gather(m.other, best(m, x))),
        (weights(WIDTH, OLD), lambda m, x: tf.gather(tf.gather(m.items, x) @ m.other, x, axis=1)),
    ],
)
def test_all_that_the_same_ids_index_is_replaced_together(other, serve):
    variables = {"items": table(OLD), "other": other}
    save_module("source", variables, lambda m, x: {"y": serve(m, x)}, IDS)
    for items in (table(NEW), table(12), turned(table(OLD))):
        assert "Replace other too (--set)" in refusal(values={"items": items})


@pytest.mark.parametrize("dtype", [np.int32, str])
def test_an_attribute_that_many_items_share_changes_alone(dtype):
    variables = {"items": table(OLD), "category": (np.arange(OLD) % 3).astype(dtype)}
    save_module("source", variables, lambda m, x: {"y": tf.gather(m.category, best(m, x))}, IDS)
    refresh(values={"category": np.full(OLD, 7).astype(dtype)})
    assert set(answers("out", np.int32([0]))["y"].astype(int).flat) == {7}


def test_an_input_with_a_value_for_each_item_fixes_the_size():
    def serve(m, x, prices):
        return {"y": tf.gather(prices, best(m, x), batch_dims=1)}

    save_module("source", {"items": table(OLD)}, serve, {**IDS, "prices": spec(None, OLD)})
    assert "is an input with 20 values a row" in refusal(values={"items": table(NEW)})


def test_two_columns_of_one_input_are_two_id_spaces():
    def serve(m, x):
        return {"y": tf.gather(m.users, x[:, 0]) * tf.gather(m.items, x[:, 1])}

    for path, rows in (("source", OLD), ("expected", NEW)):
        variables = {"users": table(OLD, 1), "items": table(rows)}
        save_module(path, variables, serve, {"x": spec(None, 2, dtype=tf.int32)})
    refresh(values={"items": table(NEW)})
    assert_as_if_exported("out", "expected", np.int32([[OLD - 1, NEW - 1]]))


def test_stored_ids_follow_the_table_that_they_point_into():
    def serve(m, x):
        return {"y": tf.gather(m.items, tf.gather(m.favourite, x))}

    save_module("source", {"items": table(OLD), "favourite": np.int32([3, 3, 18])}, serve, IDS)
    assert "favourite holds the id 18 and items has 12" in refusal(values={"items": table(12)})
    assert "favourite holds the id 20" in refusal(values={"favourite": [0, 0, OLD]})
    assert "favourite is still laid out" in refusal(values={"items": turned(table(OLD))})
    refresh(values={"items": table(12), "favourite": [3, 3, 11]})
    np.testing.assert_array_equal(answers("out", np.int32([2]))["y"], table(12)[[11]])


def test_a_vocabulary_and_its_inverse_stay_alike():
    def serve(m, x):
        return {"y": m.names.lookup(tf.cast(best(m, m.lookup.lookup(x)), tf.int64))}

    tables = {"lookup": file_table("source", names(OLD), 0)}
    tables["names"] = file_table("source", names(OLD), is_inverse=True)
    save_module("source", {"items": table(OLD), **tables}, serve, TEXT)
    values, assets = {"items": table(NEW)}, {"words.txt": words(NEW)}
    assert "Replace names.txt too (--asset)" in refusal(values=values, assets=assets)
    assets["names.txt"] = listed([*names(OLD), *names(NEW)[: OLD - 1 : -1]])
    assert "though the two matched before" in refusal(values=values, assets=assets)


def test_a_constant_that_is_laid_out_by_id_cannot_follow():
    by_word("source", lambda m, ids: gathered(m, ids) * tf.gather(weights(OLD, 1), ids))
    new = {"values": {"emb": table(OLD, 1)}, "assets": {"words.txt": listed(turned(names(OLD)))}}
    assert "is a constant in the graph" in refusal(**new)


def test_a_mutable_table_is_a_vocabulary_too():
    lookup = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    lookup.insert(names(OLD), np.arange(OLD))
    by_word("source", gathered, lookup=lookup)
    values = {
        "lookup/.ATTRIBUTES/table-keys": names(OLD),
        "lookup/.ATTRIBUTES/table-values": TURNED,
    }
    assert "but emb is still laid out" in refusal(values=values)


def test_offsets_into_a_shared_table_fix_the_vocabularies_sizes():
    by_word("source", lambda m, ids: gathered(m, ids[:, None] + [0, 25]), emb=table(45))
    new = {"values": {"emb": table(60)}, "assets": {"words.txt": words(NEW)}}
    assert "adds offsets that were computed from the old sizes" in refusal(**new)


def test_an_output_layer_grows_with_its_labels():
    def classifier(path, count):
        def serve(m, x):
            return {"y": m.names.lookup(tf.argmax(x @ m.kernel + m.bias, 1))}

        variables = {"kernel": weights(WIDTH, count), "bias": weights(count)}
        labels = file_table(path, names(count), is_inverse=True)
        save_module(path, {**variables, "names": labels}, serve, {"x": spec(None, WIDTH)})
        return variables

    classifier("source", OLD)
    values = classifier("expected", NEW)
    assert "Replace names.txt too" in refusal(values=values)
    assert "is still laid out" in refusal(assets={"names.txt": listed(turned(names(OLD)))})
    refresh(values=values, assets={"names.txt": words(NEW)})
    assert_as_if_exported("out", "expected", table(50))


def test_a_tables_width_is_no_catalogue():
    by_word("source", gathered)
    assert "no id indexes axis 1 of emb" in refusal(values={"emb": weights(OLD, WIDTH + 1)})


def test_a_vocabulary_is_read_as_people_save_it():
    entries = ["café", *names(OLD - 1)]
    by_word("source", gathered, entries)
    text = "\r\n".join(reversed(entries))
    values = {"emb": table(OLD)[::-1]}
    for content, message in {
        text.encode("utf-16"): "is in UTF-16",
        text.encode("utf-16-le"): "is in UTF-16",
        text.encode("cp1252"): "Line 20 of new.txt is not UTF-8",
        text.replace("é", "e\u0301").encode(): "looks like the known",
        text.upper().encode(): "most known entries differ like this",
        "\n".join(f"{n},{word}" for n, word in enumerate(entries)).encode(): "is '0,café'",
        "\n".join(f"{word}\t9" for word in entries).encode(): "no further column",
        "\n".join(f'"{word}"' for word in entries).encode(): "no further column, quotes",
        f"word\n{text}".encode(): "has 21 ids and emb has 20 rows",
        b"a\n\nb\n": "Line 2 of new.txt is empty",
        b"a\nb\na\n": "Lines 1 and 3 of new.txt are both 'a'",
        b"a\nb \n": "Line 2 of new.txt begins or ends with white space",
        b"\n": "is empty",
    }.items():
        Path("new.txt").write_bytes(content)
        assert message in refusal(values=values, assets={"words.txt": "new.txt"})
    assert "Cannot read absent" in refusal(assets={"words.txt": "absent"})
    Path("new.txt").write_bytes(f"{text}\r\n \r\n\r\n".encode("utf-8-sig"))
    refresh(values=values, assets={"words.txt": "new.txt"})
    assert_as_if_exported("out", "source", np.array([each.encode() for each in entries], object))
