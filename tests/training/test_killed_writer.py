import signal

import pytest
import tensorflow as tf

import finalizer
from tests.training import jobs
from tests.training.low_rank import (
    assert_fresh,
    assert_serves,
    batches,
    estimator_of,
    receiver,
    stored,
    train_in_session,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def killed_saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    return folder, jobs.run("killed_saves", folder)


@pytest.fixture(scope="module")
def killed_exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    estimator_of(folder / "model").train(batches(3))
    return folder, jobs.run("killed_exports", folder)


@pytest.mark.parametrize("stage", jobs.SAVE_STAGES)
def test_the_latest_checkpoint_restores_wherever_the_save_is_killed(killed_saves, stage):
    root, exit_codes = killed_saves
    assert exit_codes[stage] == -signal.SIGKILL
    folder = root / stage
    is_final = stage in ("state file renamed", "retention applied")
    assert ("final-" in tf.train.latest_checkpoint(folder)) == is_final
    assert stored(folder)["global_step"] == 7
    if is_final:
        assert_fresh(folder)

    train_in_session(folder, steps=1)
    assert_fresh(folder, 8)
    assert not list(folder.glob(".finalizer-*"))


@pytest.mark.estimator
@pytest.mark.parametrize("stage", jobs.EXPORT_STAGES)
def test_no_partial_version_is_visible_wherever_the_export_is_killed(killed_exports, stage):
    root, exit_codes = killed_exports
    assert exit_codes[stage] == -signal.SIGKILL
    visible = list((root / stage).glob("[!.]*"))
    assert len(visible) == (stage == "renamed")
    retried = finalizer.export_estimator(
        estimator_of(root / "model"), root / stage, receiver, server="embedded"
    )
    assert not list((root / stage).glob(".finalizer-*"))
    for version in [*visible, retried]:
        assert_serves(version, root / "model")
