"""Checks of the arguments that the Estimator and Keras exporters share, made before any work."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.check.options import CheckOptions
from finalizer.check.thresholds import OPTION_OF, Thresholds, require_check_for
from finalizer.inputs.python_values import python_requests
from finalizer.release.options.conflicts import refuse_conflicts
from finalizer.release.warmup import check_warmup
from finalizer.rewrite.options import RewriteOptions
from finalizer.serving.servers import choose_servers
from finalizer.storage.files import PathLike, as_path

_REWRITE_OPTIONS = (
    "exact",
    "force",
    "forbid",
    "max_growth_bytes",
    "tables",
    "products",
    "within",
    "tune",
    "tune_seconds",
)
_CHECK_OPTIONS = ("images", "tolerances")
_GATE_OPTIONS = (*OPTION_OF.values(), "kinds")


def export_options(
    inputs: Any, server: str, verify: bool, options: Mapping[str, Any]
) -> tuple[RewriteOptions, CheckOptions | None]:
    """An exporter's keyword arguments, validated. Without `verify`, nothing is checked."""
    known = (*_REWRITE_OPTIONS, *_CHECK_OPTIONS, *_GATE_OPTIONS, "warmup")
    if unknown := sorted(set(options) - set(known)):
        raise InputError(f"Unknown option {unknown[0]!r}. The options are {', '.join(known)}.")
    for_rewrite = {name: options[name] for name in _REWRITE_OPTIONS if name in options}
    for_check = {name: options[name] for name in _CHECK_OPTIONS if name in options}
    gate = Thresholds(**{name: options[name] for name in _GATE_OPTIONS if name in options})
    require_check_for(gate, verify)
    check_warmup(options.get("warmup", True), inputs if verify else None)
    checks = CheckOptions(inputs, server, for_serving=True, gate=gate, **for_check)
    if verify and inputs is not None and not isinstance(inputs, str | os.PathLike):
        python_requests(inputs)
    chosen = RewriteOptions(**for_rewrite), checks if verify else None
    refuse_conflicts(*chosen)
    return chosen


def require_server(checks: CheckOptions | None) -> None:
    """Refuses a server that is named but absent, and pulls a named image."""
    if checks and (checks.server != "auto" or checks.images):
        choose_servers(checks.server, checks.images)


def require_inputs(checks: CheckOptions | None) -> None:
    """Refuses `inputs` that name no file, or an empty one."""
    if not checks or not isinstance(checks.inputs, str | os.PathLike):
        return
    path = as_path(checks.inputs)
    if tf.io.gfile.isdir(path):
        raise InputError(f"inputs names the folder {path}. Pass a file's path.")
    if not tf.io.gfile.exists(path):
        raise InputError(f"inputs names {path}, which does not exist. Correct the path.")
    if not tf.io.gfile.stat(path).length:
        raise InputError(f"inputs names {path}, which is empty. Write the requests first.")


def warn_of_absent_extra_files(assets_extra: Mapping[str, PathLike] | None) -> None:
    for source in extra_files(assets_extra).values():
        if not tf.io.gfile.exists(source):
            log.warning(
                "assets_extra names %s, which does not exist. The export will fail unless "
                "training writes it.",
                source,
            )


def extra_files(assets_extra: Mapping[str, PathLike] | None) -> dict[str, str]:
    """The source file for each name in assets.extra. Training may have yet to write it."""
    if not isinstance(assets_extra, Mapping | None):
        raise InputError("assets_extra must be a dict of {name in assets.extra: source file}.")
    for name in assets_extra or {}:
        path = PurePosixPath(name if isinstance(name, str) else "")
        if not path.parts or path.is_absolute() or ".." in path.parts:
            raise InputError(f"assets_extra names {name!r}. Use a path inside assets.extra.")
    return {name: as_path(source) for name, source in (assets_extra or {}).items()}


def existing_extra_files(assets_extra: Mapping[str, PathLike] | None) -> dict[str, str]:
    files = extra_files(assets_extra)
    for source in files.values():
        if not tf.io.gfile.exists(source) or tf.io.gfile.isdir(source):
            raise InputError(f"assets_extra names {source}, which is not a file. Correct the path.")
    return files
