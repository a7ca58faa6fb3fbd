"""A server's responses, as the Python values that `Client` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, status_pb2

from finalizer.runtime.meta_graph import Signature, signatures_of
from finalizer.runtime.session import Array, Arrays
from finalizer.serving.protocol.codec import decode

_ERROR_CODES = status_pb2.StatusProto.DESCRIPTOR.fields_by_name["error_code"].enum_type


class Prediction(dict[str, Array]):
    """The outputs by name. `version` is the version of the model that gave them."""

    version: int


@dataclass(frozen=True)
class VersionStatus:
    """One version of a model, as its server reports it."""

    version: int
    state: str  # START, LOADING, AVAILABLE, UNLOADING or END.
    error_code: str  # "OK", unless the load failed.
    error: str


@dataclass(frozen=True)
class Metadata:
    """The version that would answer a request, and its signatures."""

    name: str
    version: int
    signatures: dict[str, Signature]


def read_prediction(response: Any) -> Prediction:
    prediction = Prediction({k: decode(response.outputs[k]) for k in sorted(response.outputs)})
    prediction.version = response.model_spec.version.value
    return prediction


def read_classes(response: Any) -> Arrays:
    rows = [row.classes for row in response.result.classifications]
    labels = [[item.label for item in row] for row in rows]
    return {
        "classes": np.array([[_as_bytes(label) for label in row] for row in labels], object),
        "scores": np.array([[item.score for item in row] for row in rows], np.float32),
    }


def read_values(response: Any) -> Array:
    return np.array([item.value for item in response.result.regressions], np.float32)


def read_status(response: Any) -> list[VersionStatus]:
    return [
        VersionStatus(
            entry.version,
            get_model_status_pb2.ModelVersionStatus.State.Name(entry.state),
            _ERROR_CODES.values_by_number[entry.status.error_code].name,
            entry.status.error_message,
        )
        for entry in sorted(response.model_version_status, key=lambda entry: -entry.version)
    ]


def read_metadata(response: Any) -> Metadata:
    packed = response.metadata["signature_def"].value
    signatures = signatures_of(get_model_metadata_pb2.SignatureDefMap.FromString(packed))
    return Metadata(response.model_spec.name, response.model_spec.version.value, signatures)


def _as_bytes(label: str | bytes) -> bytes:
    return label if isinstance(label, bytes) else label.encode()
