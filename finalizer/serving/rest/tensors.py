"""Arrays to and from nested JSON lists, and what those cannot hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from finalizer.base.casting import MAX_DEPTH, TOO_DEEP
from finalizer.base.errors import InputError, RequestError
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Array
from finalizer.serving.protocol.messages import DEFAULT_SIGNATURE
from finalizer.serving.rest.text import NonFinite, as_text_or_b64, read_bytes, shown

# What a value of each dtype is read as. As in TF Serving, a narrower integer then wraps around.
DTYPES = {
    **dict.fromkeys(["float32", "float64"], "float64"),
    **dict.fromkeys(["int8", "uint8", "int16", "int32"], "int32"),
    **{name: name for name in ("int64", "uint32", "uint64", "bool")},
    "string": "object",
}
_JSON_TYPES: dict[str, set[type]] = {
    "f": {float, NonFinite, int},
    "i": {int},
    "u": {int},
    "b": {bool},
}


class NotCarriedError(InputError):
    """REST would refuse or change this request, though gRPC could send it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"REST cannot carry {cause}. Use the server's gRPC port.")


def require_carried(signature: Signature) -> None:
    if not signature.is_dense:
        raise InputError(f"Predict cannot carry {signature.name!r}'s sparse or ragged tensors.")
    if not signature.inputs:
        raise NotCarriedError(f"a request to {signature.name!r}, which has no input")
    for side, ports in (("input", signature.inputs), ("output", signature.outputs)):
        for key, port in ports.items():
            if port.dtype.name not in DTYPES:
                raise NotCarriedError(f"the {port.dtype.name} {side} {key!r}")


def visible_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Nested lists end at the first empty axis."""
    return shape[: shape.index(0) + 1] if 0 in shape else shape


def predict_body(signature: Signature, inputs: Mapping[str, Array]) -> dict[str, Any]:
    """In column form, which holds tensors of any first dimensions."""
    require_carried(signature)
    for key, array in inputs.items():
        if visible_shape(array.shape) != array.shape:
            raise NotCarriedError(f"the shape {list(array.shape)} of the empty input {key!r}")
    values: Any = {key: to_lists(array, as_text_or_b64) for key, array in inputs.items()}
    if list(values) == ["b64"]:  # Under that name it would pass for one encoded string.
        values = values["b64"]
    named = {} if signature.name == DEFAULT_SIGNATURE else {"signature_name": signature.name}
    return {**named, "inputs": values}


def to_lists(array: Array, string: Callable[[bytes], Any]) -> Any:
    if array.dtype != object:
        return array.tolist()
    items = np.empty(array.size, object)
    items[:] = [string(item) for item in array.ravel().tolist()]
    return items.reshape(array.shape).tolist()


def in_few_digits(array: Array) -> Array:
    """float32 values as TF Serving prints them: in 6 digits if those read back, or else in 9."""
    if array.dtype != np.float32:
        return array
    flat = array.ravel()
    printed = np.array([float(f"{value:.6g}") for value in flat.tolist()])
    with np.errstate(over="ignore"):
        longer = printed.astype(np.float32) != flat
    printed[longer] = [float(f"{value:.9g}") for value in flat[longer].tolist()]
    return printed.reshape(array.shape)


def from_lists(value: Any, dtype: Any) -> Array:
    """An array of that TensorFlow dtype. A bool is no number, and 1.0 is no integer."""
    shape, items = _flattened(value)
    if items and dtype.name not in DTYPES:
        message = f"REST cannot carry {dtype.name} values. Use the gRPC port."
        raise RequestError(message, code="UNIMPLEMENTED")
    if not items:
        return np.empty(shape, dtype.as_numpy_dtype)
    if dtype.name == "string":
        return np.array(list(map(read_bytes, items)), object).reshape(shape)
    with np.errstate(over="ignore"):
        return _numbers(items, dtype.name).astype(dtype.as_numpy_dtype).reshape(shape)


def _flattened(value: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    items = [value]
    while items and isinstance(items[0], list):
        if len(shape) == MAX_DEPTH:
            raise InputError(f"It {TOO_DEEP}.")
        shape.append(size := len(items[0]))
        if any(not isinstance(item, list) or len(item) != size for item in items):
            raise InputError(f"Its lists at level {len(shape)} differ in length.")
        items = list(itertools.chain.from_iterable(items))
    return shape, items


def _numbers(items: list[Any], name: str) -> Array:
    wide = np.dtype(DTYPES[name])
    if not set(map(type, items)) <= (allowed := _JSON_TYPES[wide.kind]):
        odd = next(item for item in items if type(item) not in allowed)
        raise InputError(f"{shown(odd)} is not of type {name}.")
    if wide.kind in "iu":
        for item in (min(items), max(items)):
            if not np.iinfo(wide).min <= item <= np.iinfo(wide).max:
                raise InputError(f"{shown(item)} is out of range for {name}.")
    try:
        array = np.array(items, wide)
        if not np.isinf(array).any() or not any(type(i) is float and math.isinf(i) for i in items):
            return array
    except OverflowError:
        pass
    raise InputError("A number is too large for a double. Write Infinity if you mean it.")
