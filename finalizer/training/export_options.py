"""The options that the Estimator and Keras exporters share, and their checks before any work."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import PurePosixPath

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.options import option
from finalizer.base.progress import log
from finalizer.inputs.python_values import checked_groups
from finalizer.release.options.shared import ExportOptions
from finalizer.serving.servers import choose_servers
from finalizer.storage.files import PathLike, as_path


class ExporterOptions(ExportOptions):
    assets_extra: Mapping[str, PathLike] | None = option(
        "Files to add to each version: {name in assets.extra: source file}.", default=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.verify and not isinstance(self.inputs, str | os.PathLike | None):
            checked_groups(self.inputs)
        object.__setattr__(self, "assets_extra", self.extra_files())

    def require_server_and_inputs(self) -> None:
        """Refuses a named server that is absent, and a missing or empty file. Pulls an image."""
        if self.verify and (self.server != "auto" or self.images):
            choose_servers(self.server, self.images)
        if not self.verify or not isinstance(self.inputs, str | os.PathLike):
            return
        path = as_path(self.inputs)
        if tf.io.gfile.isdir(path):
            raise InputError(f"inputs names the folder {path}. Pass a file's path.")
        if not tf.io.gfile.exists(path):
            raise InputError(f"inputs names {path}, which does not exist. Correct the path.")
        if not tf.io.gfile.stat(path).length:
            raise InputError(f"inputs names {path}, which is empty. Write the requests first.")

    def extra_files(self) -> dict[str, str]:
        """The source file for each name in assets.extra. Training may have yet to write it."""
        if not isinstance(self.assets_extra, Mapping | None):
            raise InputError("assets_extra must be a dict of {name in assets.extra: source file}.")
        for name in self.assets_extra or {}:
            path = PurePosixPath(name if isinstance(name, str) else "")
            if not path.parts or path.is_absolute() or ".." in path.parts:
                raise InputError(f"assets_extra names {name!r}. Use a path inside assets.extra.")
        return {name: as_path(source) for name, source in (self.assets_extra or {}).items()}

    def require_extra_files(self) -> None:
        for source in self.extra_files().values():
            if not tf.io.gfile.exists(source) or tf.io.gfile.isdir(source):
                raise InputError(
                    f"assets_extra names {source}, which is not a file. Correct the path."
                )

    def warn_of_absent_extra_files(self) -> None:
        for source in self.extra_files().values():
            if not tf.io.gfile.exists(source):
                log.warning(
                    "assets_extra names %s, which does not exist. The export will fail unless "
                    "training writes it.",
                    source,
                )
