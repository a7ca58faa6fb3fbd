"""Recognises the tensors that are an affine function of one x, through several matmuls."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul
from finalizer.rewrite.workspace import Workspace

AFFINE_OPS = MATMUL_SPELLINGS | ops.ADDS | {"Sub", "BiasAdd", "Mul", "RealDiv"}
_MOST_STEPS = 64  # Keeps the search linear in the size of the graph.


@dataclass(frozen=True)
class Affine:
    """x @ kernel + bias, as `nodes` compute it now with `work`. `matmuls` are those among them."""

    first: Matmul
    kernel: Tensor
    bias: Tensor | None
    columns: int
    work: cost.Work
    nodes: tuple[Node, ...]
    matmuls: tuple[Matmul, ...]


class AffineForms:
    """Takes the nodes in order. It adds the ops that would compute each kernel and bias."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._graph = workspace, workspace.graph
        # For each tensor, its form from the latest matmul on, and then its longer forms.
        self._forms: dict[Tensor, list[Affine]] = {}

    def chains_ending_at(self, node: Node) -> list[Affine]:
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

    def keep(self, tensor: Tensor, forms: list[Affine]) -> None:
        if forms := [form for form in forms if len(form.nodes) <= _MOST_STEPS]:
            self._forms[tensor] = forms if len(forms) <= 3 else [*forms[:2], forms[-1]]

    def work(self, matmul: Matmul, columns: int) -> cost.Work:
        return cost.product_work(matmul.rows, columns, self._graph.dtype(matmul.kernel).size)

    def _after_matmul(self, build: Builder, matmul: Matmul) -> list[Affine]:
        kernel = build.transpose(matmul.kernel) if matmul.is_transposed else matmul.kernel
        columns, work = matmul.columns, self.work(matmul, matmul.columns)
        forms = [Affine(matmul, kernel, None, columns, work, (matmul.node,), (matmul,))]
        for form in self._forms.get(matmul.x, []):
            row = form.bias and build.matmul(build.reshape(form.bias, [1, -1]), kernel)
            bias = row and build.reshape(row, [-1], "bias")
            merged = build.matmul(form.kernel, kernel, "kernel")
            parts = (*form.nodes, matmul.node), (*form.matmuls, matmul)
            forms.append(Affine(form.first, merged, bias, columns, form.work + work, *parts))
        return forms

    def _after_sum(self, build: Builder, node: Node) -> list[Affine]:
        forms = []
        for left, right in itertools.product(*map(self._forms.__getitem__, node.inputs)):
            is_shared = not set(left.nodes).isdisjoint(right.nodes)
            if left.first.x != right.first.x or left.columns != right.columns or is_shared:
                continue
            kernel = build.op(node.op, [left.kernel, right.kernel], "kernel")
            bias = build.add_if_any(left.bias, right.bias, negated=node.op == "Sub")
            parts = (*left.nodes, *right.nodes, node), left.matmuls + right.matmuls
            work = left.work + right.work
            forms.append(Affine(left.first, kernel, bias, left.columns, work, *parts))
        return forms

    def _after_scale_or_shift(self, build: Builder, node: Node) -> list[Affine]:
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
