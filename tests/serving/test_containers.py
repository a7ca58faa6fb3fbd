"""The container server, on a real engine."""

import json
import os
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import uuid

import pytest
import tensorflow as tf

import finalizer
from finalizer import CheckError
from finalizer.serving.launch import containers
from finalizer.serving.servers import choose_servers
from tests.serving import models
from tests.serving.behaviour.harness import OFFICIAL_IMAGE, official_engine
from tests.serving.models import eventually, place
from tests.serving.stand_in import build_image, podman, write_engine_config
from tests.small_models import MODELS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if sys.platform != "linux" or not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("the stand-in image needs Linux, podman and runc")
    folder = tmp_path_factory.mktemp("engine")
    variables = {**write_engine_config(folder), containers.ENGINE_VARIABLE: "podman"}
    tag = containers.default_image(tf.__version__).partition(":")[2]
    name = f"localhost/stand-in-{uuid.uuid4().hex[:12]}:{tag}"
    build_image(name, folder)
    yield name, variables
    podman("rmi", "--force", name)


def containers_of(image, *options):
    return podman("ps", "--quiet", f"--filter=ancestor={image}", *options).split()


@pytest.fixture
def image(built, tmp_path, monkeypatch):
    """The stand-in's name. Afterwards no container and no file may be left."""
    name, variables = built
    (scratch := tmp_path / "scratch, with a comma").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for key, value in {**variables, "TMPDIR": str(scratch)}.items():
        monkeypatch.setenv(key, value)
    yield name
    assert containers_of(name, "--all") == []
    assert list(scratch.glob("finalizer-*")) == []


def test_auto_serves_a_private_model_in_a_present_image(image, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "REPOSITORY", image.partition(":")[0])
    umask = os.umask(0o077)
    try:
        models.table(folder := tmp_path / "a: model, private")
        (server,) = choose_servers("auto")
        with server.serve(folder) as client:
            assert client.predict({"x": ["b", "zz"]})["y"].tolist() == [1, -1]
            (found,) = json.loads(podman("inspect", *containers_of(image)))
    finally:
        os.umask(umask)
    published = [each for port in found["NetworkSettings"]["Ports"].values() for each in port or []]
    assert [each["HostIp"] for each in published] == ["127.0.0.1"]
    assert [m["RW"] for m in found["Mounts"] if m["Destination"].startswith("/models")] == [False]
    assert stat.S_IMODE((folder / "saved_model.pb").stat().st_mode) == 0o600
    assert (server.kind, server.is_tf_serving) == ("container", False)
    assert image in server.description
    assert "TF Serving" not in server.description


def test_auto_takes_the_oldest_suitable_tag_that_is_present(image, monkeypatch):
    monkeypatch.setattr(containers, "REPOSITORY", repository := f"localhost/{uuid.uuid4().hex}")
    names = [
        f"{repository}:{tag}" for tag in ("2.9.3", "2.17.0", "2.17.1", "2.19.0", "2.20.0-devel")
    ]
    podman("tag", image, *names)
    try:
        chosen = {
            version: getattr(choose_servers("auto", None, version)[0], "image", None)
            for version in ("2.15.1", "2.18.0", "2.20.0")
        }
        assert chosen == {"2.15.1": names[2], "2.18.0": names[3], "2.20.0": None}
        monkeypatch.setattr(containers.platform, "machine", lambda: "riscv64")
        assert choose_servers("auto", None, "2.15.1")[0].kind != "container"
        assert "amd64 only" in containers.how_to_get(names[2])
    finally:
        podman("untag", image, *names)


def test_auto_asks_the_latest_tag_for_its_release(monkeypatch):
    if official_engine() != "podman":
        pytest.skip(f"Podman does not have the image {OFFICIAL_IMAGE}")
    monkeypatch.setattr(containers, "REPOSITORY", repository := f"localhost/{uuid.uuid4().hex}")
    podman("tag", OFFICIAL_IMAGE, latest := f"{repository}:latest")
    try:
        assert containers.present_image(f"{repository}:2.15.1") == ("podman", latest)
        assert containers.present_image(f"{repository}:99.0.0") is None
    finally:
        podman("untag", OFFICIAL_IMAGE, latest)


@pytest.mark.parametrize("chosen_by", ["DOCKER_CONTEXT", "DOCKER_HOST", "config"])
def test_only_a_docker_on_a_local_socket_is_used(monkeypatch, chosen_by):
    if not shutil.which("docker"):
        pytest.skip("Docker's client is not installed")
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT", containers.ENGINE_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.create_server(("127.0.0.1", 0)) as remote,
        socket.create_server(f"{folder}/engine", family=socket.AF_UNIX),
    ):
        monkeypatch.setenv("DOCKER_CONFIG", folder)
        hosts = {
            "remote": f"tcp://127.0.0.1:{remote.getsockname()[1]}",
            "local": f"unix://{folder}/engine",
            "stopped": f"unix://{folder}/absent",
        }
        for name, host in hosts.items():
            context = ["docker", "context"]
            subprocess.run([*context, "create", name, f"--docker=host={host}"], check=True)
            if chosen_by == "config":
                subprocess.run([*context, "use", name], check=True)
            else:
                monkeypatch.setenv(chosen_by, host if chosen_by == "DOCKER_HOST" else name)
            assert ("docker" in containers.installed_engines()) == (name == "local")
        assert not select.select([remote], [], [], 0)[0], "the remote engine was contacted"


