"""An exporter keeps the plain export of each version, for as long as a version needs it."""

import os
import shutil
import uuid

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer.storage.files import list_folder
from finalizer.storage.versioning.versions import plain_export_of
from tests.small_models import FACTORS, ROWS
from tests.training import low_rank


def export(base, factor=1, **options):
    module = tf.Module()
    module.a, module.b = (tf.Variable(FACTORS[name] * factor, name=name) for name in "ab")
    module.serve = tf.function(
        lambda x: {"y": x @ (module.a @ module.b)},
        input_signature=[tf.TensorSpec([None, 4], name="x")],
        autograph=False,
    )
    return finalizer.export_model(module, base, verify=False, save_checkpoint=False, **options)


def test_the_plain_export_takes_new_weights(tmp_path):
    plain = plain_export_of(export(tmp_path / "base"))
    finalizer.finalize(plain, tmp_path / "new", values={"a": FACTORS["a"] * 2}, verify=False)
    expected = 2 * ROWS["x"] @ FACTORS["a"] @ FACTORS["b"]
    low_rank.assert_close(low_rank.answer(tmp_path / "new", ROWS["x"]), expected)
    assert [each.number for each in finalizer.versions(tmp_path / "base").versions] == [1]


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "object store"])
def test_it_goes_with_the_last_version_that_needs_it(tmp_path, is_local):
    base = str(tmp_path) if is_local else f"ram://{uuid.uuid4().hex}/ranker"
    first, _ = (plain_export_of(export(base, factor)) for factor in (1, 2))
    restored = finalizer.rollback(base).version
    fourth = plain_export_of(export(base, 4, exports_to_keep=2))
    assert plain_export_of(restored) == first
    assert list_folder(f"{base}/.plain-exports") == list(map(os.path.basename, (first, fourth)))
    finalizer.publish(fourth, base, verify=False, keep=1)  # What is being published stays.
    assert list_folder(f"{base}/.plain-exports") == [os.path.basename(fourth)]


def test_no_other_model_is_given_a_versions_plain_export(exported, tmp_path):
    base = tmp_path / "base"
    version, other = export(base), export(tmp_path / "other", 2)
    (base / "current").symlink_to("1")
    assert plain_export_of(base / "current") == plain_export_of(version) is not None
    assert plain_export_of(finalizer.publish(exported("product"), base, verify=False)) is None
    assert plain_export_of(shutil.copytree(version, base / "7")) is None
    shutil.rmtree(version)
    assert plain_export_of(shutil.copytree(other, version)) is None
    assert plain_export_of(exported("product")) is None


@pytest.mark.estimator
@pytest.mark.parametrize("matrix", [lambda _: low_rank.precomputed(), low_rank.assigned])
def test_an_estimators_plain_export_holds_no_declared_tensor_to_go_stale(tmp_path, matrix):
    estimator = low_rank.estimator_of(tmp_path / "run", low_rank.model_fn_of(matrix))
    estimator.train(low_rank.batches(2))
    base = tmp_path / "base"
    version = finalizer.export_estimator(estimator, base, low_rank.receiver, verify=False)
    a = np.ones((4, 3), np.float32)
    finalizer.finalize(plain_export_of(version), tmp_path / "new", values={"A": a}, verify=False)
    expected = low_rank.X @ a @ low_rank.stored(tmp_path / "run")["B"]
    low_rank.assert_close(low_rank.answer(tmp_path / "new"), expected)
