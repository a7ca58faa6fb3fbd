"""Which versions a server can load and answer from. Every command asks here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError, RequestError
from finalizer.runtime.meta_graph import assets_of, signatures_of
from finalizer.runtime.session import SessionModel, error_text, variables_prefix
from finalizer.serving.protocol.messages import DEFAULT_SIGNATURE, input_faults
from finalizer.serving.protocol.warmup import WARMUP_FILE, read_warmup
from finalizer.storage.checkpoint_copies import read_back
from finalizer.storage.files import is_local
from finalizer.storage.graph_limits import GraphLimitError, check_graph
from finalizer.storage.saved_model import SavedModel, check_files, is_saved_model, read_proto
from finalizer.storage.versioning.versions import list_versions

# These are faults of this process's access, and say nothing of what a server finds.
_NO_ACCESS = (
    PermissionError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.ResourceExhaustedError,
    GraphLimitError,
)


def why_unloadable(version: str, *, read_weights: bool = True) -> str | None:
    """None if it can load. Raises InputError if this process cannot find out.

    Tags, ops and devices are not judged: they depend on the server's build and flags.
    """
    try:
        _require_access(version)
        if not is_saved_model(version):
            return "It holds no SavedModel, so a server cannot load it."
        models = [SavedModel(version, each) for each in read_proto(version).meta_graphs]
        for model in models:
            check_files(model)
        _check_warmup(version, models)
        if read_weights:
            _read_weights_and_vocabularies(version, models)
    except (InputError, RequestError, OSError, tf.errors.OpError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, _NO_ACCESS):
            cause = cause.__cause__
        if isinstance(cause, Exception):
            raise InputError(
                f"Cannot tell whether a server can load {version}: {error_text(cause)}"
            ) from error
        return error_text(error)
    return None


def can_load(version: str) -> bool:
    return why_unloadable(version) is None


def newest_loadable(export_base: str, known: str | None = None) -> str | None:
    """The version that a running server holds. `known` has just been found to load."""
    for _, path in reversed(list_versions(export_base)):
        if path == known or can_load(path):
            return path
    return None


def _require_access(version: str) -> None:
    """TensorFlow reports a local file that it may not see as missing."""
    for name in ("", "variables", "assets") if is_local(version) else ():
        if os.path.isdir(folder := os.path.join(version, name)):
            os.listdir(folder)


def _check_warmup(version: str, models: list[SavedModel]) -> None:
    """A server replays the file, and any request that fails it fails the load."""
    graphs = [signatures_of(model.meta_graph) for model in models]
    for record in read_warmup(version):
        if all(faults := [_fault_in(record, signatures) for signatures in graphs]):
            raise InputError(
                f"A request in {os.path.join(version, WARMUP_FILE)} does not suit the model. "
                f"{faults[0]} Write that file again, or delete it."
            )


def _fault_in(record: Any, signatures: Mapping[str, Any]) -> str | None:
    kind = record.WhichOneof("log_type")
    if kind not in ("predict_log", "classify_log", "regress_log"):
        return None if kind in (None, "multi_inference_log") else f"No server replays a {kind}."
    request = getattr(record, kind).request
    if (name := request.model_spec.signature_name or DEFAULT_SIGNATURE) not in signatures:
        return f"There is no signature {name!r}."
    faults = input_faults(signatures[name], request.inputs) if kind == "predict_log" else []
    return faults[0] if faults else None


def _read_weights_and_vocabularies(version: str, models: list[SavedModel]) -> None:
    if tf.io.gfile.exists(f"{variables_prefix(version)}.index"):
        read_back(variables_prefix(version))
    for model in (each for each in models if assets_of(each.meta_graph)):
        check_graph(version, model.meta_graph.graph_def)
        try:
            SessionModel(version, model.meta_graph).close()
        except (tf.errors.OpError, ValueError) as error:
            # Any other failure may be this TensorFlow's, such as an op that only servers have.
            if os.path.join(version, "assets") in error_text(error):
                raise
