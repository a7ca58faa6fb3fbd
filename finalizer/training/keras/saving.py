"""A plain SavedModel of a model in memory: the source of the rewrite, and the check's reference.

The saved object is a new one that holds the model's variables, tables and files, and not the
model. So nothing is added to the model, no earlier export is reused, and a Keras 3 variable is
saved as the tf.Variable inside it, which is the one that a session has to restore.
"""

from __future__ import annotations

import inspect
import itertools
import keyword
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import tensorflow as tf

from finalizer.base.errors import FinalizerError, InputError
from finalizer.training.keras.internals import RetracingPolicy, leaves_with_paths, owner_of
from finalizer.training.keras.parts import handles_of, is_resource, parts_of
from finalizer.training.keras.signatures import Endpoint, Exportable


def save_plain(model: Any, endpoints: Mapping[str, Exportable], folder: str) -> None:
    holder = _Holder(model)
    functions: dict[int, Any] = {}
    for name, endpoint in endpoints.items():
        if not isinstance(endpoint, Endpoint):
            holder.hold_captures(cast(Any, endpoint).graph)
            functions[id(endpoint)] = endpoint
        elif id(endpoint) not in functions:
            functions[id(endpoint)] = _signature_function(name, endpoint, holder)
    signatures = {name: functions[id(endpoint)] for name, endpoint in endpoints.items()}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    options.experimental_variable_policy = RetracingPolicy()
    try:
        with tf.variable_creator_scope(_refuse_new_weights):
            tf.saved_model.save(holder.root, folder, signatures, options)
    except (ValueError, TypeError, AssertionError, OSError, tf.errors.OpError) as error:
        raise InputError(f"TensorFlow cannot save {type(model).__name__}: {error}") from error


class _Holder:
    """Gives `root` what the signatures need, and no optimizer slot or unused weight."""

    def __init__(self, model: Any) -> None:
        parts = parts_of(model)
        self._variables = [part for part in parts if isinstance(part, tf.Variable)]
        self._held: set[int] = set()
        self.root = tf.Module()
        self.root.parts = []
        self._hold(p for p in parts if is_resource(p) or isinstance(p, tf.saved_model.Asset))

    def hold_captures(self, graph: Any) -> None:
        """Also finds what the model reaches through a closure or a global."""
        captures = {id(tensor): tensor for tensor in graph.external_captures}
        for variable in [*self._variables, *graph.variables]:
            if used := handles_of(variable) & captures.keys():
                self._hold([variable])
                captures = {key: each for key, each in captures.items() if key not in used}
        self._hold(map(owner_of, captures.values()))

    def _hold(self, parts: Iterable[Any]) -> None:
        for part in parts:
            if part is not None and id(part) not in self._held:
                self._held.add(id(part))
                self.root.parts.append(part)


def _signature_function(name: str, endpoint: Endpoint, holder: _Holder) -> Any:
    """A function of flat, named inputs and outputs, which the save will trace."""
    inputs = named_inputs(name, endpoint)

    @tf.function
    def call(*arguments: Any) -> Any:
        with tf.variable_creator_scope(_refuse_new_weights):
            return endpoint.function(*arguments)

    def serve(*flat: Any) -> dict[str, Any]:
        try:
            outputs = call(*tf.nest.pack_sequence_as(endpoint.specs, flat))
        except Exception as error:  # Whatever the model's own code raises.
            if isinstance(error, FinalizerError):
                raise
            raise InputError(
                f"The signature {name!r} fails on the inputs {endpoint.specs}. Check them, and "
                f"give the right ones with input_signature= or signatures=.\n{error}"
            ) from error
        holder.hold_captures(tf.compat.v1.get_default_graph())
        return named_outputs(name, outputs)

    # A sparse or ragged input takes its name from the parameter, and so does a default value.
    defaults = {p.name: p.default for p in endpoint.parameters if tf.is_tensor(p.default)}
    optional = set(itertools.takewhile(defaults.__contains__, reversed(inputs)))
    parameters = [
        inspect.Parameter(
            key if key.isidentifier() else f"unnamed_{index}",
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=defaults[key] if key in optional else inspect.Parameter.empty,
        )
        for index, key in enumerate(inputs)
    ]
    serve.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return tf.function(serve, input_signature=list(inputs.values()), autograph=False)


def named_inputs(name: str, endpoint: Endpoint) -> dict[str, Any]:
    """An input is called after its Input or spec, else its dict key, else its parameter."""
    inputs, declared = {}, iter(endpoint.names)
    for index, argument in enumerate(endpoint.specs):
        is_named = index < len(endpoint.parameters)
        parameter = endpoint.parameters[index].name if is_named else f"args_{index}"
        for path, spec in leaves_with_paths(argument):
            path = path if isinstance(argument, Mapping) else (parameter, *path)
            key = next(declared, None) or getattr(spec, "name", None) or "_".join(map(str, path))
            if key in inputs or keyword.iskeyword(key):
                problem = "two inputs" if key in inputs else "an input"
                raise InputError(
                    f"The signature {name!r} has {problem} called {key!r}. "
                    "Give each tf.TensorSpec a name of its own that is not a Python keyword."
                )
            is_dense = isinstance(spec, tf.TensorSpec)
            inputs[key] = tf.TensorSpec(spec.shape, spec.dtype, key) if is_dense else spec
    return inputs


def named_outputs(name: str, result: Any) -> dict[str, Any]:
    """A dict keeps its keys. Anything else gives output_0, output_1 and so on."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    leaves = [(path, value) for path, value in leaves_with_paths(result) if value is not None]
    outputs = {
        "_".join(map(str, path)) if isinstance(result, Mapping) else f"output_{index}": value
        for index, (path, value) in enumerate(leaves)
    }
    if not outputs or len(outputs) != len(leaves):
        problem = "two outputs under one name" if outputs else "no tensor"
        raise InputError(f"The signature {name!r} returns {problem}. Return a dict of tensors.")
    return outputs


def _refuse_new_weights(create: Callable[..., Any], **arguments: Any) -> Any:
    # Outside both, TensorFlow is only copying existing variables into the saved graph.
    if tf.inside_function() or tf.executing_eagerly():
        raise InputError(
            f"The export would create the variable {arguments.get('name') or 'Variable'!r}, "
            "which was never trained. Call or train that part of the model first."
        )
    return create(**arguments)
