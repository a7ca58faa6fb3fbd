"""Parquet files, DataFrames and datasets."""

import decimal
import gzip
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import finalizer
from finalizer import InputError
from finalizer.inputs.read import read_inputs, reading_once
from tests.inputs.test_files import CLEAN, PEOPLE, VECTORS, as_lists, signatures
from tests.serving import models
from tests.small_models import example

pa = pytest.importorskip("pyarrow", exc_type=ImportError)  # The newest refuse NumPy 1.
pq = pytest.importorskip("pyarrow.parquet")

IDS, CITIES, X = CLEAN["user_id"], ["Zürich", "007"], CLEAN["x"]
TOKENS = signatures(serving_default={"ids": ("int32", [None, None])})
IMAGES = signatures(serving_default={"image": ("float32", [None, 2, 3])})
Dataset = tf.data.Dataset


def people(**changes):
    return pa.table({"user_id": IDS, "city": CITIES, "x": X} | changes)


def read(inputs, targets=PEOPLE):
    return as_lists(read_inputs(inputs, targets)["serving_default"])


@pytest.fixture
def written(tmp_path):
    def write(table, **settings):
        pq.write_table(table, tmp_path / "requests", **settings)
        return tmp_path / "requests"

    return write


@pytest.fixture(params=["parquet", "frame", "arrow frame"])
def given(request, written):
    """Gives a table in each of its forms."""
    return {
        "parquet": written,
        "frame": lambda table: table.to_pandas(integer_object_nulls=True),
        "arrow frame": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    }[request.param]


FORMS = {
    "lists": people(),
    "numbered": people(x_1=[-2, 4], x_0=[1234.5, 0.25]).drop(["x"]),
    "other names": people().rename_columns(["User ID", "CITY", "x"]),
    "other columns": people(label=[None, 1.0], seen=pa.array([1, 2], pa.timestamp("s"))),
    "fixed lists": people(x=pa.array(X, pa.list_(pa.float32(), 2))),
    "large types": people(
        x=pa.array(X, pa.large_list(pa.float64())), city=pa.array(CITIES, pa.large_string())
    ),
    "categories": people(city=pa.array(CITIES).dictionary_encode()),
    "bytes in lists": people(city=CLEAN["city"]),
    "decimals": people(user_id=list(map(decimal.Decimal, IDS))),
    "numerals": people(user_id=list(map(str, IDS))),
    "unsigned": people(user_id=pa.array(IDS, pa.uint64())),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_table_gives_the_same_request(form, given):
    assert read(given(FORMS[form])) == [CLEAN]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (people(user_id=[1, None]), "row 2: input 'user_id' has (null|<NA>)"),
        (people(city=["a", None]), "row 2: input 'city' has .*not a string"),
        (people(x=[[1.0, 2.0], None]), "row 2: input 'x' has (null|<NA>)"),
        (people(x=[[1.0, 2.0], [3.0]]), r"row 2: input 'x' has a row of shape \[1\]"),
        (people(user_id=[1.0, 2.5]), "row 2: input 'user_id' has 2.5"),
        (people(x=[[1, 2], [3, 16777217]]), "row 2: input 'x' has 16777217"),
        (people(city=[1, 2]), "not a string"),
        (people(user_id=pa.array([1, 2], pa.timestamp("ns"))), "input 'user_id' has"),
        (people().drop(["city"]), "input 'city' is missing"),
        (people().rename_columns(list("abc")), "the columns are"),
        (people().append_column("X", pa.array([1, 2])), "a second time"),
        (people().slice(0, 0), "holds no row"),
    ],
)
def test_what_would_change_a_value_is_refused(table, words, given):
    with pytest.raises(InputError, match=words):
        read(given(table))


def test_an_id_that_a_float_column_may_have_rounded_is_refused(given):
    with pytest.raises(InputError, match="row 2: input 'user_id' has 9007199254740992 in a float"):
        read(given(people(user_id=[2.0, float(IDS[0])])))


