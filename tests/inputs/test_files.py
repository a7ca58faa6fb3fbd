import gzip
import io
import os
import pickle
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from finalizer import InputError
from finalizer.inputs.fitting import MAX_BYTES
from finalizer.inputs.read import read_inputs
from finalizer.runtime.meta_graph import signatures_of
from finalizer.runtime.protos import meta_graph_pb2
from finalizer.serving.protocol.warmup import WARMUP_FILE, write_warmup
from tests.small_models import example


def signatures(**inputs_by_signature):
    graph = meta_graph_pb2.MetaGraphDef()
    for name, inputs in inputs_by_signature.items():
        for key, (dtype, shape) in inputs.items():
            info = graph.signature_def[name].inputs[key]
            info.name, info.dtype = f"{key}:0", tf.as_dtype(dtype).as_datatype_enum
            info.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    return signatures_of(graph)


PEOPLE = signatures(
    serving_default={
        "user_id": ("int64", [None]),
        "city": ("string", [None, 1]),
        "x": ("float32", [None, 2]),
    }
)
CLEAN = {
    "user_id": [9007199254740993, 2],
    "city": [["Zürich".encode()], [b"007"]],
    "x": [[1234.5, -2.0], [0.25, 4.0]],
}
VECTORS = signatures(serving_default={"x": ("float32", [None, 2])})
EXAMPLES = signatures(
    predict={"examples": ("string", [None])}, classify={"inputs": ("string", [None])}
)
CSV = "user_id,city,x_0,x_1\n9007199254740993,Zürich,1234.5,-2\n2,007,0.25,4\n"
GERMAN = CSV.replace(",", ";").replace(".", ",")
ROW_1 = '{"user_id": 9007199254740993, "city": ["Zürich"], "x": [1234.5, -2]}'
ROW_2 = '{"x": [0.25, 4], "user_id": 2.0, "city": [{"b64": "MDA3"}]}'
COLUMNS = '{"user_id": [9007199254740993, 2], "city": [["Zürich"], ["007"]], "x": X}'.replace(
    "X", str(CLEAN["x"])
)


def as_lists(requests):
    return [{key: value.tolist() for key, value in request.items()} for request in requests]


@pytest.fixture
def read(tmp_path):
    def read_file(name, content, target=PEOPLE):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return {k: as_lists(v) for k, v in read_inputs(tmp_path / name, target).items()}

    return read_file


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


