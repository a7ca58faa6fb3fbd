"""Quantises a look-up table to float16 or int8, and dequantises only the rows that are gathered.

    gather(E, ids)  ~  float32(gather(float16(E), ids))
    gather(E, ids)  ~  float32(gather(int8(round(E / s)), ids)) * float32(gather(s, ids))

`s` is each row's largest magnitude over 127, rounded to bfloat16. That has the range of float32,
and the rounding costs nothing, since the row is divided by the rounded value.

The second gather and the multiplication make int8 slower than float32. So where the rows are of
about one size, they can share a scale, which then multiplies what is left after a sum or a mean.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from finalizer.base.units import size_text
from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.records import Kind
from finalizer.rewrite.analysis.sensitivity import why_not_finite
from finalizer.rewrite.decisions import Numerics, Site
from finalizer.rewrite.passes.base import Editor, Pass, Results, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, region_rule, require
from finalizer.runtime.session import Array

_SMALLEST_BYTES = 64 << 10  # Below this, the added ops cost more than the memory is worth.
_LEVELS = 127
_SHORTEST_ROW = 3  # Shorter ones take no more space in float16.
_FEWEST_LEVELS, _COARSE_ROWS = 8, 0.01  # With a shared scale, all other rows keep so many.
_SEGMENT_SUMS = ops.named(Kind.SEGMENT_GATHER)


def _tables(editor: Editor) -> Iterator[tuple[Node, list[Node]]]:
    """The look-ups of each fixed table."""
    workspace, graph, lookups = editor.workspace, editor.graph, dict[Tensor, list[Node]]()
    for node in workspace.live_nodes() if workspace.options.tables else ():
        reads_rows = ops.gathers_rows(graph, node) or node.op in _SEGMENT_SUMS
        if reads_rows and workspace.decisions.judged and workspace.is_fixed(node.inputs[0]):
            lookups.setdefault(node.inputs[0], []).append(node)
    # The largest first, since the first have the best chance of fitting the thresholds.
    for table in sorted(lookups, key=lambda each: -workspace.shapes.bytes(each)):
        # The report names a variable, and not the op that reads it.
        is_read = graph[table].op == "ReadVariableOp"
        yield graph[graph[table].inputs[0] if is_read else table], lookups[table]


def _eligible(at: Attempt, lookups: list[Node]) -> tuple[Tensor, int]:
    """The table and its rank."""
    workspace, table = at.workspace, lookups[0].inputs[0]
    shape, size = require(at.shapes.full(table)), at.shapes.bytes(table)
    require(at.graph.dtype(table) == tf.float32 and size >= _SMALLEST_BYTES)
    is_variable = at.graph[table] is not at.node
    reads = [each.tensor for each in at.graph.users(at.node.name)] if is_variable else [table]
    for user in (user for read in reads for user in workspace.live_users(read)):
        require(user in lookups, f"{user.label} reads the whole table, which would be stored twice")
    is_wide = workspace.options.tables != "int8" or math.prod(shape[1:]) >= _SHORTEST_ROW
    require(is_wide, "its rows are too short: int8 with a scale for each row saves no space")
    decline_if(workspace.why_kept_as_is(table) or workspace.why_not_lossy(lookups))
    return table, len(shape)


def _stored_as(at: Attempt, table: Tensor, results: Results, how: str = "") -> Replacement:
    workspace, kind = at.workspace, at.workspace.options.tables
    return Replacement(
        results,
        f"{size_text(at.shapes.bytes(table))} stored as {kind}{how}",
        then=lambda _: workspace.reduced_precision.setdefault(f"{kind} tables"),
    )


@region_rule(_tables)
def _quantise(at: Attempt, lookups: list[Node]) -> Replacement:
    (table, rank), is_int8 = _eligible(at, lookups), at.workspace.options.tables == "int8"
    factors = _as_int8(at, table, rank) if is_int8 else _as_float16(at, table)
    results = {node.tensor: _dequantised(at.editor.build(node), node, factors) for node in lookups}
    return _stored_as(at, table, results)


@region_rule(_tables, silent=True)
def _share_a_scale(at: Attempt, lookups: list[Node]) -> Replacement:
    """Where this declines, the other rule gives each row a scale."""
    build, decisions = at.build, at.workspace.decisions
    require(decisions.shares_scales and not decisions.objection(Site(PASS.name, at.node.origin)))
    table, rank = _eligible(at, lookups)
    peaks = _peaks(build, table, rank)
    at.require_of_weight(peaks, _why_not_alike)
    scale = build.div(build.op("Max", [peaks, [*range(rank)]]), _LEVELS, "scale")
    levels, results = _levels(build, table, scale), {}
    for node in lookups:
        build, (user, *others) = at.editor.build(node), at.graph.users(node.name)
        rows, last = _dequantised(build, node, [levels]), node
        is_summed = user.op in ("Sum", "Mean") and user.inputs[0] == node.tensor and not others
        if is_summed and at.workspace.is_replaceable(user):
            rows, last = build.copy(user, [rows, user.inputs[1]]), user
        results[last.tensor] = build.mul(rows, scale, "rows")
    return _stored_as(at, table, results, ", with one scale")


def _why_not_alike(peaks: Array) -> str | None:
    """The thresholds do not see the rows that no request reads."""
    filled = peaks[peaks > 0]
    is_coarse = filled * _LEVELS < peaks.max() * _FEWEST_LEVELS
    is_alike = filled.size and np.mean(is_coarse) <= _COARSE_ROWS
    return _why_not_stored(peaks) or (None if is_alike else "its rows differ too much in size")


def _as_float16(at: Attempt, table: Tensor) -> list[Tensor]:
    quantised = at.build.cast(table, tf.float16, "float16")
    at.require_of_weight(quantised, _why_not_stored)
    return [quantised]


def _as_int8(at: Attempt, table: Tensor, rank: int) -> list[Tensor]:
    levels, scales = int8_rows(at.build, table, rank)
    at.require_of_weight(at.graph[scales].inputs[0], _why_not_stored)
    return [levels, scales]


def int8_rows(build: Builder, table: Tensor, rank: int) -> list[Tensor]:
    """The levels, and each row's scale."""
    scale = build.cast(
        build.div(_peaks(build, table, rank), _LEVELS, "scale"), tf.bfloat16, "scale"
    )
    return [_levels(build, table, build.cast(scale, tf.float32)), scale]


