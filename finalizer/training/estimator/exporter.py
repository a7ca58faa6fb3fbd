"""`FinalizeExporter`: `export_estimator` after each evaluation."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError, MismatchError
from finalizer.base.options import init_takes
from finalizer.base.progress import log
from finalizer.measure.drift.report import CompareReport
from finalizer.storage.checkpoint_state import (
    MissingCheckpointError,
    canonical_path,
    latest_checkpoint,
)
from finalizer.storage.files import PathLike, as_path
from finalizer.training.chief import runs_exporters
from finalizer.training.estimator import best_export
from finalizer.training.estimator.arguments import ExportArguments, ExporterArguments
from finalizer.training.estimator.availability import HAS_ESTIMATOR
from finalizer.training.estimator.export import export_checkpoint

_Exporter: Any = tf.estimator.Exporter if HAS_ESTIMATOR else object


class FinalizeExporter(_Exporter):
    """A `tf.estimator.Exporter` that runs `export_estimator` after each evaluation.

    Raises:
        InputError: An argument cannot be used.
        CheckError: The named server or image is not available.
        FinalizerError: This TensorFlow has no tf.estimator.
    """

    @init_takes(ExporterArguments)
    def __init__(self, given: ExporterArguments) -> None:
        """Refuses bad arguments now, before any training."""
        if runs_exporters():  # The other tasks' machines need neither the server nor the files.
            given.require_server_and_inputs()
            given.warn_of_absent_extra_files()
        self._given, compare_fn = given, given.compare_fn
        self._is_better = None if compare_fn is None else best_export.as_positional(compare_fn)

    @property
    def name(self) -> str:
        return self._given.name

    def export(
        self,
        estimator: Any,
        export_path: PathLike,
        checkpoint_path: PathLike | None,
        eval_result: best_export.Metrics | None,
        is_the_final_export: bool,
    ) -> str | None:
        """Returns the version folder, or None if this checkpoint is passed over."""
        # After an early stop `is_the_final_export` is never true, so every call exports.
        if not self._is_wanted(as_path(export_path), eval_result):
            log.info("Not exporting %s: it is no better than the last export.", checkpoint_path)
            return None
        with tempfile.TemporaryDirectory(prefix="finalizer-") as scratch:
            extras = self._given.extra_files()
            if self._is_better and eval_result:
                record = os.path.join(scratch, best_export.EVALUATION_FILE)
                best_export.write_evaluation(record, eval_result)
                extras[best_export.EVALUATION_FILE] = record
            arguments = self._given.to(
                ExportArguments,
                estimator=estimator,
                export_base=export_path,
                checkpoint_path=checkpoint_path,
                assets_extra=extras,
            )
            try:
                return export_checkpoint(arguments, is_final=is_the_final_export)
            except MismatchError as error:
                if is_the_final_export or not isinstance(error.report, CompareReport):
                    raise
                # Training may recover, and the newest version stays in service meanwhile.
                log.warning("Not exporting %s. %s", checkpoint_path, error)
                return None
            except MissingCheckpointError:
                if not _was_superseded(estimator, checkpoint_path):
                    raise
                log.warning(
                    "Not exporting %s: training deleted it during the evaluation. "
                    "Raise keep_checkpoint_max.",
                    checkpoint_path,
                )
                return None

    def _is_wanted(self, export_base: str, metrics: best_export.Metrics | None) -> bool:
        if self._is_better is None:
            return True
        if not metrics:
            raise InputError("A FinalizeExporter with a compare_fn needs the evaluation's metrics.")
        if np.isnan(metrics.get("loss", 0.0)).any():
            return False  # As the first export it would win every later comparison.
        best = best_export.best_evaluation(export_base)
        return best is None or bool(self._is_better(best, metrics))


def _was_superseded(estimator: Any, checkpoint_path: PathLike | None) -> bool:
    """Whether a newer checkpoint of the same folder is there for the next evaluation."""
    latest = latest_checkpoint(estimator.model_dir)
    if checkpoint_path is None or latest is None:
        return False
    gone, newer = canonical_path(checkpoint_path), canonical_path(latest)
    return gone != newer and os.path.dirname(gone) == os.path.dirname(newer)
