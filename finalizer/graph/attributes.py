"""A NodeDef's attributes as Python values, and the outputs that follow from them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from finalizer.runtime.private import op_definition

_FIELD_OF_KIND = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type"}
_REFERENCE_DTYPE_OFFSET = 100


@functools.cache
def _declared(op: str) -> dict[str, Any]:
    return {attr.name: attr for attr in op_definition(op).attr}


def read(proto: Any, name: str) -> Any:
    """Exports strip attributes that have their default, so this falls back on it, or on None."""
    if name in proto.attr:
        value = proto.attr[name]
    elif op_definition(proto.op) is not None and name in _declared(proto.op):
        value = _declared(proto.op)[name].default_value
    else:
        return None
    kind = value.WhichOneof("value")
    if kind == "list":
        return [
            _python(field.name, item) for field, items in value.list.ListFields() for item in items
        ]
    return _python(kind, getattr(value, kind)) if kind else None


def _python(kind: str, value: Any) -> Any:
    if kind == "type":
        return tf.as_dtype(value)
    if kind == "func":
        return value.name
    return value.decode(errors="replace") if kind == "s" else value


def build(op: str, attrs: Mapping[str, Any]) -> Any:
    return changed(tf.compat.v1.NodeDef(op=op), attrs)


def changed(proto: Any, attrs: Mapping[str, Any]) -> Any:
    """A copy with these attributes set. None removes one."""
    copy = tf.compat.v1.NodeDef()
    copy.CopyFrom(proto)
    for name, value in attrs.items():
        if name in copy.attr:
            del copy.attr[name]
        if value is not None:
            _write(copy.attr[name], _declared(copy.op)[name].type, value)
    return copy


def _write(target: Any, kind: str, value: Any) -> None:
    is_list = kind.startswith("list(")
    kind = kind.removeprefix("list(").removesuffix(")")
    items = [_proto_value(kind, item) for item in (value if is_list else [value])]
    field = _FIELD_OF_KIND.get(kind, kind)
    if is_list:
        target.list.SetInParent()
        getattr(target.list, field).extend(items)
    elif kind in _FIELD_OF_KIND:
        setattr(target, field, items[0])
    else:
        getattr(target, field).CopyFrom(items[0])


def _proto_value(kind: str, value: Any) -> Any:
    if kind == "type":
        return value.as_datatype_enum
    if kind == "shape":
        return tf.TensorShape(value).as_proto()
    if kind == "func":
        return tf.compat.v1.NameAttrList(name=value)
    return value.encode() if isinstance(value, str) else value


def outputs(proto: Any, functions: Mapping[str, Any]) -> list[tuple[str, tf.DType]]:
    """Each output's dtype, and the "argument:position" that names it inside a function."""
    return _arguments(proto, _signature(proto, functions).output_arg)


def output_index(proto: Any, functions: Mapping[str, Any], suffix: str) -> int:
    """Which output a function calls "argument:position"."""
    argument, _, position = suffix.partition(":")
    if argument == _signature(proto, functions).output_arg[0].name:
        return int(position)  # Nearly always, and with no attribute to read.
    return [name for name, _ in outputs(proto, functions)].index(suffix)


def implied_by_inputs(op: str, dtypes: Sequence[tf.DType]) -> dict[str, Any]:
    """The attributes that repeat the inputs' dtypes and number, if there is one list at most."""
    arguments, attrs, position = op_definition(op).input_arg, dict[str, Any](), 0
    lists = [each for each in arguments if each.number_attr or each.type_list_attr]
    if len(lists) > 1:
        return attrs
    for argument in arguments:
        count = len(dtypes) - len(arguments) + 1 if argument in lists else 1
        if argument.number_attr:
            attrs[argument.number_attr] = count
        if argument.type_list_attr:
            attrs[argument.type_list_attr] = list(dtypes[position : position + count])
        elif argument.type_attr:
            attrs[argument.type_attr] = dtypes[position]
        position += count
    return attrs


def _signature(proto: Any, functions: Mapping[str, Any]) -> Any:
    return functions[proto.op].signature if proto.op in functions else op_definition(proto.op)


def _arguments(proto: Any, arguments: Any) -> list[tuple[str, tf.DType]]:
    found = []
    for argument in arguments:
        if argument.type_list_attr:
            dtypes = read(proto, argument.type_list_attr)
        else:
            dtype = read(proto, argument.type_attr) if argument.type_attr else argument.type
            count = read(proto, argument.number_attr) if argument.number_attr else 1
            dtypes = [tf.as_dtype(dtype)] * count
        if argument.is_ref:
            offset = _REFERENCE_DTYPE_OFFSET
            dtypes = [tf.as_dtype(each.base_dtype.as_datatype_enum + offset) for each in dtypes]
        found += [(f"{argument.name}:{position}", each) for position, each in enumerate(dtypes)]
    return found
