"""The variables, tables and files that a model in memory is made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.walk import post_order
from finalizer.training.keras.internals import BACKEND, IS_KERAS_3, Trackable


def is_keras_model(value: object) -> bool:
    return isinstance(value, tf.keras.Model)


def runs_on_jax(model: object) -> bool:
    return BACKEND == "jax" and isinstance(model, tf.keras.layers.Layer)


def is_resource(value: object) -> bool:
    """Whether it is a lookup table, or anything else that a loader has to create and fill."""
    return isinstance(value, Trackable) and hasattr(type(value), "resource_handle")


def plain(value: Any) -> Any:
    """The tf.Variable inside a Keras 3 variable. Anything else is returned as it is."""
    return value.value if IS_KERAS_3 and isinstance(value, tf.keras.Variable) else value


def parts_of(model: object, *, stop_at: tuple[type, ...] = ()) -> list[Any]:
    """Every object that the model's attributes lead to, once, but for what only training uses.

    TensorFlow's own tracking would not do: it misses what a Keras 3 layer keeps in a list.
    """
    training_only = (tf.keras.optimizers.Optimizer, tf.keras.metrics.Metric)
    objects, parts = {}, []

    def ids(values: Iterable[Any]) -> list[int]:
        """The walk needs hashable items, which lists and variables are not."""
        objects.update(found := {id(each): each for each in map(plain, values)})
        return list(found)

    def inside(key: int) -> list[int]:
        part = objects[key]
        if isinstance(part, training_only) or _is_optimizer(part):
            return []
        if isinstance(part, Mapping | list | tuple | set):
            return ids(part.values() if isinstance(part, Mapping) else part)
        if not isinstance(part, Trackable | tf.keras.layers.Layer):
            return []
        parts.append(part)  # On the way down: checkpoint files are numbered in this order.
        is_leaf = isinstance(part, (tf.Variable, *stop_at))
        return [] if is_leaf else ids(getattr(part, "__dict__", {}).values())

    list(post_order(ids([model]), inside))
    return parts


def state_of(model: Any) -> list[Any]:
    """A Keras model's variables. Keras does not list the states of a stateful RNN among them."""
    states = tf.nest.flatten([getattr(part, "states", None) for part in parts_of(model)])
    kind = tf.keras.Variable if IS_KERAS_3 else tf.Variable
    found = [*model.variables, *(each for each in states if isinstance(each, kind))]
    return list({id(each): each for each in found}.values())


def _is_optimizer(value: object) -> bool:
    """Keras 2 has two families of them, with no common base."""
    return hasattr(type(value), "apply_gradients") and not isinstance(value, tf.Module)


def handles_of(variable: tf.Variable) -> set[int]:
    """What a function captures when it reads the variable: a distributed one has several."""
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return {id(each.handle) for each in (variable.values if is_distributed else [variable])}
