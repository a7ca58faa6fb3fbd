"""Click models on 26 string features and 13 numbers, as in the Criteo data.

`python -m benchmarks.workloads.wide_and_deep INPUTS FOLDER` trains and exports the Estimator.
"""

import contextlib
import functools
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from .workload import Workload

_SCRIPTS = Path(__file__).resolve().parents[2]
_STRINGS = [f"C{number}" for number in range(1, 27)]
_NUMBERS = [f"I{number}" for number in range(1, 14)]
_BUCKETS = dict(zip(_STRINGS, [1000, 10_000, 500, 20_000, 100] * 6, strict=False))
_BOUNDARIES = {
    name: [(1 + index / 8) * each for each in (0.25, 0.5, 1, 2, 4, 8)]
    for index, name in enumerate(_NUMBERS)
}
_WIDTH, _HIDDEN, _ROWS, _MISSING_SHARE = 16, [256, 128, 64], 100, 0.05


def _features(rows: int) -> dict[str, np.ndarray]:
    """One value a row and feature. An empty string is a missing one."""
    random, features = np.random.default_rng(0), {}
    for name in _STRINGS:
        ids, is_missing = random.zipf(1.2, rows) % 50_000, random.random(rows) < _MISSING_SHARE
        texts = np.array([b"%08x" % each for each in ids], object)
        features[name] = np.where(is_missing, b"", texts)[:, None]
    return features | {name: random.lognormal(size=(rows, 1)).astype("f") for name in _NUMBERS}


def _examples(rows: int) -> dict[str, np.ndarray]:
    features, examples = _features(rows), [tf.train.Example() for _ in range(rows)]
    for name, column in features.items():
        for example, (value,) in zip(examples, column, strict=True):
            if name in _NUMBERS:
                example.features.feature[name].float_list.value.append(value)
            elif value:
                example.features.feature[name].bytes_list.value.append(value)
    return {"examples": np.array([each.SerializeToString() for each in examples], object)}


def _training_data() -> tuple[dict[str, np.ndarray], np.ndarray]:
    features = _features(2048)
    return features, (features["I1"] > features["I2"]) ^ (features["C1"] == b"00000001")


def _export_estimator(inputs: str, folder: Path) -> None:
    """A classifier's default signature is Classify. Here its Predict signature takes the name."""
    columns, export = tf.feature_column, tf.estimator.export
    hashed = [columns.categorical_column_with_hash_bucket(*each) for each in _BUCKETS.items()]
    numbers = [columns.numeric_column(name) for name in _NUMBERS]
    wide = hashed + [columns.bucketized_column(each, _BOUNDARIES[each.key]) for each in numbers]
    deep = numbers + [columns.embedding_column(each, _WIDTH) for each in hashed]

    def receiver():
        placeholder = tf.compat.v1.placeholder
        if inputs == "examples":
            examples = placeholder(tf.string, [None], "examples")
            parsed = tf.io.parse_example(examples, columns.make_parse_example_spec(wide + deep))
            return export.ServingInputReceiver(parsed, {"examples": examples})
        fed = {name: placeholder(tf.string, [None, 1], name) for name in _STRINGS}
        fed |= {name: placeholder(tf.float32, [None, 1], name) for name in _NUMBERS}
        return export.ServingInputReceiver(fed, fed)

    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        config = tf.estimator.RunConfig(scratch, tf_random_seed=0)
        classifier = tf.estimator.DNNLinearCombinedClassifier(
            None, wide, "Ftrl", deep, "Adagrad", _HIDDEN, config=config
        )

        def model_fn(features, labels, mode, config):
            spec = classifier.model_fn(features, labels, mode, config)
            outputs = spec.export_outputs and {"serving_default": spec.export_outputs["predict"]}
            return spec._replace(export_outputs=outputs)

        estimator = tf.estimator.Estimator(model_fn, config=config)
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(_training_data()).batch(64))
        os.rename(estimator.export_saved_model(f"{scratch}/exports", receiver), folder)


def _estimator(inputs: str, folder: Path) -> Workload:
    plain = folder / "plain"
    if hasattr(tf, "estimator"):
        _export_estimator(inputs, plain)
    else:
        script = """set -e; source "$1/environment.sh"; prepare estimator
            PYTHONPATH="$1" "$root/.venvs/estimator/bin/python" -m "${@:2}"
        """
        arguments = [_SCRIPTS, __name__, inputs, plain]
        subprocess.run(["bash", "-c", script, "bash", *arguments], check=True)
    return Workload(plain, None, _examples if inputs == "examples" else _features, _ROWS)


def _keras(folder: Path) -> Workload:
    """Half of the strings are hashed, and half are looked up in a vocabulary."""
    keras.utils.set_random_seed(0)
    layers, (features, labels) = keras.layers, _training_data()
    fed = {name: keras.Input([1], dtype="string", name=name) for name in _STRINGS}
    fed |= {name: keras.Input([1], name=name) for name in _NUMBERS}
    encoded, deep, wide = {}, [], []
    for index, name in enumerate(_STRINGS):
        if index % 2:
            known = sorted({each.decode() for each in features[name].flat} - {""})
            encoded[name] = layers.StringLookup(vocabulary=known)(fed[name]), len(known) + 1
        else:
            encoded[name] = layers.Hashing(_BUCKETS[name])(fed[name]), _BUCKETS[name]
        deep.append(layers.Flatten()(layers.Embedding(encoded[name][1], _WIDTH)(encoded[name][0])))
    for name, boundaries in _BOUNDARIES.items():
        encoded[name] = layers.Discretization(boundaries)(fed[name]), len(boundaries) + 1
        moments = {"mean": features[name].mean(), "variance": features[name].var()}
        deep.append(layers.Normalization(**moments)(fed[name]))
    for ids, count in encoded.values():
        wide.append(layers.Flatten()(layers.Embedding(count, 1)(ids)))
    x = layers.Concatenate()(deep)
    for units in _HIDDEN:
        x = layers.Dense(units, "relu")(x)
    click = layers.Activation("sigmoid")(layers.Add()([layers.Dense(1)(x), *wide]))
    model = keras.Model(fed, {"click": click})
    model.compile("adam", "binary_crossentropy")
    batches = tf.data.Dataset.from_tensor_slices((features, {"click": labels})).batch(256)
    model.fit(batches, verbose=0)
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(str(folder / "plain"))
    return Workload(folder / "plain", None, _features, _ROWS)


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "wide-and-deep": functools.partial(_estimator, "raw"),
    "wide-and-deep-examples": functools.partial(_estimator, "examples"),
    "wide-and-deep-keras": _keras,
}

if __name__ == "__main__":
    _export_estimator(sys.argv[1], Path(sys.argv[2]))
