"""Requests given in Python: a dict of arrays, a list of such, or either by signature name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from finalizer.base.errors import InputError
from finalizer.inputs.fitting import RawRequest, Target


def python_requests(inputs: Any) -> list[RawRequest]:
    is_by_signature = isinstance(inputs, Mapping) and any(map(_holds_requests, inputs.values()))
    groups = inputs.items() if is_by_signature else [(None, inputs)]
    return [request for name, group in groups for request in _requests(group, name)]


def _holds_requests(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return isinstance(value[0] if is_list else value, Mapping)


def _requests(group: Any, signature: str | None) -> Iterator[RawRequest]:
    where = "inputs" if signature is None else f"inputs[{signature!r}]"
    if isinstance(group, list | tuple) and not group:
        raise InputError(f"{where} holds no request. Give one, or pass None to generate them.")
    if isinstance(group, list | tuple) and _holds_requests(group):
        for index, request in enumerate(group):
            yield RawRequest(f"{where}[{index}]", _in_parts(request), signature)
    elif isinstance(group, Mapping | list | tuple) or hasattr(group, "__array__"):
        yield RawRequest(where, _in_parts(group), signature)
    else:
        raise InputError(
            f"{where} is a {type(group).__name__}. Pass a file's path, a dict of arrays by input "
            "name, a list of such dicts, or either under each signature's name."
        )


def _in_parts(request: Any) -> Any:
    """Takes sparse and ragged tensors apart, under the names that the target has for the parts."""
    if not isinstance(request, Mapping):
        return request

    def for_target(target: Target) -> dict[str, Any]:
        values = {}
        for key, value in request.items():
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
