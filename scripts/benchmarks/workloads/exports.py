"""Writes a model of one input as a SavedModel."""

import contextlib
import io
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def _traced(model: object, request: np.ndarray, key: str) -> tf.types.experimental.ConcreteFunction:
    spec = tf.TensorSpec((None, *request.shape[1:]), request.dtype, key)
    return tf.function(lambda x: model(x), autograph=False).get_concrete_function(spec)


def export(model: object, request: np.ndarray, folder: Path, key: str = "x") -> None:
    if isinstance(model, keras.Model):
        with contextlib.redirect_stdout(io.StringIO()):
            model.export(str(folder))
    else:
        tf.saved_model.save(model, str(folder), _traced(model, request, key))


def export_frozen(model: object, request: np.ndarray, folder: Path, key: str) -> None:
    holder = tf.Module()
    holder.frozen = frozen = convert_variables_to_constants_v2(_traced(model, request, key))
    tf.saved_model.save(holder, str(folder), _traced(lambda x: frozen(x)[0], request, key))