def test_features_match_inputs_as_columns_do(tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "examples")) as writer:
        writer.write(example(X=[0.5, 2.0], label=[1]))
    assert read(path, VECTORS) == [{"x": [[0.5, 2.0]]}]
    batch = {"X": [[0.5, 2.0]], "label": [1]}
    assert read(Dataset.from_tensors(batch), VECTORS) == [{"x": [[0.5, 2.0]]}]


def test_a_null_is_not_read_as_nan(written):
    for table in (pa.table({"x": [[1.0, None]]}), pa.table({"x0": [1.0], "x1": pa.nulls(1, "f8")})):
        with pytest.raises(InputError, match="has null"):
            read(written(table), VECTORS)
    assert np.isnan(read(written(pa.table({"x": [[1.0, np.nan]]})), VECTORS)[0]["x"][0][1])


def test_rows_are_batched_in_order_and_by_length(given):
    rows = [[n, n] for n in range(300)] + [[7], [], [8, 9]]
    requests = read(given(pa.table({"tokens": rows})), TOKENS)
    assert [len(each["ids"]) for each in requests] == [256, 44, 1, 1, 1]
    assert [row for each in requests for row in each["ids"]] == rows
    with pytest.raises(InputError, match=r"row 300: input 'ids' has 0\.5"):
        read(given(pa.table({"ids": [[1.0]] * 299 + [[0.5]]})), TOKENS)


def test_images_are_nested_lists_flat_lists_or_tensors(given, written):
    images = np.arange(12, dtype="float32").reshape(2, 2, 3)
    expected = [{"image": images.tolist()}]
    for rows in (images, images.reshape(2, 6)):
        assert read(given(pa.table({"image": rows.tolist()})), IMAGES) == expected
    stored = pa.array(images.transpose(0, 2, 1).reshape(2, 6).tolist(), pa.list_(pa.float32(), 6))
    kind = pa.fixed_shape_tensor(pa.float32(), [3, 2], permutation=[1, 0])
    table = pa.table({"image": pa.ExtensionArray.from_storage(kind, stored)})
    assert read(written(table), IMAGES) == expected


def test_an_index_counts_only_where_it_names_an_input(written):
    named = people().to_pandas().set_index("user_id")
    shuffled = pd.DataFrame({"a": [1.0, 2.0, 3.0]}, index=[5, 3, 9])
    for form in (lambda frame: frame, lambda frame: written(pa.Table.from_pandas(frame))):
        assert read(form(named)) == [CLEAN]
        with pytest.raises(InputError, match="has 1 columns"):
            read(form(shuffled), VECTORS)
        assert read(form(shuffled.assign(b=0)), VECTORS) == [{"x": [[1, 0], [2, 0], [3, 0]]}]


def test_frames_go_where_arrays_do():
    frame = pd.DataFrame(np.array(X))
    assert read(frame, VECTORS) == read({"x": frame}, VECTORS) == [{"x": X}]
    assert read({"serving_default": frame}, VECTORS) == [{"x": X}]
    assert read([frame[:1], frame[1:]], VECTORS) == [{"x": X[:1]}, {"x": X[1:]}]
    assert read(pd.DataFrame([[1, 2, 3]]), TOKENS) == [{"ids": [[1, 2, 3]]}]


def test_row_groups_codecs_and_gzip(written):
    path = written(people(), row_group_size=1, compression="zstd")
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert read(path) == [CLEAN]


def test_a_damaged_file_is_refused(written):
    path = written(people(), compression="none", write_page_checksum=True)
    content = path.read_bytes()
    for damaged in (content[:-20], content.replace(b"007", b"008", 1)):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or damaged"):
            read(path)


