import shutil
import uuid
import weakref

import numpy as np
import pytest
import tensorflow as tf

from finalizer import InputError, graft
from finalizer.storage import checkpoint_state, checkpoints
from tests.small_models import weights
from tests.training.hook_runs import (
    KINDS,
    Run,
    descend,
    partitioned,
    save_tensors,
    stored,
)

v1 = tf.compat.v1
same = np.testing.assert_array_equal

MODEL = {
    "enc/w": weights(2),
    "enc/mean": weights(3),
    "enc/w/Adam": weights(2, seed=1),
    "enc/w/ExponentialMovingAverage": weights(2, seed=2),
    "enc2/w": weights(2, seed=3),
    "words": [b"a\0", b""],
    "global_step": np.int64(7),
}
SOURCE = {
    "net/w": weights(2, seed=4),
    "net/mean": weights(3, seed=4),
    "net/w/Adam": weights(2, seed=5),
    "net/head": weights(4),
    "global_step": np.int64(99),
}


def model_folder(folder, tensors=MODEL):
    checkpoint_state.make_latest(folder, save_tensors(folder / "model.ckpt-7", tensors))
    return folder


def changed(checkpoint):
    after = stored(checkpoint)
    assert after.keys() == MODEL.keys()
    return {key for key in MODEL if not np.array_equal(after[key], tf.constant(MODEL[key]))}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def model(tmp_path):
    return model_folder(tmp_path / "model")


@pytest.fixture
def source(tmp_path):
    return save_tensors(tmp_path / "source" / "ckpt", SOURCE)


def test_only_the_mapped_weights_and_their_averages_change(model, source):
    new = graft(model, {source: {"net": "enc"}})
    assert new == tf.train.latest_checkpoint(model) and new.endswith("-7")
    assert changed(new) == {"enc/w", "enc/mean", "enc/w/ExponentialMovingAverage"}
    same(stored(new, "enc/mean"), SOURCE["net/mean"])
    same(stored(new, "enc/w/ExponentialMovingAverage"), SOURCE["net/w"])
    assert new.report.left_alone == {"enc/w/Adam": "optimizer state"}
    assert not changed(new.report.backup) and not changed(model / "model.ckpt-7")


def test_an_average_comes_from_the_source_if_it_has_one(model, tmp_path):
    source = save_tensors(
        tmp_path / "ckpt", {"w": [1.0, 2], "w/ExponentialMovingAverage": [3.0, 4]}
    )
    same(stored(graft(model, {source: {"w": "enc/w"}}), "enc/w/ExponentialMovingAverage"), [3, 4])


def test_slots_and_the_step_come_when_named(model, source):
    new = graft(model, {source: {"net/w/Adam": "enc/w/Adam", "global_step": "global_step"}})
    assert changed(new) == {"enc/w/Adam", "global_step"} and new.endswith("-99")


@pytest.mark.parametrize("kind", KINDS)
def test_training_resumes_from_the_graft_and_never_prunes_the_old_weights(kind, tmp_path):
    def model(x):
        spec = descend(tf.reduce_sum(partitioned("table", (5, 2))) * x)
        return spec | {"scaffold": v1.train.Scaffold(saver=v1.train.Saver(max_to_keep=1))}

    run = Run(kind, tmp_path / "model", model, save_steps=1).train(steps=2)
    source = save_tensors(tmp_path / "ckpt", {"rows": weights(5, 2)})
    new = graft(run.folder, {source: {"rows": "table"}})
    same(run.train(steps=3)["table"], weights(5, 2) - 1 - 1 - 1)
    same(stored(new.report.backup, "table"), np.full((5, 2), -1))


def test_a_variable_can_be_set_to_values(model):
    new = graft(model, values={"enc/w:0": [1, 2], "words": ["b", "c"]})
    assert changed(new) == {"enc/w", "enc/w/ExponentialMovingAverage", "words"}
    same(stored(new, "enc/w"), np.float32([1, 2]))


def test_a_dry_run_prints_the_mapping_and_writes_nothing(model, source, capsys):
    before = files(model)
    assert graft(model, {source: {"net": "enc"}}, dry_run=True) == str(model / "model.ckpt-7")
    assert f"enc/w  <-  net/w in {source}" in capsys.readouterr().out
    assert files(model) == before


def test_every_problem_is_listed_and_nothing_is_written(model, source):
    before = files(model)
    values = {"enc2/w": [1.0, np.nan], "enc/w": [1, 2], "wrods": 1}
    with pytest.raises(InputError) as caught:
        graft(model, {source: {"net/w": "enc/w", "net/head": "enc/mean"}}, values=values)
    for expected in ("4 problems", "shape (3,)", "not finite", "overlap", "Closest names: words"):
        assert expected in str(caught.value)
    assert files(model) == before


def test_a_target_without_a_source_is_an_error_unless_allowed(model, tmp_path):
    source = save_tensors(tmp_path / "ckpt", {"net/w": [1.0, 2], "net/means": weights(3, seed=9)})
    with pytest.raises(InputError, match=r"enc/mean has no match.*Closest names: net/means"):
        graft(model, {source: {"net": "enc"}})
    with pytest.raises(InputError, match="no match"):
        graft(model, {source: {"": "enc"}}, allow_missing=True)
    new = graft(model, {source: {"net": "enc"}}, allow_missing=True)
    assert "enc/mean" in new.report.left_alone.keys() - changed(new)


