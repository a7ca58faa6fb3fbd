"""Replaces weights in a trained model's latest checkpoint, by writing a new one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.options import takes
from finalizer.base.progress import log, track
from finalizer.base.text import printable
from finalizer.mapping.assignable import describe_value
from finalizer.mapping.catalog import Entry, entries_of
from finalizer.mapping.rules import LoadPlan, make_plan, parse_rules
from finalizer.mapping.values import fit_values, refuse_new_nan
from finalizer.release.options.replacing import GraftArguments
from finalizer.release.reports import GraftReport
from finalizer.runtime.session import Array, Arrays, plain_config
from finalizer.storage import checkpoint_state as state
from finalizer.storage.checkpoint_copies import read_back
from finalizer.storage.checkpoints import CheckpointReader, write_checkpoint
from finalizer.storage.files import as_path, refuse_dangling_link
from finalizer.storage.write_errors import writing_in


class Grafted(str):
    """A checkpoint's prefix, with the `report` of the graft that made it."""

    report: GraftReport


@takes(GraftArguments)
def graft(arguments: GraftArguments) -> Grafted:
    """Writes a new latest checkpoint with some weights replaced.

    The old one is copied to a prefix that no saver rewrites or prunes: `.report.backup`.

    Returns:
        The checkpoint's prefix: a string whose `.report` is a `GraftReport`.

    Raises:
        InputError: A checkpoint, the mapping or a value cannot be used. Nothing was changed.
    """
    report = graft_checkpoint(arguments)
    if arguments.dry_run:
        print(printable(str(report)))
    else:
        log.info("%s", report)
    grafted = Grafted(report.checkpoint or report.previous)
    grafted.report = report
    return grafted


def graft_checkpoint(arguments: GraftArguments) -> GraftReport:
    """`graft`, for a caller that prints the report itself."""
    folder, dry_run = as_path(arguments.model_dir), arguments.dry_run
    values = {} if arguments.values is None else arguments.values
    rules = parse_rules(
        {} if arguments.sources is None else arguments.sources,
        include_optimizer=arguments.include_optimizer,
        allow_missing=arguments.allow_missing,
    )
    if not isinstance(values, Mapping):
        raise InputError(f"values must be a dict from variable name to value; got {values!r}.")
    if not rules and not values:
        raise InputError(
            "There is nothing to graft. Give sources (--from and --map) or values (--set)."
        )
    if state.latest_checkpoint(folder) is None:
        refuse_dangling_link(os.path.join(folder, "checkpoint"))
        raise InputError(
            f"{folder} is not a model folder with a checkpoint. Pass the folder that holds the "
            "file `checkpoint`. To start a new model from other checkpoints, use RestoreHook."
        )
    old = CheckpointReader(state.resolve_checkpoint(folder))
    cached = state.read_cached_keys(old)
    targets = [entry for entry in entries_of(old) if entry.key not in cached.precompute]
    plan = make_plan(rules, targets)
    given = fit_values(values, targets, plan)
    plan.raise_problems()
    refuse_new_nan(plan, old)

    checkpoint = backup = None
    if not dry_run:
        dropped = {*cached.precompute, state.CACHED_KEYS}
        keys = sorted(old.dtypes.keys() - dropped)
        with writing_in(folder):
            checkpoint, backup = _write(folder, old, _Contents(old, keys, plan, given), targets)
    if cached.run_at_end:
        log.warning(
            "run_at_end computed %s from the weights before the graft, so it may be stale in the "
            "new checkpoint. Training with FinalizeHook, or export_estimator, computes it again.",
            ", ".join(cached.run_at_end),
        )
    return GraftReport(
        dry_run,
        old.prefix,
        checkpoint,
        backup,
        list(plan.loads.values()),
        {key: describe_value(value) for key, value in given.items()},
        {key: reason for key, reason in plan.left_alone.items() if key not in given},
        list(cached.precompute),
        list(cached.run_at_end),
    )


class _Contents:
    """The tensors of the new checkpoint, each read only when it is asked for."""

    def __init__(
        self, old: CheckpointReader, keys: list[str], plan: LoadPlan, given: Arrays
    ) -> None:
        self._old, self._loads, self._given = old, plan.loads, given
        prefixes = {load.checkpoint for load in plan.loads.values()}
        self._sources = {prefix: CheckpointReader(prefix) for prefix in prefixes}
        self.arrays = [key for key in keys if old.dtypes[key] != tf.variant]
        self.variants = [key for key in keys if old.dtypes[key] == tf.variant]

    def read(self, key: str) -> Array:
        if key in self._given:
            return self._given[key]
        if load := self._loads.get(key):
            return self._sources[load.checkpoint].read(load.source)
        return self._old.read(key)

    def __iter__(self) -> Iterator[tuple[str, tf.DType, Array]]:
        for key in track(self.arrays, "Writing"):
            yield key, self._old.dtypes[key], self.read(key)


def _write(
    folder: str, old: CheckpointReader, contents: _Contents, targets: list[Entry]
) -> tuple[str, str]:
    """The new prefix and the backup's. If anything fails, neither is left."""
    step = _step_in(old.prefix)
    backup = state.new_prefix(folder, "before-graft", step)
    if steps := [entry for entry in targets if entry.name == "global_step" and not entry.shape]:
        step = int(contents.read(steps[0].key))
    new = state.new_prefix(folder, "graft", step)
    arrays = f"{new}_arrays" if contents.variants else new
    try:
        write_checkpoint(arrays, contents)
        if contents.variants:
            _merge_with_variants(arrays, old.prefix, contents.variants, new)
        read_back(new)
        if tf.io.gfile.exists(graph := f"{old.prefix}.meta"):
            for prefix in (new, backup):
                tf.io.gfile.copy(graph, f"{prefix}.meta")
        for path in state.checkpoint_files(old.prefix):
            tf.io.gfile.copy(path, backup + path.removeprefix(old.prefix))
        if state.latest_checkpoint(folder) != old.prefix:
            raise InputError(
                f"Another checkpoint was saved in {folder} during the graft, so nothing was "
                "changed. Stop the training, and graft again."
            )
        state.make_latest(folder, new)
    except BaseException:
        if state.latest_checkpoint(folder) != new:
            for prefix in (arrays, f"{new}_variants", new, backup):
                state.remove_checkpoint(prefix)
        raise
    return new, backup


def _step_in(prefix: str) -> int | None:
    digits = os.path.basename(prefix).rpartition("-")[2]
    return int(digits) if digits.isdecimal() else None


def _merge_with_variants(arrays: str, old: str, keys: list[str], new: str) -> None:
    """An input pipeline's saved state has no NumPy form, so it is copied inside a graph."""
    with tf.Graph().as_default(), tf.compat.v1.Session(config=plain_config()) as session:
        names = {"tensor_names": keys, "shape_and_slices": [""] * len(keys)}
        tensors = tf.raw_ops.RestoreV2(prefix=old, dtypes=[tf.variant] * len(keys), **names)
        session.run(tf.raw_ops.SaveV2(prefix=f"{new}_variants", tensors=tensors, **names))
        session.run(
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=[arrays, f"{new}_variants"],
                destination_prefix=new,
                delete_old_dirs=False,
            )
        )
