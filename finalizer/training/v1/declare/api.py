"""`precompute` and `run_at_end`: how a model says what depends on its weights alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.training.v1.declare.declared import (
    Declaration,
    Declarations,
    declarations_of,
    refuse_if_taken,
)
from finalizer.training.v1.declare.dependencies import (
    ancestors,
    state_among,
    table_initializers,
    why_not_weights_only,
    written_variable,
)
from finalizer.training.v1.internals import partition_of, plain_variable, replica_id, saved_objects

_WHOLE_ASSIGNS = ("AssignVariableOp", "Assign")


def precompute(name: str, fn: Callable[[], Any]) -> Any:
    """Declares that a tensor depends on weights alone, so that checkpoints and exports store it.

    Args:
        name: Its key in checkpoints and exports. Scopes do not apply.
        fn: A function of no arguments that builds the tensor.

    Returns:
        The live expression, through which gradients flow, unless the graph is built by `use_cache`
        or for an export: there, a read of the stored variable. In eager mode or a `tf.function`,
        `fn()`.

    Raises:
        InputError: The name is taken, or the tensor depends on more than weights.
    """
    if not isinstance(name, str) or not name:
        raise InputError(f"precompute needs a name, got {name!r}. Call precompute('C', fn).")
    if not callable(fn):
        raise InputError(
            f"Cannot precompute {name!r}: expected a function, got {type(fn).__name__}. "
            f"Call precompute({name!r}, lambda: ...)."
        )
    if tf.executing_eagerly() or tf.inside_function():
        return fn()

    value = _as_dense_tensor(name, fn())
    if not value.graph.is_fetchable(value):
        log.warning("%r is not cached: it is declared inside a branch or loop.", name)
        return value
    declarations = declarations_of(value.graph)
    ops = ancestors([value.op])
    _refuse_unless_weights_only(f"Cannot precompute {name!r}", ops, declarations)
    refuse_if_taken(name, saved_objects(None))
    if (name, replica_id()) in declarations.claimed:
        raise InputError(
            f"Cannot precompute {name!r}: that name is declared already, and names ignore "
            "scopes. Give each tensor its own name, or declare it once and reuse the result."
        )
    declarations.claimed.add((name, replica_id()))

    variable = assign = None
    result = value
    if declarations.caching:
        variable, assign, result = _cache(name, value)
    is_copy = any(each.name == name for each in declarations.entries)
    declarations.entries.append(
        Declaration(name, value, _reads(ops), variable, assign, is_replica_copy=is_copy)
    )
    return result


def run_at_end(*assign_ops: Any) -> None:
    """Declares assigns that fill the model's own variables from its weights.

    Call it in the model function, in every mode.

    Args:
        *assign_ops: Results of `variable.assign(value)`, in any order.

    Raises:
        InputError: An op assigns no whole variable, reads its own target, or depends on more than
            weights.
    """
    if tf.executing_eagerly() or tf.inside_function():
        raise InputError(
            "run_at_end needs the assign ops of a graph, and was called in eager mode or a "
            "tf.function. Call it in the model function, or use precompute."
        )
    given = [_as_op(part) for each in tf.nest.flatten(assign_ops) for part in _replicas_of(each)]
    if not given:
        raise InputError("run_at_end needs an assign: run_at_end(variable.assign(value)).")
    for root in given:
        ops = ancestors([root])
        writes = {op: target for op in ops if (target := written_variable(op)) is not None}
        if not writes:
            raise InputError(
                f"run_at_end got {root.name!r} ({root.type}), which assigns no variable. "
                "Pass variable.assign(value)."
            )
        declarations = declarations_of(root.graph)
        subject = f"Cannot run the assign to {next(iter(writes.values())).name!r} at the end"
        _refuse_unless_weights_only(subject, [op for op in ops if op not in writes], declarations)
        for assign, target in writes.items():
            _declare_assign(assign, target, declarations)


def _declare_assign(assign: tf.Operation, target: tf.Operation, declarations: Declarations) -> None:
    subject = f"Cannot run the assign to {target.name!r} at the end"
    if earlier := declarations.targets.get(target):
        if earlier.assign is assign:
            return
        raise InputError(f"{subject}: another assign to it is declared already. Keep one.")
    ops = ancestors([*(tensor.op for tensor in assign.inputs[1:]), *assign.control_inputs])
    if assign.type not in _WHOLE_ASSIGNS or target in ops:
        raise InputError(
            f"{subject}: it reads its own target ({assign.type} in {assign.name!r}), so each "
            "run would give another result. Assign the whole variable from the weights alone."
        )
    if not assign.graph.is_fetchable(assign):
        raise InputError(f"{subject}: it is inside a branch or loop. Move the assign outside.")
    for whole in tf.compat.v1.global_variables():
        for index, variable in enumerate(_replicas_of(whole)):
            if variable.op is target:
                part = partition_of(variable)
                name = part.full_name if part else _replicas_of(whole)[0].op.name
                declaration = Declaration(
                    name, assign.inputs[1], _reads(ops), variable, assign, True, index > 0
                )
                declarations.entries.append(declaration)
                return
    raise InputError(
        f"{subject}: it is not a global variable, so no checkpoint holds it. "
        "Create it with tf.compat.v1.get_variable(..., trainable=False)."
    )


def _refuse_unless_weights_only(
    subject: str, ops: Collection[tf.Operation], declarations: Declarations
) -> None:
    fed = [f"depends on an input ({op.name!r})" for op in ops if op in declarations.inputs]
    if cause := fed[0] if fed else why_not_weights_only(ops):
        raise InputError(
            f"{subject}: it {cause}. A stored value would be wrong for later requests. Declare "
            "only the part that is computed from the weights, and apply the rest to its result."
        )


def _reads(ops: Collection[tf.Operation]) -> frozenset[tf.Operation]:
    state = state_among(ops)
    return state | state_among(ancestors(table_initializers(state)))


def _cache(name: str, value: tf.Tensor) -> tuple[tf.Variable, tf.Operation, tf.Tensor]:
    """A variable for `value`, the op that fills it, and a read of it."""
    # In a scope of its own: taking a name that the model asks for later would change its keys.
    with value.graph.name_scope("finalizer_cache/"), value.graph.control_dependencies(None):
        # No initial value: a read before the assign must fail, and not give zeros.
        unset = tf.compat.v1.placeholder(value.dtype.base_dtype, value.shape, "unset")
        variable = plain_variable(unset, re.sub(r"[^A-Za-z0-9_.]", "_", name))
        assign = tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
        return variable, assign, variable.value()


def _as_dense_tensor(name: str, result: Any) -> tf.Tensor:
    problem = f"Cannot precompute {name!r}: its function must return one dense tensor"
    advice = "Declare each tensor, or each component of a sparse or ragged one, under its own name."
    if isinstance(result, tf.SparseTensor | tf.RaggedTensor | tuple | list | dict | None):
        raise InputError(f"{problem}, not {type(result).__name__}. {advice}")
    try:
        value = tf.convert_to_tensor(result)
    except (TypeError, ValueError) as error:
        raise InputError(f"{problem}, not {type(result).__name__}. {advice}") from error
    if value.dtype in (tf.resource, tf.variant):
        raise InputError(f"{problem}, not a {value.dtype.name} handle. {advice}")
    return value


def _replicas_of(value: Any) -> tuple[Any, ...]:
    is_distributed = isinstance(value, tf.distribute.DistributedValues)
    return tuple(value.values) if is_distributed else (value,)


def _as_op(value: Any) -> tf.Operation:
    if isinstance(value, tf.Operation):
        return value
    if isinstance(value, tf.Tensor | tf.Variable):
        return value.op
    raise InputError(
        f"run_at_end takes assign ops, got {type(value).__name__}. Pass variable.assign(value)."
    )
