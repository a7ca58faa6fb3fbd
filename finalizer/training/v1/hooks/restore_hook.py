"""Starts a model from parts of other checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.base.walk import walk
from finalizer.mapping.catalog import Entry, names_optimizer_state
from finalizer.mapping.rules import Load, Rule, Sources, make_plan, parse_rules
from finalizer.runtime.session import error_text
from finalizer.training.v1.internals import (
    CallingSession,
    initial_value_of,
    required_session,
    set_init_fn,
    swap_initializer,
)
from finalizer.training.v1.variables import (
    GraphVariable,
    replicas_of,
    slice_spec,
    variable_name,
    variables_by_name,
)

v1 = tf.compat.v1


class RestoreHook(tf.compat.v1.train.SessionRunHook):
    """Loads variables from other checkpoints when training starts from scratch.

    On a resume it does nothing, and the sources need not exist.

    Args:
        sources: `{checkpoint: {source_scope: target_scope}}`. A checkpoint is a prefix, a model
            folder or a SavedModel. A scope is whole path segments, one variable's name, or "" for
            everything. A list of target scopes gives each a copy.
        include_optimizer: Whether a scope includes the optimizer's slots.
        allow_missing: Whether a variable in a target scope may lack a source, and so keep its own
            initializer. By default that is an error.

    Raises:
        InputError: The mapping is malformed or, when the session starts, does not fit the model.
    """

    def __init__(
        self, sources: Sources, *, include_optimizer: bool = False, allow_missing: bool = False
    ) -> None:
        self._rules = parse_rules(
            sources, include_optimizer=include_optimizer, allow_missing=allow_missing
        )
        if not self._rules:
            raise InputError("RestoreHook needs at least one checkpoint to load from.")

    def begin(self) -> None:
        starting = required_session("RestoreHook")
        if not starting.is_chief:
            return
        if checkpoint := starting.checkpoint_to_restore():
            log.warning(
                "RestoreHook loads nothing: the model resumes from %s. To replace weights in a "
                "trained model, use finalizer.graft.",
                checkpoint,
            )
            return
        starting.shared(_Initializer).add(self._rules)


class _Initializer:
    """Stands in for the scaffold's `init_fn`, for all the RestoreHooks of a session.

    That runs only when no checkpoint was restored, and before local variables are initialized
    and checkpoint 0 is saved.
    """

    def __init__(self, starting: CallingSession) -> None:
        if starting.scaffold is None:
            raise InputError(
                "RestoreHook needs the session's scaffold. Use MonitoredTrainingSession, or pass "
                "session_creator=tf.compat.v1.train.ChiefSessionCreator()."
            )
        self._rules: list[Rule] = []
        self._variables = variables_by_name(v1.global_variables())
        self._own_init_fn = starting.scaffold.init_fn
        if isinstance(self._own_init_fn, _Initializer):  # An earlier session used this scaffold.
            self._own_init_fn = self._own_init_fn._own_init_fn
        self._postponed: list[tuple[Any, Any]] = []
        self._scaffold = starting.scaffold

    def add(self, rules: list[Rule]) -> None:
        self._put_initializers_back()
        self._rules += rules
        self._plan = make_plan(self._rules, [_entry(each) for each in self._variables.values()])
        self._plan.raise_problems()
        self._restores: dict[str, list[tf.Operation]] = defaultdict(list)
        with tf.name_scope("restore_hook"):
            for load in self._plan.loads.values():
                self._restores[load.checkpoint] += _restore(self._variables[load.target], load)
            nothing = tf.no_op()
        loaded = [part for name in self._plan.loads for part in self._variables[name].parts]
        levels = _initialized_from(loaded, v1.global_variables())
        self._followers = [[part.initializer for part in level] for level in levels]
        # Left uninitialized until they are loaded, so that no worker starts on random weights.
        for part in [*loaded, *(part for level in levels for part in level)]:
            self._postponed.append((part, swap_initializer(part, nothing)))
        set_init_fn(self._scaffold, self)

    def _put_initializers_back(self) -> None:
        while self._postponed:
            swap_initializer(*self._postponed.pop())

    def __call__(self, session: Any) -> None:
        self._put_initializers_back()
        self._load(session)
        for level in self._followers:
            session.run(level)
        if self._own_init_fn:
            self._own_init_fn(session)  # It may read the loaded weights, but not replace them.
            self._load(session)
        for load in self._plan.loads.values():
            log.info("Loaded %s from %s in %s.", load.target, load.source, load.checkpoint)
        for name, reason in self._plan.left_alone.items():
            log.info("Did not load %s: %s.", name, reason)

    def _load(self, session: Any) -> None:
        for checkpoint, restores in self._restores.items():
            try:
                session.run(restores)
            except (tf.errors.AbortedError, tf.errors.UnavailableError):
                raise  # The monitored session retries these.
            except tf.errors.OpError as error:
                raise InputError(
                    f"Cannot load from {checkpoint}: {error_text(error)} Check that its files are "
                    "whole, and that every parameter server can read them."
                ) from error


def _entry(variable: GraphVariable) -> Entry:
    name, step = variable.name, v1.train.get_global_step()
    return Entry(
        name,
        name,
        name,
        variable.shape,
        variable.dtype,
        is_optimizer_state=names_optimizer_state(name),
        is_counter=step is not None and name == variable_name(step),
    )


def _restore(variable: GraphVariable, load: Load) -> list[tf.Operation]:
    def stored(part: Any) -> tf.Tensor:
        # Read on the machine that holds the variable, as a saver does.
        with tf.device(replicas_of(part)[0].device), tf.device("/cpu:0"):
            (value,) = tf.raw_ops.RestoreV2(
                prefix=load.checkpoint,
                tensor_names=[load.source],
                shape_and_slices=[slice_spec(part)],
                dtypes=[variable.dtype],
            )
        value.set_shape(part.shape)
        return value

    return variable.assign_parts(stored)


def _initialized_from(loaded: list[Any], variables: Iterable[Any]) -> list[list[Any]]:
    """The variables whose initial value reads a loaded one, in levels that can run together."""
    depth = {replica.op: 1 for part in loaded for replica in replicas_of(part)}
    levels: dict[int, list[Any]] = defaultdict(list)
    for variable in variables:  # In order of creation, so each comes after those that it reads.
        replicas = replicas_of(variable)
        if replicas[0].op in depth or initial_value_of(replicas[0]) is None:
            continue
        read = walk([replicas[0].initial_value.op], lambda op: [each.op for each in op.inputs])
        if level := max(depth.get(op, 0) for op in read):
            levels[level].append(variable)
            depth |= {replica.op: level + 1 for replica in replicas}
    return [levels[level] for level in sorted(levels)]
