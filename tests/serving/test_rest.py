"""What only our side of REST does: limits, the commands, and the check's honesty."""

import contextlib
import gzip
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
import tensorflow as tf
import urllib3

import finalizer
from finalizer import CheckError, Client, InputError, MismatchError, RequestError
from finalizer.serving.launch.process import free_port
from finalizer.serving.transports.over_rest import RestTransport
from tests.serving import models
from tests.serving.models import X, eventually, place, signature, v1
from tests.serving.test_client import certificate
from tests.small_models import save_graph

LIMIT = 200_000


@contextlib.contextmanager
def rest(base, **flags):
    port = free_port()
    with finalizer.serve(base, rest_api_port=port, **flags):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def url(model):
    with rest(model("identities").parent, rest_api_max_body_bytes=LIMIT) as url:
        yield url


def post(url, inputs, size=0, *, encode=bytes, **headers):
    body = (b'{"signature_name": "int32", "inputs": %s}' % inputs).ljust(size)
    url = f"{url}/v1/models/default:predict"
    return urllib3.request("POST", url, body=encode(body), headers=headers)


@pytest.mark.parametrize("options", [{}, {"encode": gzip.compress, "Content-Encoding": "gzip"}])
def test_a_bodys_size_is_limited(url, options):
    assert [post(url, b"1", LIMIT + more, **options).status for more in (0, 1)] == [200, 413]


def test_the_client_explains_a_body_that_is_too_large(url):
    with Client(url, "default") as client, pytest.raises(RequestError, match="smaller") as caught:
        client.predict({"x": np.zeros(LIMIT, np.int32)}, "int32")
    assert caught.value.code == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("depth, status", [(32, 200), (33, 400), (90_000, 400)])
def test_nesting_is_limited(url, depth, status):
    response = post(url, b"[" * depth + b"1" + b"]" * depth)
    assert (response.status, b"32 levels" in response.data) == (status, status == 400)


def test_a_key_twice_is_refused_and_cors_is_off(url):
    response = post(url, b'{"x": 1, "x": 2}')
    assert (response.status, b"twice" in response.data) == (400, True)
    assert "Access-Control-Allow-Origin" not in response.headers


def test_it_binds_to_loopback_and_leaves_nothing_behind(model):
    def hosts(port):
        found = psutil.Process().net_connections()
        return [
            each.laddr.ip for each in found if (each.laddr.port, each.status) == (port, "LISTEN")
        ]

    with rest(model("times1").parent) as url, Client(url, "default", retries=0) as client:
        assert hosts(port := int(url.rpartition(":")[2])) == ["127.0.0.1"]
        assert client.predict({"x": 2})["y"] == 2
    assert hosts(port) == []


