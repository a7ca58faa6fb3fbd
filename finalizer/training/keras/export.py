"""`export_model`: from a Keras model or a tf.Module in memory to a checked version folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf

from finalizer.base.options import takes
from finalizer.base.progress import log
from finalizer.check.tolerances import checked_tolerances
from finalizer.inputs.read import read_inputs, reading_once
from finalizer.release.export import finalize_and_publish
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.pipeline import rewrite
from finalizer.runtime.meta_graph import signatures_of
from finalizer.storage.files import as_path, staging_folder
from finalizer.storage.saved_model import open_saved_model
from finalizer.training.chief import is_chief_by_environment
from finalizer.training.failed_checkpoints import adding_to_errors, kept_at
from finalizer.training.keras.arguments import CallbackArguments, ExportArguments
from finalizer.training.keras.checkpoint import (
    accept_checkpoint,
    save_final_checkpoint,
    try_checkpoint,
)
from finalizer.training.keras.jax_backend import through_jax2tf
from finalizer.training.keras.parts import runs_on_jax
from finalizer.training.keras.requirements import check_model, is_distributed
from finalizer.training.keras.saving import save_plain
from finalizer.training.keras.signatures import endpoints_of


@takes(ExportArguments)
def export_model(given: ExportArguments) -> str | None:
    """Saves a final checkpoint, then publishes a finalized, checked export of the current weights.

    The thresholds are a gate against the version in service, as in `compare`.

    Returns:
        The new version's folder, or None on a worker that is not the chief.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so no version appeared. It is a
            `MismatchError` if the answers differ.
    """
    export, model = ModelExport(given), given.model
    with export.plain_export(model) as source:
        export.checkpoint(model)
        with export.naming_the_checkpoint():
            return export.publish(source, model)


class ModelExport:
    """The steps of an export."""

    def __init__(self, given: CallbackArguments) -> None:
        self._given, self._base = given, as_path(given.export_base)
        self.checkpoint_path: str | None = None
        self._is_set_apart = False

    @property
    def writes(self) -> bool:
        return is_chief_by_environment() if self._given.is_chief is None else self._given.is_chief

    def check_surroundings(self) -> None:
        """Refuses a server that is not there, a missing file, and a folder that is not writable."""
        if not self.writes:
            return
        given = self._given
        given.require_server_and_inputs()
        given.require_extra_files()
        for folder in [self._base, *([given.checkpoint_folder] if given.save_checkpoint else [])]:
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
        endpoints = endpoints_of(
            model, self._given.signatures, self._given.input_signature, batch_spec
        )
        if runs_on_jax(model):
            endpoints = through_jax2tf(model, endpoints)
        place = staging_folder(self._base) if self.writes else tempfile.TemporaryDirectory()
        with place as scratch, reading_once():
            source = os.path.join(scratch, "source")
            save_plain(model, endpoints, source)
            if self.writes:
                self._complete(source)
            yield source if self.writes else None

    def _complete(self, source: str) -> None:
        for name, original in self._given.extra_files().items():
            copy = os.path.join(source, "assets.extra", name)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            tf.io.gfile.copy(original, copy)
        if self._given.verify:
            signatures = signatures_of(open_saved_model(source).meta_graph)
            read_inputs(self._given.inputs, signatures)
            checked_tolerances(self._given.tolerances, signatures)

    def rehearse(self, model: Any, batch_spec: Any) -> None:
        """Raises what an export would raise about its arguments, and leaves nothing behind."""
        with self.plain_export(model, batch_spec) as source:
            if source and (self._given.force or self._given.forbid):
                rewrite(open_saved_model(source), self._given.to(RewriteOptions))
        if self._given.save_checkpoint and (self.writes or is_distributed(model)):
            try_checkpoint(model)

    def checkpoint(self, model: Any, *, has_failed: bool = False) -> None:
        """Before a gate it is set apart, so that no kill can leave it the latest unjudged."""
        self.checkpoint_path, self._is_set_apart = None, False
        if self._given.save_checkpoint and self.writes:
            is_accepted = not has_failed and not self._given.thresholds
            path = save_final_checkpoint(
                model, self._given.checkpoint_folder, is_accepted=is_accepted
            )
            self.checkpoint_path, self._is_set_apart = path, not is_accepted
            log.info("Saved the final checkpoint %s.", path)
        elif self._given.save_checkpoint and is_distributed(model):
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
            self._given,
            made_from=self.checkpoint_path or str(getattr(model, "name", type(model).__name__)),
            step=int(steps.numpy()) if hasattr(steps, "numpy") else None,
        )
        if self.checkpoint_path and self._is_set_apart:
            self._is_set_apart = False
            self.checkpoint_path = accept_checkpoint(self.checkpoint_path)
            log.info("The final checkpoint is accepted, and is now %s.", self.checkpoint_path)
        return version
