"""Publishing to an object store (`ram://`), and under the rules of Windows (simulated)."""

import errno
import fcntl
import ntpath
import os
import time
import types
import uuid

import pytest
import tensorflow as tf

from finalizer import InputError, publish, rollback, versions
from finalizer.release.loading import can_load
from finalizer.storage import files, locks, scratch
from finalizer.storage.files import list_folder
from finalizer.storage.saved_model import is_saved_model
from finalizer.storage.versioning import uploads


@pytest.fixture
def store():
    return f"ram://{uuid.uuid4().hex}/ranker"


def test_a_server_never_finds_a_graph_without_its_weights(exported, store, monkeypatch):
    steps = []

    def watched(action, function):
        def call(source, target, **options):
            assert not tf.io.gfile.isdir(source), "No folder is renamed in one step."
            function(source, target, **options)
            if target.startswith(f"{store}/1/"):
                steps.append((action, is_saved_model(f"{store}/1"), can_load(f"{store}/1")))

        return call

    for action in ("copy", "rename"):
        monkeypatch.setattr(tf.io.gfile, action, watched(action, getattr(tf.io.gfile, action)))
    publish(exported("vocabulary"), store, verify=False)
    assert set(steps[:-1]) == {("rename", False, False)}  # The slow upload is over by then.
    assert steps[-1] == ("rename", True, True)
    assert list_folder(store) == ["1"]


def test_a_failed_move_leaves_nothing(exported, store, monkeypatch):
    publish(exported("product"), store, verify=False)
    rename = tf.io.gfile.rename

    def failing(source, target, **options):
        if target.endswith("saved_model.pb"):
            raise tf.errors.UnavailableError(None, None, "The store is away")
        rename(source, target, **options)

    monkeypatch.setattr(tf.io.gfile, "rename", failing)
    with pytest.raises(InputError, match="The store is away"):
        publish(exported("product"), store, verify=False)
    assert list_folder(store) == ["1"]


def test_a_move_that_outlasts_a_servers_retries_is_reported(exported, store, monkeypatch, caplog):
    monkeypatch.setattr(uploads, "_SERVER_PATIENCE_SECONDS", -1)
    publish(exported("product"), store, verify=False)
    assert "may have given up" in caplog.text


def test_what_a_killed_publisher_left_goes_after_a_day(exported, store, monkeypatch):
    model = str(exported("product"))
    tf.io.gfile.remove(f"{publish(model, store, verify=False)}/saved_model.pb")
    files.copy_folder(f"{model}/variables", f"{store}/2/variables")  # Not ours.
    files.copy_folder(model, f"{store}/{(hidden := scratch.new_name())}")
    publish(model, store, verify=False)
    assert list_folder(store) == [hidden, "1", "2", "3"]
    later = time.time() + scratch.ABANDONED_AFTER_SECONDS + 5
    monkeypatch.setattr(scratch, "time", types.SimpleNamespace(time=lambda: later))
    publish(model, store, verify=False)
    assert list_folder(store) == ["2", "3", "4"]


def test_windows_paths(monkeypatch):
    monkeypatch.setattr(
        files, "os", types.SimpleNamespace(**vars(os) | {"path": ntpath, "sep": "\\"})
    )
    monkeypatch.setattr(files, "_files_below", lambda top, _: [ntpath.join(top, "variables", "v")])
    assert files.list_files(r"C:\models\1") == [r"variables\v"]
    assert [files.as_path(each) for each in ("C:\\models\\", "C:\\")] == ["C:\\models", "C:\\"]
    assert files.as_path(deep := "C:" + "\\folder" * 50) == deep


def test_flushing_and_locking_as_on_windows(exported, tmp_path, monkeypatch):
    fsync, calls = os.fsync, []

    def strict_fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        fsync(descriptor)

    def locking(_, mode, size):
        calls.append(mode)
        if len(calls) == 1:
            raise OSError(errno.EDEADLK, "Ten seconds have passed")

    crt = types.SimpleNamespace(locking=locking, LK_LOCK="lock", LK_UNLCK="unlock")
    monkeypatch.setattr(locks, "importlib", types.SimpleNamespace(import_module=lambda _: crt))
    monkeypatch.setattr(os, "fsync", strict_fsync)
    for module in (files, locks):
        monkeypatch.setattr(module, "sys", types.SimpleNamespace(platform="win32"))
    for name in ("product", "counter"):
        publish(exported(name), tmp_path, verify=False)
    rollback(tmp_path)
    assert [each.source for each in versions(tmp_path).versions] == [
        "product",
        "counter",
        "product",
    ]
    assert calls == ["lock", *["lock", "unlock"] * 3]
