"""Compute a model's weights-only tensors once, export it, and prove the served answers right.

The names in `__all__` are the public API. Every module below this one is internal, and may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from finalizer.base.errors import (
    CheckError,
    FinalizerError,
    InputError,
    MismatchError,
    RequestError,
)

if TYPE_CHECKING:
    from finalizer.check.report import OutputReport, SignatureReport, VerifyReport
    from finalizer.measure.drift.report import CompareReport
    from finalizer.measure.speed.report import BenchReport
    from finalizer.release.benchmark import bench
    from finalizer.release.build import FinalizeReport
    from finalizer.release.comparison import compare
    from finalizer.release.finalize import finalize, inspect
    from finalizer.release.grafting import GraftReport, graft
    from finalizer.release.publishing.history import (
        RollbackReport,
        Version,
        VersionsReport,
        rollback,
        versions,
    )
    from finalizer.release.publishing.publish import publish
    from finalizer.release.verify import verify
    from finalizer.serving.client import Client
    from finalizer.serving.embedded.serve import serve
    from finalizer.training.estimator.export import export_estimator
    from finalizer.training.estimator.exporter import FinalizeExporter
    from finalizer.training.estimator.use_cache import use_cache
    from finalizer.training.keras.callback import FinalizeCallback
    from finalizer.training.keras.export import export_model
    from finalizer.training.v1.declare.api import precompute, run_at_end
    from finalizer.training.v1.hooks.finalize_hook import FinalizeHook
    from finalizer.training.v1.hooks.restore_hook import RestoreHook
    from finalizer.training.v1.hooks.update_hook import UpdateHook
    from finalizer.training.v1.hooks.updater import UpdateContext

__version__ = "0.1.0"

__all__ = [
    "BenchReport",
    "CheckError",
    "Client",
    "CompareReport",
    "FinalizeCallback",
    "FinalizeExporter",
    "FinalizeHook",
    "FinalizeReport",
    "FinalizerError",
    "GraftReport",
    "InputError",
    "MismatchError",
    "OutputReport",
    "RequestError",
    "RestoreHook",
    "RollbackReport",
    "SignatureReport",
    "UpdateContext",
    "UpdateHook",
    "VerifyReport",
    "Version",
    "VersionsReport",
    "bench",
    "compare",
    "export_estimator",
    "export_model",
    "finalize",
    "graft",
    "inspect",
    "precompute",
    "publish",
    "rollback",
    "run_at_end",
    "serve",
    "use_cache",
    "verify",
    "versions",
]

# Imported on first use, because each of these loads TensorFlow.
_MODULE_OF = {
    "BenchReport": "measure.speed.report",
    "Client": "serving.client",
    "CompareReport": "measure.drift.report",
    "FinalizeCallback": "training.keras.callback",
    "FinalizeExporter": "training.estimator.exporter",
    "FinalizeHook": "training.v1.hooks.finalize_hook",
    "FinalizeReport": "release.build",
    "GraftReport": "release.grafting",
    "OutputReport": "check.report",
    "RestoreHook": "training.v1.hooks.restore_hook",
    "SignatureReport": "check.report",
    "UpdateContext": "training.v1.hooks.updater",
    "RollbackReport": "release.publishing.history",
    "UpdateHook": "training.v1.hooks.update_hook",
    "VerifyReport": "check.report",
    "Version": "release.publishing.history",
    "VersionsReport": "release.publishing.history",
    "bench": "release.benchmark",
    "compare": "release.comparison",
    "export_estimator": "training.estimator.export",
    "export_model": "training.keras.export",
    "finalize": "release.finalize",
    "graft": "release.grafting",
    "inspect": "release.finalize",
    "precompute": "training.v1.declare.api",
    "publish": "release.publishing.publish",
    "rollback": "release.publishing.history",
    "run_at_end": "training.v1.declare.api",
    "serve": "serving.embedded.serve",
    "use_cache": "training.estimator.use_cache",
    "verify": "release.verify",
    "versions": "release.publishing.history",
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
