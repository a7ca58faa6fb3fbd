"""Imports TensorFlow sooner, in a process that is ours and not a user's."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator

# TensorFlow imports these if it can, for Keras and TensorFlow Lite. A session needs none of them.
_OPTIONAL = ("keras.src.optimizers", "tf_keras.src.optimizers", "jax", "scipy", "pandas")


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
