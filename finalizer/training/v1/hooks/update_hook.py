"""Sets variables from Python at regular steps of training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from finalizer.base.arguments import takes_arguments, whole_number
from finalizer.base.errors import InputError
from finalizer.mapping.catalog import closest_names
from finalizer.training.v1.hooks.update_schedule import Schedule
from finalizer.training.v1.hooks.updater import UpdateContext, Updater, WithdrawnUpdate
from finalizer.training.v1.internals import required_session
from finalizer.training.v1.variables import GraphVariable, variable_name

v1 = tf.compat.v1


class UpdateHook(tf.compat.v1.train.SessionRunHook):
    """Sets `variable` to `fn(context)` before the step that follows each multiple of `every_steps`.

    Each update takes effect exactly once, however training is split into runs.

    Args:
        variable: A variable or its name, or a list of them. With a list, `context.value` and the
            result of `fn` are dicts by name.
        fn: Any Python function of an `UpdateContext`. It returns the new value, or None for no
            change.
        every_steps: The period, in global steps.
        evaluate: A function from a checkpoint path to metrics. It is given the current weights, and
            its result becomes `context.metrics`.

    Raises:
        InputError: An argument cannot be used or, during training, `fn` returns a wrong value.
        FinalizerError: During training: `fn` or `evaluate` raised.
    """

    def __init__(
        self,
        variable: Any,
        fn: Callable[[UpdateContext], Any],
        every_steps: int,
        evaluate: Callable[[str], Any] | None = None,
    ) -> None:
        self._as_dict = isinstance(variable, list | tuple)
        self._names = _names(variable if self._as_dict else [variable])
        if not takes_arguments(fn, 1):
            raise InputError(
                f"fn must be a function of one argument, such as lambda context: 0.5; got {fn!r}."
            )
        if evaluate is not None and not takes_arguments(evaluate, 1):
            raise InputError(f"evaluate must be a function of a checkpoint path; got {evaluate!r}.")
        if not whole_number(1).test(every_steps):
            raise InputError(f"every_steps must be a whole number above 0; got {every_steps!r}.")
        self._fn, self._every_steps, self._evaluate = fn, int(every_steps), evaluate
        self._withdrawn = WithdrawnUpdate()

    def begin(self) -> None:
        starting = required_session("UpdateHook")
        if v1.get_collection(v1.GraphKeys.EVAL_STEP):
            raise InputError("UpdateHook would change what is evaluated. Pass it to train() only.")
        # The session's Schedule does all the work, and even an idle hook slows each step.
        if type(self) is UpdateHook:
            starting.remove(self)
        if not starting.is_chief:
            return
        schedule = starting.shared(Schedule)
        if any(updater.withdrawn is self._withdrawn for updater in schedule.updaters):
            return  # Listed twice, say in `hooks` and in `training_hooks`.
        schedule.updaters.append(
            Updater(
                {name: _find(name, schedule) for name in self._names},
                schedule.readable,
                self._as_dict,
                self._fn,
                self._evaluate,
                self._every_steps,
                self._withdrawn,
                starting,
            )
        )


def _names(variables: Any) -> list[str]:
    """Only names are kept: each call of train() builds a new graph."""
    names = []
    for variable in variables:
        if not isinstance(variable, str) and not hasattr(variable, "assign"):
            raise InputError(f"UpdateHook needs a variable or its name; got {variable!r}.")
        names.append(variable_name(variable))
    if not names or len(set(names)) < len(names):
        raise InputError(f"UpdateHook needs one or more different variables; got {names}.")
    return names


def _find(name: str, schedule: Schedule) -> GraphVariable:
    if name == schedule.step_name:
        raise InputError("UpdateHook cannot set the global step, which tells it when to run.")
    if name not in schedule.readable:
        raise InputError(
            f"UpdateHook cannot find the variable {name!r} in the training graph. "
            f"{closest_names(name, schedule.saved)}"
        )
    if name not in schedule.saved:
        raise InputError(
            f"{name} is a local variable, so a restart would lose its updates. "
            "Make it a global variable, with trainable=False."
        )
    variable = schedule.saved[name]
    strategy = getattr(variable.parts[0], "distribute_strategy", None)
    if strategy and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices):
        raise InputError(
            f"Each worker of {type(strategy).__name__} has its own copy of {name}, which the "
            "chief cannot set. Use MirroredStrategy or parameter servers."
        )
    return variable
