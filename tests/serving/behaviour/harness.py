"""Starts any of three servers with the same flags, and talks to it through the stock stubs."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import uuid
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.apis import (
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from finalizer import FinalizerError
from finalizer.serving.embedded.flags import parse_flags
from finalizer.serving.embedded.manager import serving
from finalizer.serving.launch import containers
from finalizer.serving.launch.process import ServerProcess, free_port
from finalizer.serving.servers import BINARY
from tests.serving.models import eventually

OFFICIAL_IMAGE = os.environ.get("FINALIZER_TEST_IMAGE") or containers.default_image(tf.__version__)

COVERED = {}  # The outcome that the tests expect of TF Serving, by recorded row.


def covers(outcome, *rows):
    """Names the recorded rows that a test checks, and their outcome on TF Serving."""
    COVERED.update(dict.fromkeys(rows, outcome))
    return lambda test: test


def cases(names, table):
    """Parametrises over {row: (outcome, ...)}."""
    COVERED.update({row: values[0] for row, values in table.items()})
    return pytest.mark.parametrize(f"outcome, {names}", table.values(), ids=list(table))


@functools.cache
def official_engine():
    return containers.engine_with(OFFICIAL_IMAGE)


class Exited(Exception):
    """The server ended without serving. The message is its log or its error."""


class Runtime:
    def __init__(self, kind, visible_folder):
        if kind == "binary" and not shutil.which(BINARY):
            pytest.skip(f"there is no {BINARY} on PATH")
        if kind == "image" and not official_engine():
            pytest.skip(f"no container engine has the image {OFFICIAL_IMAGE}")
        self.kind, self.is_ours, self.visible_folder = kind, kind == "embedded", visible_folder
        self.poll_seconds = 0.02 if self.is_ours else 1  # TF Serving takes only whole seconds.

    @contextlib.contextmanager
    def start(self, *flags, port=None):
        flags = [
            "--max_num_load_retries=0",
            f"--file_system_poll_wait_seconds={self.poll_seconds}",
            *flags,
        ]
        with contextlib.ExitStack() as stack:
            if self.is_ours:
                try:
                    parsed = parse_flags([f"--port={port or 0}", *flags])
                    address = stack.enter_context(serving(parsed))
                except FinalizerError as error:
                    raise Exited(str(error)) from error
                server = stack.enter_context(Stubs(address))
            else:
                process = stack.enter_context(self.process(port := port or free_port(), flags))
                server = stack.enter_context(Stubs(f"127.0.0.1:{port}"))
                eventually(lambda: process.has_ended() or server.answers())
                if process.has_ended():
                    raise Exited(process.log())
                # TF Serving opens its port while the older versions are still loading.
                eventually(lambda: not any(map(server.is_loading, model_names(flags))))
            yield server

    def serve(self, base_path, *flags):
        return self.start("--model_name=m", f"--model_base_path={base_path}", *flags)

    def process(self, port, flags):
        if self.kind == "binary":
            return ServerProcess([BINARY, f"--port={port}", *flags], tempfile.mkdtemp())
        engine, name, folder = official_engine(), f"test-{uuid.uuid4().hex}", self.visible_folder
        rest_ports = re.findall(r"--rest_api_port=(\d+)", " ".join(flags))
        start = [
            *(engine, "run", "--rm", "--stop-timeout=0", f"--name={name}"),
            *(f"--publish=127.0.0.1:{each}:{each}" for each in rest_ports),
            *(f"--publish=127.0.0.1:{port}:8500", f"--volume={folder}:{folder}:ro"),
            *(f"--entrypoint={BINARY}", OFFICIAL_IMAGE, "--port=8500", *flags),
        ]
        return ServerProcess(start, tempfile.mkdtemp(), [engine, "rm", "--force", name])


def model_names(flags):
    values = dict(flag.partition("=")[::2] for flag in flags)
    if config := values.get("--model_config_file"):
        return re.findall(r'\bname: "(.*?)"', Path(config).read_text())
    return [values.get("--model_name", "default")]


class Stubs:
    def __init__(self, address, receive_limit=2**31 - 1):
        self.address = address
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
        if receive_limit:
            options.append(("grpc.max_receive_message_length", receive_limit))
        self.channel = grpc.insecure_channel(address, options)
        self.prediction = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def answers(self):
        return outcome_of(self.status)[0] in ("OK", "NOT_FOUND")

    def is_loading(self, name):
        return bool({"START", "LOADING"} & set(self.states(name).values()))

    def predict(self, *arguments, **options):
        return self.prediction.Predict(request(*arguments, **options), timeout=60)

    def factor(self, **spec):
        """Which of the models y = factor * x answers."""
        return self.predict({"x": np.float32(1)}, **spec).outputs["y"].float_val[0]

    def status(self, name="m", **spec):
        message = get_model_status_pb2.GetModelStatusRequest(model_spec=model_spec(name, **spec))
        return self.models.GetModelStatus(message, timeout=60).model_version_status

    def states(self, name="m", **spec):
        state_name = get_model_status_pb2.ModelVersionStatus.State.Name
        return {entry.version: state_name(entry.state) for entry in self.status(name, **spec)}

    def reload(self, text, timeout=60):
        message = model_management_pb2.ReloadConfigRequest()
        text_format.Parse(text, message.config)
        return self.models.HandleReloadConfigRequest(message, timeout=timeout)


def model_spec(name="m", signature="", version=None, label=None):
    if name is None:
        return None
    pinned = None if version is None else {"value": version}
    return {"name": name, "signature_name": signature, "version": pinned, "version_label": label}


def request(inputs, name="m", signature="", only=(), **spec):
    tensors = {
        key: value if hasattr(value, "tensor_shape") else tf.make_tensor_proto(value)
        for key, value in inputs.items()
    }
    return predict_pb2.PredictRequest(
        model_spec=model_spec(name, signature, **spec), inputs=tensors, output_filter=only
    )


def outcome_of(call, *arguments, **options):
    """("OK", the result), or the status code and its message."""
    try:
        return "OK", call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name, error.details()


def entry(name, base_path, more="", platform="tensorflow"):
    return (
        f'config {{ name: "{name}" base_path: "{base_path}" model_platform: "{platform}" {more}}}'
    )


def config_text(*entries):
    return f"model_config_list {{ {' '.join(entries)} }}"


def config_flag(folder, *entries):
    (folder / "new.config").write_text(config_text(*entries))
    return f"--model_config_file={(folder / 'new.config').replace(folder / 'models.config')}"


def refusal(starting):
    """The log of a server that must exit."""
    with pytest.raises(Exited) as caught, starting:
        pass
    return str(caught.value)
