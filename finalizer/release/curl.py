"""`inspect --curl`: a REST request that the model is known to answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.reports import Report
from finalizer.check.reference.probing import batch_size
from finalizer.check.reference.variants import unpinned
from finalizer.measure.speed.options import BenchOptions
from finalizer.measure.speed.workload import Workload, workload_for
from finalizer.runtime.session import Arrays, error_text
from finalizer.serving.rest.curl import curl_command, predict_url
from finalizer.storage.files import PathLike
from finalizer.storage.saved_model import SavedModel, Tags, open_saved_model


@dataclass(frozen=True)
class CurlReport(Report):
    url: str
    signature: str
    command: str


def curl_request(
    path: PathLike, tags: Tags, inputs: Any, signature: str | None, address: str, model_name: str
) -> CurlReport:
    url, model = predict_url(address, model_name), unpinned(open_saved_model(path, tags))
    workload = workload_for(model, inputs, BenchOptions(signature=signature))
    command = curl_command(url, workload.signature, _answered(model, workload))
    return CurlReport(url, workload.signature.name, command)


def _answered(model: SavedModel, workload: Workload) -> Arrays:
    """The first row alone, if the signature and the model take it. Or else the first request."""
    signature, request = workload.signature, workload.requests[0]
    is_open = all(not port.shape or not port.shape[0] for port in signature.inputs.values())
    row = [{k: v[:1] for k, v in request.items()}] if is_open and batch_size(request) else []
    with model.load() as session:
        for candidate in (*row, request):
            try:
                session.run(signature.name, candidate)
            except tf.errors.OpError as error:
                cause = error_text(error)
            else:
                return candidate
    raise InputError(f"The model rejects the first request. {cause} Give --inputs that it accepts.")
