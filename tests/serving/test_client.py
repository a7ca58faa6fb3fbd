import contextlib
import json
import runpy
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from finalizer import Client, InputError, RequestError
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.manager import serving
from tests.serving import models
from tests.serving.models import TYPED_FIELDS, C, X, eventually, extremes, place
from tests.small_models import example

ONE = {"x": np.float32(1)}


@pytest.fixture
def client(address):
    with Client(address, "module") as client:
        yield client


@pytest.fixture
def same(address):
    with Client(address, "identities") as client:
        yield lambda value, dtype: client.predict({"x": value}, dtype)["y"]


@pytest.mark.parametrize("raw", [False, True])
def test_every_dtype_in_both_encodings(model, raw):
    base = str(model("identities").parent)
    flags = Flags(model_base_path=base, port=0, enable_serialization_as_tensor_content=raw)
    with serving(flags) as address, Client(address, "default") as client:
        for dtype in TYPED_FIELDS:
            values = extremes(dtype).reshape(2, 3, 4)
            answer = client.predict({"x": values}, dtype)["y"]
            assert (answer.dtype, answer.shape) == (values.dtype, values.shape)
            assert answer.tobytes() == values.tobytes()
        assert client.predict({"x": ["é", b"\0"]}, "string")["y"].tolist() == ["é".encode(), b"\0"]


def test_messages_above_grpcs_default_limit(same):
    values = np.arange(3 << 20, dtype=np.float32)
    assert np.array_equal(same(values, "float32"), values)


@pytest.mark.parametrize(
    "value, dtype",
    [
        ([[1, 2.5]], "float32"),
        (3, "bfloat16"),
        ([1.0, 2**53 + 1], "int64"),
        ([1, 2**64 - 1], "uint64"),
        ([], "int32"),
        ([True], "bool"),
        ([1j], "complex64"),
    ],
)
def test_python_values_take_the_signatures_dtype(same, value, dtype):
    answer = same(value, dtype)
    assert (answer.dtype.name, answer.tolist()) == (dtype, value)


def test_a_whole_number_is_rounded_for_a_float_input(same):
    assert same([2**24 + 1], "float32").tolist() == [2**24]


@pytest.mark.parametrize(
    "value, dtype",
    [
        ([1.5], "int32"),
        ([300], "uint8"),
        ([300.0], "uint8"),
        ([-1], "uint64"),
        ([float("nan")], "int64"),
        ([1e40], "float32"),
        (["1"], "float32"),
        ([1], "string"),
        ([2], "bool"),
        ([[1], [1, 2]], "int32"),
        (None, "float32"),
    ],
)
def test_python_values_that_do_not_fit(same, value, dtype):
    with pytest.raises(InputError, match="input 'x'"):
        same(value, dtype)


@pytest.mark.parametrize(
    "inputs, words",
    [
        ({"x": X.astype(np.float64)}, "'x' is float64, but must be float32"),
        ({"x": np.ones((1, 4), "f")}, r"'x' has shape \[1, 4\], but must be \[None, 3\]"),
        ({}, "'x' is missing"),
        ({"x": X, "q": X}, "no input 'q'"),
    ],
)
def test_errors_name_the_input(client, inputs, words):
    with pytest.raises(RequestError, match=words) as caught:
        client.predict(inputs)
    assert caught.value.code == "INVALID_ARGUMENT"


def test_an_unknown_signature_lists_the_others(client):
    with pytest.raises(RequestError, match=r"signatures are .*'twice'"):
        client.predict({"x": X}, "thrice")


def test_outputs_versions_and_labels(address, client):
    answer = client.predict({"x": tf.constant(X)}, outputs=["z"])
    assert (list(answer), answer.version) == (["z"], 1)
    for pin, code in [({"version": 0}, "NOT_FOUND"), ({"label": "new"}, "INVALID_ARGUMENT")]:
        with Client(address, "module", **pin) as pinned, pytest.raises(RequestError) as caught:
            pinned.predict({"x": X})
        assert caught.value.code == code
    with Client(address, "module", label="stable") as pinned:
        assert pinned.predict({"x": X}).version == pinned.metadata().version == 1


def test_status_and_signatures(client):
    assert [(each.version, each.state) for each in client.status()] == [(1, "AVAILABLE")]
    port = client.signatures()["serving_default"].inputs["x"]
    assert (port.dtype, port.shape) == (tf.float32, (None, 3))
    assert "__saved_model_init_op" not in client.signatures()
    assert client.is_embedded()


def test_classify_and_regress(address):
    examples = [example(x=X[0]), tf.train.Example.FromString(example(x=2 * X[0]))]
    with Client(address, "examples") as client:
        answer = client.classify(examples, "classify")
        assert answer["classes"].tolist() == [[b"u", b"v"]] * 2
        assert answer["scores"].tolist() == [[16, 22], [32, 44]]
        assert client.regress(examples, "regress").tolist() == [16, 32]
        with pytest.raises(InputError, match="Example 1"):
            client.regress([examples[0], b"\xff"], "regress")


