"""What is known about XlaCallModule ops, each of which holds a whole JAX computation."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from finalizer.graph import attributes, ops
from finalizer.graph.ir import Graph, Node
from finalizer.rewrite.stablehlo import process
from finalizer.rewrite.stablehlo.jobs import Call, ModuleError, Summary
from finalizer.runtime.meta_graph import CALL_OPS

AROUND_A_MODULE = ops.VIEWS | {ops.MODULE, *CALL_OPS, "ReadVariableOp", "NoOp", "Const"}
# By the module's digest, since each takes a process to make. A text is the reason for having none.
_summaries: dict[bytes, Summary | str] = {}


def modules_run_by(graph: Graph, node: Node) -> list[Any]:
    """The NodeDef of the node if it is such an op, or of each one in the functions that it runs."""
    if node.op == ops.MODULE:
        return [node.proto]
    if not (ops.runs_functions(node.op, graph.functions) or node.op == "BatchFunction"):
        return []
    return [each.proto for each in graph.nodes_inside(node) if each.op == ops.MODULE]


def as_call(proto: Any) -> Call:
    counts = (len(attributes.read(proto, name)) for name in ("platforms", "Tin", "Tout"))
    return Call(proto.attr["module"].s, *counts)


def summary_of(proto: Any) -> Summary:
    """Raises ModuleError if the module cannot be read."""
    process.require_jaxlib()
    call = as_call(proto)
    if (key := _digest(call.module)) not in _summaries:
        try:
            _summaries[key] = process.run(call)
        except ModuleError as error:
            _summaries[key] = str(error)
    if isinstance(summary := _summaries[key], str):
        raise ModuleError(summary)
    return summary


def summaries_in(graph: Graph, node: Node) -> list[Summary]:
    """Those of the readable modules that the node runs."""
    found = []
    for proto in modules_run_by(graph, node):
        try:
            found.append(summary_of(proto))
        except ModuleError:
            continue  # The pass that splits modules reports it.
    return found


def constant_bytes_in(graph: Graph, names: Iterable[str]) -> int:
    """The weights that modules hold as constants. Signatures share theirs, so the most counts."""
    summaries = (each for name in names for each in summaries_in(graph, graph[name]))
    return max((each.constant_bytes for each in summaries), default=0)


def remember(module: bytes, summary: Summary) -> None:
    _summaries[_digest(module)] = summary


def _digest(module: bytes) -> bytes:
    return hashlib.sha256(module).digest()
