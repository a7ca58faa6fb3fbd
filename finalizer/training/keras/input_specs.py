"""The inputs of a Keras model, as TensorFlow specs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.base.walk import walk
from finalizer.training.keras import jax_inputs
from finalizer.training.keras.internals import IS_KERAS_3, build_shapes, declared_inputs
from finalizer.training.keras.parts import parts_of, runs_on_jax

_MOVES = ("Identity", "Reshape", "StridedSlice", "Squeeze", "ExpandDims", "Unpack")
_ADVICE = "Pass input_signature=[tf.TensorSpec(shape, dtype, name)], one entry for each argument."


def as_specs(input_signature: Any) -> list[Any]:
    """One entry for each positional argument. A lone spec or dict stands for one argument."""
    is_list = isinstance(input_signature, list | tuple)
    return [_as_spec(each) for each in (input_signature if is_list else [input_signature])]


def _as_spec(value: Any) -> Any:
    if isinstance(value, tf.TypeSpec):
        return value
    if isinstance(value, Mapping):
        return {key: _as_spec(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_as_spec(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, tf.keras.layers.InputSpec) and value.dtype and value.shape is not None:
        return tf.TensorSpec(value.shape, value.dtype, value.name)
    if type(value).__name__.endswith("KerasTensor"):
        if getattr(value, "sparse", False):
            return tf.SparseTensorSpec(value.shape, value.dtype)
        if getattr(value, "ragged", False):
            return tf.RaggedTensorSpec(value.shape, value.dtype)
        spec = getattr(value, "type_spec", None) or tf.TensorSpec(value.shape, value.dtype)
        return _changed(spec, name=value.name)
    raise InputError(f"An input signature holds {value!r}, which describes no tensor. {_ADVICE}")


def keras_input_signature(model: Any, batch_spec: Any) -> list[Any]:
    """The declared inputs, else those that the model was first called with."""
    declared = declared_inputs(model)
    if declared is not None:
        specs = [_named_by_keys(_as_spec(declared))]
        is_stateful = any(getattr(part, "stateful", False) is True for part in parts_of(model))
        # As in each Keras' own export: version 2 keeps a declared batch size, and 3 does not.
        return _any_batch(specs) if IS_KERAS_3 and not is_stateful else specs
    if IS_KERAS_3:
        return _any_batch(_first_call(model, batch_spec))
    if not (saved := model.save_spec()):
        raise InputError(f"{model.name} was never called, so its inputs are unknown. {_ADVICE}")
    if any(isinstance(each, tf.TypeSpec) for each in tf.nest.flatten(saved[1])):
        raise InputError(
            f"{model.name} was called with tensors as keyword arguments. Export a function "
            "that does the same: signatures=(function, input_signature)."
        )
    return tf.nest.map_structure(lambda spec: _changed(spec, name=None), as_specs(saved[0]))


def declared_names(model: Any) -> list[str]:
    """The names of a model's Inputs, in order, unless a dict's keys name them."""
    declared = declared_inputs(model)
    if declared is None or isinstance(declared, Mapping):
        return []
    return [each.name if IS_KERAS_3 else each.node.layer.name for each in tf.nest.flatten(declared)]


def _named_by_keys(specs: Any) -> Any:
    """Keras matches a dict to its inputs by key, whatever their own names are."""
    if isinstance(specs, dict):
        return tf.nest.map_structure(lambda spec: _changed(spec, name=None), specs)
    return specs


def _first_call(model: Any, batch_spec: Any) -> list[Any]:
    """Keras 3 records only the shapes of a subclassed model's inputs."""
    shapes = [_from_shapes(each, model.input_dtype) for each in build_shapes(model).values()]
    if batch_spec is not None and (not shapes or _is_alike(shapes, [batch_spec])):
        return [tf.nest.map_structure(lambda spec: _as_fed(spec, model), _as_spec(batch_spec))]
    if not shapes:
        raise InputError(f"{model.name} was never called, so its inputs are unknown. {_ADVICE}")
    specs = _with_integer_ids(model, _any_batch(shapes))
    log.warning(
        "Keras does not record the dtypes of a subclassed model's inputs. Exporting %s with %s. "
        "Pass input_signature= to an exporter to choose.",
        model.name,
        ", ".join(f"{each.dtype.name}{each.shape.as_list()}" for each in tf.nest.flatten(specs)),
    )
    return specs


