"""`FinalizeHook`: a final checkpoint that holds the declared tensors."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from finalizer.base.errors import FinalizerError, InputError
from finalizer.base.progress import log
from finalizer.runtime.session import error_text
from finalizer.storage import checkpoint_state
from finalizer.storage.checkpoint_copies import overlay, read_back
from finalizer.storage.checkpoint_state import CachedKeys, canonical_path
from finalizer.storage.checkpoints import CheckpointReader, write_checkpoint
from finalizer.storage.files import PathLike, as_path, remove_tree
from finalizer.training.chief import is_chief_by_environment
from finalizer.training.v1 import internals
from finalizer.training.v1.hooks.snapshot import SnapshotComputation

_SCRATCH = ".finalizer-snapshot-"


class FinalizeHook(tf.compat.v1.train.SessionRunHook):
    """When training ends, saves a final checkpoint with the declared tensors under their names.

    `checkpoint_path` is the prefix that the last run wrote. The hook does nothing per step.

    Args:
        checkpoint_dir: The model folder.
        is_chief: Whether this process writes. By default the session and TF_CONFIG decide.

    Raises:
        InputError: Before the first step: the folder, the session or a declaration cannot be used.
        FinalizerError: At the end: computing the tensors failed. The trained weights are saved.
    """

    def __init__(self, checkpoint_dir: PathLike, is_chief: bool | None = None) -> None:
        self._folder = as_path(checkpoint_dir)
        self._is_chief = is_chief
        self._writer: _FinalWriter | None = None
        self._hooks: list[Any] = []
        self.checkpoint_path: str | None = None

    def __deepcopy__(self, memo: object) -> FinalizeHook:
        # An Estimator copies its `params`, where a hook may travel to the model function.
        return FinalizeHook(self._folder, self._is_chief)

    def begin(self) -> None:
        self._writer = self.checkpoint_path = None

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        caller = internals.calling_session()
        if caller is None or caller.saver is None:
            raise InputError(
                "FinalizeHook cannot find the model's saver. Give the hook to an Estimator, a "
                "MonitoredTrainingSession or a MonitoredSession; do not call its methods yourself."
            )
        if caller.is_inference:
            raise InputError(
                "FinalizeHook was given to evaluate or predict, whose checkpoint would lack the "
                "optimizer's state. Give it to train or TrainSpec."
            )
        is_chief = self._is_chief
        if is_chief is None:
            is_chief = caller.writes_checkpoints and is_chief_by_environment()
        if is_chief:
            # Whatever can be refused is refused now, and not after hours of training.
            self._writer = _FinalWriter(self._folder, session.graph, caller)
            self._hooks = caller.hooks

    def end(self, session: tf.compat.v1.Session) -> None:
        writer, hooks = self._writer, self._hooks
        self._writer, self._hooks = None, []
        if writer is None:
            return

        def finish() -> None:
            self.checkpoint_path = writer.write(session)

        # A saver that ended after this hook would bury the final checkpoint under a stale one.
        position = hooks.index(self) if self in hooks else len(hooks)
        saving = (tf.compat.v1.train.CheckpointSaverHook, _EndThen)
        later = [i for i in range(position, len(hooks)) if isinstance(hooks[i], saving)]
        if later:
            hooks[later[-1]] = _EndThen(hooks, later[-1], finish)
        else:
            finish()


class _EndThen(tf.compat.v1.train.SessionRunHook):
    """Stands in for `hooks[index]` while a session closes: ends that hook, then calls `action`."""

    def __init__(self, hooks: list[Any], index: int, action: Callable[[], None]) -> None:
        self._hooks, self._index, self._action = hooks, index, action
        self.hook = hooks[index]

    def end(self, session: tf.compat.v1.Session) -> None:
        self._hooks[self._index] = self.hook
        self.hook.end(session)
        self._action()


class _FinalWriter:
    """Snapshot, compute, join, read back, and only then name the result in the state file."""

    def __init__(self, folder: str, graph: tf.Graph, caller: internals.CallingSession) -> None:
        if caller.saver.saver_def is None:
            raise InputError("FinalizeHook has nothing to save: the model has no variables.")
        self._folder, self._saver = folder, caller.saver
        self._computation = SnapshotComputation(graph, caller.saver)
        self._global_step = tf.compat.v1.train.get_global_step(graph)
        saving = [
            internals.saver_hook_settings(hook)
            for hook in caller.hooks
            if isinstance(hook, tf.compat.v1.train.CheckpointSaverHook)
        ]
        here = [each for each in saving if canonical_path(each[0]) == canonical_path(folder)]
        self._has_other_saver = bool(saving)
        _, self._history_saver, self._writes_meta = (
            here[-1] if here else (folder, caller.saver, True)
        )
        try:
            tf.io.gfile.makedirs(folder)
            with self._scratch_folder():  # A folder that exists may still be read-only.
                pass
        except tf.errors.OpError as error:
            raise InputError(
                f"FinalizeHook cannot write in {folder}: {error.message}. Pass the model folder."
            ) from error
        checkpoint_state.latest_checkpoint(folder)  # Refuses a damaged state file.

    def write(self, session: tf.compat.v1.Session) -> str:
        with self._scratch_folder() as scratch:
            snapshot = self._saver.save(
                session, os.path.join(scratch, "weights"), write_meta_graph=False, write_state=False
            )
            cached = os.path.join(scratch, "cached")
            try:
                self._computation.write(snapshot, cached)
            except tf.errors.OpError as error:
                if not self._has_other_saver:  # These are the only copy of the trained weights.
                    write_checkpoint(f"{cached}-none", [CachedKeys().as_tensor()])
                    self._commit(session, "weights", snapshot, f"{cached}-none")
                raise FinalizerError(
                    f"Computing the declared tensors failed: {error_text(error)} The trained "
                    "weights are saved. Correct the declaration, then call export_estimator."
                ) from error
            prefix = self._commit(session, "final", snapshot, cached)
        keys = self._computation.cached_keys
        names = ", ".join([*keys.precompute, *keys.run_at_end]) or "nothing (none is declared)"
        log.info("Saved the final checkpoint %s. It caches %s.", prefix, names)
        return prefix

    def _commit(self, session: tf.compat.v1.Session, stem: str, snapshot: str, cached: str) -> str:
        prefix = checkpoint_state.new_prefix(self._folder, stem, self._step(session, snapshot))
        try:
            overlay(snapshot, cached, prefix)
            read_back(prefix)
            if self._writes_meta:
                with session.graph.as_default():
                    self._saver.export_meta_graph(f"{prefix}.meta")
        except BaseException:
            checkpoint_state.remove_checkpoint(prefix)
            raise
        # The training saver's own limits apply, but never to checkpoints in another folder.
        saver, folder = self._history_saver, canonical_path(self._folder)
        ours = all(canonical_path(os.path.dirname(p)) == folder for p in saver.last_checkpoints)
        evicted = internals.record_checkpoint(saver, prefix) if ours else []
        checkpoint_state.make_latest(self._folder, prefix, forget=evicted)
        if evicted and (expired := internals.expired_checkpoint(saver)):
            checkpoint_state.remove_expired(as_path(expired))
        return prefix

    def _step(self, session: tf.compat.v1.Session, snapshot: str) -> int | None:
        """The stored step: other workers may have moved the live one on."""
        if self._global_step is None:
            return None
        if key := self._computation.key_of(self._global_step):
            return int(CheckpointReader(snapshot).read(key))
        return int(session.run(self._global_step))

    @contextlib.contextmanager
    def _scratch_folder(self) -> Iterator[str]:
        """In the model folder, since parameter servers write their shards themselves."""
        for name in tf.io.gfile.listdir(self._folder):
            if name.startswith(_SCRATCH):  # Left by a chief that was killed.
                with contextlib.suppress(OSError, tf.errors.OpError):
                    remove_tree(os.path.join(self._folder, name))
        scratch = os.path.join(self._folder, f"{_SCRATCH}{uuid.uuid4().hex}")
        tf.io.gfile.makedirs(scratch)
        try:
            yield scratch
        finally:
            with contextlib.suppress(OSError, tf.errors.OpError):
                remove_tree(scratch)
