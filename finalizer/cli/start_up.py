"""Finds a mistyped path before TensorFlow is imported, and then imports that without its noise."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import logging
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from finalizer.base.errors import InputError
from finalizer.base.imports import quick_imports
from finalizer.base.progress import QUIET_LOGS
from finalizer.storage.files import as_path, refuse_dangling_link

_NO_MODEL = "{} does not exist. Pass the folder that holds saved_model.pb, or a Keras file."
_IF_MISSING = {
    **dict.fromkeys(("source", "model", "reference"), _NO_MODEL),
    "inputs": "Cannot read the inputs {}: No such file or directory. Pass a file's path.",
}
_SCHEME = re.compile(r"[\w+.-]{2,}:/")
_ABSL_2023_LEVEL, _FATAL = "_ZN4absl12lts_2023012514SetMinLogLevelENS0_18LogSeverityAtLeastE", 3


def refuse_missing_paths(parameters: Mapping[str, Any]) -> None:
    """Whatever is there, such as a checkpoint with that prefix, is for the library to judge."""
    for name, message in _IF_MISSING.items():
        if (given := parameters.get(name)) and not _SCHEME.match(given):
            refuse_dangling_link(path := as_path(given))
            if _is_missing(path) and _is_missing(f"{path}.index"):
                raise InputError(message.format(path))


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def import_quietly(*, may_need_keras: bool) -> None:
    os.environ.update(QUIET_LOGS)
    warnings.simplefilter("ignore")
    # Some start-up lines are written straight to the descriptor, whatever the log level.
    saved = os.dup(2)
    try:
        with (
            open(os.devnull, "w") as sink,
            contextlib.nullcontext() if may_need_keras else quick_imports(),
        ):
            os.dup2(sink.fileno(), 2)
            import tensorflow as tf

            tf.config.list_physical_devices()
    finally:
        os.dup2(saved, 2)
        os.close(saved)
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)
    _quiet_abseil(tf.sysconfig.get_lib())


def _quiet_abseil(folder: str) -> None:
    """TensorFlow 2.15 logs partly through Abseil, which TF_CPP_MIN_LOG_LEVEL does not reach."""
    with contextlib.suppress(OSError, AttributeError):  # Another build, without that library.
        ctypes.CDLL(os.path.join(folder, "libtensorflow_framework.so.2"))[_ABSL_2023_LEVEL](_FATAL)


def import_package(package: str) -> None:
    try:
        importlib.import_module(package)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import {package!r}: {error}. Install it beside finalizer, or check the name."
        ) from error
