"""Imports TensorFlow late, sooner and without its noise, in a process that is ours."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

# TensorFlow imports these if it can, for Keras and TensorFlow Lite. A session needs none of them.
_OPTIONAL = ("keras.src.optimizers", "tf_keras.src.optimizers", "jax", "scipy", "pandas")

_importer: ContextVar[Callable[[], None] | None] = ContextVar("importer", default=None)


def import_tensorflow() -> Any:
    """For code that seldom needs it. Call this before importing a module that does."""
    if "tensorflow" not in sys.modules and (importer := _importer.get()):
        importer()
    return importlib.import_module("tensorflow")


@contextlib.contextmanager
def importing_tensorflow_with(importer: Callable[[], None]) -> Iterator[None]:
    token = _importer.set(importer)
    try:
        yield
    finally:
        _importer.reset(token)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Hides those packages until the block ends, and exempts what it imports from collection."""
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
