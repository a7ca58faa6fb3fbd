"""The embedded and binary servers, and the choice between servers."""

import logging
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import model_pb2

from finalizer import CheckError, Client, InputError, RequestError
from finalizer.base.progress import log
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.servable import load_servable
from finalizer.serving.embedded.version_table import VersionTable
from finalizer.serving.launch.containers import default_image
from finalizer.serving.protocol.messages import predict_request
from finalizer.serving.protocol.warmup import WARMUP_FILE, read_warmup, write_warmup
from finalizer.serving.servers import BINARY, choose_servers
from tests.serving import models
from tests.serving.models import X, place

ONE = {"x": np.float32(1)}


@pytest.fixture
def path(tmp_path, monkeypatch):
    """An empty PATH, and so no container engine. path(script) puts a server binary on it."""
    for name in ("bin", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))

    def install(script):
        (binary := tmp_path / "bin" / BINARY).write_text(f"#!/bin/sh\n{script}\n")
        binary.chmod(0o755)

    yield install
    assert not list((tmp_path / "scratch").glob("finalizer-*"))


def test_the_embedded_server_answers_as_its_session_does(small_model):
    description, folder = small_model
    (server,) = choose_servers("embedded")
    with server.serve(folder) as client:
        served = client.predict(description.request)
        direct = server.session.run("serving_default", description.request)
    assert served.keys() == direct.keys()
    if not description.writes_state:
        assert all(np.array_equal(served[key], direct[key]) for key in served if key != "sample")
    assert (server.kind, server.is_tf_serving) == ("embedded", False)
    assert "TF Serving" not in server.description


def test_the_weights_are_freed_on_exit(model):
    (server,) = choose_servers("embedded")
    with server.serve(model("times2")) as client:
        session = weakref.ref(server.session._session)
        with pytest.raises(RequestError):
            client.predict({"x": np.float64(1)})
    assert server.session is None
    assert session() is None


def test_a_version_outlives_its_last_request(model):
    versions = VersionTable()
    versions.put("m", 1, load_servable(str(model("times2")), Flags()))
    with versions.lease(model_pb2.ModelSpec(name="m")) as (_, servable):
        versions.unload("m", 1)
        assert versions.numbers("m", "UNLOADING") == {1}
        assert servable.predict(predict_request("", ONE)).outputs["y"].float_val == [2]
    assert versions.numbers("m", "END") == {1}


def test_tags_xla_and_failed_loads(model, tmp_path):
    (server,) = choose_servers("embedded")
    models.times(tagged := tmp_path / "any name", 3, tags=["a", "b"])
    with server.serve(tagged, "b,a") as client:
        assert client.predict(ONE)["y"] == 3
    with pytest.raises(CheckError, match="no graph tagged"), server.serve(tagged):
        pass
    with pytest.raises(InputError, match="not a local folder"):
        server.serve(tmp_path / "absent")
    with server.serve(model("module"), xla=True) as client:
        assert np.array_equal(client.predict({"x": X}, "compiled")["y"], 2 * X)


def test_warmup_is_capped_and_never_empty(model, tmp_path):
    folder = place(model("times1"), tmp_path / "1")
    assert write_warmup(folder, []) == 0
    assert not (folder / WARMUP_FILE).exists()
    assert write_warmup(folder, [("serving_default", ONE)] * 1001) == 1000
    assert len(list(read_warmup(str(folder)))) == 1000


