"""Merges matmuls that follow or accompany each other, where one matmul is cheaper.

    (x @ A + a) @ B            =  x @ (A @ B) + a @ B
    x @ W + s * (x @ A) @ B    =  x @ (W + s * A @ B)

Each live tensor that is an affine function of one x gets a form, x @ kernel + bias. A form takes
the place of the nodes behind it as soon as that costs less.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.finite import Finiteness
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule, require
from finalizer.rewrite.tags import MAKES_NAN
from finalizer.rewrite.workspace import Workspace

_AFFINE_OPS = MATMUL_SPELLINGS | ops.ADDS | {"Sub", "BiasAdd", "Mul", "RealDiv"}
_MOST_STEPS = 64  # Keeps the search linear in the size of the graph.


@dataclass(frozen=True)
class _Affine:
    """x @ kernel + bias, as `nodes` compute it now with `work`. `matmuls` are those among them."""

    first: Matmul
    kernel: Tensor
    bias: Tensor | None
    columns: int
    work: cost.Work
    nodes: tuple[Node, ...]
    matmuls: tuple[Matmul, ...]


class _AffineForms:
    """Takes the nodes in order. It adds the ops that would compute each kernel and bias."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._graph = workspace, workspace.graph
        # For each tensor, its form from the latest matmul on, and then its longer forms.
        self._forms: dict[Tensor, list[_Affine]] = {}

    def chains_ending_at(self, node: Node) -> list[_Affine]:
        """The node's forms, if it is a matmul or a sum that brings several matmuls together."""
        build = Builder(self._graph, node)
        if matmul := Matmul.match(self._workspace, node):
            forms = self._after_matmul(build, matmul)
        elif node.op in ops.ADDS | {"Sub"} and all(each in self._forms for each in node.inputs):
            forms = self._after_sum(build, node)
        else:
            is_step = node.op not in MATMUL_SPELLINGS
            self.keep(node.tensor, self._after_scale_or_shift(build, node) if is_step else [])
            return []
        self.keep(node.tensor, forms)
        return [form for form in forms if len(form.matmuls) > 1]

    def keep(self, tensor: Tensor, forms: list[_Affine]) -> None:
        if forms := [form for form in forms if len(form.nodes) <= _MOST_STEPS]:
            self._forms[tensor] = forms if len(forms) <= 3 else [*forms[:2], forms[-1]]

    def work(self, matmul: Matmul, columns: int) -> cost.Work:
        return cost.product_work(matmul.rows, columns, self._graph.dtype(matmul.kernel).size)

    def _after_matmul(self, build: Builder, matmul: Matmul) -> list[_Affine]:
        kernel = build.transpose(matmul.kernel) if matmul.is_transposed else matmul.kernel
        columns, work = matmul.columns, self.work(matmul, matmul.columns)
        forms = [_Affine(matmul, kernel, None, columns, work, (matmul.node,), (matmul,))]
        for form in self._forms.get(matmul.x, []):
            row = form.bias and build.matmul(build.reshape(form.bias, [1, -1]), kernel)
            bias = row and build.reshape(row, [-1], "bias")
            merged = build.matmul(form.kernel, kernel, "kernel")
            parts = (*form.nodes, matmul.node), (*form.matmuls, matmul)
            forms.append(_Affine(form.first, merged, bias, columns, form.work + work, *parts))
        return forms

    def _after_sum(self, build: Builder, node: Node) -> list[_Affine]:
        forms = []
        for left, right in itertools.product(*map(self._forms.__getitem__, node.inputs)):
            is_shared = not set(left.nodes).isdisjoint(right.nodes)
            if left.first.x != right.first.x or left.columns != right.columns or is_shared:
                continue
            kernel = build.op(node.op, [left.kernel, right.kernel], "kernel")
            bias = build.add_if_any(left.bias, right.bias, negated=node.op == "Sub")
            parts = (*left.nodes, *right.nodes, node), left.matmuls + right.matmuls
            work = left.work + right.work
            forms.append(_Affine(left.first, kernel, bias, left.columns, work, *parts))
        return forms

    def _after_scale_or_shift(self, build: Builder, node: Node) -> list[_Affine]:
        value, operand = node.inputs
        if operand in self._forms and node.op in ops.ADDS | {"Mul"}:
            value, operand = operand, value
        if value not in self._forms or not self._workspace.is_fixed(operand):
            return []
        shape, columns = self._workspace.shapes.full(operand), self._forms[value][0].columns
        if shape not in ((), (1,), (columns,)) or node.attr("data_format") == "NCHW":
            return []
        forms = []
        for form in self._forms[value]:
            kernel, bias = form.kernel, form.bias
            if node.op in ("Mul", "RealDiv"):
                kernel = build.op(node.op, [kernel, operand], "kernel")
                bias = bias and build.op(node.op, [bias, operand], "bias")
            else:
                shift = build.broadcast(operand, [columns], "bias")
                bias = build.add_if_any(bias, shift, negated=node.op == "Sub")
            forms.append(replace(form, kernel=kernel, bias=bias, nodes=(*form.nodes, node)))
        return forms


def _chains(editor: Editor) -> Iterator[tuple[Node, list[_Affine]]]:
    if len(list(editor.workspace.live_nodes(MATMUL_SPELLINGS))) > 1:
        for node in editor.workspace.live_nodes(_AFFINE_OPS):
            if chains := editor.once(_AffineForms).chains_ending_at(node):
                yield node, chains


@region_rule(_chains)
def _merge(at: Attempt, chains: list[_Affine]) -> Replacement:
    build, forms = at.build, at.editor.once(_AffineForms)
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


def _why_not(workspace: Workspace, chain: _Affine, merged: cost.Work) -> str | None:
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
    forms: _AffineForms, chain: _Affine, chains: list[_Affine], nodes: tuple[Node, ...]
) -> list[_Affine]:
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
