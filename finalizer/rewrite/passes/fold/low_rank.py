"""Keeps a low-rank kernel in its factors, where that is faster than folding them into one.

    x @ (A @ B)  =  (x @ A) @ B

With A of k x r and B of r x n, a request reads r (k + n) weights in place of k n.
"""

from __future__ import annotations

from finalizer.graph.ir import Tensor
from finalizer.graph.patterns import Match, capture, constant, either, match, op
from finalizer.rewrite import guards
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.finite import Finiteness
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    decline_if,
    form_rule,
    require,
)
from finalizer.rewrite.passes.side_requests import nan_in
from finalizer.rewrite.workspace import Workspace

_FACTORED = op({"MatMul", "Einsum"}, "first", "second", name="kernel")
_KERNEL = either(_FACTORED, op("Transpose", _FACTORED, capture("axes", constant())))


@form_rule(MATMUL_SPELLINGS, Matmul.match)
def _keep_factors(at: Attempt, matmul: Matmul) -> Replacement:
    found = require(match(at.graph, _KERNEL, matmul.kernel))
    (first, first_transposed), (second, second_transposed) = _factors(at.workspace, matmul, found)
    rank_axis = 0 if first_transposed else 1
    rank, size = require(at.shapes.full(first))[rank_axis], at.graph.dtype(matmul.kernel).size
    merged = cost.product_work(matmul.rows, matmul.columns, size)
    separate = cost.product_work(matmul.rows, rank, size)
    separate += cost.product_work(rank, matmul.columns, size)
    is_preferred = at.editor.is_preferred(at.node, cost.is_near(separate, merged))
    require(is_preferred or cost.splitting_pays(separate, merged))
    decline_if(_objection(at.workspace, found))
    at.require_no_exact_cancellation(first, [rank_axis])
    inner = matmul.with_operands(at.build, matmul.x, first, transposed=first_transposed)
    outer = matmul.with_operands(at.build, inner, second, transposed=second_transposed)
    detail = f"a {matmul.rows}x{matmul.columns} kernel stays as two factors of rank {rank}"
    return Replacement(_unless_infinite(at, matmul, found, outer), detail)


def _unless_infinite(at: Attempt, matmul: Matmul, found: Match, quick: Tensor) -> Tensor:
    """The factors would make NaN of an infinity, so such a request multiplies them first."""
    graph, finite, first = at.graph, Finiteness(at.workspace), found["first"]
    if not (doubts := finite.doubts(matmul.x)):
        return quick
    live = {first: guards.opaque(graph, first, at.shapes.full(first))}
    kernel = guards.copies(graph, reversed(found.nodes), live)[matmul.kernel]
    general = at.build.copy(at.node, [matmul.x, kernel])
    test = guards.Predicate(finite.test(at.build, doubts), (), nan_in(at.workspace, doubts))
    return at.editor.guard(at.node, guards.Guard(test, quick, general))


def _factors(workspace: Workspace, matmul: Matmul, found: Match) -> list[tuple[Tensor, bool]]:
    """The kernel's two factors, each with whether it is transposed."""
    node = found.node("kernel")
    require(all(len(workspace.shapes.full(tensor) or ()) == 2 for tensor in node.inputs))
    if node.op == "MatMul":
        flags = [bool(node.attr("transpose_a")), bool(node.attr("transpose_b"))]
    else:
        flags = [False, require(Matmul.match(workspace, node)).is_transposed]
    factors = list(zip(node.inputs, flags, strict=True))
    is_turned = "axes" in found and workspace.shapes.sizes_in(found["axes"]) == (1, 0)
    if matmul.is_transposed == is_turned:
        return factors
    return [(tensor, not flag) for tensor, flag in reversed(factors)]  # (A @ B)' = B' @ A'


def _objection(workspace: Workspace, found: Match) -> str | None:
    for node in found.nodes:
        if reason := workspace.why_kept_as_is(node.tensor):
            return reason
        for user in workspace.live_users(node.tensor):
            if not Matmul.match(workspace, user):
                return f"{user.label} needs the multiplied-out kernel anyway"
    return why_not_regrouped(workspace.graph.dtype(found["kernel"]))


PASS = Pass("low rank", Numerics.ROUNDING, _keep_factors, Stage.ALGEBRA + 10)
