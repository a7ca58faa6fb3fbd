"""A loaded Keras model as the source of a rewrite, and as the check's original."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from finalizer.base.errors import RequestError
from finalizer.runtime.session import Arrays, as_array
from finalizer.training.keras.jax_backend import through_jax2tf
from finalizer.training.keras.parts import runs_on_jax, state_of
from finalizer.training.keras.requirements import check_model
from finalizer.training.keras.saving import named_inputs, named_outputs, save_plain
from finalizer.training.keras.signatures import DEFAULT, Endpoint, endpoints_of
from finalizer.training.sources.keras_files import cause_of

_SPARSE_PARTS = ("indices", "values", "dense_shape")


def exported(model: Any, folder: str) -> KerasOriginal:
    """Writes the plain SavedModel that `export_model` would start from."""
    check_model(model)
    endpoints = endpoints_of(model, None, None)
    call = endpoints[DEFAULT]
    assert isinstance(call, Endpoint)
    save_plain(model, through_jax2tf(model, endpoints) if runs_on_jax(model) else endpoints, folder)
    return KerasOriginal(model, call)


class KerasOriginal:
    """Calls the model eagerly, so that no trace stands between it and the check."""

    def __init__(self, model: Any, call: Endpoint) -> None:
        self._call, self._specs = call, named_inputs(DEFAULT, call)
        self._takes_arrays = runs_on_jax(model)
        self._state = [(each, each.numpy()) for each in state_of(model)]

    def reset(self) -> None:
        for variable, value in self._state:
            variable.assign(value)

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        with tf.device("CPU"):  # As on the server. A GPU may multiply with fewer digits.
            flat = [self._argument(index, key, inputs) for index, key in enumerate(self._specs)]
            try:
                result = self._call.function(*tf.nest.pack_sequence_as(self._call.specs, flat))
            except Exception as error:  # Whatever the model's own code raises.
                raise RequestError(cause_of(error)) from error
        return {
            name: as_array(part.numpy() if hasattr(part, "numpy") else part)
            for key, value in named_outputs(signature, result).items()
            for name, part in _parts(key, value)
        }

    def _argument(self, index: int, key: str, inputs: Arrays) -> Any:
        spec = self._specs[key]
        if isinstance(spec, tf.TensorSpec):
            return inputs[key] if self._takes_arrays else tf.constant(inputs[key], spec.dtype)
        # A signature takes the parts of a sparse or ragged input one by one.
        stem = key if key.isidentifier() else f"unnamed_{index}"
        parts = [
            tf.constant(inputs[f"{stem}_{number}" if number else stem], part.dtype)
            for number, part in enumerate(tf.nest.flatten(spec, expand_composites=True))
        ]
        return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)


def _parts(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Under the names that a `Signature` gives them."""
    if not isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        yield key, value
        return
    for index, part in enumerate(tf.nest.flatten(value, expand_composites=True)):
        yield f"{key}/{_SPARSE_PARTS[index] if isinstance(value, tf.SparseTensor) else index}", part
