"""Runs the dense layers that share an input as one.

    stack(f(x @ A + a), f(x @ B + b))  =  reshape(f(x @ concat(A, B) + concat(a, b)))

That pays where their results are joined anyway, as a mixture's experts are. Queries, keys and
values must be cut apart again, which costs about what it saves, so tuning decides those.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.indicators import behind_reshapes
from finalizer.rewrite.forms.layers import Layer
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.columns.side_by_side import JOINS, operands_and_axis
from finalizer.rewrite.passes.rates.draft import Draft, why_left_alone
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    decline_if,
    region_rule,
    require,
)
from finalizer.rewrite.workspace import Workspace

_Layers = dict[Tensor, Layer]  # By result.


def _joins(editor: Editor) -> Iterator[tuple[Node, _Layers]]:
    layers = {each.result: each for group in _siblings(editor.workspace) for each in group}
    return ((join, layers) for join in (editor.workspace.live_nodes(JOINS) if layers else ()))


def _siblings(workspace: Workspace) -> list[list[Layer]]:
    """Layers of one kind that the same signatures run."""
    reached = [workspace.graph.ancestors(each) for each in workspace.model.outputs.values()]
    groups: dict[Hashable, list[Layer]] = {}
    for node in workspace.live_nodes(MATMUL_SPELLINGS):
        if layer := Layer.match(workspace, node):
            signatures = tuple(layer.result.node in each for each in reached)
            groups.setdefault((layer.kind, signatures), []).append(layer)
    return [group for group in groups.values() if len(group) > 1]


def _objection(workspace: Workspace, group: Sequence[Layer]) -> str | None:
    steps = (why_left_alone(workspace, each.nodes[0]) for each in group)
    dtype = workspace.graph.dtype(group[0].result)
    return next(filter(None, steps), None) or why_not_regrouped(dtype)


def _merged(build: Builder, group: Sequence[Layer], *, interleaved: bool = False) -> Tensor:
    """With `interleaved`, the first unit of each layer comes before any second unit."""

    def joined(step: int, axis: int, part: str) -> Tensor:
        weights = build.concat([each.nodes[step].inputs[1] for each in group], axis, part)
        if not interleaved:
            return weights
        width = group[0].width
        order = [at * width + unit for unit in range(width) for at in range(len(group))]
        return build.op("GatherV2", [weights, order, axis], part)

    matmul, *steps = group[0].nodes
    result = build.copy(matmul, [matmul.inputs[0], joined(0, group[0].kernel_axis, "kernel")])
    for index, step in enumerate(steps, 1):
        result = build.copy(step, [result, *(joined(index, 0, "bias") for _ in step.inputs[1:])])
    return result


@region_rule(_joins)
def _merge_joined(at: Attempt, layers: _Layers) -> Replacement:
    workspace, join = at.workspace, at.node
    operands, axis = operands_and_axis(workspace, join)
    found = {each: _joined_layer(workspace, join, each, axis, layers) for each in operands}
    runs = [list(run) for _, run in itertools.groupby(operands, lambda each: _kind(found[each]))]
    groups = [[layer for each in run if (layer := found[each])] for run in runs]
    merged = [group for group in groups if len(group) > 1]
    require(merged and (join.op != "Pack" or len(runs) == 1))
    decline_if(*(_objection(workspace, group) for group in merged), at.editor.objection(join))
    views = [node for each in operands for node in behind_reshapes(workspace, each)[1]]
    leaving = [node for group in merged for layer in group for node in layer.nodes]
    draft, parts = Draft(at, [join, *views, *leaving]), list[Tensor]()
    for run, group in zip(runs, groups, strict=True):
        if len(group) < 2:
            parts += run
            continue
        *leading, width = draft.dims(group[0].result)
        result = _merged(draft.build, group, interleaved=axis > len(leading))
        if len(draft.dims(join.tensor)) > len(leading) + 1:
            last = [width, len(group)] if axis > len(leading) else [len(group), width]
            result = draft.reshaped(result, [*leading, *last], result)
        parts.append(result)
    detail = f"{sum(map(len, merged))} layers on one input run together"
    return draft.replacement({join.tensor: draft.build.concat(parts, axis, "joined")}, detail)


def _kind(layer: Layer | None) -> Hashable:
    return layer and layer.kind


def _joined_layer(
    workspace: Workspace, join: Node, operand: Tensor, axis: int, layers: _Layers
) -> Layer | None:
    """The layer whose units the operand puts beside, above or between those of its neighbours."""
    layer = layers.get(behind_reshapes(workspace, operand)[0])
    if not layer or layer.axis != -1 or not (own := workspace.shapes.dims(layer.result)):
        return None
    given, last = workspace.shapes.dims(operand) or (), len(own) - 1
    if join.op == "Pack":
        given = (*given[:axis], 1, *given[axis:])
    fitting = [(own, last), ((*own[:last], 1, own[last]), last), ((*own, 1), last + 1)]
    return layer if axis and (given, axis) in fitting else None


@region_rule(lambda editor: ((each[0].nodes[0], each) for each in _siblings(editor.workspace)))
def _merge_and_cut(at: Attempt, group: list[Layer]) -> Replacement:
    decline_if(_objection(at.workspace, group), at.editor.objection(at.node))
    reason = "splitting one merged result costs about what merging saves; --tune measures it"
    require(at.editor.is_preferred(at.node, is_close_call=True), reason)
    widths, merged = [each.width for each in group], _merged(at.build, group)
    parts = at.build.op("SplitV", [merged, widths, group[0].axis], "cut", num_split=len(group))
    results = {each.result: Tensor(parts.node, index) for index, each in enumerate(group)}
    nodes = [node for each in group for node in each.nodes]
    return Replacement(
        results, f"{len(group)} layers on one input run as one", nodes, if_faster=True
    )


def _run(editor: Editor) -> None:
    _merge_joined(editor)
    _merge_and_cut(editor)


PASS = Pass("siblings", Numerics.ROUNDING, _run, Stage.MERGE + 10)