def test_auto_falls_back_with_one_line(path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    with caplog.at_level(logging.INFO, "finalizer"):
        assert [server.kind for server in choose_servers()] == ["embedded"]
    (line,) = caplog.messages
    assert "pull tensorflow/serving:" in line
    path("exit 0")
    assert [server.kind for server in choose_servers()] == ["binary"]
    assert [server.kind for server in choose_servers("embedded")] == ["embedded"]


@pytest.mark.parametrize(
    "server, images, error, words",
    [
        ("binary", None, CheckError, BINARY),
        ("container", None, CheckError, "Cannot run the image"),
        ("auto", ["some/image"], CheckError, "some/image"),
        ("embedded", ["some/image"], InputError, "--server container"),
        ("container", ["--privileged"], InputError, "not an image name"),
        ("localhost:1", None, InputError, "only `verify`"),
    ],
)
def test_an_explicit_choice_never_falls_back(path, server, images, error, words):
    with pytest.raises(error, match=words):
        choose_servers(server, images)


@pytest.mark.parametrize(
    "version, tag",
    [
        ("2.15.1", "2.15.1"),
        ("2.16.2", "2.16.1"),
        ("2.19.0-rc0", "2.19.1"),
        ("2.20.0", "2.20.0"),
        ("2.22.0", "2.21.0"),
        ("3.0.0", "2.21.0"),
    ],
)
def test_the_default_image(version, tag):
    assert default_image(version) == f"tensorflow/serving:{tag}"


@pytest.mark.parametrize(
    "exported_by, tag", [("2.17.0", "2.17.1"), ("1.5.0", "2.15.1"), ("unknown", None), ("", None)]
)
def test_the_default_image_follows_the_exporting_tensorflow(path, exported_by, tag):
    image = f"tensorflow/serving:{tag}" if tag else default_image(tf.__version__)
    with pytest.raises(CheckError, match=image):
        choose_servers("container", None, exported_by)


def test_default_images_are_recorded_releases(shared):
    lines = (shared / "tf-serving-behaviour.jsonl").read_text().splitlines()
    (tags,) = [line for line in lines if '"docker.tags"' in line]
    assert all(default_image(f"2.{minor}.0").partition(":")[2] in tags for minor in range(15, 21))


def test_a_binary_that_is_really_ours_is_not_called_tf_serving(path, model, tmp_path):
    path(f'echo $$ "$@" > {tmp_path}/started; exec {sys.executable} -m finalizer serve "$@"')
    (server,) = choose_servers("binary")
    with server.serve(model("times2")) as client:
        assert client.predict(ONE)["y"] == 2
        pid, *flags = (tmp_path / "started").read_text().split()
    assert not server.is_tf_serving
    assert "embedded" in server.description
    assert "TF Serving" not in server.description
    assert {"--max_num_load_retries=0", "--grpc_channel_arguments=grpc.so_reuseport=0"} < set(flags)
    assert [flag for flag in flags if flag.startswith("--port")] == ["--port=0"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("temporary", ["", "long" * 30, "50% of it?"])
def test_the_real_binary_listens_on_a_private_socket(model, tmp_path, monkeypatch, temporary):
    if not shutil.which(BINARY):
        pytest.skip(f"there is no {BINARY} on PATH")
    if temporary:
        (tmp_path / temporary).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / temporary))
    (server,) = choose_servers("binary")
    with server.serve(model("times2")) as client:
        assert client.predict(ONE)["y"] == 2
        socket = Path(client.address.removeprefix("unix:"))
        assert socket.is_socket()
        assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    assert server.is_tf_serving
    assert not socket.parent.exists()


@pytest.mark.parametrize(
    "script, words",
    [
        ("echo 'I noise'; echo 'E Loading failed: NOT_FOUND: no op'; exit 255", r"255.*\n.*no op$"),
        ("kill -ILL $$", "status 132"),
        ("echo 'W No versions of servable m found'; exec /bin/sleep 600", "cannot see the model"),
    ],
)
def test_a_failed_start_shows_the_cause(path, model, script, words):
    path(script)
    (server,) = choose_servers("binary")
    with pytest.raises(CheckError, match=words) as caught, server.serve(model("times1")):
        pass
    assert "noise" not in str(caught.value)


@pytest.mark.parametrize("name, value", [("TF_CPP_MIN_LOG_LEVEL", "3"), ("GRPC_VERBOSITY", "NONE")])
def test_our_own_quiet_does_not_hide_the_cause(path, model, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("OTHER_SETTING", "kept")
    path(f'[ -z "${name}" ] && echo "E Loading failed, $OTHER_SETTING"; exit 255')
    (server,) = choose_servers("binary")
    with pytest.raises(CheckError, match="Loading failed, kept"), server.serve(model("times1")):
        pass


def test_the_command_serves_on_loopback_until_sigterm(model):
    flags = ["--model_name", "m", "--model_base_path", model("times3").parent, "--port", "0"]
    command = [sys.executable, "-m", "finalizer", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline().startswith("Loaded version 1 of 'm'")
            address = process.stderr.readline().split()[-1]
            assert address.startswith("127.0.0.1:")
            with Client(address, "m") as client:
                assert client.predict(ONE)["y"] == 3
        finally:
            process.terminate()
        assert (process.wait(60), process.stderr.read()) == (143, "")
