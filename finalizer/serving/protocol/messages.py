"""Turns a caller's values into requests, and says which of them a server objects to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import predict_pb2

from finalizer.base.casting import Misfit, cast
from finalizer.base.errors import InputError
from finalizer.runtime.meta_graph import Port, Signature
from finalizer.runtime.session import Array
from finalizer.serving.protocol.codec import decode, encode

DEFAULT_SIGNATURE = "serving_default"


def predict_request(signature: str, inputs: Mapping[str, Any]) -> Any:
    """A PredictRequest that names no model yet."""
    request = predict_pb2.PredictRequest()
    request.model_spec.signature_name = signature
    for name, value in inputs.items():
        try:
            encode(value, into=request.inputs[name])
        except (InputError, ValueError, TypeError) as error:
            raise InputError(f"Cannot send the input {name!r}: {error}") from error
    return request


def with_defaults(signature: Signature, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """For REST, where a server wants every input."""
    defaults = signature.definition.defaults
    return {**inputs, **{key: decode(defaults[key]) for key in defaults if key not in inputs}}


def add_examples(request: Any, examples: Iterable[Any]) -> None:
    """Fills a Classify or Regress request from tf.Example messages, serialized or not."""
    if isinstance(examples, bytes | str) or not isinstance(examples, Iterable):
        raise InputError("Expected a list of tf.Example messages. Put a single one in a list.")
    for index, example in enumerate(examples):
        data = example.SerializeToString() if isinstance(example, tf.train.Example) else example
        try:
            request.input.example_list.examples.add().ParseFromString(data)
        except (DecodeError, TypeError) as error:
            raise InputError(f"Example {index} is not a tf.Example, serialized or not.") from error


def cast_python_value(name: str, value: Any, port: Port | None) -> Array:
    """Lists and plain numbers have no dtype, so they take the signature's if their values fit."""
    if port is None or port.dtype != tf.string:
        try:
            given = np.asarray(value)
        except ValueError as error:
            raise InputError(f"The rows of the input {name!r} differ in length.") from error
        if port is None:
            return given
        if given.dtype.kind in "SU":
            raise InputError(f"The input {name!r} must be {port.dtype.name}, but holds text.")
        if given.dtype.kind in "biuf" and (port.dtype.is_floating or port.dtype.is_complex):
            value = given.astype(float)  # A client rounds whole numbers too, as the REST API does.
    try:
        return cast(name, value, np.dtype(port.dtype.as_numpy_dtype))
    except Misfit as misfit:
        raise InputError(f"Cannot send the request: {misfit}.") from None


def input_faults(signature: Signature, tensors: Mapping[str, Any]) -> list[str]:
    """How the names and dtypes of a request's TensorProtos differ from the signature's."""
    ports, optional = signature.inputs, signature.definition.defaults
    faults = [
        f"The input {name!r} is missing."
        for name in ports
        if name not in tensors and name not in optional
    ]
    for name, tensor in sorted(tensors.items()):
        if name not in ports:
            faults.append(f"There is no input {name!r}: {signature.name!r} takes {list(ports)}.")
        elif tensor.dtype != ports[name].dtype.as_datatype_enum:
            sent, wanted = tf.as_dtype(tensor.dtype).name, ports[name].dtype.name
            faults.append(f"The input {name!r} is {sent}, but must be {wanted}. Cast it.")
    return faults


def shape_faults(signature: Signature, tensors: Mapping[str, Any]) -> list[str]:
    """Servers check no shapes, so these only explain the error of some op further on."""
    faults = []
    for name, port in signature.inputs.items():
        if name in tensors and port.shape is not None:
            shape = [dim.size for dim in tensors[name].tensor_shape.dim]
            if not tf.TensorShape(port.shape).is_compatible_with(shape):
                faults.append(
                    f"The input {name!r} has shape {shape}, but must be {list(port.shape)}."
                )
    return faults