def _peaks(build: Builder, table: Tensor, rank: int) -> Tensor:
    return build.op("Max", [build.op("Abs", [table]), [*range(1, rank)]], keep_dims=True)


def _levels(build: Builder, table: Tensor, scale: Tensor) -> Tensor:
    steps = build.op("DivNoNan", [table, scale])
    # A scale that was rounded down would carry the peak past the last level.
    bounds = [build.constant(bound, tf.float32) for bound in (-_LEVELS, _LEVELS)]
    return build.cast(
        build.op("ClipByValue", [build.op("Rint", [steps]), *bounds]), tf.int8, "int8"
    )


def _why_not_stored(value: Array) -> str | None:
    return why_not_finite(value) and "a value is NaN, infinite or too large for that type"


def _dequantised(build: Builder, node: Node, factors: list[Tensor]) -> Tensor:
    """The look-up, on the quantised table and its scales, if it has any."""
    ids = node.inputs[1]
    rows, *scales = (build.cast(build.gather(each, ids, "rows"), tf.float32) for each in factors)
    rows = build.mul(rows, scales[0], "rows") if scales else rows
    if node.op not in _SEGMENT_SUMS:
        return rows
    count = build.op("Size", [ids], "count", out_type=tf.int32)
    places = build.op("Range", [0, count, 1], "places")
    return build.copy(node, [rows, places, *node.inputs[2:]], Tidx=tf.int32)


PASS = Pass("narrow table", Numerics.LOSSY, _quantise, Stage.QUANTISE + 10)
SHARED = Pass("shared scale", Numerics.LOSSY, _share_a_scale, Stage.QUANTISE + 5)
