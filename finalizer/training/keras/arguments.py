"""The arguments of `export_model` and `FinalizeCallback`."""

from __future__ import annotations

import os
import re
from typing import Any

from finalizer.base.errors import InputError
from finalizer.base.options import Options, option
from finalizer.storage.checkpoint_state import canonical_path
from finalizer.storage.files import PathLike, as_path
from finalizer.storage.versioning.versions import check_export_base, contains
from finalizer.training.export_options import ExporterOptions
from finalizer.training.keras.input_specs import as_specs
from finalizer.training.keras.signatures import given_signatures


class CallbackArguments(ExporterOptions):
    export_base: PathLike = option("The folder of numbered versions.", kw_only=False)
    input_signature: Any = option(
        "A spec for each argument of the model's call. By default the model's own.", default=None
    )
    signatures: Any = option(
        "Functions to export in place of that call: one, or a dict by name. Each is a "
        "`tf.function` with an input signature, or a pair (function, input signature).",
        default=None,
    )
    checkpoint_dir: PathLike | None = option(
        "Where the final checkpoint goes. By default EXPORT_BASE/checkpoints.", default=None
    )
    save_checkpoint: bool = option("False writes no checkpoint.", default=True, flag=None)
    is_chief: bool | None = option(
        "Whether this process writes. By default TF_CONFIG decides.", default=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.signatures is not None and self.input_signature is not None:
            raise InputError(
                "Give signatures or input_signature, not both. To export the model's own call "
                "among others, put (model, input_signature) in signatures."
            )
        if self.signatures is not None:
            given_signatures(self.signatures)
        if self.input_signature is not None:
            as_specs(self.input_signature)
        check_export_base(base := as_path(self.export_base))
        if self.checkpoint_dir is not None and not self.save_checkpoint:
            raise InputError("checkpoint_dir is given, but save_checkpoint is off. Drop one.")
        if contains(base, folder := self.checkpoint_folder):
            inside = canonical_path(folder).removeprefix(canonical_path(base))
            if re.match(r"/*\s*[+-]*\d+\s*(/|$)", inside.replace(os.sep, "/")):
                raise InputError(
                    f"A server would take {folder} for a version of {base}. "
                    "Choose a checkpoint_dir whose name there is not a number."
                )

    @property
    def checkpoint_folder(self) -> str:
        if self.checkpoint_dir is None:
            return os.path.join(as_path(self.export_base), "checkpoints")
        return as_path(self.checkpoint_dir)


class _Model(Options):
    model: Any = option("A Keras model or a `tf.Module`. It is not changed.", kw_only=False)


class ExportArguments(CallbackArguments, _Model):
    pass
