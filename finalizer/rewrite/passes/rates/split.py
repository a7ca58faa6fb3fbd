"""A product with a concatenation, taken apart so that each part can run at its own rate.

concat(a, b) @ W  =  a @ W[:k] + b @ W[k:]
"""

from __future__ import annotations

import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shape_values import integers_in
from finalizer.rewrite.forms.layers import bias_after
from finalizer.rewrite.forms.matmuls import Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Editor
from finalizer.rewrite.passes.canonical import tensordot
from finalizer.rewrite.passes.rates.draft import Draft
from finalizer.rewrite.workspace import Workspace


@dataclass(frozen=True)
class Part:
    """`tensor` meets the kernel's rows from `start` on."""

    tensor: Tensor
    start: int
    width: int
    leading: tuple[Dim, ...]


@dataclass
class Split:
    """`joined` is the product's input, or what that is a reshape of. `last` may add `bias`."""

    editor: Editor
    product: Matmul
    joined: Tensor
    parts: list[Part]
    last: Node
    bias: Tensor | None
    nodes: list[Node]

    @classmethod
    def match(cls, editor: Editor, node: Node) -> Split | None:
        workspace, graph, shapes = editor.workspace, editor.graph, editor.workspace.shapes
        if not (product := Matmul.match(workspace, node)):
            return None
        joined, nodes = product.x, [node]
        source = graph[joined]
        if source.op == "Reshape" and _joins_columns(workspace, graph[source.inputs[0]]):
            is_kept = (shapes.dims(joined) or ())[-1:] == (product.rows,)
            joined, nodes = (source.inputs[0], [node, source]) if is_kept else (joined, nodes)
        parts, pending, start = list[Part](), [joined], 0
        while pending:
            if _joins_columns(workspace, source := graph[tensor := pending.pop()]):
                nodes.append(source)
                pending += reversed(source.inputs[:-1])
                continue
            dims, usual = shapes.dims(tensor) or (), workspace.declared_shapes.partial(tensor)
            if len(dims) < 2 or not usual or (width := usual[-1]) is None:
                return None
            parts.append(Part(tensor, start, width, dims[:-1]))
            start += width
        # A part's own MatMul refuses another width, which a reshape or a second part could hide.
        unproved = [each for each in parts if (shapes.dims(each.tensor) or ())[-1] != each.width]
        is_checked = joined == product.x and shapes.rank(joined) == 2
        if start != product.rows or len(unproved) > is_checked:
            return None
        last, bias = bias_after(workspace, product)
        return cls(editor, product, joined, parts, last, bias, [*nodes, last])

    def accepts(self) -> bool:
        dtype = self.editor.graph.dtype(self.product.kernel)
        return self.editor.accepts(self.product.node, why_not_regrouped(dtype))

    def draft(self, leaving: Sequence[Node]) -> Terms:
        return Terms(self, Draft(self.editor, self.product.node, [*self.nodes, *leaving]))


class Terms:
    """Builds the terms of one split, and puts their sum in the place of the product."""

    def __init__(self, split: Split, draft: Draft) -> None:
        self.draft, self.build, self._split = draft, draft.build, split

    @cached_property
    def _kernel(self) -> Tensor:
        product = self._split.product
        return self.build.transpose(product.kernel) if product.is_transposed else product.kernel

    def rows(self, start: int, count: int) -> Tensor:
        return self.build.index(self._kernel, [slice(start, start + count)], "kernel")

    def product(self, parts: Sequence[Part], tensors: Sequence[Tensor] = ()) -> Tensor:
        """The parts, or `tensors` in their place, times their rows of the kernel."""
        x = self.build.concat(tensors or [part.tensor for part in parts], -1, "parts")
        kernel = self.build.concat([self.rows(p.start, p.width) for p in parts], 0, "kernel")
        if len(dims := self.draft.dims(x)) == 2:
            return self.build.op("MatMul", [x, kernel], "part")
        labels = string.ascii_uppercase[: len(dims) - 1]
        result = self.build.op("Einsum", [x, kernel], "part", equation=f"{labels}i,io->{labels}o")
        self.draft.graph[result].role = tensordot.ROLE
        return result

    def biased(self, term: Tensor) -> Tensor:
        bias = self._split.bias
        return self.build.op("BiasAdd", [term, bias], "biased") if bias else term

    def total(self, terms: Sequence[Tensor]) -> Tensor:
        """Like the concatenation, and unlike a plain sum, it refuses terms of different shapes."""
        return terms[0] if len(terms) == 1 else self.build.op("AddN", terms, "sum")

    def with_the_rest(self, terms: Sequence[Tensor], done: Sequence[Part]) -> Tensor:
        """The sum of `terms`, the product of the other parts, and the bias."""
        if rest := [part for part in self._split.parts if part not in done]:
            return self.total([self.biased(self.product(rest)), *terms])
        return self.biased(self.total(terms))

    def commit(self, result: Tensor, detail: str) -> bool:
        split, draft, product = self._split, self.draft, self._split.product
        if split.joined != product.x:
            shape, rank = draft.graph[product.x].inputs[1], len(draft.dims(product.x))
            sizes = [draft.element(shape, axis) for axis in range(rank - 1)]
            shape = draft.vector([*sizes, self.build.integers(product.columns)])
            result = self.build.op("Reshape", [result, shape], "reshaped")
        if not draft.commit({split.last.tensor: result}, detail):
            return False
        kernel, outputs = product.kernel, [product.output_axis]
        split.editor.require_no_exact_cancellation(product.node, kernel, outputs)
        return True


def _joins_columns(workspace: Workspace, node: Node) -> bool:
    if node.op != "ConcatV2" or not workspace.is_replaceable(node):
        return False
    rank = workspace.shapes.rank(node.tensor) or 0
    return integers_in(workspace.shapes, node.inputs[-1]) in ([-1], [rank - 1])
