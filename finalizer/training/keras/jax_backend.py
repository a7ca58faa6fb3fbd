"""Makes TensorFlow functions of a Keras model that runs on JAX.

Keras' own export would do as a source, but it writes every frozen weight on each request, and
uses a form that TF Serving 2.19 refuses.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.training.keras.jax_inputs import free_sizes
from finalizer.training.keras.parts import state_of
from finalizer.training.keras.signatures import Endpoint, Exportable

_NOT_IN_A_NAME = re.compile(r"[^\w./-]", re.ASCII)  # Keras on JAX takes any name for a layer.
_VERSION_SETTING = "jax_export_calling_convention_version"


def through_jax2tf(model: Any, endpoints: Mapping[str, Exportable]) -> dict[str, Exportable]:
    """The same endpoints, reading TensorFlow copies of the model's variables as they are now."""
    variables = state_of(model)
    copies = [
        tf.Variable(each.numpy(), name=_NOT_IN_A_NAME.sub("_", each.path)) for each in variables
    ]
    converted = {
        id(each): _converted(each, variables, copies)
        for each in endpoints.values()
        if isinstance(each, Endpoint)
        and not isinstance(each.function, tf.types.experimental.GenericFunction)
    }
    return {name: converted.get(id(each), each) for name, each in endpoints.items()}


def _converted(endpoint: Endpoint, variables: list[Any], copies: list[tf.Variable]) -> Endpoint:
    import jax
    from jax.experimental import jax2tf

    specs = tf.nest.flatten(endpoint.specs)
    for spec in specs:
        if (
            not isinstance(spec, tf.TensorSpec)
            or spec.dtype == tf.string
            or spec.shape.rank is None
        ):
            raise InputError(
                f"On the JAX backend an input must be a dense tensor of numbers with a known rank, "
                f"and {spec} is not. Prepare it in the client, or use KERAS_BACKEND=tensorflow."
            )

    def stateless(values: list[Any], flat: list[Any]) -> tuple[Any, dict[int, Any]]:
        """Also returns the variables that the call changes, such as a stateful layer's."""
        with tf.keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            before = list(map(scope.get_current_value, variables))
            outputs = endpoint.function(*tf.nest.pack_sequence_as(endpoint.specs, flat))
        if len(scope.state_mapping) > len(variables):
            raise InputError(
                "The model assigns a variable that is not among its weights, so the export would "
                "lose that write. Make the variable with add_weight."
            )
        after = enumerate(map(scope.get_current_value, variables))
        return outputs, {index: value for index, value in after if value is not before[index]}

    @tf.autograph.experimental.do_not_convert
    def call(*arguments: Any) -> Any:
        shapes = free_sizes(lambda flat: stateless([v.value for v in variables], flat), specs)
        platforms = list(dict.fromkeys(["cpu", jax.export.default_export_platform()]))
        with _oldest_form():
            outputs, changed = jax2tf.convert(
                stateless,
                polymorphic_shapes=[None, shapes],
                with_gradient=False,
                native_serialization_platforms=platforms,
            )(copies, tf.nest.flatten(arguments))
        for index, value in changed.items():
            copies[index].assign(tf.cast(value, copies[index].dtype))
        return outputs

    return replace(endpoint, function=call)


@contextlib.contextmanager
def _oldest_form() -> Iterator[None]:
    """So that the export runs on as many servers as it can."""
    import jax

    chosen = getattr(jax.config, _VERSION_SETTING)
    jax.config.update(_VERSION_SETTING, jax.export.minimum_supported_calling_convention_version)
    try:
        yield
    finally:
        jax.config.update(_VERSION_SETTING, chosen)
