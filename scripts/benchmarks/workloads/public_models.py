"""Plain SavedModels of well-known networks, built on first use and then kept.

`python -m benchmarks.workloads.public_models NAME...` builds some and prints their folders.
They are kept in .models/, or in the folder that $FINALIZER_MODELS names.
"""

import contextlib
import functools
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

_SCRIPTS = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("FINALIZER_MODELS") or _SCRIPTS.parent / ".models").resolve()
_IMAGE_SIDE = 224


def _token_spec(name: str) -> tf.TensorSpec:
    return tf.TensorSpec([None, None], tf.int32, name)


def _from_hub(loader: str, name: str) -> keras.Model:
    import transformers

    model = getattr(transformers, loader).from_pretrained(name)
    # Transformers sets this, and Estimator would then look for a package that 2.15 does not need.
    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    return model


def _minilm(folder: Path) -> None:
    model = _from_hub("TFAutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    names = ("input_ids", "attention_mask", "token_type_ids")

    @tf.function(input_signature=[_token_spec(name) for name in names])
    def serve(input_ids, attention_mask, token_type_ids):
        tokens = model(input_ids, attention_mask, token_type_ids).last_hidden_state
        mask = tf.cast(attention_mask, tf.float32)[..., None]
        mean = tf.reduce_sum(tokens * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1e-9)
        return {"embedding": tf.math.l2_normalize(mean, axis=1)}

    _save(model, serve, folder)


def _distilgpt2(folder: Path) -> None:
    model = _from_hub("TFAutoModelForCausalLM", "distilbert/distilgpt2")

    @tf.function(input_signature=[_token_spec("input_ids"), _token_spec("attention_mask")])
    def serve(input_ids, attention_mask):
        return {"logits": model(input_ids, attention_mask=attention_mask).logits}

    _save(model, serve, folder)


def _sentiment(folder: Path) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = _from_hub("TFAutoModelForSequenceClassification", name)

    @tf.function(input_signature=[_token_spec("input_ids"), _token_spec("attention_mask")])
    def serve(input_ids, attention_mask):
        return {"logits": model(input_ids, attention_mask=attention_mask).logits}

    _save(model, serve, folder)


def _cross_encoder(folder: Path) -> None:
    model = _from_hub("TFAutoModelForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2")
    names = ("input_ids", "attention_mask", "token_type_ids")

    @tf.function(input_signature=[tf.TensorSpec([None, 256], tf.int32, name) for name in names])
    def serve(input_ids, attention_mask, token_type_ids):
        return {"logits": model(input_ids, attention_mask, token_type_ids).logits}

    _save(model, serve, folder)


def _save(model: keras.Model, serve: object, folder: Path) -> None:
    holder = tf.Module()
    holder.weights = list(model.weights)
    tf.saved_model.save(holder, str(folder), serve)


def _text_estimator(folder: Path) -> None:
    """Tells which of three topics a sentence is about, from its words in a vocabulary file."""
    random, words, topics = np.random.default_rng(0), 3000, ["news", "sport", "travel"]
    labels = random.integers(len(topics), size=4096)
    ids = random.integers(words // len(topics), size=(len(labels), 8)) * len(topics)
    ids += np.where(random.random(ids.shape) < 0.7, labels[:, None], 0)
    texts = [" ".join(f"term{each}" for each in row) for row in ids]
    vocabulary = folder.with_name("vocabulary.txt")
    vocabulary.write_text("".join(f"term{each}\n" for each in range(words)))
    columns = tf.feature_column
    known = columns.categorical_column_with_vocabulary_file(
        "words", str(vocabulary), words, num_oov_buckets=20
    )
    hashed = columns.categorical_column_with_hash_bucket("hashed", 500)
    classifier = tf.estimator.DNNClassifier(
        [32, 16],
        [columns.embedding_column(known, 16), columns.embedding_column(hashed, 8)],
        n_classes=len(topics),
        label_vocabulary=topics,
        optimizer="Adam",
        config=tf.estimator.RunConfig(str(folder.with_name("training")), tf_random_seed=0),
    )

    def features(text):
        split = tf.compat.v1.string_split(tf.strings.lower(text))
        return {"words": split, "hashed": split}

    def batches():
        rows = tf.data.Dataset.from_tensor_slices((texts, [topics[each] for each in labels]))
        return rows.repeat().batch(64).map(lambda text, label: (features(text), label))

    def receiver():
        text = tf.compat.v1.placeholder(tf.string, [None], "text")
        return tf.estimator.export.ServingInputReceiver(features(text), {"text": text})

    classifier.train(batches, steps=200)
    os.rename(classifier.export_saved_model(str(folder.with_name("exports")), receiver), folder)


def _keras_application(name: str, folder: Path) -> None:
    """With seeded weights in place of ImageNet's, at which every layer affects the answer."""
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(_IMAGE_SIDE, _IMAGE_SIDE, 3)
    )
    random = np.random.default_rng(0)
    for layer in model.layers:
        for weight in layer.trainable_weights:
            if len(weight.shape) == 1:
                # Keras starts scales at 1, biases at 0 and ConvNeXt's layer scale at 1e-6.
                mean = 0.3 if type(layer).__name__ == "LayerScale" else float(np.mean(weight))
                weight.assign(random.normal(mean, 0.1, weight.shape).astype("float32"))
    _calibrate_batch_norms(model, _pictures(random, 16))
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(str(folder))


def _pictures(random: np.random.Generator, count: int) -> np.ndarray:
    """Pixels of 0 to 255, with detail at several scales as photographs have."""
    size = (_IMAGE_SIDE, _IMAGE_SIDE)
    layers = [
        tf.image.resize(random.normal(size=(count, side, side, 3)), size).numpy()
        * random.uniform(0, 60, (count, 1, 1, 1))
        for side in (1, 4, 16, 64, _IMAGE_SIDE)
    ]
    return np.clip(128 + sum(layers), 0, 255).astype("float32")


def _calibrate_batch_norms(model: keras.Model, images: np.ndarray) -> None:
    """Gives each the statistics of its input, so that activations neither die nor explode."""
    norms = [each for each in model.layers if isinstance(each, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(images, training=True)


_NEED_TENSORFLOW_2_15 = {
    "minilm": _minilm,
    "distilgpt2": _distilgpt2,
    "distilbert-sst2": _sentiment,
    "cross-encoder": _cross_encoder,
    "text-estimator": _text_estimator,
}
BUILDERS = _NEED_TENSORFLOW_2_15 | {
    "efficientnet-b0": functools.partial(_keras_application, "EfficientNetB0"),
    "resnet50": functools.partial(_keras_application, "ResNet50"),
    "mobilenet-v3": functools.partial(_keras_application, "MobileNetV3Large"),
    "convnext-tiny": functools.partial(_keras_application, "ConvNeXtTiny"),
}


def public_model(name: str) -> Path:
    """The folder of one of `BUILDERS`. The first call builds it, which may download weights."""
    folder = CACHE / name
    if folder.exists():
        return folder
    if name in _NEED_TENSORFLOW_2_15 and not importlib.util.find_spec("transformers"):
        _build_on_tensorflow_2_15(name)
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix=".building-") as scratch:
        BUILDERS[name](Path(scratch) / name)
        os.rename(Path(scratch) / name, folder)
    return folder


def _build_on_tensorflow_2_15(name: str) -> None:
    script = """set -e; source "$1/environment.sh"; prepare estimator hub
        PYTHONPATH="$1" "$root/.venvs/estimator/bin/python" -m "${@:2}" >&2"""
    module = "benchmarks.workloads.public_models"  # `__name__` may be "__main__".
    subprocess.run(["bash", "-c", script, "bash", _SCRIPTS, module, name], check=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BUILDERS):
        sys.exit(f"There is no model {', '.join(unknown)}. Choose from {', '.join(BUILDERS)}.")
    for each in sys.argv[1:] or BUILDERS:
        print(public_model(each))
