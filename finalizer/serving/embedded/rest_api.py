"""What each call of the REST API answers, from its JSON body to its JSON response."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from google.protobuf import json_format
from tensorflow_serving.apis import classification_pb2, get_model_metadata_pb2, model_pb2

from finalizer.base.errors import InputError, RequestError
from finalizer.runtime.session import Arrays
from finalizer.serving.embedded.version_table import VersionTable
from finalizer.serving.protocol import messages, responses
from finalizer.serving.rest.examples import read_example
from finalizer.serving.rest.tensors import DTYPES, from_lists, in_few_digits, to_lists
from finalizer.serving.rest.text import as_b64, as_raw_text, is_b64, loads, shown

Document = dict[str, Any]


def answer(
    versions: VersionTable, action: str, spec: Any, body: bytes, timeout: float | None
) -> Document:
    """Raises RequestError, or InputError for INVALID_ARGUMENT."""
    if action == "status":
        return _as_json(versions.status(spec))
    if action == "metadata":
        return _metadata(versions, spec)
    document = loads(body)
    try:
        spec.signature_name = document.get("signature_name", "")
    except (TypeError, ValueError):
        raise InputError("signature_name must be a string.") from None
    if action == "predict":
        return _predict(versions, spec, document, timeout)
    request = _example_request(spec, document)
    with versions.lease(spec) as (_, servable):
        response = getattr(servable, action)(request, timeout)
    if action == "regress":
        return {"results": in_few_digits(responses.read_values(response)).tolist()}
    found = responses.read_classes(response)
    labels, scores = to_lists(found["classes"], as_raw_text), in_few_digits(found["scores"])
    rows = zip(labels, scores.tolist(), strict=True)
    return {"results": [list(zip(*row, strict=True)) for row in rows]}


def _as_json(message: Any) -> Document:
    # The second argument, whose name varies with protobuf's release, prints default values too.
    return json_format.MessageToDict(message, True, preserving_proto_field_name=True)


def _metadata(versions: VersionTable, spec: Any) -> Document:
    with versions.lease(spec) as (number, servable):
        definitions = servable.session.meta_graph.signature_def
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=definitions)
    named = model_pb2.ModelSpec(name=spec.name, version={"value": number})
    return {"model_spec": _as_json(named), "metadata": {"signature_def": _as_json(signatures)}}


def _predict(
    versions: VersionTable, spec: Any, document: Document, timeout: float | None
) -> Document:
    name, in_rows = spec.signature_name or messages.DEFAULT_SIGNATURE, "instances" in document
    with versions.lease(spec) as (_, servable):
        signatures = servable.session.signatures
        if name not in signatures:
            raise InputError(f"There is no signature {shown(name)}: there are {list(signatures)}.")
        if not (signature := signatures[name]).is_dense or not signature.inputs:
            raise InputError(f"Over REST, {name!r} would need inputs, and only dense tensors.")
        if in_rows == ("inputs" in document):
            raise InputError('Give exactly one of "instances" (rows) and "inputs" (columns).')
        names, inputs = list(signature.inputs), {}
        columns = _of_rows(document["instances"], names) if in_rows else document["inputs"]
        for key, value in _by_name(columns, names).items():
            try:
                inputs[key] = from_lists(value, signature.inputs[key].dtype)
            except (InputError, RequestError) as error:
                code = "INVALID_ARGUMENT" if in_rows else getattr(error, "code", "INVALID_ARGUMENT")
                raise RequestError(f"Cannot read the input {key!r}. {error}", code=code) from None
        response = servable.predict(messages.predict_request(name, inputs), timeout)
    return _outputs(responses.read_prediction(response), in_rows)


def _has_names(value: Any) -> bool:
    return isinstance(value, dict) and not is_b64(value)


def _of_rows(rows: Any, names: list[str]) -> Any:
    if not isinstance(rows, list) or not rows:
        raise InputError('"instances" must be a list with at least one row.')
    if not _has_names(rows[0]):
        return rows
    for number, row in enumerate(rows):
        if not _has_names(row) or row.keys() != set(names):
            raise InputError(f"Instance {number} must have the keys {names}, but is {shown(row)}.")
    return {name: [row[name] for row in rows] for name in names}


def _by_name(columns: Any, names: list[str]) -> Document:
    """Names that the signature lacks are ignored, and its defaults are not used."""
    if not _has_names(columns):
        if len(names) > 1:
            raise InputError(f"The signature takes {names}, so give the values by name.")
        return {names[0]: columns}
    if missing := [name for name in names if name not in columns]:
        raise InputError(f"The input {missing[0]!r} is missing.")
    return {name: columns[name] for name in names}


def _outputs(outputs: Arrays, in_rows: bool) -> Document:
    """A single output has no name."""
    columns = {}
    for key, array in outputs.items():
        if array.size and (dtype := tf.as_dtype(array.dtype).name) not in DTYPES:
            raise InputError(f"REST cannot carry the {dtype} output {key!r}. Use the gRPC port.")
        string = as_b64 if key.endswith("_bytes") else as_raw_text
        columns[key] = to_lists(in_few_digits(array), string)
    sizes = {array.shape[:1] for array in outputs.values()}
    if not outputs:
        raise InputError("The signature has no output.")
    if in_rows and (len(sizes) > 1 or () in sizes):
        shapes = {key: list(array.shape) for key, array in outputs.items()}
        raise InputError(f'The outputs {shapes} share no first dimension. Send "inputs" instead.')
    if len(columns) == 1:
        return {"predictions" if in_rows else "outputs": columns.popitem()[1]}
    if not in_rows:
        return {"outputs": columns}
    rows = zip(*columns.values(), strict=True)
    return {"predictions": [dict(zip(columns, row, strict=True)) for row in rows]}


def _example_request(spec: Any, document: Document) -> Any:
    """Regress reads the same fields as Classify."""
    request = classification_pb2.ClassificationRequest(model_spec=spec)
    listed, examples = request.input.example_list_with_context, document.get("examples")
    read_example(document.get("context", {}), listed.context)
    if not isinstance(examples, list) or not examples:
        raise InputError('"examples" must be a list with at least one example.')
    for features in examples:
        read_example(features, listed.examples.add())
    return request
