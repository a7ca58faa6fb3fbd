"""Imports TensorFlow without its noise, and the packages that --import names."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import logging
import os
import warnings

from finalizer.base.errors import InputError
from finalizer.base.imports import quick_imports
from finalizer.base.progress import QUIET_LOGS

_ABSL_2023_LEVEL, _FATAL = "_ZN4absl12lts_2023012514SetMinLogLevelENS0_18LogSeverityAtLeastE", 3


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
