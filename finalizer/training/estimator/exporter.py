"""`export_estimator` and `FinalizeExporter`: from one checkpoint to a checked version folder."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.arguments import takes_arguments
from finalizer.base.errors import InputError, MismatchError
from finalizer.base.progress import log
from finalizer.measure.drift.report import CompareReport
from finalizer.release.export import finalize_and_publish
from finalizer.runtime.session import error_text
from finalizer.storage.checkpoint_copies import private_copy
from finalizer.storage.checkpoint_state import (
    MissingCheckpointError,
    canonical_path,
    latest_checkpoint,
    read_cached_keys,
    resolve_checkpoint,
)
from finalizer.storage.checkpoints import CheckpointReader, stored_step
from finalizer.storage.files import PathLike, as_path, remove_tree, temporary_folder
from finalizer.storage.versions import check_export_base, check_keep
from finalizer.training.chief import runs_exporters
from finalizer.training.estimator import best_export
from finalizer.training.estimator.availability import HAS_ESTIMATOR, require_estimator
from finalizer.training.estimator.reference_export import read_expressions_in_place
from finalizer.training.estimator.use_cache import build_spec
from finalizer.training.export_options import (
    existing_extra_files,
    export_options,
    extra_files,
    require_inputs,
    require_server,
    warn_of_absent_extra_files,
)
from finalizer.training.v1.declare.declared import Declarations, declarations_of
from finalizer.training.v1.internals import saved_objects

_Exporter: Any = tf.estimator.Exporter if HAS_ESTIMATOR else object


def export_estimator(
    estimator: Any,
    export_base: PathLike,
    serving_input_receiver_fn: Callable[[], Any],
    *,
    checkpoint_path: PathLike | None = None,
    assets_extra: Mapping[str, PathLike] | None = None,
    exports_to_keep: int | None = None,
    inputs: Any = None,
    server: str = "auto",
    verify: bool = True,
    **options: Any,
) -> str:
    """Publishes a finalized, checked export of one of an Estimator's checkpoints.

    The declared tensors are recomputed from that checkpoint, and the served answers are compared
    with those of the uncached graph.

    Args:
        estimator: A trained `tf.estimator.Estimator`.
        export_base: The folder of numbered versions.
        serving_input_receiver_fn: A function that returns a `ServingInputReceiver`.
        checkpoint_path: A prefix or a model folder. By default the latest checkpoint.
        assets_extra: `{name in assets.extra: source file}`.
        exports_to_keep: Delete older versions beyond this many. None keeps all.
        inputs, server, verify: As for `finalize`.
        **options: `exact`, `force`, `forbid`, `max_growth_bytes`, `images`, `tolerances`,
            `tables`, `products`, `within`, `tune` and `tune_seconds`, as for `finalize`.
            The thresholds and `kinds` of `compare`, as a gate against the newest
            version.

    Returns:
        The new version's folder.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so no version appeared. It is a
            `MismatchError` if the answers differ.
        FinalizerError: This TensorFlow has no tf.estimator.
    """
    require_estimator("export_estimator")
    if not isinstance(estimator, tf.compat.v1.estimator.Estimator):
        raise InputError(
            f"export_estimator takes a tf.estimator.Estimator, got {type(estimator).__name__}. "
            "For a Keras model or a tf.Module, use finalizer.export_model."
        )
    base = as_path(export_base)
    _check_arguments(serving_input_receiver_fn, assets_extra, exports_to_keep)
    check_export_base(base)
    rewriting, checks = export_options(inputs, server, verify, options)
    require_server(checks)
    require_inputs(checks)
    extras = existing_extra_files(assets_extra)
    prefix = resolve_checkpoint(estimator.model_dir if checkpoint_path is None else checkpoint_path)

    with temporary_folder(f"<export of {prefix}>") as scratch:
        checkpoint = private_copy(prefix, os.path.join(scratch, "checkpoint"))

        def export(name: str, caching: bool) -> tuple[str, Declarations]:
            folder = os.path.join(scratch, name)
            try:
                return _export(
                    estimator, serving_input_receiver_fn, checkpoint, folder, extras, caching
                )
            except (ValueError, tf.errors.OpError) as error:
                if not (cause := _session_error_behind(error)):
                    raise  # A fault in the model's own Python code keeps its traceback.
                raise InputError(
                    f"Cannot export {prefix}: {error_text(cause)} Check that this model wrote "
                    "that checkpoint, and that the declared tensors can be computed from it."
                ) from error

        source, declarations = export("cached", caching=True)
        reference = None
        if declarations.entries:
            reference, live = export("reference", caching=False)
            read_expressions_in_place(reference, live)
        step = stored_step(checkpoint)
        remove_tree(os.path.dirname(checkpoint))
        keys = declarations.keys()
        rewriting = dataclasses.replace(rewriting, declared=(*keys.precompute, *keys.run_at_end))
        version = finalize_and_publish(
            source,
            base,
            rewriting,
            checks,
            reference=reference,
            keep=exports_to_keep,
            made_from=canonical_path(prefix),
            step=step,
        )
    log.info("%s was made from the checkpoint %s.", version, prefix)
    return version


class FinalizeExporter(_Exporter):
    """A `tf.estimator.Exporter` that runs `export_estimator` after each evaluation.

    Args:
        name: The export base is MODEL_DIR/export/NAME.
        compare_fn: If given, export only when `compare_fn(best_eval_result, current_eval_result)`
            is true.
        serving_input_receiver_fn, assets_extra, exports_to_keep, inputs, server, verify, **options:
            As for `export_estimator`.

    Raises:
        InputError: An argument cannot be used.
        CheckError: The named server or image is not available.
        FinalizerError: This TensorFlow has no tf.estimator.
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any],
        *,
        assets_extra: Mapping[str, PathLike] | None = None,
        exports_to_keep: int | None = None,
        compare_fn: best_export.CompareFn | None = None,
        inputs: Any = None,
        server: str = "auto",
        verify: bool = True,
        **options: Any,
    ) -> None:
        require_estimator("FinalizeExporter")
        if not isinstance(name, str) or not name:
            raise InputError(f"FinalizeExporter needs a name for its folder, got {name!r}.")
        _check_arguments(serving_input_receiver_fn, assets_extra, exports_to_keep)
        _, checks = export_options(inputs, server, verify, options)
        if runs_exporters():  # The other tasks' machines need neither the server nor the files.
            require_server(checks)
            require_inputs(checks, before_training=True)
            warn_of_absent_extra_files(assets_extra)
        self._name = name
        self._receiver_fn = serving_input_receiver_fn
        self._assets_extra = dict(assets_extra or {})
        self._is_better = None if compare_fn is None else best_export.as_positional(compare_fn)
        self._options: dict[str, Any] = options | {
            "exports_to_keep": exports_to_keep,
            "inputs": inputs,
            "server": server,
            "verify": verify,
        }

    @property
    def name(self) -> str:
        return self._name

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
            extras = dict(self._assets_extra)
            if self._is_better and eval_result:
                record = os.path.join(scratch, best_export.EVALUATION_FILE)
                best_export.write_evaluation(record, eval_result)
                extras[best_export.EVALUATION_FILE] = record
            try:
                return export_estimator(
                    estimator,
                    export_path,
                    self._receiver_fn,
                    checkpoint_path=checkpoint_path,
                    assets_extra=extras,
                    **self._options,
                )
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


