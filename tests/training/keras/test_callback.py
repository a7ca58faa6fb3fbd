import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import finalizer
from finalizer import FinalizeCallback
from finalizer.serving.launch.process import free_port
from finalizer.training.keras.internals import IS_KERAS_3
from tests.small_models import spec
from tests.training.keras_models import (
    FEATURES,
    UNCHECKED,
    Towers,
    X,
    Y,
    answers,
    assert_close,
    assert_serves,
    keras,
    layers,
    ports,
    regressor,
)

ROOT = Path(__file__).parents[3]
Lambda = keras.callbacks.LambdaCallback


def fit(model, callbacks, x=X, **arguments):
    model.fit(x, Y, batch_size=8, verbose=0, callbacks=callbacks, **arguments)
    return model


class Halve(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.set_weights([each / 2 for each in self.model.get_weights()])


class LastStep(keras.callbacks.Callback):
    """Keeps the answers after the last step of training."""

    def on_train_batch_end(self, batch, logs=None):
        self.answers = self.model(X).numpy()


def stop_and_restore_the_first_epoch():
    # The loss falls, so with mode="max" the first epoch is the best.
    return keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)


def test_each_fit_saves_a_checkpoint_and_publishes_a_checked_version(tmp_path):
    model = regressor()
    callback = FinalizeCallback(
        tmp_path / "base", checkpoint_dir=tmp_path / "ck", server="embedded"
    )
    checkpoints = []
    for number in (1, 2):
        fit(model, [callback])
        assert callback.export_path == str(tmp_path / "base" / str(number))
        assert_serves(callback.export_path, model)
        checkpoints.append((callback.checkpoint_path, model.get_weights()))

    assert sorted(os.listdir(tmp_path / "base")) == [".plain-exports", "1", "2"]
    first, second = finalizer.versions(tmp_path / "base").versions
    assert [first.source, second.source] == [os.path.basename(path) for path, _ in checkpoints]
    assert 0 < 2 * first.step == second.step == int(model.optimizer.iterations.numpy())
    for path, expected in checkpoints:
        model.load_weights(path)
        np.testing.assert_equal(model.get_weights(), expected)


@pytest.mark.parametrize("position", [0, 9], ids=["first", "last"])
@pytest.mark.parametrize(
    ("use_ema", "others"),
    [
        pytest.param(False, lambda: [stop_and_restore_the_first_epoch()], id="early stopping"),
        pytest.param(True, list, id="moving averages"),
        pytest.param(True, lambda: [stop_and_restore_the_first_epoch()], id="both"),
        pytest.param(False, lambda: [Halve()], id="an unknown callback"),
        pytest.param(
            True,
            lambda: [keras.callbacks.SwapEMAWeights(True), stop_and_restore_the_first_epoch()],
            id="swapped averages",
            marks=pytest.mark.keras3,
        ),
    ],
)
def test_it_exports_what_fit_leaves_in_any_order(tmp_path, use_ema, others, position):
    model = regressor(keras.optimizers.SGD(0.05, use_ema=use_ema, ema_momentum=0.8))
    callback, last_step = FinalizeCallback(tmp_path, verify=False), LastStep()
    callbacks = [*others(), last_step]
    callbacks.insert(position, callback)
    given = list(callbacks)
    fit(model, callbacks, epochs=5)

    assert np.abs(model(X) - last_step.answers).max() > 1e-3
    assert_serves(callback.export_path, model)
    assert callbacks == given
    left = model.get_weights()
    model.load_weights(callback.checkpoint_path)
    np.testing.assert_equal(model.get_weights(), left)


def test_two_of_them_in_a_list_that_is_used_twice(tmp_path):
    model, ends = regressor(), [FinalizeCallback(tmp_path / name, **UNCHECKED) for name in "ab"]
    callbacks = keras.callbacks.CallbackList([*ends, Halve()], add_history=True, model=model)
    for number in "12":
        fit(model, callbacks)
        for name in "ab":
            assert_serves(tmp_path / name / number, model)
    assert sorted(os.listdir(tmp_path / "a")) == [".plain-exports", "1", "2"]


