"""`export_model`: from a Keras model or a tf.Module in memory to a checked version folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.check.tolerances import checked_tolerances
from finalizer.inputs.read import read_inputs
from finalizer.release.export import finalize_and_publish
from finalizer.rewrite.pipeline import rewrite
from finalizer.runtime.meta_graph import signatures_of
from finalizer.storage.checkpoint_state import canonical_path
from finalizer.storage.files import PathLike, as_path, staging_folder
from finalizer.storage.saved_model import open_saved_model
from finalizer.storage.versioning.versions import check_export_base, contains
from finalizer.training.chief import is_chief_by_environment
from finalizer.training.export_options import (
    existing_extra_files,
    export_options,
    extra_files,
    require_inputs,
    require_server,
)
from finalizer.training.failed_checkpoints import adding_to_errors, kept_at
from finalizer.training.keras.checkpoint import (
    accept_checkpoint,
    save_final_checkpoint,
    try_checkpoint,
)
from finalizer.training.keras.input_specs import as_specs
from finalizer.training.keras.jax_backend import through_jax2tf
from finalizer.training.keras.parts import runs_on_jax
from finalizer.training.keras.requirements import check_model, is_distributed
from finalizer.training.keras.saving import save_plain
from finalizer.training.keras.signatures import endpoints_of, given_signatures


def export_model(
    model: Any,
    export_base: PathLike,
    *,
    input_signature: Any = None,
    signatures: Any = None,
    checkpoint_dir: PathLike | None = None,
    save_checkpoint: bool = True,
    assets_extra: Mapping[str, PathLike] | None = None,
    exports_to_keep: int | None = None,
    is_chief: bool | None = None,
    inputs: Any = None,
    server: str = "auto",
    verify: bool = True,
    **options: Any,
) -> str | None:
    """Saves a final checkpoint, then publishes a finalized, checked export of the current weights.

    Args:
        model: A Keras model or a `tf.Module`. It is not changed.
        export_base: The folder of numbered versions.
        input_signature: A spec for each argument of the model's call. By default the model's own.
        signatures: Functions to export in place of that call: one, or a dict by name. Each is a
            `tf.function` with an input signature, or a pair (function, input signature).
        checkpoint_dir: Where the checkpoint goes. By default EXPORT_BASE/checkpoints.
        save_checkpoint: False writes no checkpoint.
        is_chief: Whether this process writes. By default TF_CONFIG decides.
        assets_extra: `{name in assets.extra: source file}`.
        exports_to_keep: Delete older versions beyond this many. None keeps all.
        inputs, server, verify: As for `finalize`.
        **options: `exact`, `force`, `forbid`, `max_growth_bytes`, `images`, `tolerances`,
            `tables`, `products`, `within`, `tune` and `tune_seconds`, as for `finalize`.
            The thresholds and `kinds` of `compare`, as a gate against the version in
            service. `warmup`, as for `publish`.

    Returns:
        The new version's folder, or None on a worker that is not the chief.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so no version appeared. It is a
            `MismatchError` if the answers differ.
    """
    export = ModelExport(
        export_base=export_base,
        input_signature=input_signature,
        signatures=signatures,
        checkpoint_dir=checkpoint_dir,
        save_checkpoint=save_checkpoint,
        assets_extra=assets_extra,
        exports_to_keep=exports_to_keep,
        is_chief=is_chief,
        inputs=inputs,
        server=server,
        verify=verify,
        options=options,
    )
    with export.plain_export(model) as source:
        export.checkpoint(model)
        with export.naming_the_checkpoint():
            return export.publish(source, model)


@dataclass
class ModelExport:
    """The arguments of an export, refused at once if they are bad, and its steps."""

    export_base: PathLike
    input_signature: Any
    signatures: Any
    checkpoint_dir: PathLike | None
    save_checkpoint: bool
    assets_extra: Mapping[str, PathLike] | None
    exports_to_keep: int | None
    is_chief: bool | None
    inputs: Any
    server: str
    verify: bool
    options: dict[str, Any]
    checkpoint_path: str | None = field(init=False, default=None)
    _is_set_apart: bool = field(init=False, default=False)
    _base: str = field(init=False)
    _checkpoints: str = field(init=False)

    def __post_init__(self) -> None:
        self._base = as_path(self.export_base)
        default = os.path.join(self._base, "checkpoints")
        self._checkpoints = default if self.checkpoint_dir is None else as_path(self.checkpoint_dir)
        self._rewriting, self._checks = export_options(
            self.inputs, self.server, self.verify, self.options
        )
        if self.signatures is not None and self.input_signature is not None:
            raise InputError(
                "Give signatures or input_signature, not both. To export the model's own call "
                "among others, put (model, input_signature) in signatures."
            )
        if self.signatures is not None:
            given_signatures(self.signatures)
        if self.input_signature is not None:
            as_specs(self.input_signature)
        check_export_base(self._base, self.exports_to_keep)
        self._check_checkpoint_dir()
        extra_files(self.assets_extra)

    def _check_checkpoint_dir(self) -> None:
        if self.checkpoint_dir is not None and not self.save_checkpoint:
            raise InputError("checkpoint_dir is given, but save_checkpoint is off. Drop one.")
        if contains(self._base, self._checkpoints):
            inside = canonical_path(self._checkpoints).removeprefix(canonical_path(self._base))
            if (
                inside.replace(os.sep, "/")
                .lstrip("/")
                .partition("/")[0]
                .strip()
                .lstrip("+-")
                .isdigit()
            ):
                raise InputError(
                    f"A server would take {self._checkpoints} for a version of {self._base}. "
                    "Choose a checkpoint_dir that is not a number there."
                )

    @property
    def writes(self) -> bool:
        return is_chief_by_environment() if self.is_chief is None else self.is_chief

    def check_surroundings(self) -> None:
        """Refuses a server that is not there, a missing file, and a folder that is not writable."""
        if not self.writes:
            return
        require_server(self._checks)
        require_inputs(self._checks)
        existing_extra_files(self.assets_extra)
        for folder in [self._base, *([self._checkpoints] if self.save_checkpoint else [])]:
            with staging_folder(folder):
                pass

    @contextmanager
    def plain_export(self, model: Any, batch_spec: Any = None) -> Iterator[str | None]:
        """A temporary SavedModel that the arguments are known to fit. None but on the chief."""
        check_model(model)
        self.check_surroundings()
        if not self.writes and not is_distributed(model):
            yield None
            return
        endpoints = endpoints_of(model, self.signatures, self.input_signature, batch_spec)
        if runs_on_jax(model):
            endpoints = through_jax2tf(model, endpoints)
        with (
            staging_folder(self._base) if self.writes else tempfile.TemporaryDirectory() as scratch
        ):
            source = os.path.join(scratch, "source")
            save_plain(model, endpoints, source)
            if self.writes:
                self._complete(source)
            yield source if self.writes else None

    def _complete(self, source: str) -> None:
        for name, original in extra_files(self.assets_extra).items():
            copy = os.path.join(source, "assets.extra", name)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            tf.io.gfile.copy(original, copy)
        if self._checks:
            signatures = signatures_of(open_saved_model(source).meta_graph)
            read_inputs(self.inputs, signatures)
            checked_tolerances(self._checks.tolerances, signatures)

    def rehearse(self, model: Any, batch_spec: Any) -> None:
        """Raises what an export would raise about its arguments, and leaves nothing behind."""
        with self.plain_export(model, batch_spec) as source:
            if source and (self._rewriting.force or self._rewriting.forbid):
                rewrite(open_saved_model(source), self._rewriting)
        if self.save_checkpoint and (self.writes or is_distributed(model)):
            try_checkpoint(model)

    def checkpoint(self, model: Any, *, has_failed: bool = False) -> None:
        """Before a gate it is set apart, so that no kill can leave it the latest unjudged."""
        self.checkpoint_path, self._is_set_apart = None, False
        if self.save_checkpoint and self.writes:
            is_accepted = not has_failed and not (self._checks and self._checks.gate)
            path = save_final_checkpoint(model, self._checkpoints, is_accepted=is_accepted)
            self.checkpoint_path, self._is_set_apart = path, not is_accepted
            log.info("Saved the final checkpoint %s.", path)
        elif self.save_checkpoint and is_distributed(model):
            try_checkpoint(model)

    def naming_the_checkpoint(self) -> AbstractContextManager[None]:
        return adding_to_errors(
            lambda: kept_at(self.checkpoint_path) if self._is_set_apart else None
        )

    def publish(self, source: str | None, model: Any) -> str | None:
        if source is None:
            return None
        steps: Any = getattr(getattr(model, "optimizer", None), "iterations", None)
        version = finalize_and_publish(
            source,
            self._base,
            self._rewriting,
            self._checks,
            keep=self.exports_to_keep,
            warmup=self.options.get("warmup", True),
            made_from=self.checkpoint_path or str(getattr(model, "name", type(model).__name__)),
            step=int(steps.numpy()) if hasattr(steps, "numpy") else None,
        )
        if self.checkpoint_path and self._is_set_apart:
            self._is_set_apart = False
            self.checkpoint_path = accept_checkpoint(self.checkpoint_path)
            log.info("The final checkpoint is accepted, and is now %s.", self.checkpoint_path)
        return version
