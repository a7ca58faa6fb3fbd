"""`finalizer predict`, and how `finalizer serve` reads its flags."""

import json

import numpy as np
import pytest

from finalizer import Client
from finalizer.serving.embedded.flags import Flags, parse_flags
from finalizer.serving.embedded.manager import serving
from tests.serving.models import X


@pytest.fixture
def predict(cli, address, tmp_path):
    def run(name, lines, *options):
        (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return cli("predict", address, name, "--inputs", path, *options)

    return run


def test_predict_prints_each_output(cli, address, tmp_path):
    np.savez(tmp_path / "in.npz", x=X.astype(np.float64))
    result = cli("predict", address, "module", "--inputs", tmp_path / "in.npz", "--wait=30")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[:3] == [
        "Request 1: module, version 1, serving_default",
        "  y: float32 [1, 2]",
        "    [[16. 22.]]",
    ]


def test_predict_as_json(predict):
    lines = [{"instances": [[1, 2, 3]]}, {"inputs": {"x": [[0, 0, 1]]}}]
    result = predict("module", lines, "--json", "--output=y", "--label=stable")
    expected = {
        "format_version": 1,
        "model_name": "module",
        "signature": "serving_default",
        "answers": [{"version": 1, "outputs": {"y": y}} for y in ([[16, 22]], [[4, 5]])],
    }
    assert {key: json.loads(result.stdout)[key] for key in expected} == expected


@pytest.mark.parametrize(
    "dtype, given, printed",
    [
        ("string", ["é", {"b64": "/w=="}], ["é", {"b64": "/w=="}]),
        ("float32", [float("inf"), 1], ["inf", 1]),
        ("bfloat16", [1.5], [1.5]),
        ("complex64", [2], [[2, 0]]),
        ("int64", [2**62 + 1], [2**62 + 1]),
    ],
)
def test_predicts_json_holds_every_dtype(predict, dtype, given, printed):
    result = predict("identities", [{"inputs": {"x": given}}], "--json", "--signature", dtype)
    assert json.loads(result.stdout)["answers"][0]["outputs"] == {"y": printed}


@pytest.mark.parametrize(
    "name, inputs, options, status, words",
    [
        ("nobody", {"x": [[1, 2, 3]]}, [], 1, "NOT_FOUND"),
        ("module", {"x": [[1, 2, 3]]}, ["--version=9"], 1, "Specific(module, 9)"),
        ("module", {"a": [1], "b": [2]}, [], 2, "--signature"),
        ("identities", {"x": [1]}, [], 2, "float32"),
    ],
)
def test_predict_failures(predict, name, inputs, options, status, words):
    result = predict(name, [{"inputs": inputs}], *options)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


def test_predict_asks_for_inputs(cli, address):
    result = cli("predict", address, "module")
    assert (result.exit_code, "--inputs FILE" in result.stderr) == (2, True)


def test_the_defaults_are_tf_servings_but_for_loopback():
    flags = parse_flags(["--model_base_path", "/models"])
    assert (flags.port, flags.model_name, flags.saved_model_tags) == (8500, "default", "serve")
    assert (flags.max_num_load_retries, flags.load_retry_interval_micros) == (5, 60_000_000)
    assert (flags.file_system_poll_wait_seconds, flags.enable_model_warmup) == (1, True)
    assert flags.host == "127.0.0.1"


def test_the_last_flag_wins():
    off = ["--rest_api_port=8501", "--rest_api_port=0", "--enable_batching=false"]
    flags = parse_flags([*off, "--port=1", "--port", "2", "--model-base-path=/models"])
    assert flags == Flags(port=2, model_base_path="/models")


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--enable_batching"], "Batching is not implemented"),
        (["--batching_parameters_file", "b.config"], "Batching is not implemented"),
        (["--port=1", "--rest_api_port=1"], "cannot share port 1"),
        (["--rest_api_port=70000"], "out of range"),
        (["--monitoring_config_file=m.config"], "Monitoring"),
        (["--port=70000"], "out of range"),
        (["--port=http"], "--port"),
        (["--enable_model_warmup=maybe"], "true or false"),
        (["--model_config_file=absent.config"], "Cannot read absent.config"),
        (["--ssl_config_file=absent.config"], "Cannot read absent.config"),
        (["--grpc_channel_arguments=x"], "KEY=VALUE"),
        (["--tensorflow_session_parallelism=1", "--tensorflow_inter_op_parallelism=1"], "not both"),
    ],
)
def test_serve_refuses_by_name(cli, model, flags, words):
    result = cli("serve", "--port=0", "--model_base_path", model("times1").parent, *flags)
    assert result.exit_code == 2
    assert words in result.stderr


def test_serve_says_how_a_keras_file_becomes_a_version(cli, tmp_path):
    (tmp_path / "m.keras").touch()
    result = cli("serve", "--port=0", "--model_base_path", tmp_path / "m.keras")
    assert (result.exit_code, "`finalizer publish FILE" in result.stderr) == (2, True)


def test_serve_help_lists_the_flags(cli):
    assert "--model_config_file_poll_wait_seconds=0" in cli("serve", "--help").stdout


def test_a_unix_socket_and_a_session_config(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    (folder / "session.config").write_text("allow_soft_placement: true")
    flags = Flags(
        model_base_path=str(model("times3").parent),
        port=0,
        grpc_socket_path=str(folder / "s"),
        tensorflow_session_config_file=str(folder / "session.config"),
    )
    with serving(flags) as address, Client(address, "default") as client:
        assert (address, client.predict({"x": 2})["y"]) == (f"unix:{folder / 's'}", 6)
