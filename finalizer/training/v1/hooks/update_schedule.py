"""When periodic updates happen, so that each takes effect once however often training restarts.

No record is saved. The global step of a checkpoint alone says which updates it holds: those of
every multiple below it, and not that of a multiple equal to it. Two rules keep this true.

- At a multiple, the update is made before the next run, on trial. If that run trains nothing
  (the input has ended, say), the update is taken back before any saver can see it.
- If the step has jumped over a multiple, the update is made at once, again before any saver.
"""

from __future__ import annotations

import hashlib
from collections import deque
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.mapping.catalog import entries_of
from finalizer.runtime.session import Arrays
from finalizer.storage.checkpoints import CheckpointReader, in_batches
from finalizer.training.v1.hooks.updater import Change, Updater
from finalizer.training.v1.internals import CallingSession
from finalizer.training.v1.variables import (
    GraphVariable,
    read_values,
    variable_name,
    variables_by_name,
)

v1 = tf.compat.v1

_STEP_READ_COLLECTION = "global_step_read_op_cache"
_READ_BYTES = 64 << 20


class Schedule(tf.compat.v1.train.SessionRunHook):
    """Runs before every other hook of a session, and drives all of its UpdateHooks."""

    def __init__(self, starting: CallingSession) -> None:
        global_step = v1.train.get_global_step()
        if global_step is None:
            raise InputError(
                "UpdateHook needs a global step. Make one with "
                "tf.compat.v1.train.get_or_create_global_step(), and pass it to the optimizer."
            )
        self.step_name = variable_name(global_step)
        self.saved = variables_by_name(v1.global_variables())
        self.readable = variables_by_name(v1.local_variables()) | self.saved
        self.updaters: list[Updater] = []
        # The stock hooks fetch this tensor anyway, so it adds no op to a step.
        self._step = next(iter(v1.get_collection(_STEP_READ_COLLECTION)), None)
        if self._step is None:
            self._step = tf.convert_to_tensor(global_step) + 0
        self._fetch_step = v1.train.SessionRunArgs(self._step)
        self._starting = starting
        starting.run_first(self)

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._on_trial: list[tuple[Updater, Change]] = []
        self._strides: deque[int] = deque(maxlen=8)
        self._started = False
        self._is_due = True
        if self._starting.is_remote:  # Workers do not wait for the chief's first step.
            self._start(session, min([self._read_step(session), *self._restored_step()]))

    def before_run(self, run_context: Any) -> Any:
        if self._is_due:
            self._update_before_step(run_context.session)
        return self._fetch_step

    def after_run(self, run_context: Any, run_values: Any) -> None:
        # This value was read before or after the run's increment. Only near a multiple does the
        # difference matter enough to ask again.
        self._note(int(run_values.results))
        if self._on_trial or not self._strides or self._seen + max(self._strides) >= self._next:
            self._settle(run_context.session)

    def end(self, session: Any) -> None:
        if not self._started:
            return
        self._settle(session, closing=True)
        if holders := [updater for updater in self.updaters if updater.withdrawn.change]:
            digest = self._digest(session)
            for updater in holders:
                updater.withdrawn.digest = digest

    def _start(self, session: Any, step: int) -> None:
        digest = None
        for updater in self.updaters:
            every = updater.every_steps
            updater.due = max(every, -(-step // every) * every)
            withdrawn = updater.withdrawn
            if withdrawn.change and withdrawn.change.step == step:
                digest = digest or self._digest(session)
            if digest is None or withdrawn.digest != digest:
                withdrawn.change = None
            withdrawn.digest = None
        self._seen, self._started = step, True

    def _update_before_step(self, session: Any) -> None:
        step = self._read_step(session)
        if not self._started:  # Not sooner: another hook may set the step as the session starts.
            self._start(session, step)
        self._catch_up(session, step)
        for updater in self.updaters:
            if updater.due == step:
                self._on_trial.append((updater, updater.apply(session, step)))
        self._look_ahead(step)

    def _settle(self, session: Any, *, closing: bool = False) -> None:
        step = self._read_step(session)
        self._note(step)
        on_trial, self._on_trial = self._on_trial, []
        if on_trial and on_trial[0][1].step == step and (closing or _intact(session, on_trial)):
            for updater, change in reversed(on_trial):
                updater.take_back(session, change)
        else:
            for updater, change in on_trial:
                updater.announce(change)
        self._catch_up(session, step)
        self._look_ahead(step)

    def _catch_up(self, session: Any, step: int) -> None:
        while (updater := min(self.updaters, key=lambda each: each.due)).due < step:
            whole_period_passed = updater.due + updater.every_steps <= step
            updater.announce(updater.apply(session, updater.due if whole_period_passed else step))

    def _look_ahead(self, step: int) -> None:
        self._next = min(updater.due for updater in self.updaters)
        self._is_due = self._next <= step

    def _note(self, step: int) -> None:
        if step > self._seen:
            self._strides.append(step - self._seen)
        self._seen = step

    def _read_step(self, session: Any) -> int:
        return int(session.run(self._step))

    def _restored_step(self) -> list[int]:
        if (prefix := self._starting.checkpoint_to_restore()) is None:
            return []
        reader = CheckpointReader(prefix)
        keys = [entry.key for entry in entries_of(reader) if entry.name == self.step_name]
        return [int(reader.read(key)) for key in keys]

    def _digest(self, session: Any) -> bytes:
        """Tells whether a new session has the very weights that the last one ended with."""
        digest = hashlib.sha256()
        for batch in in_batches(sorted(self.saved.items()), lambda p: p[1].nbytes, _READ_BYTES):
            for name, value in read_values(session, dict(batch)).items():
                digest.update(name.encode())
                digest.update(_content(value))
        return digest.digest()


def _intact(session: Any, on_trial: list[tuple[Updater, Change]]) -> bool:
    """Whether the run left the updated variables alone. If not, taking back would undo its work."""
    variables: dict[str, GraphVariable] = {}
    written: Arrays = {}
    for updater, change in on_trial:
        variables |= {name: updater.variables[name] for name in change.new}
        written |= change.new
    now = read_values(session, variables)
    return all(np.array_equal(now[name], value) for name, value in written.items())


def _content(value: Any) -> bytes:
    return repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