def test_no_changed_byte_of_the_footer_ends_the_process(written):
    content = (path := written(pa.table({"x": X}), store_schema=False)).read_bytes()
    footer, refusals = int.from_bytes(content[-8:-4], "little") + 8, 0
    for at in range(len(content) - footer, len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        try:
            read(path, VECTORS)
        except InputError:
            refusals += 1
    assert refusals > 50


def test_a_small_file_cannot_unpack_past_the_limit(written, monkeypatch):
    text = pa.DictionaryArray.from_arrays(np.zeros(5000, "int32"), ["a" * (1 << 20)])
    path = written(pa.table({"text": text}), store_schema=False)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read(path, signatures(serving_default={"text": ("string", [None])}))
    monkeypatch.setattr("finalizer.inputs.formats.parquet.MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read(written(pa.table({"ids": [np.zeros(200_000, "int64")]})), TOKENS)
    with pytest.raises(InputError, match="limit of 2,000,000 rows"):
        read(written(pa.table({"x": np.zeros(2_000_001, bool)})), VECTORS)


def test_a_folder_as_spark_writes_it_is_one_table(tmp_path):
    for number, rows in enumerate((slice(1), slice(0), slice(1, 2))):
        pq.write_table(people()[rows], tmp_path / f"part-{number:05}.snappy.parquet")
    for name in ("_SUCCESS", ".part-00000.snappy.parquet.crc", "_metadata.parquet"):
        (tmp_path / name).write_text("no table")
    assert read(tmp_path) == [CLEAN]
    pq.write_table(people().drop(["x"]), tmp_path / "part-00003.parquet")
    with pytest.raises(InputError, match="have different columns"):
        read(tmp_path)


def test_the_parts_of_a_folder_share_one_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("finalizer.inputs.formats.parquet.MAX_BYTES", 1 << 20)
    part = pa.table({"ids": [np.zeros(100_000, "int64")]})
    pq.write_table(part, tmp_path / "0.parquet")
    assert len(read(tmp_path, TOKENS)) == 1
    pq.write_table(part, tmp_path / "1.parquet")
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read(tmp_path, TOKENS)


def test_a_missing_extra_is_named(written, monkeypatch):
    path = written(people())
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"tf-finalizer\[parquet\]"):
        read(path)


def test_a_dataset_gives_a_request_for_each_batch_and_drops_labels():
    rows = Dataset.from_tensor_slices({**CLEAN, "user_id": np.array(IDS)})
    assert read(rows.batch(2)) == read({"serving_default": rows.batch(2)}) == [CLEAN]
    assert read(rows.map(lambda row: (row, 1.0, 0.5)).batch(2)) == [CLEAN]
    pairs = Dataset.from_tensor_slices((X, [0, 1])).batch(1)
    assert read(pairs, VECTORS) == [{"x": X[:1]}, {"x": X[1:]}]
    with tf.Graph().as_default():  # Where an Estimator's hook would read it.
        assert len(read(pairs, VECTORS)) == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows, r"element 0: input 'x' has shape \[2\].*so batch it"),
        (lambda rows: rows.batch(1).repeat(), "never ends"),
        (lambda rows: rows.batch(1).repeat(10**6), "limit of 100,000 requests"),
        (lambda rows: rows.take(0), "is empty"),
        (lambda rows: rows.map(lambda x: ((x, x), 1)), "does not name its inputs"),
        (lambda rows: Dataset.from_generator(lambda: ["a"], tf.float32), "fails at element 0"),
        (
            lambda rows: rows.map(lambda _: tf.zeros([1 << 24, 2])).repeat().filter(lambda _: True),
            "limit of 256 MiB",
        ),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused(change, words):
    with pytest.raises(InputError, match=words):
        read(change(Dataset.from_tensor_slices(X)), VECTORS)


def test_one_call_reads_a_dataset_once():
    noise = Dataset.random(rerandomize_each_iteration=True).map(lambda n: [float(n)] * 2)
    noise = noise.map(lambda *pair: tf.stack(pair)).take(2).batch(2)
    with reading_once():
        assert read(noise, VECTORS) == read(noise, VECTORS)
    assert read(noise, VECTORS) != read(noise, VECTORS)


def test_one_call_warns_of_a_column_once(tmp_path, caplog):
    models.times(tmp_path / "plain", 3)
    (path := tmp_path / "requests.csv").write_text("x,label\n1,0\n2,1\n")
    finalizer.finalize(tmp_path / "plain", tmp_path / "new", path, server="embedded")
    assert caplog.text.count("no input is named label") == 1
