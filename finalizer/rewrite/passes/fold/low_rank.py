"""Keeps a low-rank product in its factors, where that is faster than storing it.

    x @ (A @ B)  =  (x @ A) @ B

With A of k x r and B of r x n, a request reads r (k + n) weights in place of k n.
"""

from __future__ import annotations

from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import Match, capture, constant, either, match, op
from finalizer.rewrite import guards
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.finite import Finiteness
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, at_each
from finalizer.rewrite.workspace import Workspace

_FACTORED = op({"MatMul", "Einsum"}, "first", "second", name="product")
_KERNEL = either(_FACTORED, op("Transpose", _FACTORED, capture("axes", constant())))


def _rewrite(editor: Editor, node: Node) -> None:
    workspace, graph = editor.workspace, editor.graph
    product = Matmul.match(workspace, node)
    found = product and match(graph, _KERNEL, product.kernel)
    if not product or not found or not (factors := _factors(workspace, product, found)):
        return
    (first, first_transposed), (second, second_transposed) = factors
    rank = (workspace.shapes.full(first) or (0, 0))[0 if first_transposed else 1]
    size = graph.dtype(product.kernel).size
    merged = cost.product_work(product.rows, product.columns, size)
    separate = cost.product_work(product.rows, rank, size)
    separate += cost.product_work(rank, product.columns, size)
    is_preferred = editor.is_preferred(node, cost.is_near(separate, merged))
    pays = is_preferred or cost.splitting_pays(separate, merged)
    if pays and editor.accepts(node, _objection(workspace, found)):
        build = editor.build(node)
        inner = product.with_operands(build, product.x, first, transposed=first_transposed)
        outer = product.with_operands(build, inner, second, transposed=second_transposed)
        editor.require_no_exact_cancellation(node, first, [0 if first_transposed else 1])
        detail = f"a {product.rows}x{product.columns} product stays as two factors of rank {rank}"
        editor.replace(node, _unless_infinite(editor, product, found, outer), detail)


def _unless_infinite(editor: Editor, product: Matmul, found: Match, quick: Tensor) -> Tensor:
    """The factors would make NaN of an infinity, so such a request multiplies them first."""
    graph, build, finite = editor.graph, editor.build(product.node), Finiteness(editor.workspace)
    if not (doubts := finite.doubts(product.x)):
        return quick
    first = found["first"]
    live = {first: guards.opaque(graph, first, editor.workspace.shapes.full(first))}
    kernel = guards.copies(graph, reversed(found.nodes), live)[product.kernel]
    general = build.copy(product.node, [product.x, kernel])
    return guards.choose(graph, build, finite.test(build, doubts), quick, general)


def _factors(workspace: Workspace, product: Matmul, found: Match) -> list[tuple[Tensor, bool]]:
    """The kernel's two factors, each with whether it is transposed."""
    node = found.node("product")
    if any(len(workspace.shapes.full(tensor) or ()) != 2 for tensor in node.inputs):
        return []
    if node.op == "MatMul":
        flags = [bool(node.attr("transpose_a")), bool(node.attr("transpose_b"))]
    elif inner := Matmul.match(workspace, node):
        flags = [False, inner.is_transposed]
    else:
        return []
    factors = list(zip(node.inputs, flags, strict=True))
    is_turned = "axes" in found and workspace.shapes.sizes_in(found["axes"]) == (1, 0)
    if product.is_transposed == is_turned:
        return factors
    return [(tensor, not flag) for tensor, flag in reversed(factors)]  # (A @ B)' = B' @ A'


def _objection(workspace: Workspace, found: Match) -> str | None:
    for node in found.nodes:
        if reason := workspace.why_kept_as_is(node.tensor):
            return reason
        for user in workspace.live_users(node.tensor):
            if not Matmul.match(workspace, user):
                return f"{user.label} needs the whole product anyway"
    return why_not_regrouped(workspace.graph.dtype(found["product"]))


PASS = Pass("low rank", Numerics.ROUNDING, at_each(MATMUL_SPELLINGS, _rewrite))
