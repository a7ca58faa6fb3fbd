"""A matmul with a concatenation, taken apart so that each part can run at its own rate.

concat(a, b) @ W  =  a @ W[:k] + b @ W[k:]
"""

from __future__ import annotations

import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.rewrite.forms.layers import bias_after
from finalizer.rewrite.forms.matmuls import Matmul, why_not_regrouped
from finalizer.rewrite.guards import Guard, Predicate
from finalizer.rewrite.passes.canonical import tensordot
from finalizer.rewrite.passes.rates.draft import Draft
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    decline_if,
)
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
    """`joined` is the matmul's input, or what that is a reshape of. `last` may add `bias`."""

    matmul: Matmul
    joined: Tensor
    parts: list[Part]
    last: Node
    bias: Tensor | None
    nodes: list[Node]

    @classmethod
    def match(cls, workspace: Workspace, node: Node) -> Split | None:
        graph, shapes = workspace.graph, workspace.shapes
        if not (matmul := Matmul.match(workspace, node)):
            return None
        joined, nodes = matmul.x, [node]
        source = graph[joined]
        if source.op == "Reshape" and _joins_columns(workspace, graph[source.inputs[0]]):
            is_kept = (shapes.dims(joined) or ())[-1:] == (matmul.rows,)
            joined, nodes = (source.inputs[0], [node, source]) if is_kept else (joined, nodes)
        parts, start = list[Part](), 0
        for tensor in _operands(workspace, joined, nodes):
            dims, usual = shapes.dims(tensor) or (), workspace.declared_shapes.partial(tensor)
            if len(dims) < 2 or not usual or (width := usual[-1]) is None:
                return None
            parts.append(Part(tensor, start, width, dims[:-1]))
            start += width
        # A part's own MatMul refuses another width, which a reshape or a second part could hide.
        unproved = [each for each in parts if (shapes.dims(each.tensor) or ())[-1] != each.width]
        is_checked = joined == matmul.x and shapes.rank(joined) == 2
        if start != matmul.rows or len(unproved) > is_checked:
            return None
        last, bias = bias_after(workspace, matmul)
        return cls(matmul, joined, parts, last, bias, [*nodes, last])


class Terms:
    """Builds the terms of one split, whose sum takes the place of the matmul."""

    def __init__(self, at: Attempt, split: Split, leaving: Iterable[Node]) -> None:
        kernel = split.matmul.kernel
        decline_if(why_not_regrouped(at.graph.dtype(kernel)), at.editor.objection(at.node))
        at.require_no_exact_cancellation(kernel, [split.matmul.output_axis])
        self.draft, self.build = Draft(at, [*split.nodes, *leaving]), at.build
        self._at, self._split = at, split

    @cached_property
    def _kernel(self) -> Tensor:
        matmul = self._split.matmul
        return self.build.transpose(matmul.kernel) if matmul.is_transposed else matmul.kernel

    def rows(self, start: int, count: int) -> Tensor:
        return self.build.index(self._kernel, [slice(start, start + count)], "kernel")

    def matmul(self, parts: Sequence[Part], tensors: Sequence[Tensor] = ()) -> Tensor:
        """The parts, or `tensors` in their place, times their rows of the kernel."""
        x = self.build.concat(tensors or [part.tensor for part in parts], -1, "parts")
        kernel = self.build.concat([self.rows(p.start, p.width) for p in parts], 0, "kernel")
        if len(dims := self.draft.dims(x)) == 2:
            return self.build.matmul(x, kernel, "part")
        labels = string.ascii_uppercase[: len(dims) - 1]
        result = self.build.op("Einsum", [x, kernel], "part", equation=f"{labels}i,io->{labels}o")
        self.draft.graph[result].role = tensordot.ROLE
        return result

    def guarded(self, test: Predicate | None, quick: Tensor, parts: Sequence[Part]) -> Tensor:
        """`quick` where the test holds, or there is none. Otherwise the matmul of the parts."""
        if test is None:
            return quick
        return self._at.editor.guard(self._at.node, Guard(test, quick, self.matmul(parts)))

    def biased(self, term: Tensor) -> Tensor:
        bias = self._split.bias
        return self.build.op("BiasAdd", [term, bias], "biased") if bias else term

    def total(self, terms: Sequence[Tensor]) -> Tensor:
        """Like the concatenation, and unlike a plain sum, it refuses terms of different shapes."""
        return terms[0] if len(terms) == 1 else self.build.op("AddN", terms, "sum")

    def with_the_rest(self, terms: Sequence[Tensor], done: Sequence[Part]) -> Tensor:
        """The sum of `terms`, the matmul of the other parts, and the bias."""
        if rest := [part for part in self._split.parts if part not in done]:
            return self.total([self.biased(self.matmul(rest)), *terms])
        return self.biased(self.total(terms))

    def replacement(self, result: Tensor, detail: str) -> Replacement:
        split, draft, matmul = self._split, self.draft, self._split.matmul
        if split.joined != matmul.x:
            shape, rank = draft.graph[matmul.x].inputs[1], len(draft.dims(matmul.x))
            sizes = [draft.element(shape, axis) for axis in range(rank - 1)]
            shape = draft.vector([*sizes, self.build.integers(matmul.columns)])
            result = self.build.op("Reshape", [result, shape], "reshaped")
        return draft.replacement({split.last.tensor: result}, detail)


def _operands(workspace: Workspace, tensor: Tensor, joins: list[Node]) -> Iterator[Tensor]:
    """What nested concatenations put side by side, from the left. Adds those to `joins`."""
    if _joins_columns(workspace, node := workspace.graph[tensor]):
        joins.append(node)
        for each in node.inputs[:-1]:
            yield from _operands(workspace, each, joins)
    else:
        yield tensor


def _joins_columns(workspace: Workspace, node: Node) -> bool:
    if node.op != "ConcatV2" or not workspace.is_replaceable(node):
        return False
    rank = workspace.shapes.rank(node.tensor) or 0
    return integers_in(workspace.shapes, node.inputs[-1]) in ([-1], [rank - 1])
