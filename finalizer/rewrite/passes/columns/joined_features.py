"""Does the same step of many features in one op, on the matrix that holds them side by side.

    concat(f(x_i, c_i))        =  f(concat(x_i), [c_i])
    concat(hash(x_i) mod n_i)  =  (hash(concat(x_i)) mod lcm(n_i)) mod [n_i]

Each round moves the concatenation past one more step, towards the inputs. Buckets join only if
their boundaries are equal: one search over all needs transposes, which cost more than it saves.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.columns.dense_values import TOTAL_OPS
from finalizer.rewrite.passes.columns.shared_ids import merge_repeated_ids
from finalizer.rewrite.passes.columns.side_by_side import (
    FEWEST_JOINED,
    JOINS,
    behind_views,
    is_column,
    operands_and_axis,
    side_by_side,
)
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule
from finalizer.rewrite.workspace import Workspace

_STEPS = (TOTAL_OPS | ops.ELEMENTWISE | {"LookupTableFindV2"}) - {"Identity", "Select"}


def _step_of(workspace: Workspace, column: Tensor) -> Node | None:
    """The elementwise op that makes this column, if nothing else needs its result."""
    graph, shapes = workspace.graph, workspace.shapes
    chain = behind_views(workspace, column)
    node, dims = graph[chain[-1]], shapes.dims(chain[-1])
    if node.op not in _STEPS or not workspace.is_replaceable(node):
        return None
    if not is_column(workspace, node.tensor) or any(len(graph.users(t)) > 1 for t in chain):
        return None
    # A vectorised op may round otherwise, and the server rewrites arithmetic on a scalar.
    may_round = graph.dtype(column).is_floating and node.op not in ("Cast", "SelectV2")
    if may_round and not workspace.is_rounding:
        return None
    for each in node.inputs:
        shape = shapes.full(each)
        is_one_value = shape is not None and math.prod(shape) == 1
        if not (is_one_value if workspace.is_fixed(each) else shapes.dims(each) == dims):
            return None
    return node


def _kind(workspace: Workspace, node: Node) -> Hashable:
    """Equal for the nodes that one op can stand in for."""
    is_lookup = node.op == "LookupTableFindV2"
    inputs = [
        (each if is_lookup else True) if workspace.is_fixed(each) else None for each in node.inputs
    ]
    return node.settings(ignored="num_buckets"), *inputs


def _as_one_op(workspace: Workspace, build: Builder, nodes: Sequence[Node]) -> Tensor | None:
    first, inputs = nodes[0], []
    for operands in zip(*(node.inputs for node in nodes), strict=True):
        if not workspace.is_fixed(operands[0]):
            inputs.append(side_by_side(workspace, build, operands))
        elif len(set(operands)) == 1:
            inputs.append(operands[0])
        else:
            inputs.append(build.concat([build.reshape(each, [1]) for each in operands], 0))
    if first.op in ops.HASHES and len(set(counts := [n.attr("num_buckets") for n in nodes])) > 1:
        if (multiple := math.lcm(*counts)) > tf.int64.max:
            return None
        return build.mod(build.copy(first, inputs, num_buckets=multiple), counts, "buckets")
    return build.copy(first, inputs)


@rule(op(JOINS, ..., where=lambda node: node.attr("N") >= FEWEST_JOINED))
def _join_a_step(at: Attempt, _: Match) -> Replacement:
    workspace, build = at.workspace, at.build
    operands, axis = operands_and_axis(workspace, at.node)
    require(axis and at.shapes.rank(at.node.tensor) == 2)
    columns = (each for each in operands if is_column(workspace, each))
    steps = {each: step for each in columns if (step := _step_of(workspace, each))}
    kinds = {each: _kind(workspace, step) for each, step in steps.items()}
    parts, rest = list[Tensor](), list[Tensor]()

    def keep_rest() -> None:
        if rest:
            parts.extend([side_by_side(workspace, build, rest)] if at.node.op == "Pack" else rest)
            rest.clear()

    for kind, group in itertools.groupby(operands, kinds.get):
        run = list(group)
        is_long = kind is not None and len(run) >= FEWEST_JOINED
        if is_long and (joined := _as_one_op(workspace, build, [steps[each] for each in run])):
            keep_rest()
            parts.append(joined)
        else:
            rest += run
    require(parts)
    keep_rest()
    detail = "one op does the same step for many features"
    return Replacement(build.concat(parts, 1), detail, if_faster=True)


def _join_ids(editor: Editor) -> None:
    merge_repeated_ids(editor)  # Two steps on one feature each made their own concatenation.
    _join_a_step(editor)


IDS = Pass("joined ids", Numerics.EXACT, _join_ids, Stage.MERGE + 80, repeats=True)
NUMBERS = Pass("joined numbers", Numerics.ROUNDING, _join_a_step, Stage.MERGE + 90, repeats=True)
