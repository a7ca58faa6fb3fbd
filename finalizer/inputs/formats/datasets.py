"""A tf.data.Dataset of batches, as Keras takes it. Each element is a request."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.inputs.fitting import (
    MAX_BYTES,
    MAX_REQUESTS,
    Target,
    matching_name,
    refuse_larger,
    refuse_more,
    warn_of_unused,
)
from finalizer.runtime.session import error_text

_TAKE = "Give a part of it, as in dataset.take(100)."


def check_dataset(where: str, dataset: Any) -> None:
    """Reads no element."""
    inputs = _inputs(dataset.element_spec)
    specs = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    kinds = tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec
    if not all(isinstance(each, kinds) for each in specs):
        raise InputError(
            f"The dataset in {where} does not name its inputs. Map each element to a flat dict of "
            "tensors by input name."
        )
    with tf.__internal__.eager_context.eager_mode():  # An Estimator's hooks run inside a graph.
        try:
            count = int(dataset.cardinality())
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The dataset in {where} was made in a graph, so it cannot be read. Make it "
                "outside any tf.Graph or input_fn, or pass a file's path."
            ) from error
    if count == tf.data.INFINITE_CARDINALITY:
        raise InputError(f"The dataset in {where} never ends. {_TAKE}")
    refuse_more(where, count, MAX_REQUESTS, "requests")


def dataset_elements(where: str, dataset: Any, targets: Collection[Target]) -> list[Any]:
    """Without the features that no input is named after, which Keras ignores too."""
    features = _inputs(dataset.element_spec)
    names = list(features) if isinstance(features, Mapping) else []
    inputs_of = [{key.partition("/")[0] for key in each} | set(each) for each in targets]
    used = [name for name in names if any(matching_name(str(name), each) for each in inputs_of)]
    if used:
        warn_of_unused(where, [str(name) for name in names if name not in used])
    elements, size = [], 0
    with tf.__internal__.eager_context.eager_mode():
        try:
            for element in dataset:
                inputs = _inputs(element)
                elements.append(inputs := {name: inputs[name] for name in used} if used else inputs)
                size += sum(map(_bytes, tf.nest.flatten(inputs, expand_composites=True)))
                refuse_larger(where, size, MAX_BYTES, _TAKE)
                refuse_more(where, len(elements), MAX_REQUESTS, "requests")
        except tf.errors.OpError as error:
            raise InputError(
                f"The dataset in {where} fails at element {len(elements)}: {error_text(error)} "
                "Correct the pipeline."
            ) from error
    if not elements:
        raise InputError(f"The dataset in {where} is empty. Put at least one batch in it.")
    return elements


def _inputs(element: Any) -> Any:
    """A tuple is (inputs, labels) or (inputs, labels, weights)."""
    if hasattr(element, "_asdict"):
        return element._asdict()
    return _inputs(element[0]) if _is_labelled(element) else element


def _is_labelled(element: Any) -> bool:
    if not isinstance(element, tuple) or not 1 <= len(element) <= 3:
        return False
    return not isinstance(element[0], tuple) or hasattr(element[0], "_asdict")


def _bytes(tensor: Any) -> int:
    if tensor.dtype == tf.string:
        return sum(8 + len(each) for each in np.array(tensor.numpy(), object).flat)
    return tensor.shape.num_elements() * tensor.dtype.size
