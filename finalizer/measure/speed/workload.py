"""Chooses the signature and the requests that a benchmark sends."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from finalizer.base.errors import InputError
from finalizer.base.units import shapes_text
from finalizer.check.reference.probing import batch_size
from finalizer.check.reference.variation import request_size
from finalizer.measure.requests import generated_requests, given_requests
from finalizer.measure.speed.options import BenchOptions
from finalizer.runtime.meta_graph import Signature, signatures_of
from finalizer.runtime.session import Arrays
from finalizer.serving.protocol.messages import DEFAULT_SIGNATURE
from finalizer.storage.saved_model import SavedModel


@dataclass(frozen=True)
class Workload:
    signature: Signature
    requests: Sequence[Arrays]
    inputs: str  # "given" or "generated".


def given_workload(
    signatures: Mapping[str, Signature], inputs: Any, options: BenchOptions
) -> Workload:
    name, rows = options.signature, options.batch_size
    requests = given_requests(signatures, inputs, [name] if name else [])
    signature = _servable(signatures[_chosen(requests)])
    found = requests[signature.name]
    return Workload(signature, in_batches(found, rows) if rows else found, "given")


def workload_for(model: SavedModel, inputs: Any, options: BenchOptions) -> Workload:
    """Without inputs or a batch size, the smallest requests that the model is known to accept."""
    signatures = signatures_of(model.meta_graph)
    if inputs is not None:
        return given_workload(signatures, inputs, options)
    name, rows = options.signature, options.batch_size
    [(name, found)] = generated_requests(model, [name or _chosen(signatures)]).items()
    smallest = min(found, key=request_size)
    if rows or (batch_size(smallest) == 1 and batch_size(found[0])):
        return Workload(_servable(signatures[name]), in_batches(found[:1], rows or 1), "generated")
    return Workload(_servable(signatures[name]), [smallest], "generated")


def in_batches(requests: Sequence[Arrays], rows: int) -> list[Arrays]:
    """Cuts each request into ones of `rows` rows. Its own first rows fill up the last."""
    batches = []
    for request in requests:
        if not (size := batch_size(request)):
            raise InputError(
                "--batch-size needs inputs that share their first dimension, and a request has "
                f"{shapes_text(request)}. Drop it, and give requests of the size that you want."
            )
        for start in range(0, size, rows):
            chosen = np.arange(start, start + rows) % size
            batches.append({key: value[chosen] for key, value in request.items()})
    return batches


def _chosen(names: Collection[str]) -> str:
    if DEFAULT_SIGNATURE in names:
        return DEFAULT_SIGNATURE
    if len(names) != 1:
        raise InputError(f"Choose a signature with --signature: {', '.join(sorted(names))}.")
    return next(iter(names))


def _servable(signature: Signature) -> Signature:
    if not signature.is_dense:
        raise InputError(
            f"{signature.name!r} has sparse or ragged tensors, which Predict cannot carry. "
            "Choose another --signature."
        )
    return signature