def test_a_failed_load_shows_the_logs_cause(image, model, tmp_path):
    shutil.rmtree(place(model("table"), tmp_path / "model") / "assets")
    (server,) = choose_servers("container", [image, image])
    with pytest.raises(CheckError, match=r"words\.txt"), server.serve(tmp_path / "model"):
        pass


def test_a_missing_image_is_an_error(image):
    with pytest.raises(CheckError, match="could not pull"):
        choose_servers("container", [image, f"absent-{uuid.uuid4().hex}"])


def test_dockers_client_and_a_model_that_is_one_percent_off(image, cli, tmp_path, monkeypatch):
    """Docker's own command line, against Podman's implementation of the Docker API."""
    if not shutil.which("docker"):
        pytest.skip("Docker's client is not installed")
    good, bad = models.times(tmp_path / "good", 2), models.times(tmp_path / "bad", 2.02)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path has 108 bytes.
        path = f"{short}/engine.sock"
        monkeypatch.setattr(tempfile, "tempdir", short)  # And that API takes no comma in a path.
        monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
        monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
        monkeypatch.delenv(containers.ENGINE_VARIABLE)
        service = ["podman", "system", "service", "--time=0", f"unix://{path}"]
        with subprocess.Popen(service) as engine:
            try:
                eventually(lambda: os.path.exists(path))
                options = ["--reference", good, "--image", image, "--json"]
                result = cli("publish", bad, tmp_path / "base", *options)
            finally:
                engine.terminate()
        assert not [name for name in os.listdir(short) if name.startswith("finalizer-")]
    assert result.exit_code == 1
    assert f"embedded server, from the container {image} (docker)" in result.stdout
    assert "error" in json.loads(result.stdout)
    assert not (tmp_path / "base").exists()


LIBRARY_USER = """
import os, sys, threading, time
from finalizer.base.imports import quick_imports

with quick_imports():
    from finalizer.serving.servers import choose_servers

def check():
    with choose_servers("container", sys.argv[1])[0].serve(sys.argv[2]):
        print("serving", flush=True)
        time.sleep(600)

if sys.argv[3] == "thread":
    threading.Thread(target=check).start()
else:
    import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
    check()
"""


@pytest.mark.parametrize(
    "number, where, when",
    [
        (signal.SIGTERM, "main", "serving"),
        (signal.SIGINT, "main", "starting"),
        (signal.SIGTERM, "thread", "starting"),
    ],
)
def test_a_signal_leaves_nothing_behind(image, model, number, where, when):
    command = [sys.executable, "-c", LIBRARY_USER, image, model("times1"), where]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as user:
        try:
            if when == "serving":
                assert user.stdout.readline() == b"serving\n"
            eventually(lambda: containers_of(image, "--all"), pause=0.5)
            os.killpg(user.pid, number)  # To the whole group, as a terminal sends it.
            assert user.wait(60) in (-number, 128 + number)
        finally:
            user.kill()
    if where == "thread":  # The program died at once, as by SIGKILL. The guard cleans up after it.
        eventually(
            lambda: not any(n.startswith("finalizer-") for n in os.listdir(tempfile.tempdir))
        )


def test_staging_links_what_it_can_and_follows_symlinks(model, tmp_path):
    source = place(model("times1"), tmp_path / "model")
    (source / "saved_model.pb").chmod(0o644)
    (source / "variables").rename(tmp_path / "elsewhere")
    (source / "variables").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "variables.index").chmod(0o600)
    containers.stage_readable(str(source), str(staged := tmp_path / "staged"))
    assert (staged / "saved_model.pb").samefile(source / "saved_model.pb")
    assert not (staged / "variables").is_symlink()
    assert stat.S_IMODE((staged / "variables" / "variables.index").stat().st_mode) == 0o644


def test_every_small_model_on_the_official_image(exported):
    if not official_engine():
        pytest.skip(f"no container engine has the image {OFFICIAL_IMAGE}")
    for name, description in MODELS.items():
        (server,) = choose_servers("container", OFFICIAL_IMAGE)
        with server.serve(exported(name)) as client:
            assert client.predict(description.request)
        assert server.is_tf_serving
        finalizer.verify(
            exported(name), exported(name), description.request, images=[OFFICIAL_IMAGE]
        )