def test_a_port_in_use(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        starting = finalizer.serve(model("times1").parent, rest_api_port=taken.getsockname()[1])
        with pytest.raises(InputError, match="Try another --rest_api_port"), starting:
            pass


def test_without_the_extra(cli, model, monkeypatch):
    monkeypatch.delitem(sys.modules, "finalizer.serving.embedded.rest_server", raising=False)
    monkeypatch.setitem(sys.modules, "waitress", None)
    result = cli("serve", "--rest_api_port=1", "--model_base_path", model("times1").parent)
    assert (result.exit_code, "pip install 'tf-finalizer[rest]'" in result.stderr) == (2, True)


def test_both_sides_time_out(tmp_path):
    models.graph(
        tmp_path / "1", lambda x: tf.while_loop(lambda y: y > 0, lambda y: [y * y], [x])[0]
    )
    with rest(tmp_path, rest_api_timeout_in_ms=300) as url, Client(url, "default") as client:
        for timeout in (0.1, 60):
            with pytest.raises(RequestError) as caught:
                client.predict({"x": np.float32(1)}, timeout=timeout)
            assert caught.value.code == "DEADLINE_EXCEEDED"


def test_a_version_that_goes_between_lookup_and_request(model, tmp_path, monkeypatch):
    place(model("times1"), tmp_path / "1")
    look_up = RestTransport.metadata

    def then_publish(*arguments):
        if (found := look_up(*arguments)).version == 1:
            place(model("times2"), tmp_path / "2")
            eventually(lambda: [each.state for each in client.status()] == ["AVAILABLE", "END"])
        return found

    monkeypatch.setattr(RestTransport, "metadata", then_publish)
    serving = rest(tmp_path, file_system_poll_wait_seconds=0.02)
    with serving as url, Client(url, "default", retries=0) as client:
        answer = client.predict({"x": np.float32(1)})
    assert (answer["y"], answer.version) == (2, 2)


@contextlib.contextmanager
def proxy(url, change=lambda status, body: (status, body), tls=None):
    """Serves `url` under /ml."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = urllib3.request(self.command, url + self.path.split("/ml")[1], body=body)
            status, data = change(answer.status, answer.data)
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/ml/"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "status, body, code",
    [
        (200, b"<html>", "UNKNOWN"),
        (200, b"{}", "UNKNOWN"),
        (200, b'{"outputs": [1.5]}', "UNKNOWN"),
        (302, b"", "UNKNOWN"),
        (502, b"<html>", "UNAVAILABLE"),
    ],
)
def test_an_answer_that_is_not_tf_servings(url, status, body, code):
    with proxy(url, lambda *own: (status, body) if b'"outputs": [' in own[1] else own) as address:
        refused = pytest.raises(RequestError)
        with Client(address, "default", retries=1) as client, refused as caught:
            client.predict({"x": [1]}, "int32")
    assert caught.value.code == code


def test_mutual_tls_through_a_proxy(url, tmp_path):
    (key, chain), (own_key, own_chain) = (certificate(tmp_path, n) for n in ("models.test", "me"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=own_chain)
    context.load_cert_chain(chain, key)
    context.verify_mode = ssl.CERT_REQUIRED
    trust = {"root_certificates": chain, "server_name": "models.test"}
    both = {**trust, "private_key": own_key.read_bytes(), "certificate_chain": own_chain}
    with proxy(url, tls=context) as address:
        with Client(address, "default", **both) as client:
            assert client.predict({"x": [1]}, "int32")["y"] == [1]
        for wrong in (trust, both | {"root_certificates": None}, both | {"server_name": "a.test"}):
            refused = pytest.raises(RequestError, match=r"UNAVAILABLE.*its REST port")
            with Client(address, "default", retries=0, **wrong) as client, refused:
                client.status()


@pytest.mark.parametrize(
    "address, options, words",
    [
        ("{}/v1/models/default:predict", {}, "without /v1/models"),
        ("{}/v1/models/default", {}, "without /v1/models"),
        ("http://127.0.0.1:99999", {}, "not a REST address"),
        ("http://me:secret@127.0.0.1", {}, r"//\.\.\.@"),
        ("{}", {"tls": True}, "https://"),
        ("https://127.0.0.1", {"root_certificates": b"CERTIFICATE-----"}, "Cannot use the TLS"),
    ],
)
def test_bad_addresses(url, address, options, words):
    with pytest.raises(InputError, match=words):
        Client(address.format(url), "default", **options)


def test_the_predict_command(cli, url, tmp_path):
    (path := tmp_path / "in.json").write_text('{"inputs": [{"b64": "/w=="}]}')
    result = cli("predict", url, "default", "--inputs", path, "--signature=string", "--json")
    assert json.loads(result.stdout)["answers"] == [
        {"version": 1, "outputs": {"y": [{"b64": "/w=="}]}}
    ]


def checked(tmp_path, served, reference, inputs=None, **options):
    """Verifies over REST. Each model is given as functions of x by signature name."""

    def save(path, functions):
        def build():
            x = v1.placeholder(tf.float32, [None, None])
            return {name: signature({"x": x}, each(x)) for name, each in functions.items()}

        save_graph(path, build)

    save(tmp_path / "base" / "1", served)
    save(tmp_path / "reference", reference)
    with rest(tmp_path / "base") as url:
        return finalizer.verify(
            None, tmp_path / "reference", inputs or {"x": X}, url, model_name="default", **options
        )


def times(factor, dtype=tf.float32):
    return lambda x: {"y": tf.cast(x * factor, dtype)}


def test_a_signature_that_rest_cannot_carry_is_not_verified(tmp_path):
    served, reference = ({"full": times(2), "half": times(k, tf.float16)} for k in (2, 3))
    report = checked(tmp_path / "a", served, reference)
    assert (report.verdict, report.not_verified) == ("partly matches", ["half"])
    assert "REST cannot carry the float16 output 'y'" in report.signatures[1].reason
    with pytest.raises(CheckError, match=r"No signature could be checked.\n.*gRPC port"):
        checked(tmp_path / "b", {"half": served["half"]}, {"half": reference["half"]})


def test_the_requests_that_were_sent_do_not_speak_for_the_others(tmp_path):
    inputs = [{"x": X}, {"x": X[:0]}]
    with pytest.raises(CheckError, match=r"No signature could be checked.\n.*\[0, 3\]"):
        checked(tmp_path / "a", {"s": times(2)}, {"s": times(2)}, inputs)
    with pytest.raises(MismatchError):
        checked(tmp_path / "b", {"s": times(3)}, {"s": times(2)}, inputs)


def test_the_last_bit_survives_the_text(tmp_path):
    close, exact = {"s": times(1 + 2**-23)}, {"s": times(1)}
    options = {"inputs": {"x": X / 7}, "tolerances": 0.0}
    assert checked(tmp_path / "a", close, close, **options).verdict == "matches"
    with pytest.raises(MismatchError):
        checked(tmp_path / "b", close, exact, **options)


def test_an_empty_output_says_what_was_not_seen(tmp_path):
    def above(limit):
        return {"s": lambda x: {"all": x * 2, "some": tf.boolean_mask(x, x[:, 0] > limit)}}

    [report] = checked(tmp_path / "a", above(1e30), above(1e30)).signatures
    assert [each.status for each in report.outputs] == ["ok", "no evidence"]
    assert "Where 'some' was empty, REST did not show its later dimensions." in report.notes
    with pytest.raises(MismatchError, match="shape"):
        checked(tmp_path / "b", above(0), above(1e30))


def curl(cli, folder, *options, source=None):
    """What the printed command gets, and the command."""
    with rest(folder.parent, model_name="it's") as url:
        server = ["--url", url, "--model-name=it's"]
        result = cli("inspect", source or folder, "--curl", *server, *options)
        assert result.exit_code == 0, result.stderr
        direct = {**os.environ, "no_proxy": "127.0.0.1"}
        run = subprocess.run(["sh"], input=result.stdout.encode(), capture_output=True, env=direct)
    return json.loads(run.stdout.decode(errors="surrogateescape")), result.stdout


@pytest.mark.parametrize("name", ["examples", "table", "defaults"])
def test_the_curl_request_works(cli, model, name):
    assert list(curl(cli, model(name))[0]) == ["outputs"]


def test_curl_for_a_keras_file_fits_the_version_made_of_it(cli, tmp_path):
    layers = [tf.keras.Input((3,), name="x"), tf.keras.layers.Dense(2)]
    tf.keras.Sequential(layers).save(file := str(tmp_path / "m.keras"))
    finalizer.publish(file, tmp_path / "base", verify=False)
    answer, _ = curl(cli, tmp_path / "base" / "1", source=file)
    assert np.shape(answer["outputs"]) == (1, 2)


def test_curl_takes_the_first_given_row(cli, model, tmp_path):
    text = "it's $HOME `é` \\ \x1b[0m"
    (path := tmp_path / "in.json").write_text(json.dumps({"inputs": [text, "b"]}))
    answer, _ = curl(cli, model("identities"), "--inputs", path, "--signature=string")
    assert answer == {"outputs": [text]}


def test_curl_for_a_large_request_whose_rows_belong_together(cli, tmp_path):
    models.graph(tmp_path / "base" / "1", lambda x: x[1, -1])
    np.save(tmp_path / "x.npy", np.full((2, 20_000), 0.1, np.float32))
    answer, command = curl(cli, tmp_path / "base" / "1", "--inputs", tmp_path / "x.npy")
    assert answer == {"outputs": 0.1}
    assert len(command) > 128 << 10  # More than Linux takes in one argument.


@pytest.mark.parametrize(
    "name, signature, values, words",
    [
        ("identities", "float16", [1], "REST cannot carry the float16"),
        ("json_forms", "uneven", 1, "rejects the first request"),
    ],
)
def test_no_curl_request_is_printed_that_would_fail(
    cli, model, tmp_path, name, signature, values, words
):
    (path := tmp_path / "in.json").write_text(json.dumps({"inputs": values}))
    result = cli("inspect", model(name), "--curl", "--inputs", path, "--signature", signature)
    assert (result.exit_code, result.stdout, words in result.stderr) == (2, "", True)
