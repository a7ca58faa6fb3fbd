"""The REST API and its client, with the same results on every runtime."""

import gzip
import json
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import urllib3

import finalizer
from finalizer import Client, InputError, RequestError
from finalizer.serving.launch.process import free_port
from finalizer.serving.rest.tensors import DTYPES
from tests.serving.behaviour.harness import config_flag, covers, entry
from tests.serving.behaviour.rest_cases import CASES
from tests.serving.models import X, eventually, extremes, place
from tests.small_models import example


@pytest.fixture(scope="module")
def server(runtime, model, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("rest"), free_port()
    for version in (1, 2):
        place(model(f"times{version}"), folder / "times" / str(version))
    labelled = 'model_version_policy { all {} } version_labels { key: "stable" value: 1 }'
    names = ("module", "identities", "examples", "defaults", "json_forms")
    entries = [entry(name, model(name).parent) for name in names]
    entries += [entry("times", folder / "times", labelled), entry("a/b c", model("times3").parent)]
    flags = ["--allow_version_labels_for_unavailable_models", "--rest_api_enable_cors_support"]
    with runtime.start(config_flag(folder, *entries), f"--rest_api_port={port}", *flags) as stubs:
        with Client(url := f"http://127.0.0.1:{port}", "times", version=1) as client:
            client.wait_until_ready()
        eventually(lambda: len(stubs.states("times")) == 2)
        yield SimpleNamespace(url=url, grpc=stubs.address, is_ours=runtime.is_ours)


def spelled(document):
    """Tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    return json.dumps(document, sort_keys=True)


@covers("OK", "rest.predict")
@pytest.mark.parametrize("path, body, status, expected", CASES.values(), ids=list(CASES))
def test_each_case(server, path, body, status, expected):
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    response = urllib3.request("GET" if body is None else "POST", server.url + path, body=data)
    assert response.status == status, response.data
    if not path.startswith("/v1/") or "/versions/9223372036854775808" in path:
        return  # TF Serving refuses these without any JSON.
    assert response.headers["Content-Type"] == "application/json"
    answer = json.loads(response.data.decode(errors="surrogateescape"))
    if status == 200:
        assert spelled(answer) == spelled(expected)
    else:
        assert list(answer) == ["error"]


def test_gzip_cors_and_other_methods(server):
    url, body = f"{server.url}/v1/models/times:predict", b'{"inputs": 4}'
    zipped = {"Content-Encoding": "gzip"}
    response = urllib3.request("POST", url, body=gzip.compress(body), headers=zipped)
    assert response.json() == {"outputs": 8}
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert urllib3.request("POST", url, body=body, headers=zipped).status == 400
    assert urllib3.request("POST", url, body=iter([body[:4], body[4:]])).json() == {"outputs": 8}
    assert urllib3.request("OPTIONS", url, headers={"Origin": "http://a.test"}).status == 200
    for method in ("OPTIONS", "PUT", "DELETE"):
        assert urllib3.request(method, url, body=body).status == 400


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "string"])
def test_the_client_loses_no_bit(server, dtype):
    values = extremes(dtype, 2400).reshape(2, 3, -1)
    if values.dtype.kind == "f":  # TF Serving reads a subnormal as zero.
        values[abs(values) < np.finfo(dtype).tiny] = 0
    with Client(server.url, "identities") as client:
        answer = client.predict({"x": values}, dtype)["y"]
    assert (answer.dtype, answer.shape) == (values.dtype, values.shape)
    if dtype == "float64":  # TF Serving's parser may miss the nearest double.
        np.testing.assert_allclose(answer, values, rtol=1e-15)
    else:
        assert answer.tobytes() == values.tobytes()


TEXTS = np.array([["é".encode(), b"\xff\0"], [b"", b'"\\\xed\xa0\x80']], object)
FEATURES = {
    "f": {"float_list": {"value": [2, 0.5]}},
    "i": {"int64_list": {"value": [2**62]}},
    "s": {"bytes_list": {"value": [b"a", "é".encode()]}},
}
FEATURE_MAP = {key: tf.train.Feature(**kind) for key, kind in FEATURES.items()}
EXAMPLES = [tf.train.Example(features={"feature": FEATURE_MAP}), b""]
CALLS = {
    "outputs": ("module", lambda client: client.predict({"x": X})),
    "filter": ("module", lambda client: client.predict({"x": [[1, 2, 3]]}, outputs=["z"])),
    "scalar": ("module", lambda client: client.predict({"x": X}, "total")),
    "defaults": ("defaults", lambda client: client.predict({"x": 2})),
    "strings": ("json_forms", lambda client: client.predict({"x": TEXTS}, "both")),
    "input named b64": ("json_forms", lambda client: client.predict({"b64": "YQ=="}, "b64")),
    "empty output": ("json_forms", lambda client: client.predict({"x": [[1, 2]]}, "none")),
    "empty input": ("identities", lambda client: client.predict({"x": [[], []]}, "int32")),
    "classify": ("json_forms", lambda client: client.classify(EXAMPLES, "features")),
    "regress": ("examples", lambda c: {"y": c.regress([example(x=X[0] / 7)], "regress")}),
    "escaped name": ("a/b c", lambda client: client.predict({"x": 2})),
}


@pytest.mark.parametrize("name, call", CALLS.values(), ids=list(CALLS))
def test_the_client_answers_as_over_grpc(server, name, call):
    def seen(address):
        with Client(address, name) as client:
            answer = call(client)
            arrays = [(key, each.dtype, each.shape, each.tolist()) for key, each in answer.items()]
            return arrays, getattr(answer, "version", None), client.status(), client.metadata()

    assert seen(server.url) == seen(server.grpc)


@pytest.mark.parametrize(
    "pin, version", [({}, 2), ({"version": 1}, 1), ({"label": "stable"}, 1)], ids=str
)
def test_the_client_tells_which_version_answered(server, pin, version):
    with Client(server.url, "times", **pin) as client:
        answer = client.predict({"x": 1})
        assert (answer["y"], answer.version) == (version, version)
        assert client.is_embedded() == server.is_ours


@pytest.mark.parametrize(
    "pin, inputs, options, words",
    [
        ({}, {"x": X.astype(np.float64)}, {}, "'x' is float64, but must be float32"),
        ({}, {"x": np.ones((1, 4), "f")}, {}, r"'x' has shape \[1, 4\]"),
        ({}, {}, {}, "'x' is missing"),
        ({}, {"x": X, "q": X}, {}, "no input 'q'"),
        ({}, {"x": X}, {"outputs": ["w"]}, "w"),
        ({}, {"x": X}, {"signature": "thrice"}, "signatures are .*'twice'"),
        ({"version": 9}, {"x": X}, {}, "NOT_FOUND"),
        ({"label": "new"}, {"x": X}, {}, "new"),
    ],
)
def test_the_client_fails_as_over_grpc(server, pin, inputs, options, words):
    codes = set()
    for address in (server.url, server.grpc):
        refused = pytest.raises(RequestError, match=words)
        with Client(address, "module", **pin) as client, refused as caught:
            client.predict(inputs, **options)
        codes.add(caught.value.code)
    assert len(codes) == 1


SEQUENCE = tf.train.SequenceExample(
    feature_lists={"feature_list": {"a": tf.train.FeatureList()}}
).SerializeToString()


@pytest.mark.parametrize(
    "name, call, words",
    [
        ("identities", lambda c: c.predict({"x": [1]}, "bfloat16"), "the bfloat16 input 'x'"),
        ("json_forms", lambda c: c.predict({"x": [1]}, "half"), "the float16 output 'y'"),
        ("module", lambda c: c.predict({"x": X[:0]}), r"the shape \[0, 3\]"),
        ("module", lambda c: c.predict({}, "read"), "no input"),
        ("examples", lambda c: c.regress([SEQUENCE], "regress"), "SequenceExample"),
    ],
)
def test_the_client_sends_nothing_that_rest_would_change(server, name, call, words):
    refused = pytest.raises(InputError, match=f"REST cannot carry .*{words}.* gRPC port")
    with Client(server.url, name) as client, refused:
        call(client)


def test_verify_and_bench(server, model):
    on = {"server": server.url, "model_name": "examples"}
    report = finalizer.verify(None, model("examples"), **on)
    assert (report.verdict, report.on_tf_serving) == ("matches", not server.is_ours)
    methods = {method for each in report.signatures for method in each.methods}
    assert methods == {"Predict", "Classify", "Regress"}
    on = {"server": server.url, "model_name": "times", "inputs": {"x": [1.0, 2.0]}}
    with pytest.raises(finalizer.MismatchError):
        finalizer.verify(None, model("times2"), label="stable", **on)
    timed = finalizer.bench(None, reference_version=1, clients=2, max_requests=20, **on)
    assert (timed.model.name, timed.model.under_load.failed) == ("times, version 2", 0)
    assert timed.model.latency.requests > 0
    assert "JSON" in timed.notes[0]
