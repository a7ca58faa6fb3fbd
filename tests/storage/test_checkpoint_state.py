import os
import uuid

import numpy as np
import pytest
import tensorflow as tf

from finalizer import InputError
from finalizer.storage import checkpoint_state as state
from finalizer.storage.checkpoints import CheckpointReader, write_checkpoint


@pytest.fixture(params=["local", "relative", "ram"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {"local": str(tmp_path / "m"), "relative": "m", "ram": f"ram://{uuid.uuid4().hex}/m"}
    tf.io.gfile.makedirs(paths[request.param])
    return paths[request.param]


def add(folder, step, *more, **options):
    prefix = state.new_prefix(folder, "final", step)
    write_checkpoint(prefix, [("w", tf.int32, np.array(step, np.int32)), *more])
    state.make_latest(folder, prefix, **options)
    return prefix


def test_tensorflow_sees_the_new_latest_and_the_history(folder):
    first, second = add(folder, 1), add(folder, 1)
    third = add(folder, 2, forget=[first])
    assert first != second
    assert tf.train.latest_checkpoint(folder) == state.resolve_checkpoint(folder) == third
    assert list(tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths) == [second, third]
    assert state.resolve_checkpoint(f"{first}.index") == state.resolve_checkpoint(first) == first


def test_a_moved_folder_still_resolves(tmp_path):
    (tmp_path / "old").mkdir()
    name = os.path.basename(add(tmp_path / "old", 3))
    (tmp_path / "old").rename(tmp_path / "new")
    assert tf.train.latest_checkpoint(tmp_path / "new") == str(tmp_path / "new" / name)


def test_a_checkpoint_manager_keeps_its_history(tmp_path):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(1))
    saved = tf.train.CheckpointManager(checkpoint, tmp_path, 5).save()
    added = add(tmp_path, 2)
    assert tf.train.CheckpointManager(checkpoint, tmp_path, 5).checkpoints == [saved, added]


def test_a_missing_checkpoint_is_explained(folder):
    with pytest.raises(InputError, match="There is no checkpoint"):
        state.resolve_checkpoint(folder)
    state.remove_checkpoint(add(folder, 1))
    with pytest.raises(InputError, match="index is missing"):
        state.resolve_checkpoint(folder)


def test_a_damaged_state_file_is_not_replaced(tmp_path):
    (tmp_path / "checkpoint").write_text("not { a state")
    with pytest.raises(InputError, match="Repair it"):
        add(tmp_path, 1)
    assert (tmp_path / "checkpoint").read_text() == "not { a state"


def test_cached_keys_are_read_back(tmp_path):
    keys = state.CachedKeys(("C", "D"), ("E",))
    assert state.read_cached_keys(CheckpointReader(add(tmp_path, 1, keys.as_tensor()))) == keys
    assert state.read_cached_keys(CheckpointReader(add(tmp_path, 2))) == state.CachedKeys()


@pytest.mark.parametrize(
    ("record", "message"), [(b'{"format_version": 2}', "Upgrade"), (b"[", "damaged")]
)
def test_an_unknown_list_of_cached_keys_is_refused(tmp_path, record, message):
    prefix = add(tmp_path, 1, (state.CACHED_KEYS, tf.string, np.array(record, object)))
    with pytest.raises(InputError, match=message):
        state.read_cached_keys(CheckpointReader(prefix))