SAME_AS_CLEAN = {
    "clean.csv": CSV,
    "byte-order-mark.csv": "\ufeff" + CSV,
    "utf-16-unmarked.csv": CSV.encode("utf-16-be"),
    "utf-32.csv": CSV.encode("utf-32"),
    "joined.csv": CSV.replace("\n2,", "\nuser_id,city,x_0,x_1\n2,"),
    "utf-16.csv": CSV.replace(",", "\t").encode("utf-16"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "spaces.csv": CSV.replace(",", " , "),
    "array.jsonl": f"[{ROW_1}, {ROW_2}]",
    "semicolons.csv": CSV.replace(",", ";"),
    "decimal-commas.csv": GERMAN,
    "grouped-digits.csv": GERMAN.replace("1234,5", "1.234,5"),
    "quoted-commas.csv": CSV.replace("1234.5", '"1234,5"').replace("0.25", '"0,25"'),
    "separator-line.csv": "sep=;\n" + GERMAN,
    "blank-lines.csv": "\n" + CSV.replace("\n", "\n\n,,,\n"),
    "title.csv": "Requests, March,,\n\n" + CSV,
    "header-case.csv": CSV.replace("user_id,city,x_0,x_1", "User ID, CITY ,X[0],x[1]"),
    "index-column.csv": ",user_id,city,x1,x2\n0,9007199254740993,Zürich,1234.5,-2\n1,2,007,.25,4",
    "lists.csv": 'x,city,user_id\n"[1234.5, -2]",Zürich,9007199254740993\n"[0.25,4]",007,2.0\n',
    "compressed.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "instances.json": f'{{"signature_name": "serving_default", "instances": [{ROW_1}, {ROW_2}]}}',
    "inputs.json": f'\ufeff{{"inputs": {COLUMNS}}}\r\n',
    "bare-columns.json": COLUMNS,
    "bare-rows.json": f"[{ROW_1}, {ROW_2}]",
    "rows.jsonl": f"{ROW_1}\r\n\r\n{ROW_2}",
    "arrays.npz": saved(np.savez, **CLEAN),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_files_as_people_save_them(name, read):
    assert read(name, SAME_AS_CLEAN[name]) == {"serving_default": [CLEAN]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npy", saved(np.save, np.array([[1, 2], [3, 4]], ">f8"))),
        ("x.npz", saved(np.savez_compressed, [[1, 2], [3, 4]])),
        ("x.json", '{"instances": [[1, 2], [3, 4]]}'),
        ("x.json", '{"inputs": [[1, 2], [3, 4]]}'),
        ("x.jsonl", "[1, 2]\n[3, 4]\n"),
        ("x.csv", "Flowers\nlength;width\n1;2\n3;4\n"),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else "",
)
def test_the_only_input_needs_no_name(name, content, read):
    assert read(name, content, VECTORS) == {"serving_default": [{"x": [[1, 2], [3, 4]]}]}


def test_json_lines_of_requests_may_name_signatures(read):
    lines = '{"instances": ["a"], "signature_name": "classify"}\n{"inputs": {"examples": ["b"]}}'
    assert read("x.jsonl", lines, EXAMPLES) == {
        "classify": [{"inputs": [b"a"]}],
        "predict": [{"examples": [b"b"]}],
    }


def test_json_examples_take_the_context(read):
    requests = read("x.json", '{"context": {"k": 2}, "examples": [{"x": [1.0, 2]}]}', EXAMPLES)
    features = tf.train.Example.FromString(requests["classify"][0]["inputs"][0]).features.feature
    assert (features["k"].int64_list.value, features["x"].float_list.value) == ([2], [1, 2])


def test_an_empty_feature_suits_any_parser(read):
    examples = read("x.json", '{"examples": [{"k": []}]}', EXAMPLES)["classify"][0]["inputs"]
    for dtype in (tf.float32, tf.int64, tf.string):
        parsed = tf.io.parse_example(examples, {"k": tf.io.VarLenFeature(dtype)})
        assert parsed["k"].values.shape == [0]


WORDS = signatures(serving_default={"text": ("string", [None])})


@pytest.mark.parametrize(
    ("content", "words", "warning"),
    [
        ('text\nhello\n""\nworld\n\n', ["hello", "", "world"], None),
        ("text\nhello\ntext\nworld\n", ["hello", "text", "world"], "line 3 is empty or repeats"),
        ("text\nhello\n\n  \nworld\n", ["hello", "world"], "line 3 is blank"),
        ("text\nhello\ntext;more\na;b\n", ["hello", "text;more", "a;b"], None),
        ("text,note\ntext,text_1\n,\n", ["text", ""], "line 3 is empty or repeats"),
        ("id,text\n1,a\nid,text\n,\n2,b\n", ["a", "b"], "no input is named id"),
        ("Text\nid,text\n1,a\n", ["a"], "line 1 is left out"),
        ("hello\nworld\n", ["world"], "line 1 names no input"),
    ],
)
def test_no_row_that_could_be_text_is_dropped_unannounced(content, words, warning, read, caplog):
    requests = read("x.csv", content, WORDS)["serving_default"]
    assert requests == [{"text": [word.encode() for word in words]}]
    assert warning in caplog.text if warning else not caplog.text


def test_a_title_that_could_be_the_header_is_refused(read):
    with pytest.raises(InputError, match="line 1 may be the header, or a title"):
        read("x.csv", "text\ntext;more\na;b\n", WORDS)


def test_a_later_row_that_names_more_inputs_is_not_the_header(read):
    with pytest.raises(InputError, match="line 3: input 'x' has 'x_0'"):
        read("x.csv", "x,other\n1,2\nx_0,x_1\n3,4\n", VECTORS)


def test_one_convention_and_the_line_numbers_hold_across_blocks(read, monkeypatch):
    monkeypatch.setattr("finalizer.inputs.formats.csv_table._BLOCK_CELLS", 2)
    table = "x_0;x_1\n" + "1.234;2\n" * 5
    assert read("x.csv", table + "0,5;1", VECTORS)["serving_default"][0]["x"][0] == [1234, 2]
    with pytest.raises(InputError, match="line 7: input 'x' has 'n/a'"):
        read("x.csv", table + "0,5;n/a", VECTORS)
    with pytest.raises(InputError, match=r"line 4: .*differ in length"):
        read("x.csv", 'x\n"[1,2]"\n"[1,2]"\n"[1]"\n', VECTORS)


def test_a_table_holds_no_python_object_for_each_cell(tmp_path, monkeypatch):
    monkeypatch.setattr("finalizer.inputs.formats.csv_table._BLOCK_CELLS", 256)
    for limit in ("MAX_BYTES", "MAX_TEXT_BYTES"):
        monkeypatch.setattr(f"finalizer.inputs.read.{limit}", 400_000)
    size = (tmp_path / "x.csv").write_text("x_0,x_1\n" + "0.123456,-1.23456\n" * 20_000)
    tracemalloc.start()
    try:
        assert len(read_inputs(tmp_path / "x.csv", VECTORS)["serving_default"][0]["x"]) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 8 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_records_of_examples(compression, tmp_path):
    records, path = [example(x=[1, 2]), example(x=[3, 4])], tmp_path / "data"
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    assert as_lists(read_inputs(path, EXAMPLES)["classify"]) == [{"inputs": records}]
    assert as_lists(read_inputs(path, VECTORS)["serving_default"]) == [{"x": [[1, 2], [3, 4]]}]


def test_records_of_logs_whole_and_damaged(read, tmp_path):
    write_warmup(tmp_path, [("serving_default", {"x": np.ones((1, 2), np.float32)})] * 2)
    content = (tmp_path / WARMUP_FILE).read_bytes()
    assert read("logs", content, VECTORS) == {"serving_default": [{"x": [[1, 1]]}] * 2}
    with pytest.raises(InputError, match="record 2: it is truncated"):
        read("logs", content[:-3], VECTORS)
    with pytest.raises(InputError, match=r"compressed, and damaged \(it is truncated"):
        read("logs", zlib.compress(content)[:-5], VECTORS)
    with pytest.raises(InputError, match="record 2: its checksum"):
        read("logs", content[:-6] + b"??" + content[-4:], VECTORS)
    after_length = len(content) // 2 + 8
    with pytest.raises(InputError, match="record 2: its checksum"):
        read("logs", content[:after_length] + b"????" + content[after_length + 4 :], VECTORS)


def test_a_pipe_and_a_file_behind_gfile(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"[[1, 2]]")
    os.close(writing)
    with tf.io.gfile.GFile(stored := f"ram://{tmp_path.name}.json", "w") as file:
        file.write("[[1, 2]]")
    for path in (f"/dev/fd/{reading}", stored):
        assert as_lists(read_inputs(path, VECTORS)["serving_default"]) == [{"x": [[1, 2]]}]
    os.close(reading)
    for path in (tmp_path, tmp_path / "absent", f"{stored}.absent"):
        with pytest.raises(InputError, match="Cannot read the inputs"):
            read_inputs(path, VECTORS)


def claiming(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


REFUSED = {
    "empty.csv": ("\n", "is empty"),
    "header-only.csv": (CSV.splitlines()[0], "a row of values"),
    "no-header.csv": ("1,2\n3,4\n", "line 1: there is no header"),
    "word.csv": (CSV.replace("0.25", "n/a"), "line 3: input 'x' has 'n/a', which is not a number"),
    "hole.csv": (CSV.replace("0.25", ""), "line 3: the cell of 'x_0' is empty"),
    "fraction.csv": (CSV.replace("\n2,", "\n2.5,"), "line 3: .*2.5, which int64 cannot hold"),
    "short.csv": (CSV + "3,Bern\n", "line 4: the row has 2 cells"),
    "unquoted.csv": (CSV.replace("0.25", "0,25"), "line 3: .*decimal comma in quotes"),
    "open-quote.csv": (CSV.replace("007", '"007'), "line 3: .*quotes"),
    "ambiguous.csv": ("user_id;city;x_0;x_1\n1;a;1,234;2\n", "line 2: '1,234' may have"),
    "mixed.csv": (GERMAN.replace("0,25", "0.25"), "line 3: .*different decimal marks"),
    "twice.csv": (CSV.replace("x_1", "X_0"), "a second time"),
    "missing.csv": (CSV.replace("city", "town"), "input 'city' is missing"),
    "code-page.csv": (CSV.encode("cp1252"), "line 2: the text is not UTF-8"),
    "syntax.json": ('{\n"inputs": [1,]}', "line 2, column"),
    "duplicate.json": ('{"inputs": {"x": 1, "x": 2}}', "'x' appears twice"),
    "both.json": ('{"inputs": 1, "instances": [1]}', "exactly one of"),
    "signature.json": ('{"inputs": 1, "signature_name": "s"}', "no signature 's'"),
    "null.jsonl": (f"{ROW_1}\n\n{ROW_1.replace('-2', 'null')}", "line 3: input 'x' has null"),
    "ragged.jsonl": (f"{ROW_1}\n{ROW_1.replace(', -2', '')}", "line 2: .*differ in length"),
    "keys.jsonl": (f'{ROW_1}\n{{"x": [1, 2]}}', "line 2: its keys are"),
    "overflow.jsonl": (ROW_1.replace("-2", "1e39"), "float32 cannot hold"),
    "deep.json": ("[" * 100_000, "limit of 32"),
    "deep-cell.csv": (f"user_id,city,x\n1,a,{'[' * 100_000}", "line 2: .*limit of 32"),
    "deep-list.jsonl": (ROW_1.replace("-2", "[" * 99 + "]" * 99), "line 1: .*limit of 32"),
    "deep-object.json": ('{"x":\n' + '{"a":' * 99 + "1" + "}" * 100, "line 2: .*limit of 32"),
    "requests.jsonl": ('{"inputs":1}\n' * 100_001, "limit of 100,000 requests"),
    "requests.json": (str([{"inputs": 1}] * 100_001).replace("'", '"'), "100,000 requests"),
    "rows.jsonl": ("{}\n" * 2_000_001, "limit of 2,000,000 rows"),
    "rows.json": (str([1] * 2_000_001), "limit of 2,000,000 rows"),
    "rows.csv": ("x\n" + "1\n" * 2_000_001, "limit of 2,000,000 rows"),
    "wide.csv": ("x," * 250_001, "limit of 250,000 columns"),
    "empty-rows.npy": (claiming((10**12, 0)), "limit of 256 MiB"),
    "deep-first.jsonl": (ROW_1.replace("1234.5", "[" * 99 + "]" * 99), "limit of 32"),
    "rounded.csv": (CSV.replace("0.25", "16777217"), "line 3: .*float32 cannot hold"),
    "tiny.csv": (CSV.replace("\n2,", "\n1e-400,"), "line 3: .*int64 cannot hold"),
    "underscore.csv": (CSV.replace("0.25", "1_0"), "line 3: .*not a number"),
    "empty.tfrecord": (zlib.compress(b""), "is empty"),
    "huge.npy": (claiming((10**6, 10**6)), "limit of 256 MiB"),
    "truncated.npy": (claiming((3, 2)), "truncated"),
    "truncated.npz": (SAME_AS_CLEAN["arrays.npz"][:-30], "truncated"),
    "shape.npz": (saved(np.savez, **{**CLEAN, "x": [1, 2]}), r"has shape \[2\], but needs"),
    "picture.png": (b"\x89PNG\r\n\x1a\n\0\0", "Use .npz"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_the_row_and_the_cause(name, read):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


def test_no_pickle_is_loaded(read, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    array = np.array([Payload()], object)
    for content in (pickle.dumps(array), saved(np.save, array), saved(np.savez, x=array)):
        with pytest.raises(InputError, match="never loaded"):
            read("x.npy", content, VECTORS)
    assert not (tmp_path / "ran").exists()


def test_the_size_limit_holds_before_and_after_decompression(read, tmp_path, monkeypatch):
    with open(tmp_path / "sparse.csv", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_inputs(tmp_path / "sparse.csv", VECTORS)
    for module in ("read", "formats.arrays"):
        monkeypatch.setattr(f"finalizer.inputs.{module}.MAX_BYTES", 1 << 20)
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr("x.npy", bytes(2 << 20))
    for content in (gzip.compress(bytes(2 << 20)), archive.getvalue()):
        with pytest.raises(InputError, match="limit of 1 MiB"):
            read("small", content, VECTORS)


def test_brackets_in_a_string_are_no_nesting(read):
    city = '\\"' + "[" * 99
    (request,) = read("x.jsonl", ROW_1.replace("Zürich", city))["serving_default"]
    assert request["city"] == [[b'"' + b"[" * 99]]


def test_the_limits_on_what_binary_files_unpack_to(read, tmp_path, monkeypatch):
    for name in ("arrays.MAX_STRINGS", "arrays._MAX_ARRAYS", "tfrecord.MAX_ROWS"):
        monkeypatch.setattr(f"finalizer.inputs.formats.{name}", 2)
    log = prediction_log_pb2.PredictionLog()
    filled = tf.make_tensor_proto(1.0, shape=[2**25, 2])
    log.predict_log.request.inputs["x"].CopyFrom(filled)
    for name, records in {"many": [b""] * 3, "filled": [log.SerializeToString()] * 2}.items():
        with tf.io.TFRecordWriter(str(tmp_path / name)) as writer:
            for record in records:
                writer.write(record)
    for content, limit in [
        (saved(np.save, ["a", "b", "c"]), "2 strings"),
        (saved(np.savez, a=1, b=2, c=3), "2 arrays"),
        ((tmp_path / "many").read_bytes(), "2 records"),
        ((tmp_path / "filled").read_bytes(), "256 MiB"),
    ]:
        with pytest.raises(InputError, match=f"limit of {limit}"):
            read("requests", content, VECTORS)


@pytest.mark.parametrize("as_given", [list, np.array])
@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (3.0, "int32", 3),
        (1, "bool", True),
        (0.1, "float32", np.float32(0.1)),
        (2**64 - 1, "uint64", 2**64 - 1),
        (1.5, "bfloat16", 1.5),
        ("é", "string", "é".encode()),
        (3.5, "int32", None),
        (2**31, "int32", None),
        (-1, "uint64", None),
        (2**63, "int64", None),
        (2, "bool", None),
        (np.nan, "int64", None),
        (1e6, "float16", None),
        (2**24 + 1, "float32", None),
        (1j, "float32", None),
        (7, "string", None),
    ],
)
def test_values_are_cast_where_nothing_is_lost(value, dtype, expected, as_given):
    target = signatures(s={"v": (dtype, [None])})
    if expected is None:
        with pytest.raises(InputError, match="input 'v'"):
            read_inputs({"v": as_given([value])}, target)
    else:
        array = read_inputs({"v": as_given([value])}, target)["s"][0]["v"]
        assert (array.dtype, array[0]) == (tf.as_dtype(dtype).as_numpy_dtype, expected)


def test_python_values():
    request = {"x": [[1, 2]]}
    for given, count in [
        (request, 1),
        ({"x": tf.constant([[1, 2]])}, 1),
        ([request, request], 2),
        ({"serving_default": request}, 1),
        ({"serving_default": [request, request]}, 2),
    ]:
        assert as_lists(read_inputs(given, VECTORS)["serving_default"]) == [request] * count
    for given in ([], 7, {"other": request}, {"y": [[1, 2]]}, {}):
        with pytest.raises(InputError):
            read_inputs(given, VECTORS)


def test_a_ragged_tensor_is_taken_apart():
    target = signatures(s={"ids": ("int64", [None]), "ids_1": ("int64", [None])})
    requests = read_inputs({"ids": tf.ragged.constant([[5, 6], [7]])}, target)["s"]
    assert as_lists(requests) == [{"ids": [5, 6, 7], "ids_1": [0, 2, 3]}]
