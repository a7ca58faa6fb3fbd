"""`export_estimator`: from one checkpoint to a checked version folder."""

from __future__ import annotations

import os
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError, MismatchError
from finalizer.base.options import takes
from finalizer.base.progress import log
from finalizer.measure.drift.report import CompareReport
from finalizer.release.export import finalize_and_publish
from finalizer.runtime.session import error_text
from finalizer.storage.checkpoint_copies import private_copy
from finalizer.storage.checkpoint_state import (
    canonical_path,
    read_cached_keys,
    resolve_checkpoint,
)
from finalizer.storage.checkpoints import CheckpointReader, stored_step
from finalizer.storage.files import as_path, remove_tree, temporary_folder
from finalizer.storage.versioning.versions import check_export_base
from finalizer.training.estimator.arguments import ExportArguments
from finalizer.training.estimator.kept_checkpoints import KeptCheckpoints
from finalizer.training.estimator.reference_export import read_expressions_in_place
from finalizer.training.estimator.use_cache import build_spec
from finalizer.training.v1.declare.declared import Declarations, declarations_of
from finalizer.training.v1.internals import saved_objects


@takes(ExportArguments)
def export_estimator(given: ExportArguments) -> str:
    """Publishes a finalized, checked export of one of an Estimator's checkpoints.

    The declared tensors are recomputed from that checkpoint, and the served answers are compared
    with those of the uncached graph. The thresholds are a gate against the version in service.

    Returns:
        The new version's folder.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so no version appeared. It is a
            `MismatchError` if the answers differ.
        FinalizerError: This TensorFlow has no tf.estimator.
    """
    return export_checkpoint(given, is_final=True)


def export_checkpoint(given: ExportArguments, *, is_final: bool) -> str:
    """Unless `is_final`, training goes on, so a checkpoint that fails the gate is not kept."""
    estimator, base, path = given.estimator, as_path(given.export_base), given.checkpoint_path
    if not isinstance(estimator, tf.compat.v1.estimator.Estimator):
        raise InputError(
            f"export_estimator takes a tf.estimator.Estimator, got {type(estimator).__name__}. "
            "For a Keras model or a tf.Module, use finalizer.export_model."
        )
    check_export_base(base)
    given.require_server_and_inputs()
    given.require_extra_files()
    prefix = resolve_checkpoint(estimator.model_dir if path is None else path)

    with temporary_folder(f"<export of {prefix}>") as scratch:
        checkpoint = private_copy(prefix, os.path.join(scratch, "checkpoint"))

        def export(name: str, caching: bool) -> tuple[str, Declarations]:
            folder = os.path.join(scratch, name)
            try:
                return _export(given, checkpoint, folder, caching)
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
        kept = KeptCheckpoints(base, is_gated=bool(given.thresholds))
        if not kept:
            remove_tree(os.path.dirname(checkpoint))
        keys = declarations.keys()
        try:
            version = finalize_and_publish(
                source,
                base,
                given,
                reference=reference,
                declared=(*keys.precompute, *keys.run_at_end),
                made_from=canonical_path(prefix),
                step=step,
            )
        except MismatchError as error:
            if is_final and isinstance(error.report, CompareReport):
                error.args = (f"{error}\n{kept.reject(checkpoint, step)}",)
            raise
        if kept:
            kept.accept(checkpoint, step)
    log.info("%s was made from the checkpoint %s.", version, prefix)
    return version


def _export(
    given: ExportArguments, checkpoint: str, folder: str, caching: bool
) -> tuple[str, Declarations]:
    """A stock export of the wrapped model function, and what that function declared."""
    estimator, declared = given.estimator, []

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
        folder,
        given.serving_input_receiver_fn,
        assets_extra=given.extra_files(),
        checkpoint_path=checkpoint,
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