def _export(
    estimator: Any,
    receiver_fn: Callable[[], Any],
    checkpoint: str,
    folder: str,
    assets_extra: Mapping[str, str],
    caching: bool,
) -> tuple[str, Declarations]:
    """A stock export of the wrapped model function, and what that function declared."""
    declared = []

    def model_fn(features: Any, labels: Any, mode: str, config: Any) -> Any:
        spec = build_spec(
            lambda: estimator.model_fn(features, labels, mode, config),
            inputs=features,
            caching=caching,
            exporting=True,
        )
        declared.append(declarations_of(tf.compat.v1.get_default_graph()))
        _refuse_undeclared_targets(checkpoint, declared[-1])
        return spec

    wrapper = tf.estimator.Estimator(model_fn, config=estimator.config)
    exported = wrapper.export_saved_model(
        folder, receiver_fn, assets_extra=dict(assets_extra), checkpoint_path=checkpoint
    )
    return as_path(exported), declared[-1]


def _refuse_undeclared_targets(checkpoint: str, declarations: Declarations) -> None:
    """A variable that training fills at the end, and serving only loads, is usually stale."""
    filled = set(read_cached_keys(CheckpointReader(checkpoint)).run_at_end)
    if stale := sorted(
        filled.intersection(saved_objects(None)) - set(declarations.keys().run_at_end)
    ):
        raise InputError(
            f"The model calls run_at_end for {', '.join(stale)} in training but not in PREDICT "
            "mode, so an export could not recompute it. Call run_at_end in every mode."
        )


def _session_error_behind(error: BaseException | None) -> tf.errors.OpError | None:
    """The first failure of a session in a chain: an Estimator wraps those of a restore."""
    found = None
    while error is not None:
        if isinstance(error, tf.errors.OpError) and error.op is not None:
            found = error
        error = error.__context__
    return found


def _check_arguments(
    receiver_fn: object,
    assets_extra: Mapping[str, PathLike] | None,
    keep: object,
) -> None:
    if not takes_arguments(receiver_fn, 0):
        raise InputError(
            "serving_input_receiver_fn must be a function of no arguments that returns a "
            f"ServingInputReceiver, got {type(receiver_fn).__name__}. "
            "Pass the function without calling it."
        )
    check_keep(keep, "exports_to_keep")
    extra_files(assets_extra)
