"""Requests given in Python: arrays, a DataFrame or a dataset, alone or by signature name."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.inputs.fitting import RawRequest, Target
from finalizer.inputs.formats.data_frames import frame_requests, is_data_frame
from finalizer.inputs.formats.datasets import check_dataset, dataset_elements


def python_requests(inputs: Any, targets: Mapping[str, Target]) -> list[RawRequest]:
    return [
        request
        for where, group, signature in checked_groups(inputs, targets)
        for request in _requests(where, group, signature, targets)
    ]


def checked_groups(
    inputs: Any, signatures: Container[str] = ()
) -> list[tuple[str, Any, str | None]]:
    """Each group of requests, between its name in errors and its signature. Reads no value."""
    is_by_signature = isinstance(inputs, Mapping) and (
        any(map(_holds_requests, inputs.values()))
        # A DataFrame may also be the value of one input.
        or any(is_data_frame(each) and name in signatures for name, each in inputs.items())
    )
    groups: list[tuple[str, Any, str | None]] = [("inputs", inputs, None)]
    if is_by_signature:
        groups = [(f"inputs[{name!r}]", group, name) for name, group in inputs.items()]
    for where, group, _ in groups:
        if isinstance(group, list | tuple) and not group:
            raise InputError(f"{where} holds no request. Give one, or pass None to generate them.")
        if isinstance(group, tf.data.Dataset):
            check_dataset(where, group)
        elif not isinstance(group, Mapping | list | tuple) and not hasattr(group, "__array__"):
            raise InputError(
                f"{where} is a {type(group).__name__}. Pass a file's path, a dict of arrays by "
                "input name, a list of such dicts, a DataFrame, a tf.data.Dataset, or one of "
                "those under each signature's name."
            )
    return groups


def _holds_requests(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], Mapping) or is_data_frame(value[0])
    return isinstance(value, Mapping | tf.data.Dataset)


def _requests(
    where: str, group: Any, signature: str | None, targets: Mapping[str, Target]
) -> Iterator[RawRequest]:
    meant = [each for name, each in targets.items() if signature in (None, name)]
    if is_data_frame(group):
        for request in frame_requests(where, group, meant):
            yield RawRequest(request.where, request.values, signature, request.row_name)
    elif isinstance(group, tf.data.Dataset):
        for index, element in enumerate(dataset_elements(where, group, meant)):
            yield RawRequest(f"{where}, element {index}", _in_parts(element), signature)
    elif isinstance(group, list | tuple) and _holds_requests(group):
        for index, request in enumerate(group):
            if is_data_frame(request):
                yield from _requests(f"{where}[{index}]", request, signature, targets)
            else:
                yield RawRequest(f"{where}[{index}]", _in_parts(request), signature)
    else:
        yield RawRequest(where, _in_parts(group), signature)


def _in_parts(request: Any) -> Any:
    """Takes sparse and ragged tensors apart, under the names that the target has for the parts."""
    is_composite = hasattr(request, "dense_shape") or hasattr(request, "nested_row_splits")
    if not isinstance(request, Mapping) and not is_composite:
        return request

    def for_target(target: Target) -> dict[str, Any]:
        values = {}
        sole = min(target, default="").partition("/")[0]  # The first part has the input's name.
        for key, value in ({sole: request} if is_composite else request).items():
            if hasattr(value, "dense_shape"):
                parts = [value.indices, value.values, value.dense_shape]
            elif hasattr(value, "nested_row_splits"):
                parts = [value.flat_values, *value.nested_row_splits]
            else:
                values[key] = value
                continue
            names = [key, *(f"{key}_{number}" for number in range(1, len(parts)))]
            if f"{key}/indices" in target and len(parts) == 3:
                names = [f"{key}/{part}" for part in ("indices", "values", "dense_shape")]
            elif f"{key}/0" in target:
                names = [f"{key}/{number}" for number in range(len(parts))]
            values |= dict(zip(names, parts, strict=True))
        return values

    return for_target
