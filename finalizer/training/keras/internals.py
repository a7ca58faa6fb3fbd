"""Every stack walk and private field of Keras and of tf.saved_model. Check it on an upgrade."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf


def _bind_keras() -> None:
    """transformers asks for tf_keras, which TensorFlow 2.15 lacks, though its own is Keras 2."""
    if tf.__version__.startswith("2.15.") and not importlib.util.find_spec("tf_keras"):
        with mock.patch.dict(os.environ, TF_USE_LEGACY_KERAS=""):
            tf.keras.Model  # noqa: B018  `tf.keras` chooses on its first use.


_bind_keras()
Trackable = tf.__internal__.tracking.Trackable
IS_KERAS_3 = hasattr(tf.keras, "KerasTensor")
BACKEND = tf.keras.backend.backend()


class Callback(tf.keras.callbacks.Callback):
    """Spares Keras 2 the work that it does around each batch for an ordinary callback."""

    def __init__(self) -> None:
        super().__init__()
        self._supports_tf_logs = True  # Otherwise Keras waits for each batch's metrics.

    def _implements_train_batch_hooks(self) -> bool:
        """Only until the model is built, and never with parameter servers, which forbid them."""
        strategy = self.model.distribute_strategy
        has_servers = isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)
        return not self.model.built and not has_servers


def _frames_below_fit() -> Iterator[FrameType]:
    """The callers, up to the nearest `fit`. One `fit` may run inside another's callback."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
        if frame.f_code.co_name == "fit":
            return


def callers_below_fit() -> list[Any]:
    """The objects whose methods lead from the running `fit` to here, innermost first."""
    return [frame.f_locals.get("self") for frame in _frames_below_fit()]


def spec_of_fit_inputs() -> Any:
    """The inputs in a batch of the running Keras 3 `fit`, which a callback is not shown."""
    *_, fit = _frames_below_fit()
    batches: Any = fit.f_locals.get("epoch_iterator")
    dataset = getattr(batches, "_distributed_dataset", None)
    if BACKEND == "jax" and batches is not None and declared_inputs(fit.f_locals["self"]) is None:
        dataset = batches.data_adapter.get_tf_dataset()
    batch = getattr(dataset, "element_spec", None)
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    kinds = tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec
    return inputs if all(isinstance(each, kinds) for each in tf.nest.flatten(inputs)) else None


def declared_inputs(model: Any) -> Any:
    """The model's `Input`s, or None if it was not made from any."""
    if IS_KERAS_3 and isinstance(model, tf.keras.Sequential):
        model = model._functional
    if IS_KERAS_3:
        return model.input if isinstance(model, tf.keras.Function) else None
    # A Sequential with no Input has the batch size of its first call.
    is_declared = model._is_graph_network and getattr(model, "_has_explicit_input_shape", True)
    return model.input if is_declared else None


def build_shapes(model: Any) -> dict[str, Any]:
    """The shapes of a Keras 3 model's first call, by argument."""
    recorded = getattr(model, "_build_shapes_dict", None) or {}
    return {name: shape for name, shape in recorded.items() if shape is not None}


def owner_of(handle: tf.Tensor) -> Any:
    """The table or other resource that a captured tensor is the handle of, or None."""
    reference = getattr(handle, "_parent_trackable", None)
    return reference and reference()


def leaves_with_paths(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    paths = tf.__internal__.nest.yield_flat_paths(structure)
    return list(zip(paths, tf.nest.flatten(structure), strict=True))


class RetracingPolicy:
    """The default variable policy of a save, but equal to no other.

    A tf.function keeps its traces by policy. Under a new one, every function that the model
    calls is traced again, where an old trace would hold the attributes that it had back then.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.saved_model.experimental.VariablePolicy.NONE, name)


@contextlib.contextmanager
def variables_as_arrays() -> Iterator[None]:
    """Lets Keras 3 save weights under NumPy 1, which TensorFlow 2.16 and 2.17 require.

    Recent releases convert a variable with `np.array(..., copy=None)`, which only NumPy 2 takes.
    """
    kind = tf.keras.Variable
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0" or "__array__" in vars(kind):
        yield
        return
    kind.__array__ = lambda variable, dtype=None: np.asarray(variable.numpy(), dtype)
    try:
        yield
    finally:
        del kind.__array__
