"""Best-only exports. Each version carries its own evaluation, so a restart forgets nothing."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.release.loading import can_load
from finalizer.storage.versioning.versions import list_versions

Metrics = Mapping[str, Any]
CompareFn = Callable[..., Any]

EVALUATION_FILE = "finalizer_evaluation.json"
_FORMAT_VERSION = 1
_ARGUMENTS = ("best_eval_result", "current_eval_result")


def as_positional(compare_fn: CompareFn) -> Callable[[Metrics, Metrics], Any]:
    """`compare_fn` as a function of (best, current). BestExporter's names work in any order."""
    try:
        signature = inspect.signature(compare_fn)
        if set(_ARGUMENTS) <= set(signature.parameters):
            return lambda *pair: compare_fn(**dict(zip(_ARGUMENTS, pair, strict=True)))
        signature.bind(*_ARGUMENTS)
    except (TypeError, ValueError) as error:
        raise InputError(
            "compare_fn must be a function of (best_eval_result, current_eval_result) that "
            f"returns True when the current one is better ({error})."
        ) from error
    return compare_fn


def write_evaluation(path: str, metrics: Metrics) -> None:
    """Keeps the numeric metrics: the others are serialized summaries."""
    arrays = {key: np.asarray(value) for key, value in metrics.items()}
    numbers = {key: each.tolist() for key, each in arrays.items() if each.dtype.kind in "biuf"}
    with open(path, "w") as file:
        json.dump({"format_version": _FORMAT_VERSION, "metrics": numbers}, file, indent=2)


def best_evaluation(export_base: str) -> Metrics | None:
    """The metrics of the newest loadable version with any: each was better than all before it."""
    for _, folder in reversed(list_versions(export_base)):
        path = os.path.join(folder, "assets.extra", EVALUATION_FILE)
        if tf.io.gfile.exists(path) and can_load(folder):
            return _read_evaluation(path)
    return None


def _read_evaluation(path: str) -> Metrics:
    try:
        with tf.io.gfile.GFile(path, "r") as file:
            record = json.loads(file.read())
        if record["format_version"] != _FORMAT_VERSION:
            raise ValueError(f"format {record['format_version']} is from a newer release")
        metrics = record["metrics"].items()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot read the best evaluation so far from {path} ({error}). "
            "Upgrade tf-finalizer, or delete that file to compare with an older version."
        ) from error
    return {key: np.array(value) if isinstance(value, list) else value for key, value in metrics}
