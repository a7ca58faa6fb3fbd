"""Every command agrees on which versions can load, and only dead leftovers are removed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from finalizer import Client, InputError, MismatchError, RequestError, publish, rollback, versions
from finalizer.release import loading
from finalizer.storage.versioning.version_record import RECORD_FILE
from tests.release.publishing.broken_uploads import BREAKS
from tests.release.publishing.test_gate import GATE, numbers, scaled
from tests.serving.behaviour.harness import Exited, Runtime
from tests.small_models import ROWS, save_graph

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return [scaled(root / name, factor) for name, factor in {"a": -1, "b": 1, "c": 3}.items()]


@pytest.fixture
def base(models, tmp_path):
    for model in models[:2]:
        publish(model, tmp_path / "base", verify=False)
    return tmp_path / "base"


@pytest.mark.parametrize("fault", BREAKS)
def test_a_broken_upload_is_no_version_to_any_command(base, models, fault):
    BREAKS[fault](shutil.copytree(models[2], base / "3"))
    listed = versions(base).versions
    assert [each.loadable for each in listed] == [True, True, False] and listed[2].problem
    assert versions(base, quick=True).versions[2].loadable == (fault == "zeros for data")
    with pytest.raises(InputError):
        publish(base / "3", base, verify=False)

    publish(models[0], base, verify=False, keep=2)
    assert numbers(base) == [2, 3, 4]
    with pytest.raises(InputError, match="No server could load version 3"):
        rollback(base, to=3)
    assert rollback(base).restored == 2


@pytest.mark.slow
def test_tf_serving_agrees(models, tmp_path):
    runtime = Runtime("binary", tmp_path)
    for index, fault in enumerate([None, *BREAKS]):
        base = tmp_path / f"base{index}"
        version = Path(publish(models[0], base, inputs=ROWS, server="embedded"))
        if fault:
            BREAKS[fault](version)
        try:
            with runtime.serve(base) as server, Client(server.address, "m") as client:
                answers = bool(client.predict(ROWS))
        except (Exited, RequestError):  # Without variables it loads, and fails every request.
            answers = False
        assert versions(base).versions[0].loadable == answers == (fault is None), fault


@pytest.mark.parametrize(("to", "restored", "left"), [(None, 2, [3]), (2, 2, [3]), (1, 1, [2, 3])])
def test_a_rollback_from_a_broken_upload(base, to, restored, left):
    (base / "3").mkdir()
    report = rollback(base, to)
    assert (report.restored, report.replaced) == (restored, 3)
    assert [each.number for each in versions(base).versions if each.rolled_back] == left


def test_the_gate_passes_over_a_broken_upload(base, models):
    BREAKS["zeros for data"](shutil.copytree(models[2], base / "3"))
    with pytest.raises(MismatchError, match="base/2"):
        publish(models[2], base, **GATE)


def test_half_a_vocabulary(tmp_path):
    (words := tmp_path / "words.txt").write_text("ant\nbee\ncat\n")

    def build():
        initializer = tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1, 3)
        word = v1.placeholder(tf.string, [None])
        ids = v1.lookup.StaticHashTable(initializer, -1).lookup(word)
        return {"serving_default": v1.saved_model.predict_signature_def({"w": word}, {"y": ids})}

    version = save_graph(tmp_path / "base" / "1", build)
    assert versions(version.parent).versions[0].loadable
    (version / "assets" / "words.txt").write_text("ant\n")
    assert "vocab_size" in versions(version.parent).versions[0].problem


def test_a_version_that_may_not_be_read_is_not_taken_for_broken(base, models, monkeypatch):
    def denied(version):
        if version.endswith("2"):
            raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(loading, "_require_access", denied)
    (base / "2" / RECORD_FILE).unlink()  # It could not be read either.
    assert [each.loadable for each in versions(base).versions] == [True, None]
    with pytest.raises(InputError, match="Cannot tell whether a server can load"):
        publish(models[0], base, **GATE)
    assert rollback(base).restored == 1
    publish(models[0], base, verify=False, keep=3)
    assert numbers(base) == [1, 2, 3, 4]


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1, "number": 4, "rejected": 3}'])
def test_damaged_records_neither_block_a_rollback_nor_bring_a_bad_model_back(base, models, text):
    publish(models[2], base, verify=False)
    (base / "2" / RECORD_FILE).write_text(text)
    (base.parent / ".base.finalizer-versions.json").write_text("")
    assert rollback(base).restored == 2
    (base / "4" / RECORD_FILE).write_text(text)
    assert rollback(base).restored == 1
    assert all(each.loadable for each in versions(base).versions)


@pytest.mark.parametrize("link", ["stable", "labels/stable", "9"])
def test_retention_spares_a_version_that_a_link_names(base, models, link):
    (base / link).parent.mkdir(exist_ok=True)
    (base / link).symlink_to(base / "1")
    publish(models[2], base, verify=False, keep=2 if link == "9" else 1)
    assert (base / link / "saved_model.pb").exists() and not (base / "2").exists()


STAGING = """
import sys
from finalizer.storage.scratch import claimed_folder
with claimed_folder(sys.argv[1]) as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_a_publishers_folder_stays_while_it_lives_and_goes_once_it_is_killed(base, models):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STAGING, base], **pipes) as publisher:
        folder = publisher.stdout.readline().strip()
        os.utime(folder, (0, 0))
        publish(models[0], base, verify=False)
        assert os.path.isdir(folder)
        publisher.kill()
    os.utime(folder)
    rollback(base)
    assert sorted(os.listdir(base)) == ["1", "2", "3", "4"]


def test_another_machines_folder_goes_after_a_day_and_a_users_never(base, models):
    recent, old, users = (
        ".finalizer-00000000-1-abcdef12",
        f".finalizer-{'a' * 32}",
        ".finalizer-mine",
    )
    for name in (recent, old, users):
        (base / name).mkdir()
        os.utime(base / name, None if name == recent else (0, 0))
    publish(models[0], base, verify=False)
    assert sorted(each.name for each in base.glob(".*")) == [recent, users]
