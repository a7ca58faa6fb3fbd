"""Compute a model's weights-only tensors once, export it, and prove the served answers right."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from finalizer.runtime.errors import (
    CheckError,
    FinalizerError,
    InputError,
    MismatchError,
    RequestError,
)

if TYPE_CHECKING:
    from finalizer.release.finalize import finalize, inspect
    from finalizer.release.publish import publish
    from finalizer.release.verify import verify
    from finalizer.serving.client import Client
    from finalizer.storage.graft import graft
    from finalizer.training.declarations import precompute, run_at_end
    from finalizer.training.exporter import FinalizeExporter, export_estimator
    from finalizer.training.finalize_callback import FinalizeCallback
    from finalizer.training.finalize_hook import FinalizeHook
    from finalizer.training.model_export import export_model
    from finalizer.training.restore_hook import RestoreHook
    from finalizer.training.update_hook import UpdateHook
    from finalizer.training.use_cache import use_cache

__version__ = "0.1.0"

__all__ = [
    "CheckError",
    "Client",
    "FinalizeCallback",
    "FinalizeExporter",
    "FinalizeHook",
    "FinalizerError",
    "InputError",
    "MismatchError",
    "RequestError",
    "RestoreHook",
    "UpdateHook",
    "export_estimator",
    "export_model",
    "finalize",
    "graft",
    "inspect",
    "precompute",
    "publish",
    "run_at_end",
    "use_cache",
    "verify",
]

# Imported on first use, because each of these loads TensorFlow.
_MODULE_OF = {
    "Client": "serving.client",
    "FinalizeCallback": "training.finalize_callback",
    "FinalizeExporter": "training.exporter",
    "FinalizeHook": "training.finalize_hook",
    "RestoreHook": "training.restore_hook",
    "UpdateHook": "training.update_hook",
    "export_estimator": "training.exporter",
    "export_model": "training.model_export",
    "finalize": "release.finalize",
    "graft": "storage.graft",
    "inspect": "release.finalize",
    "precompute": "training.declarations",
    "publish": "release.publish",
    "run_at_end": "training.declarations",
    "use_cache": "training.use_cache",
    "verify": "release.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'finalizer' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"finalizer.{_MODULE_OF[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
