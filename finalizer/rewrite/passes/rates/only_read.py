"""Computes only the positions that a slice or a gather goes on to read.

    f(x)[:, -1]             =  f(x[:, -1:])[:, 0]
    gather(x @ W, ids, 1)   =  x @ gather(W, ids, 1)

The selection moves up until an op mixes the positions, or something else reads them all. In
attention it thus reaches the queries, and leaves the keys and values whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from finalizer.graph.dimensions import Dim, covers, product, quotient
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite import guards
from finalizer.rewrite.analysis import axes
from finalizer.rewrite.analysis.axes import Place
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import Matmul
from finalizer.rewrite.passes.base import Editor, Pass
from finalizer.rewrite.passes.rates.draft import Draft
from finalizer.rewrite.passes.rates.selections import SELECTORS, Gathered, Selection, selections_of
from finalizer.rewrite.passes.rates.unread import Step, steps_before
from finalizer.rewrite.tags import MOVED_GATHER

_ROLE = "moved up"


def _run(editor: Editor) -> None:
    workspace = editor.workspace
    for node in reversed(list(workspace.live_nodes(SELECTORS))):
        if node.name not in editor.graph.nodes or node.role == _ROLE:
            continue
        if workspace.is_fixed(node.inputs[0]) or editor.graph[node.inputs[0]].op == "Shape":
            continue
        for selection in selections_of(workspace.shapes, node):
            steps, reason = steps_before(workspace, selection)
            if steps and _Narrower(editor, selection, steps).commit():
                break
            if reason and not steps:
                editor.decline(node, reason)


class _Narrower:
    """Builds the steps anew, on the selected positions."""

    def __init__(self, editor: Editor, selection: Selection, steps: Mapping[Node, Step]) -> None:
        self._draft = Draft(editor, selection.node, [*steps, selection.node])
        self._selection, self._steps = selection, steps
        self._narrow: dict[tuple[Tensor, Place], Tensor] = {}
        self._moved: list[Tensor] = []
        self._reads_kernel_rows = False

    def commit(self) -> bool:
        draft, selection = self._draft, self._selection
        for node, step in reversed(list(self._steps.items())):
            self._narrow[node.tensor, step.place] = self._copy(node, step)
        taken = self._taken(selection.node.inputs[0], Place(selection.axis))
        result = draft.checked(selection.finish(draft, taken))
        if isinstance(selection, Gathered):
            # All take the same ids from as many positions, so to check one will do.
            draft.graph[self._moved[0]].tags |= {MOVED_GATHER}
            test = selection.test(draft, reads_kernel_rows=self._reads_kernel_rows)
            result = draft.chosen(test, result, selection.node, _ROLE)
        detail = f"{len(self._steps)} ops compute only the positions that it reads"
        return draft.commit({selection.node.tensor: result}, detail)

    def _taken(self, tensor: Tensor, place: Place) -> Tensor:
        if (tensor, place) not in self._narrow:
            draft, axis, dims = self._draft, place.axis, self._draft.dims(tensor)
            if place.is_whole:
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
            self._narrow[tensor, place] = taken
        return self._narrow[tensor, place]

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
        column = build.op("ExpandDims", [found.x, build.integers(2)], "column")
        scores = build.op("BatchMatMulV2", [rows, column], "read")
        return build.op("Squeeze", [scores], "read", squeeze_dims=[2])

    def _reshape(self, node: Node, step: Step) -> Tensor:
        draft, build, selection = self._draft, self._draft.build, self._selection
        (source, shape), place, inner = node.inputs, step.place, step.sources[0]
        taken, before, after = self._taken(source, inner), *map(draft.dims, (source, node.tensor))
        sizes = [draft.element(shape, axis) for axis in range(len(after))]
        if step.may_join_batch:
            # Either the batch stays as it is, or it becomes one row that holds all positions.
            old, new = (draft.size(dims[0], node.tensor) for dims in (before, after))
            factor = build.op("SelectV2", [build.op("Equal", [old, new]), build.integers(1), old])
            size = build.op("Mul", [factor, draft.size(before[1], source)], "size")
            draft.known_sizes[after[1]] = size
            return selection.take(draft, build.op("Reshape", [taken, draft.vector(sizes)]), 1)
        own = self._own_size(node.tensor, place)
        draft.require_equal(self._own_size(source, inner), own, node.tensor)
        if (draft.shapes.sizes_in(shape) or [None] * len(after))[place.axis] != -1:
            sizes[place.axis] = selection.count(draft, own, node.tensor)
            if not place.is_whole:
                others = draft.size(product([place.before, place.after]), selection.node.inputs[0])
                sizes[place.axis] = build.op("Mul", [others, sizes[place.axis]], "size")
        return build.op("Reshape", [taken, draft.vector(sizes)], "reshaped")


PASS = Pass("only what is read", Numerics.ROUNDING, _run, repeats=True)