def test_a_damaged_source_leaves_the_folder_as_it_was(model, source):
    before = files(model)
    with open(f"{source}.data-00000-of-00001", "r+b") as file:
        file.write(bytes(100))
    with pytest.raises(InputError, match="damaged"):
        graft(model, {source: {"net": "enc"}})
    assert files(model) == before


def test_a_checkpoint_saved_meanwhile_stays_the_latest(model):
    class SavesWhenRead:
        def __array__(self, *_, **__):
            checkpoint_state.make_latest(model, save_tensors(model / "model.ckpt-8", MODEL))
            return np.zeros(2)

    with pytest.raises(InputError, match="Stop the training"):
        graft(model, values={"enc/w": SavesWhenRead()})
    assert tf.train.latest_checkpoint(model).endswith("model.ckpt-8")
    assert not list(model.glob("*graft*"))


def test_it_holds_one_shard_of_tensors_at_a_time(tmp_path, monkeypatch):
    folder = model_folder(tmp_path, {f"t{index}": weights(256, seed=index) for index in range(12)})
    arrays, alive, read = [], [], checkpoints.CheckpointReader.read

    def counting(reader, key):
        arrays.append(weakref.ref(value := read(reader, key)))
        alive.append(sum(array() is not None for array in arrays))
        return value

    monkeypatch.setattr(checkpoints, "_SHARD_BYTES", 1024)
    monkeypatch.setattr(checkpoints.CheckpointReader, "read", counting)
    graft(folder, {folder: {"t0": "t1"}})
    assert alive == [1] * 13  # The loaded one is read once more, to see that it is finite.


def test_the_folder_can_be_moved_or_in_a_store(model, source):
    remote = f"ram://{uuid.uuid4().hex}/model"
    tf.io.gfile.makedirs(remote)
    for path in model.iterdir():
        tf.io.gfile.copy(path, f"{remote}/{path.name}")
    new = graft(remote, {f"{remote}/model.ckpt-7": {"enc/w": "enc2/w"}})
    assert new == checkpoint_state.latest_checkpoint(remote)
    same(checkpoints.CheckpointReader(new).read("enc2/w"), MODEL["enc/w"])
    graft(model, {source: {"net/w": "enc2/w"}})
    assert changed(shutil.move(model, model.parent / "moved")) == {"enc2/w"}


def test_an_object_based_model_keeps_its_structure_and_its_input_position(tmp_path, source):
    def objects():
        batches = iter(tf.data.Dataset.range(5))
        return tf.train.Checkpoint(kernel=tf.Variable([0.0, 0.0], name="enc/w"), batches=batches)

    trained = objects()
    next(trained.batches)
    tf.train.CheckpointManager(trained, tmp_path / "model", 1).save()
    for target, value in (("enc", {"net": "enc"}), ("kernel", {"net/w": "kernel"})):
        new = graft(tmp_path / "model", {source: value})
        restored = objects()
        restored.restore(new).assert_consumed()
        same(restored.kernel, SOURCE["net/w"], target)
        assert next(restored.batches) == 1
    assert not list((tmp_path / "model").glob("*_*"))


def test_keras_weights_load_without_their_optimizers_state(tmp_path):
    def trained(name):
        model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(3, name="top")])
        optimizer = tf.keras.optimizers.Adam()
        gradients = [tf.random.normal(weight.shape) for weight in model.trainable_variables]
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        checkpoint.save(tmp_path / name / "ckpt")
        return checkpoint

    source, target = trained("source"), trained("model")
    slots = [slot.numpy() for slot in target.optimizer.variables]
    new = graft(tmp_path / "model", {tmp_path / "source": {"": ""}})
    target.restore(new)
    assert len(new.report.loaded) == 2
    np.testing.assert_equal(target.model.get_weights(), source.model.get_weights())
    np.testing.assert_equal([slot.numpy() for slot in target.optimizer.variables], slots)


def test_an_ambiguous_name_is_refused(model, tmp_path):
    def saved(name, a, b):
        pair = {"w": tf.Variable([1.0, 2], name=a), "v": tf.Variable([3.0, 4], name=b)}
        return tf.train.Checkpoint(**pair).write(tmp_path / name)

    with pytest.raises(InputError, match=r"ambiguous.*Use their paths: v, w"):
        graft(model, {saved("twins", "x", "x"): {"x": "enc2/w"}})
    swapped = saved("swapped", "v", "w")
    with pytest.raises(InputError, match="ambiguous"):
        graft(model, {swapped: {"w": "enc2/w"}})
    new = graft(model, {swapped: {"w/.ATTRIBUTES/VARIABLE_VALUE": "enc2/w"}})
    same(stored(new, "enc2/w"), [1, 2])


def test_the_wrong_kind_of_path_is_explained(model, source, tmp_path, exported):
    shutil.copytree(exported("product"), tmp_path / "versions" / "3")
    with pytest.raises(InputError, match=r"folder of versions.*versions/3"):
        graft(model, {tmp_path / "versions": {"": ""}})
    with pytest.raises(InputError, match="use RestoreHook"):
        graft(tmp_path / "versions", {source: {"": ""}})
    with pytest.raises(InputError, match="nothing to graft"):
        graft(model, {})
