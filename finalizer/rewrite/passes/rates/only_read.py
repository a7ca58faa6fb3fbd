"""Computes only the positions that a slice or a gather goes on to read.

    f(x)[:, -1]             =  f(x[:, -1:])[:, 0]
    gather(x @ W, ids, 1)   =  x @ gather(W, ids, 1)

The selection moves up until an op combines values along its axis, or something else reads them all.
In attention it thus reaches the queries, and leaves the keys and values whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from finalizer.graph.dimensions import Dim, covers, product, quotient
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite import guards
from finalizer.rewrite.analysis import axes
from finalizer.rewrite.analysis.axes import Place
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rates.draft import Draft
from finalizer.rewrite.passes.rates.selections import SELECTORS, Gathered, Selection, selections_of
from finalizer.rewrite.passes.rates.unread import Step, steps_before
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    region_rule,
    require,
)
from finalizer.rewrite.tags import MOVED_GATHER

_ROLE = "moved up"


def _selections(editor: Editor) -> Iterator[tuple[Node, Selection]]:
    workspace, graph = editor.workspace, editor.graph
    for node in reversed(list(workspace.live_nodes(SELECTORS))):
        if node.name not in graph.nodes or node.role == _ROLE:
            continue
        if not workspace.is_fixed(node.inputs[0]) and graph[node.inputs[0]].op != "Shape":
            for selection in selections_of(workspace.shapes, node):
                yield node, selection
                if node.name not in graph.nodes:
                    break


@region_rule(_selections)
def _push_up(at: Attempt, selection: Selection) -> Replacement:
    steps, reason = steps_before(at.workspace, selection)
    # A slice of a vector of sizes is no work that a user would miss in the report.
    require(steps, "" if at.shapes.sizes_in(at.node.inputs[0]) else reason)
    draft = Draft(at, [*steps, at.node])
    result = _Selected(draft, selection, steps).result()
    detail = f"only the positions that it reads are computed, in {len(steps)} of the ops before it"
    return draft.replacement({at.node.tensor: result}, detail)


class _Selected:
    """Builds the steps anew, on the selected positions."""

    def __init__(self, draft: Draft, selection: Selection, steps: Mapping[Node, Step]) -> None:
        self._draft, self._selection, self._steps = draft, selection, steps
        self._built: dict[tuple[Tensor, Place], Tensor] = {}
        self._moved: list[Tensor] = []
        self._reads_kernel_rows = False

    def result(self) -> Tensor:
        draft, selection = self._draft, self._selection
        for node, step in reversed(list(self._steps.items())):
            self._built[node.tensor, step.place] = self._copy(node, step)
        taken = self._taken(selection.node.inputs[0], Place(selection.axis))
        result = draft.checked(selection.finish(draft, taken))
        if not isinstance(selection, Gathered):
            return result
        # All take the same ids from as many positions, so to check one will do.
        draft.graph[self._moved[0]].tags |= {MOVED_GATHER}
        test = selection.test(draft, reads_kernel_rows=self._reads_kernel_rows)
        return draft.guarded(test, result, selection.node, _ROLE)

    def _taken(self, tensor: Tensor, place: Place) -> Tensor:
        if (tensor, place) not in self._built:
            draft, axis, dims = self._draft, place.axis, self._draft.dims(tensor)
            if place.is_whole and not self._is_one_flattened_row(tensor, place):
                taken = self._selection.take(draft, tensor, axis)
                draft.graph[taken].role = _ROLE
                self._moved.append(taken)
            else:
                parts = [place.before, self._own_size(tensor, place), place.after]
                near = self._selection.node.inputs[0]
                apart = draft.reshaped(tensor, [*dims[:axis], *parts, *dims[axis + 1 :]], near)
                taken = self._taken(apart, Place(axis + 1))
                joined = product(draft.dims(taken)[axis : axis + 3])
                taken = draft.reshaped(taken, [*dims[:axis], joined, *dims[axis + 1 :]], taken)
            self._built[tensor, place] = taken
        return self._built[tensor, place]

    def _is_one_flattened_row(self, tensor: Tensor, place: Place) -> bool:
        """A batch of one gets its axis back, so that `skip padding` sees a read of positions."""
        draft, selection = self._draft, self._selection
        is_flat = draft.graph[tensor].op == "Reshape" and place.axis == 0 < selection.axis
        is_live = not draft.workspace.is_fixed(tensor)
        return is_flat and is_live and not isinstance(selection, Gathered)

    def _own_size(self, tensor: Tensor, place: Place) -> Dim:
        whole = self._draft.dims(tensor)[place.axis]
        return quotient(whole, product([place.before, place.after])) or 0

    def _copy(self, node: Node, step: Step) -> Tensor:
        if node.op == "Reshape":
            return self._reshape(node, step)
        draft, selection = self._draft, self._selection
        sizes = [draft.dims(node.inputs[i])[place.axis] for i, place in step.sources.items()]
        # The op itself refused sizes that do not fit.
        for first, second in itertools.combinations(dict.fromkeys(sizes), 2):
            if node.op not in axes.BROADCASTING:
                draft.require_equal(first, second, node.tensor)
            elif not covers(first, second) and not covers(second, first):
                draft.require_broadcastable(first, second, node.tensor)
        inputs = list(node.inputs)
        if isinstance(selection, Gathered):
            found = Matmul.match(draft.workspace, node)
            if found and 1 in step.sources:
                return self._columns(selection, found)
            for index in step.shared:
                inputs[index] = selection.take(draft, inputs[index], 0, shared=True)
                self._moved.append(inputs[index])
        for index in sorted(step.sources.keys() - step.shared):
            inputs[index] = self._taken(inputs[index], step.sources[index])
        if node.op == "BiasAdd" and step.shared:
            return draft.build.op("AddV2", inputs, "biased")
        return draft.build.copy(node, inputs)

    def _columns(self, selection: Gathered, found: Matmul) -> Tensor:
        """The kernel is stored with a row for each id, since a column is scattered in memory."""
        draft, build = self._draft, self._draft.build
        self._reads_kernel_rows = True
        table = found.kernel if found.is_transposed else build.transpose(found.kernel)
        rows = selection.take(draft, table, 0, shared=True)
        self._moved.append(rows)
        if not selection.per_row:
            # Fused with a bias, this is slow on one row, and ends the process if it has no ids.
            scores = found.with_operands(build, found.x, rows, transposed=True)
            return guards.opaque(draft.graph, scores, draft.shapes.partial(scores))
        column = build.op("ExpandDims", [found.x, 2], "column")
        return build.squeeze(build.op("BatchMatMulV2", [rows, column], "read"), [2], "read")

    def _reshape(self, node: Node, step: Step) -> Tensor:
        draft, build, selection = self._draft, self._draft.build, self._selection
        (source, shape), place, inner = node.inputs, step.place, step.sources[0]
        taken, before, after = self._taken(source, inner), *map(draft.dims, (source, node.tensor))
        sizes = [draft.element(shape, axis) for axis in range(len(after))]
        if step.may_join_batch:
            # Either the batch stays as it is, or it becomes one row that holds all positions.
            old, new = (draft.size(dims[0], node.tensor) for dims in (before, after))
            factor = build.where(build.equal(old, new), 1, old)
            draft.known_sizes[after[1]] = build.mul(factor, draft.size(before[1], source), "size")
            return selection.take(draft, build.op("Reshape", [taken, draft.vector(sizes)]), 1)
        own = self._own_size(node.tensor, place)
        draft.require_equal(self._own_size(source, inner), own, node.tensor)
        if (draft.shapes.sizes_in(shape) or [None] * len(after))[place.axis] != -1:
            sizes[place.axis] = selection.count(draft, own, node.tensor)
            if not place.is_whole:
                others = draft.size(product([place.before, place.after]), selection.node.inputs[0])
                sizes[place.axis] = build.mul(others, sizes[place.axis], "size")
        return build.op("Reshape", [taken, draft.vector(sizes)], "reshaped")


PASS = Pass("only what is read", Numerics.ROUNDING, _push_up, Stage.ALGEBRA + 30, repeats=True)
