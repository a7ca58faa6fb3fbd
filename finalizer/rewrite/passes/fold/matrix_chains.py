"""Merges matmuls that follow or accompany each other, where one matmul is cheaper.

    (x @ A + a) @ B            =  x @ (A @ B) + a @ B
    x @ W + s * (x @ A) @ B    =  x @ (W + s * A @ B)

Each live tensor that is an affine function of one x gets a form, x @ kernel + bias. A form takes
the place of the nodes behind it as soon as that costs less.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.finite import Finiteness
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.affine import AFFINE_OPS, Affine, AffineForms
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule, require
from finalizer.rewrite.tags import MAKES_NAN
from finalizer.rewrite.workspace import Workspace


def _chains(editor: Editor) -> Iterator[tuple[Node, list[Affine]]]:
    if len(list(editor.workspace.live_nodes(MATMUL_SPELLINGS))) > 1:
        for node in editor.workspace.live_nodes(AFFINE_OPS):
            if chains := editor.once(AffineForms).chains_ending_at(node):
                yield node, chains


@region_rule(_chains)
def _merge(at: Attempt, chains: list[Affine]) -> Replacement:
    build, forms = at.build, at.editor.once(AffineForms)
    ranked = sorted(chains, key=lambda c: forms.work(c.first, c.columns).flops - c.work.flops)
    reasons = [
        _why_not(at.workspace, each, forms.work(each.first, each.columns)) for each in ranked
    ]
    require(None in reasons, reasons[0] or "")
    chain = ranked[reasons.index(None)]
    for each in chain.matmuls:
        at.require_no_exact_cancellation(each.kernel, [each.output_axis])
    first, x = chain.first, chain.first.x
    if at.editor.once(Finiteness).doubts(x):
        # The factors make NaN of most infinities, and one matmul would not.
        x = build.add(x, build.sub(x, x, "zero_or_nan"), "finite_or_nan")
        at.graph[x].role = MAKES_NAN
    made = [first.with_operands(build, x, chain.kernel)]
    if chain.bias:
        add = "AddV2" if first.node.op == "Einsum" else "BiasAdd"  # It may give a mere vector.
        made.append(build.op(add, [made[0], chain.bias]))

    def continue_from(results: dict[Tensor, Tensor]) -> None:
        nodes = tuple(at.graph[each] for each in dict.fromkeys([*made, *results.values()]))
        forms.keep(nodes[-1].tensor, _after_merging(forms, chain, chains, nodes))

    detail = f"{len(chain.matmuls)} matmuls became one of {first.rows}x{chain.columns}"
    return Replacement(made[-1], detail, chain.nodes, then=continue_from)


def _why_not(workspace: Workspace, chain: Affine, merged: cost.Work) -> str | None:
    if not cost.merging_pays(chain.work, merged):
        return f"the factors are cheaper than one {chain.first.rows}x{chain.columns} matmul"
    for inner in chain.nodes[:-1]:
        for user in workspace.graph.users(inner.name):
            if user not in chain.nodes:
                return f"{inner.label} is also used by {user.label}"
    sizes = {matmul.kernel: matmul.rows * matmul.columns for matmul in chain.matmuls}
    if reason := next(filter(None, map(workspace.why_kept_as_is, sizes)), None):
        return reason
    # By label, since each signature that runs a layer has its own copy of the nodes.
    labels = {inner.label for inner in chain.nodes}
    freed = [k for k in sizes if all(user.label in labels for user in workspace.live_users(k))]
    if chain.first.rows * chain.columns > sum(sizes[kernel] for kernel in freed):
        return "a kernel is shared, so the export would grow"
    return why_not_regrouped(workspace.graph.dtype(chain.kernel))


def _after_merging(
    forms: AffineForms, chain: Affine, chains: list[Affine], nodes: tuple[Node, ...]
) -> list[Affine]:
    """The form of the new `nodes`. Those that began earlier are still true, and now cost less."""
    first, work = chain.first, forms.work(chain.first, chain.columns)
    matmul = Matmul(nodes[0], first.x, chain.kernel, False, first.rows, chain.columns)
    return [
        replace(
            other,
            work=work if other is chain else other.work + work - chain.work,
            nodes=(*(each for each in other.nodes if each not in chain.nodes), *nodes),
            matmuls=(*(each for each in other.matmuls if each not in chain.matmuls), matmul),
        )
        for other in [chain, *(each for each in chains if set(each.nodes) > set(chain.nodes))]
    ]


PASS = Pass("matrix chain", Numerics.ROUNDING, _merge, Stage.ALGEBRA + 20, needs_finite=True)
