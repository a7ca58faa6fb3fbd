"""A server's answers, in a form that JSON can hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from finalizer.base.reports import Report
from finalizer.runtime.session import Array
from finalizer.serving.protocol.responses import Prediction
from finalizer.serving.rest.tensors import to_lists
from finalizer.serving.rest.text import as_text_or_b64


@dataclass(frozen=True)
class Answer:
    version: int
    outputs: dict[str, Any]

    @classmethod
    def of(cls, prediction: Prediction) -> Answer:
        return cls(prediction.version, {key: _listed(value) for key, value in prediction.items()})


@dataclass(frozen=True)
class PredictReport(Report):
    model_name: str
    signature: str
    answers: list[Answer]


def _listed(array: Array) -> Any:
    """Strings as in TF Serving's REST API, and a complex number as [real, imaginary]."""
    if array.dtype == object:
        return to_lists(array, as_text_or_b64)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1).tolist()
    if array.dtype.names:  # Quantized integers.
        return array.astype(np.int64).tolist()
    return (array if array.dtype.kind in "biu" else array.astype(np.float64)).tolist()
