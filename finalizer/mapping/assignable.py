"""Turns a value from the user into an array that a variable can hold, or says why not."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.runtime.session import Array

ONLY_ONE_AXIS = "Only the dimension that ids index may change size, and it cannot be empty"


def shape_fits(given: tuple[int, ...], shape: tuple[int, ...], may_resize: bool) -> bool:
    """With `may_resize`, one dimension may differ."""
    if given == shape or not may_resize or len(given) != len(shape):
        return given == shape
    return all(given) and sum(map(operator.ne, given, shape)) == 1


def fit_value(
    value: Any, shape: tuple[int, ...], dtype: tf.DType, may_resize: bool = False
) -> Array:
    """A new array of this shape and dtype. Floats may be rounded; nothing else may be lost."""
    try:
        array = np.array(value, dtype=object) if dtype == tf.string else np.array(value)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"the value is not an array or a number ({error})") from error
    if not shape_fits(array.shape, shape, may_resize):
        raise InputError(
            f"the value has shape {array.shape}, and the variable has shape {shape}"
            + (f". {ONLY_ONE_AXIS}" if may_resize else "")
        )
    wrong_dtype = InputError(
        f"the value has dtype {array.dtype}, which the variable's dtype {dtype.name} cannot hold"
    )
    if dtype == tf.string:
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise wrong_dtype
        items = [tf.compat.as_bytes(item) for item in array.flat]
        return np.array(items, dtype=object).reshape(array.shape)

    if array.dtype == tf.bfloat16.as_numpy_dtype:
        array = array.astype(np.float32)
    if array.dtype.kind not in ("b" if dtype.is_bool else "iufc" if dtype.is_complex else "iuf"):
        raise wrong_dtype
    if not np.isfinite(array).all():
        raise InputError("the value is not finite: it holds NaN or infinity")
    if dtype.is_integer and array.size:
        if (array != np.round(array)).any():
            raise wrong_dtype
        if int(array.min()) < dtype.min or int(array.max()) > dtype.max:
            raise InputError(f"the value is out of range for the variable's dtype {dtype.name}")
    with np.errstate(over="ignore"):
        fitted = array.astype(dtype.as_numpy_dtype, copy=False)
    if not np.isfinite(fitted).all():
        raise InputError(f"the value is not finite once cast to the variable's dtype {dtype.name}")
    return fitted


def describe_value(value: Array) -> str:
    """One short line, whatever the size."""
    if not value.ndim and value.dtype != object:
        return str(value)
    return " ".join(np.array2string(value, threshold=6, edgeitems=2).split())