@pytest.mark.keras3
def test_inside_a_nested_list(tmp_path):
    model, callback = regressor(), FinalizeCallback(tmp_path, **UNCHECKED)
    fit(model, [keras.callbacks.CallbackList([callback, Halve()]), Halve()])
    assert_serves(callback.export_path, model)


def assert_refused_untrained(model, callbacks, message):
    before = model.get_weights()
    with pytest.raises(finalizer.InputError, match=message):
        fit(model, callbacks)
    np.testing.assert_equal(model.get_weights(), before)


def test_it_refuses_to_be_called_through_another_callback(tmp_path):
    model, inner = regressor(), FinalizeCallback(tmp_path)
    inner.set_model(model)

    class Wrapper(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            inner.on_train_begin(logs)

    assert_refused_untrained(model, [Wrapper()], "through Wrapper.*fit's own list")
    forwarded = Lambda(on_train_begin=inner.on_train_begin, on_train_end=inner.on_train_end)
    assert_refused_untrained(model, [forwarded, Halve()], "fit's own list")


def test_it_refuses_a_fit_that_goes_on_after_the_callbacks(tmp_path):
    class Calibrated(keras.Sequential):
        def fit(self, *arguments, **options):
            super().fit(*arguments, **options)
            self.set_weights([each / 2 for each in self.get_weights()])

    model = Calibrated([keras.Input((4,)), layers.Dense(2)])
    model.compile("sgd", "mse")
    assert_refused_untrained(model, [FinalizeCallback(tmp_path)], "export_model after fit")


def test_a_callback_that_is_added_behind_it_stops_the_export(tmp_path):
    model, callback = regressor(), FinalizeCallback(tmp_path)
    sneak = Lambda(on_epoch_end=lambda *_: callbacks.callbacks.append(Halve()))
    callbacks = keras.callbacks.CallbackList([callback, sneak], add_history=True, model=model)
    with pytest.raises(finalizer.InputError, match="Halve was put after"):
        fit(model, callbacks)
    assert os.listdir(tmp_path) == ["checkpoints"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_signature": [spec(None, 5)]}, "fails on the inputs"),
        ({"inputs": {"x": X, "typo": X}}, "typo"),
        ({"inputs": "missing.npz"}, "missing.npz"),
        ({"tolerances": {"typo": 1.0}}, "typo"),
        ({"forbid": "typo"}, "typo"),
        ({"checkpoint_dir": __file__}, "Cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_training(tmp_path, arguments, message):
    assert_refused_untrained(regressor(), [FinalizeCallback(tmp_path, **arguments)], message)
    assert not os.listdir(tmp_path)


def test_a_mistyped_or_absent_server_is_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(finalizer.InputError, match="embeded"):
        FinalizeCallback(tmp_path, server="embeded")
    monkeypatch.setenv("PATH", str(tmp_path))
    model = regressor()
    with pytest.raises(finalizer.CheckError, match="on PATH"):
        fit(model, [FinalizeCallback(tmp_path, server="binary")])
    assert model.optimizer.iterations.numpy() == 0


def test_weights_that_cannot_be_saved_are_refused_before_training(tmp_path):
    class Unsavable(layers.Dense):
        def save_own_variables(self, store):  # What Keras 3 calls.
            raise ValueError("no storage")

        def _serialize_to_tensors(self):  # What a TensorFlow checkpoint calls.
            raise ValueError("no storage")

    model = keras.Sequential([keras.Input((4,), name="x"), Unsavable(2)])
    model.compile("sgd", "mse")
    assert_refused_untrained(model, [FinalizeCallback(tmp_path)], "save_checkpoint=False")
    fit(model, [callback := FinalizeCallback(tmp_path, **UNCHECKED)])
    assert_serves(callback.export_path, model)


def test_an_unbuilt_model_is_tried_after_its_first_batch(tmp_path):
    model = Towers()
    model.compile("sgd", "mse")
    with pytest.raises(finalizer.InputError, match="fails on the inputs"):
        fit(model, [FinalizeCallback(tmp_path, input_signature=[spec(None)])], FEATURES, epochs=9)
    assert model.optimizer.iterations.numpy() == 1


def test_a_subclassed_model_takes_the_inputs_that_it_was_trained_on(tmp_path):
    class Words(keras.Model):
        def __init__(self):
            super().__init__()
            self.lookup, self.rows = layers.StringLookup(vocabulary=["a"]), layers.Embedding(2, 2)

        def call(self, words):
            return tf.reduce_mean(self.rows(self.lookup(words)), axis=1)

    model, callback = Words(), FinalizeCallback(tmp_path, server="embedded")
    model.compile("sgd", "mse")
    batches = tf.data.Dataset.from_tensor_slices((["a b", "a", "b a a", "b"], Y[:4]))
    batches = batches.map(lambda text, y: (tf.strings.split(text), y)).padded_batch(2)
    model.fit(batches, verbose=0, callbacks=[callback])

    assert ports(callback.export_path) == {"words": ("string", (None, None))}
    assert_serves(callback.export_path, model, np.array([[b"a"] * 5], object), "words")


def test_a_diverged_model_is_not_published(tmp_path):
    callbacks = [FinalizeCallback(tmp_path, verify=False), keras.callbacks.TerminateOnNaN()]
    with pytest.raises(finalizer.CheckError, match=r"(?s)diverged.*kept apart"):
        fit(regressor(), callbacks, X * np.nan)
    assert os.listdir(tmp_path) == ["checkpoints"]
    assert os.listdir(tmp_path / "checkpoints") == ["failed"]


def test_it_does_not_change_what_is_learnt(tmp_path):
    def trained(callbacks):
        keras.utils.set_random_seed(3)
        model = Towers()
        model.compile("adam", "mse")
        return fit(model, callbacks, FEATURES, epochs=2, shuffle=False).get_weights()

    np.testing.assert_equal(trained([FinalizeCallback(tmp_path, **UNCHECKED)]), trained([]))


def test_mirrored_batch_statistics(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        norm = layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((4,), name="x"), layers.Dense(2), norm])
        model.compile("sgd", "mse")
    callback = FinalizeCallback(tmp_path, server="embedded")
    fit(model, [callback], epochs=2)

    kernel, bias, gamma, beta, mean, variance = model.get_weights()
    expected = (X @ kernel + bias - mean) / np.sqrt(variance + norm.epsilon) * gamma + beta
    assert_close(answers(callback.export_path, {"x": X})["output_0"], expected)


WORKER = """
import sys, numpy as np, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
import finalizer
from tests.training.keras_models import X, Y, keras, layers
with strategy.scope():
    inputs = keras.Input((4,), name="x")
    model = keras.Sequential([inputs, layers.Dense(2), layers.BatchNormalization(momentum=0.5)])
    model.compile("sgd", "mse")
callback = finalizer.FinalizeCallback(sys.argv[1], verify=False)
model.fit(X, Y, batch_size=8, verbose=0, callbacks=[callback])
np.savez(sys.argv[2], *model.get_weights())
print(callback.export_path)
"""


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 cannot fit with MultiWorkerMirroredStrategy")
def test_of_two_workers_only_the_chief_exports(tmp_path):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    workers = []
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, "-c", WORKER, tmp_path / "base", tmp_path / f"{index}.npz"]
            environment = {**os.environ, "TF_CONFIG": config}
            workers.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE)
            )
        printed = [each.communicate(timeout=120)[0].decode().strip() for each in workers]
    finally:
        for each in workers:
            each.kill()
            each.wait()

    assert printed == [str(tmp_path / "base" / "1"), "None"]
    assert sorted(os.listdir(tmp_path / "base")) == [".plain-exports", "1", "checkpoints"]
    kernel, bias, gamma, beta, mean, variance = np.load(tmp_path / "0.npz").values()
    expected = (X @ kernel + bias - mean) / np.sqrt(variance + 1e-3) * gamma + beta
    assert_close(answers(printed[0], {"x": X})["output_0"], expected)


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path), "--server", "embedded"])
    runpy.run_path(str(ROOT / "scripts" / "example_keras.py"), run_name="__main__")
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert printed["Published"] == str(tmp_path / "1")
    assert float(printed["Loss of the export"]) < 0.05
    assert float(printed["Loss of the export"]) == pytest.approx(
        float(printed["Best validation loss"]), rel=1e-2
    )
