"""What a CPU server, which has no soft placement, can place."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from finalizer.graph import attributes
from finalizer.graph.ir import Graph
from finalizer.runtime.meta_graph import is_pinned_elsewhere, nodes_of
from finalizer.runtime.private import cpu_kernel_constraints


def ops_without_cpu_kernel(function: Any, functions: Mapping[str, Any]) -> list[str]:
    protos = (proto for proto in nodes_of(function) if proto.op not in functions)
    return sorted({proto.op for proto in protos if not has_cpu_kernel(proto)})


def has_cpu_kernel(proto: Any) -> bool:
    def fits(attribute: str, allowed: frozenset[int]) -> bool:
        value = attributes.read(proto, attribute)
        values = value if isinstance(value, list) else [value]
        return all(v.as_datatype_enum in allowed for v in values if isinstance(v, tf.DType))

    return any(
        all(fits(*constraint) for constraint in kernel)
        for kernel in cpu_kernel_constraints(proto.op)
    )


def unpin(graph: Graph) -> list[str]:
    """Frees the nodes that are pinned to a device that a CPU server lacks. Returns those devices.

    A pin to the first CPU stays, since it keeps a large table off a GPU server's card.
    """
    dropped = set()
    for node in graph.nodes.values():
        if is_pinned_elsewhere(node.proto):
            dropped.add(node.proto.device)
            node.set_attrs()  # A proto of its own.
            node.proto.device = _placeable(node.proto.device)
    for function in graph.functions_used(graph.nodes.values()):
        if any(map(is_pinned_elsewhere, nodes_of(function))):
            unpinned = graph.functions[function.signature.name] = copy.deepcopy(function)
            for proto in filter(is_pinned_elsewhere, nodes_of(unpinned)):
                dropped.add(proto.device)
                proto.device = _placeable(proto.device)
    return sorted(dropped)


def _placeable(device: str) -> str:
    return "/device:CPU:0" if tf.DeviceSpec.from_string(device).device_type == "CPU" else ""