def _from_shapes(shapes: Any, dtype: str) -> Any:
    if isinstance(shapes, Mapping):
        return {key: _from_shapes(item, dtype) for key, item in shapes.items()}
    if all(isinstance(size, int | None) for size in shapes):
        return tf.TensorSpec(list(shapes), dtype)
    return [_from_shapes(item, dtype) for item in shapes]


def _is_alike(shapes: list[Any], specs: list[Any]) -> bool:
    """False where a custom `train_step` gives the model something else than the batch's inputs."""
    ours, theirs = tf.nest.flatten(shapes), tf.nest.flatten(specs)
    return len(ours) == len(theirs) and all(
        one.shape.rank == other.shape.rank and one.shape[1:].is_compatible_with(other.shape[1:])
        for one, other in zip(ours, theirs, strict=True)
    )


def _as_fed(spec: Any, model: Any) -> Any:
    """The model casts every float to its own type, so a client should send that."""
    is_cast = isinstance(spec, tf.TensorSpec) and spec.dtype == tf.float64 and model.autocast
    return tf.TensorSpec(spec.shape, model.variable_dtype) if is_cast else spec


def _with_integer_ids(model: Any, specs: list[Any]) -> list[Any]:
    """An input that is only cast to an integer holds ids, which float32 would round above 2**24."""
    find = jax_inputs.inputs_read_as_ids if runs_on_jax(model) else _inputs_read_as_ids
    try:
        are_ids = find(model, specs)
    except Exception as error:  # Whatever the model's own code raises.
        raise InputError(
            f"Keras does not record the dtypes of a subclassed model's inputs, and {model.name} "
            f"fails on {model.input_dtype}. {_ADVICE}"
        ) from error
    typed = [
        tf.TensorSpec(spec.shape, tf.int64) if is_ids else spec
        for spec, is_ids in zip(tf.nest.flatten(specs), are_ids, strict=False)
    ]
    return tf.nest.pack_sequence_as(specs, typed)


def _inputs_read_as_ids(model: Any, specs: list[Any]) -> list[bool]:
    call = tf.function(lambda *inputs: model(*inputs, training=False))
    uses = map(_casts_of, call.get_concrete_function(*specs).graph.inputs)
    return [bool(casts) and all(d is not None and d.is_integer for d in casts) for casts in uses]


def _casts_of(tensor: tf.Tensor) -> list[tf.DType | None]:
    """For each use of the values, the type that they are cast to, or None for another use."""
    users = walk(
        tensor.consumers(),
        lambda op: [user for output in op.outputs for user in output.consumers()],
        stop=lambda op: op.type not in _MOVES,
    )
    ignored = (*_MOVES, "Shape", "NotEqual")  # An embedding's mask compares with zero.
    uses = [op for op in users if op.type not in ignored]
    return [op.outputs[0].dtype if op.type == "Cast" else None for op in uses]


def _any_batch(specs: list[Any]) -> list[Any]:
    def relaxed(spec: Any) -> Any:
        if not spec.shape.rank:
            return spec
        shape = [None, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.SparseTensorSpec(shape, spec.dtype)
        return tf.TensorSpec(shape, spec.dtype, spec.name)

    return tf.nest.map_structure(relaxed, specs)


def _changed(spec: Any, *, name: str | None) -> Any:
    """Only a dense spec has a name."""
    return tf.TensorSpec(spec.shape, spec.dtype, name) if isinstance(spec, tf.TensorSpec) else spec
