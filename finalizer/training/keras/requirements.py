"""What a model in memory must be, to be exported."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.training.keras.internals import BACKEND, Trackable
from finalizer.training.keras.parts import parts_of, runs_on_jax


def check_backend() -> None:
    if BACKEND not in ("tensorflow", "jax"):
        raise InputError(
            f"Keras runs on {BACKEND}, and this export needs KERAS_BACKEND=tensorflow or jax. "
            "Otherwise call model.export(folder), then finalizer.finalize on that folder."
        )


def check_model(model: Any) -> None:
    if isinstance(model, tf.keras.layers.Layer):
        check_backend()
    if not (isinstance(model, Trackable) or runs_on_jax(model)) or isinstance(model, tf.Variable):
        raise InputError(
            f"Expected a Keras model or a tf.Module, got {type(model).__name__}. For an Estimator "
            "use finalizer.export_estimator, and for a SavedModel's folder finalizer.finalize."
        )
    if not tf.executing_eagerly():
        raise InputError(
            "A model in memory can be exported only in eager mode. Do it outside any tf.function "
            "or tf.Graph, or save a SavedModel and use finalizer.finalize."
        )
    if isinstance(model, tf.keras.layers.Layer) and not model.built:
        raise InputError(
            f"{model.name} is not built, so it has no weights. Train or call it first."
        )


def is_distributed(model: Any) -> bool:
    """Saving such a model averages its statistics over all workers, so each has to take part."""
    return any(isinstance(part, tf.distribute.DistributedValues) for part in parts_of(model))
