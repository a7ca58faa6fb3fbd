import numpy as np
import pytest
import tensorflow as tf

from finalizer import InputError
from finalizer.storage import checkpoints
from finalizer.storage.checkpoint_state import make_latest, remove_expired
from finalizer.storage.checkpoints import CheckpointReader, write_checkpoint
from finalizer.storage.files import (
    list_files,
    local_copy,
    move_into_place,
    remove_tree,
    staging_folder,
)

TENSORS = [
    ("matrix", tf.float32, np.arange(12, dtype="float32").reshape(4, 3)),
    ("text", tf.string, np.array(b"a\0", object)),
    ("short", tf.bfloat16, np.array([1.5, 2], tf.bfloat16.as_numpy_dtype)),
]


@pytest.mark.parametrize("remote", [False, True])
def test_tensors_read_back_across_shards(tmp_path, monkeypatch, remote):
    monkeypatch.setattr(checkpoints, "_SHARD_BYTES", 16)
    folder = f"ram://{tmp_path.name}" if remote else str(tmp_path)
    write_checkpoint(f"{folder}/ckpt", iter(TENSORS))
    reader = CheckpointReader(f"{folder}/ckpt")
    for key, dtype, value in TENSORS:
        assert reader.dtypes[key] == dtype
        assert reader.read(key).tolist() == value.tolist()
    assert reader.read("matrix", "4 3 2,2:0,3").tolist() == TENSORS[0][2][2:].tolist()
    assert len(list_files(folder)) == 3


def test_a_truncated_checkpoint_is_named(tmp_path):
    write_checkpoint(str(tmp_path / "ckpt"), TENSORS)
    (tmp_path / "ckpt.data-00000-of-00001").write_bytes(b"abc")
    with pytest.raises(InputError, match="truncated"):
        CheckpointReader(str(tmp_path / "ckpt")).read("matrix")


@pytest.mark.parametrize("remote", [False, True])
def test_a_staged_folder_moves_once(tmp_path, remote):
    parent = f"ram://{tmp_path.name}" if remote else str(tmp_path / "new")
    with staging_folder(parent) as staging:
        write_checkpoint(f"{staging}/model/variables/variables", TENSORS)
        move_into_place(f"{staging}/model", f"{parent}/1")
        with pytest.raises(FileExistsError):
            move_into_place(staging, f"{parent}/1")
    with local_copy(f"{parent}/1") as local:
        assert CheckpointReader(f"{local}/variables/variables").read("text").item() == b"a\0"


def test_an_abandoned_staging_folder_leaves_nothing(tmp_path):
    with staging_folder(str(tmp_path / "a" / "b")) as staging:
        write_checkpoint(f"{staging}/ckpt", TENSORS)
    assert list(tmp_path.iterdir()) == []


def test_a_path_that_tensorflow_takes_for_a_pattern_is_named(tmp_path):
    write_checkpoint(prefix := str(tmp_path / "run [1]" / "ckpt"), TENSORS)
    with pytest.raises(InputError, match="as a glob pattern"):
        CheckpointReader(prefix)


@pytest.mark.parametrize("folder", ["run*", "run [1]"])
def test_a_missing_checkpoint_is_not_blamed_on_its_path(folder, tmp_path):
    with pytest.raises(InputError, match="missing"):
        CheckpointReader(str(tmp_path / folder / "ckpt"))


@pytest.mark.parametrize("spelling", ["{}", "{}/", "file://{}"])
def test_removing_a_link_leaves_its_target(spelling, tmp_path):
    write_checkpoint(str(tmp_path / "weights" / "ckpt"), TENSORS)
    (tmp_path / "link").symlink_to("weights")
    remove_tree(spelling.format(tmp_path / "link"))
    assert len(list_files(str(tmp_path))) == len(list_files(str(tmp_path / "weights"))) == 2


def test_retention_stays_in_its_folder_and_leaves_no_link_dangling(tmp_path):
    folder = tmp_path / "run*"
    for prefix in (folder / "ckpt-1", folder / "ckpt-2", tmp_path / "run2" / "ckpt-1"):
        write_checkpoint(str(prefix), TENSORS)
    for file in folder.glob("ckpt-2.*"):
        (folder / file.name.replace("ckpt-2", "best")).symlink_to(file.name)
    make_latest(folder, str(folder / "best"))
    for name in ("ckpt-1", "ckpt-2"):
        remove_expired(str(folder / name))
    assert sorted(each.stem for each in folder.glob("*.index")) == ["best", "ckpt-2"]
    assert len(list_files(str(tmp_path / "run2"))) == 2
