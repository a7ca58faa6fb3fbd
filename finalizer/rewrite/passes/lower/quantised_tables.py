"""Stores a look-up table in float16 or int8, and widens only the rows that a request gathers.

    gather(E, ids)  ~  float32(gather(float16(E), ids))
    gather(E, ids)  ~  float32(gather(int8(round(E / s)), ids)) * float32(gather(s, ids))

`s` is each row's largest magnitude over 127, rounded to bfloat16. That has the range of float32,
and the rounding costs nothing, since the row is divided by the rounded value.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import tensorflow as tf

from finalizer.base.units import size_text
from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis.sensitivity import why_not_finite
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import Array

_SMALLEST_BYTES = 64 << 10  # Below this, the added ops cost more than the memory is worth.
_LEVELS = 127
_SHORTEST_ROW = 3  # Shorter ones take no more space in float16.
_SEGMENT_SUMS = frozenset(
    f"SparseSegment{kind}{suffix}"
    for kind in ("Sum", "Mean", "SqrtN")
    for suffix in ("", "WithNumSegments")
)
Reader = Callable[[Builder, Tensor], Tensor]  # Gives the float32 rows at some ids.


def _run(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    if not (workspace.options.tables and workspace.decisions.judged):
        return
    lookups: dict[Tensor, list[Node]] = {}
    for node in workspace.live_nodes():
        if _reads_rows(workspace, node) and workspace.is_fixed(node.inputs[0]):
            lookups.setdefault(node.inputs[0], []).append(node)
    # The largest first, since the first have the best chance of fitting the thresholds.
    for table in sorted(lookups, key=workspace.shapes.bytes, reverse=True):
        nodes, shape, size = (
            lookups[table],
            workspace.shapes.full(table),
            workspace.shapes.bytes(table),
        )
        if not shape or graph.dtype(table) != tf.float32 or size < _SMALLEST_BYTES:
            continue
        # The report names a variable, and not the op that reads it.
        site = graph[graph[table].inputs[0] if graph[table].op == "ReadVariableOp" else table]
        if not editor.accepts(site, _objection(workspace, table, nodes, math.prod(shape[1:]))):
            continue
        store = _as_int8 if workspace.options.tables == "int8" else _as_float16
        read = store(editor, site, table, shape)
        results = {node.tensor: _replacement(editor, node, read) for node in nodes}
        editor.replace(site, results, f"{size_text(size)} stored as {workspace.options.tables}")
        workspace.reduced_precision[f"{workspace.options.tables} tables"] = None


def _reads_rows(workspace: Workspace, node: Node) -> bool:
    return ops.gathers_rows(workspace.graph, node) or node.op in _SEGMENT_SUMS


def _objection(workspace: Workspace, table: Tensor, lookups: list[Node], width: int) -> str | None:
    graph = workspace.graph
    reads = [table]
    if graph[table].op == "ReadVariableOp":
        reads = [user.tensor for user in graph.users(graph[table].inputs[0])]
    for user in (user for read in reads for user in workspace.live_users(read)):
        if user not in lookups:
            return f"{user.label} reads the whole table, which would be stored twice"
    if workspace.options.tables == "int8" and width < _SHORTEST_ROW:
        return "its rows are too short to pay for a scale each"
    return workspace.why_kept_as_is(table) or workspace.why_not_lossy(lookups)


def _as_float16(editor: Editor, site: Node, table: Tensor, shape: tuple[int, ...]) -> Reader:
    narrow = editor.build(site).cast(table, tf.float16, "float16")
    editor.require(site, narrow, _why_not_stored)
    return lambda build, ids: _widened_rows(build, narrow, ids)


def _as_int8(editor: Editor, site: Node, table: Tensor, shape: tuple[int, ...]) -> Reader:
    build = editor.build(site)
    axes = build.integers(range(1, len(shape)))
    peak = build.op("Max", [build.op("Abs", [table]), axes], keep_dims=True)
    exact_scale = build.op("RealDiv", [peak, build.constant(_LEVELS, tf.float32)], "scale")
    scale = build.cast(exact_scale, tf.bfloat16, "scale")
    steps = build.op("DivNoNan", [table, build.cast(scale, tf.float32)])
    # A scale that was rounded down would carry the peak past the last level.
    bounds = [build.constant(bound, tf.float32) for bound in (-_LEVELS, _LEVELS)]
    levels = build.op("ClipByValue", [build.op("Rint", [steps]), *bounds])
    narrow = build.cast(levels, tf.int8, "int8")
    editor.require(site, peak, _why_not_stored)
    return lambda build, ids: build.op(
        "Mul", [_widened_rows(build, each, ids) for each in (narrow, scale)], "rows"
    )


def _why_not_stored(value: Array) -> str | None:
    return why_not_finite(value) and "a value is NaN, infinite or too large for that type"


def _widened_rows(build: Builder, table: Tensor, ids: Tensor) -> Tensor:
    return build.cast(build.op("GatherV2", [table, ids, build.integers(0)], "rows"), tf.float32)


def _replacement(editor: Editor, node: Node, read: Reader) -> Tensor:
    build, ids = editor.build(node), node.inputs[1]
    rows = read(build, ids)
    if node.op not in _SEGMENT_SUMS:
        return rows
    count = build.op("Size", [ids], "count", out_type=tf.int32)
    places = build.op("Range", [build.integers(0), count, build.integers(1)], "places")
    return build.copy(node, [rows, places, *node.inputs[2:]], Tidx=tf.int32)


PASS = Pass("narrow table", Numerics.LOSSY, _run, Stage.QUANTISE + 10)