class Flaky(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    def __init__(self, *codes):
        self.codes, self.calls = list(codes), 0

    def Predict(self, request, context):
        self.calls += 1
        if self.codes:
            context.abort(grpc.StatusCode[self.codes.pop(0)], "try later")
        return predict_pb2.PredictResponse(outputs=request.inputs)

    def GetModelStatus(self, request, context):
        return get_model_status_pb2.GetModelStatusResponse()


@contextlib.contextmanager
def client_of(service, **options):
    server = grpc.server(ThreadPoolExecutor(2))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(f"127.0.0.1:{port}", "m", **options) as client:
            yield client
    finally:
        server.stop(None)


def test_unavailable_is_retried_and_another_server_is_not_ours():
    with client_of(service := Flaky("UNAVAILABLE", "UNAVAILABLE"), retries=2) as client:
        assert client.predict(ONE)["x"] == 1
        assert not client.is_embedded()
    assert service.calls == 3


@pytest.mark.parametrize("code, calls", [("UNAVAILABLE", 2), ("INTERNAL", 1)])
def test_retries_are_bounded(code, calls):
    service = Flaky(*[code] * 9)
    with client_of(service, retries=1) as client, pytest.raises(RequestError) as caught:
        client.predict(ONE)
    assert (caught.value.code, service.calls) == (code, calls)


def test_a_deadline_also_stops_the_servers_work(tmp_path):
    def for_ever(x):
        return tf.while_loop(lambda y: y > 0, lambda y: [y * y], [x])[0]

    models.graph(tmp_path / "1", for_ever)
    flags = Flags(model_base_path=str(tmp_path), port=0, grpc_max_threads=1)
    with serving(flags) as address, Client(address, "default") as client:
        with pytest.raises(RequestError) as caught:
            client.predict(ONE, timeout=0.2)
        assert caught.value.code == "DEADLINE_EXCEEDED"
        assert client.predict({"x": np.float32(-1)})["y"] == -1  # On the only thread.


def test_waiting_until_ready(model, tmp_path):
    place(model("times1"), tmp_path / "1")
    flags = Flags(
        model_base_path=str(tmp_path),
        port=0,
        file_system_poll_wait_seconds=0.02,
        max_num_load_retries=0,
    )
    with serving(flags) as address:
        with Client(address, "default", version=2) as client:
            with pytest.raises(RequestError, match=r"not ready within 0\.3 s"):
                client.wait_until_ready(0.3)
            later = threading.Timer(0.1, place, [model("times2"), tmp_path / "2"])
            later.start()
            client.wait_until_ready()
            assert client.predict(ONE)["y"] == 2
        (tmp_path / "3").mkdir()
        with Client(address, "default", version=3) as client:
            with pytest.raises(RequestError, match=r"Version 3 .* failed to load"):
                client.wait_until_ready()
            eventually(lambda: client.status()[0].error_code == "NOT_FOUND")


@pytest.mark.parametrize(
    "options, words",
    [
        ({"address": "localhost"}, "HOST:PORT"),
        ({"address": "grpc://localhost:1"}, "http://HOST:PORT for REST"),
        ({"address": "localhost:99999"}, "HOST:PORT"),
        ({"model_name": ""}, "name"),
        ({"version": 1, "label": "stable"}, "not both"),
        ({"version": "1"}, "integer"),
        ({"timeout": 0}, "positive"),
        ({"retries": -1}, "0 or more"),
        ({"root_certificates": "absent.pem"}, "Cannot read"),
        ({"root_certificates": b"junk"}, "PEM"),
        ({"private_key": b"junk"}, "both"),
    ],
)
def test_bad_arguments(address, options, words):
    with pytest.raises(InputError, match=words):
        Client(**{"address": address, "model_name": "module", **options})


def test_a_closed_client_says_so(client):
    client.close()
    with pytest.raises(InputError, match="closed"):
        client.status()


def certificate(folder, name):
    key, chain = folder / f"{name}.key", folder / f"{name}.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    files = ["-keyout", key, "-out", chain]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return key, chain


def test_mutual_tls(model, tmp_path, cli):
    (key, chain), (own_key, own_chain) = (certificate(tmp_path, n) for n in ("models.test", "me"))
    texts = {"server_key": key, "server_cert": chain, "custom_ca": own_chain}
    lines = [f"{name}: {json.dumps(path.read_text())}" for name, path in texts.items()]
    (config := tmp_path / "ssl.config").write_text("\n".join([*lines, "client_verify: true"]))
    trust = {"root_certificates": chain, "server_name": "models.test"}
    identity = {"private_key": own_key.read_bytes(), "certificate_chain": own_chain}
    flags = Flags(model_base_path=str(model("module").parent), port=0, ssl_config_file=str(config))
    with serving(flags) as address:
        with Client(address, "default", **trust, **identity) as client:
            assert np.array_equal(client.predict({"x": X})["y"], X @ C)
        untrusted = {**trust, **identity, "root_certificates": own_chain}
        for options in ({}, trust, untrusted, {**trust, **identity, "server_name": "other.test"}):
            refused = pytest.raises(RequestError, match="UNAVAILABLE")
            with Client(address, "default", retries=0, **options) as client, refused:
                client.status()
        result = cli(
            *("predict", address, "default", "--signature=read", "--server-name=models.test"),
            *(
                "--root-certificates",
                chain,
                "--private-key",
                own_key,
                "--certificate-chain",
                own_chain,
            ),
        )
    assert (result.exit_code, "c: float32 [3, 2]" in result.stdout) == (0, True)


def test_the_example_script(address, capsys):
    main = runpy.run_path(Path(__file__).parents[2] / "scripts" / "example_client.py")["main"]
    main([])
    printed = capsys.readouterr().out
    assert "says y = [[4.0, 5.0]]" in printed
    assert "refused with INVALID_ARGUMENT" in printed
    main([address, "examples"])
    assert "regress(inputs: string (None,)) -> outputs" in capsys.readouterr().out
