"""Does row-wise work before rows are repeated, and not after.

    f(tile(user))  =  tile(f(user))

The same goes for `tf.repeat` and broadcasts. An op that broadcasts by itself needs no repeat.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from finalizer.graph import ops
from finalizer.graph.dimensions import product
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis import axes
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.repeats import MOVES, Order, Repeat, repeat_begun, repeat_continued
from finalizer.rewrite.guards import Predicate
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rates.draft import Draft, reads_shape, why_left_alone
from finalizer.rewrite.passes.rates.sizes import repeats_rows
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    region_rule,
    require,
)
from finalizer.rewrite.tags import MOVED_GATHER
from finalizer.rewrite.workspace import Workspace


@dataclass
class _Region:
    """Tensors that repeat rows equally often. `work` computes on them, and the rest moves rows.

    `joins` are the elementwise ops where a single row meets rows that differ. With `may_fail`,
    the work may refuse rows that the source never saw, since it repeated them no time.
    """

    repeats: dict[Tensor, Repeat] = field(default_factory=dict)
    work: list[Node] = field(default_factory=list)
    joins: list[Node] = field(default_factory=list)
    may_fail: bool = False


def _regions(editor: Editor) -> Iterator[tuple[Node, _Region]]:
    workspace, tried = editor.workspace, set[object]()
    for node in workspace.live_nodes(MOVES - {"Reshape"}):
        first = _start(workspace, node)
        if first and first.times not in tried:
            tried.add(first.times)
            region = _grow(editor, first.times)
            if region.work or region.joins:
                yield node, region


def _start(workspace: Workspace, node: Node) -> Repeat | None:
    """A look-up in a fixed table is left to `id_tables`."""
    is_lookup = node.op == "GatherV2" and workspace.is_fixed(node.inputs[0])
    return None if is_lookup else repeat_begun(workspace.shapes, node)


def _grow(editor: Editor, times: object) -> _Region:
    workspace, region = editor.workspace, _Region()
    for node in workspace.live_nodes():
        found = None
        if any(each in region.repeats for each in node.inputs):
            if inner := region.repeats.get(node.inputs[0]):
                found = repeat_continued(workspace.shapes, node, inner)
            found = found or _after_work(editor, node, region)
        elif (first := _start(workspace, node)) and first.times == times:
            found = first
        if found:
            region.repeats[node.tensor] = found
    return region


def _after_work(editor: Editor, node: Node, region: _Region) -> Repeat | None:
    """The node's result as a repeat of itself, if it is one. Adds the node to the region."""
    workspace, shapes = editor.workspace, editor.workspace.shapes
    if (routes := axes.routes(shapes, node)) is None:
        return None
    repeats = {i: region.repeats[t] for i, t in enumerate(node.inputs) if t in region.repeats}
    ends = {routes[i][each.axis] if routes[i] else None for i, each in repeats.items()}
    first, axis = next(iter(repeats.values())), ends.pop()
    if ends:
        return None
    if axis is None or (reason := why_left_alone(workspace, node)) is not None:
        if reason := axes.MIXES_ROWS if axis is None else reason:
            editor.decline(node, reason)
        return None
    dims, broadcasts = shapes.dims(node.tensor) or (), node.op in axes.BROADCASTING
    sizes = {
        i: (shapes.dims(node.inputs[i]) or ())[a] for i, a in axes.sources(routes, axis).items()
    }
    if any(i not in repeats and not (broadcasts and size == 1) for i, size in sizes.items()):
        is_spread = node.op in ops.ELEMENTWISE and all(each.is_single for each in repeats.values())
        if is_spread and {sizes[i] for i in repeats} <= {sizes[i] for i in sizes.keys() - repeats}:
            region.joins.append(node)
        return None
    # Broadcasting could accept two numbers of rows whose repeats it refuses.
    is_strict = not broadcasts and first.order in (Order.TILED, Order.EACH)
    if any(
        (each.order, each.times) != (first.order, first.times)
        or (each.rows != first.rows and not is_strict)
        for each in repeats.values()
    ):
        return None
    can_fail = ops.of(node.op).can_fail(node)
    if can_fail and first.order in (Order.PICKED, Order.STRETCHED):
        editor.decline(node, "moved ahead of the repeat, it could fail on a row that is not used")
        return None
    region.may_fail |= can_fail or any(each.rows != first.rows for each in repeats.values())
    region.work.append(node)
    compact = (*dims[:axis], first.rows, *dims[axis + 1 :])
    return replace(first, base=node.tensor, dims=compact, axis=axis)


@region_rule(_regions)
def _before_repeating(at: Attempt, region: _Region) -> Replacement:
    workspace, graph = at.workspace, at.graph
    nodes = [*map(graph.__getitem__, region.repeats), *region.joins]
    draft, inside = Draft(at, nodes), set(nodes)
    read_outside = [
        tensor
        for tensor, repeat in region.repeats.items()
        if graph[repeat.base] in region.work
        and any(u not in inside and not reads_shape(workspace, u) for u in graph.users(tensor))
    ]
    copies: dict[Tensor, Tensor] = {}

    def compact(tensor: Tensor) -> Tensor:
        if (repeat := region.repeats.get(tensor)) is None:
            return tensor
        if graph[tensor] in region.work:
            return copies[tensor]
        if not (once := region.may_fail and once_or_never(draft, repeat)):
            return draft.reshaped(copies.get(repeat.base, repeat.base), repeat.dims, tensor)
        if repeat.base not in copies:
            return used_rows(draft, repeat, once, tensor)
        sizes = [draft.size(dim, tensor) for dim in repeat.dims]
        sizes[repeat.axis] = draft.build.mul(sizes[repeat.axis], once, "size")
        reshaped = draft.build.op("Reshape", [copies[repeat.base], draft.vector(sizes)], "reshaped")
        workspace.declared_shapes.adopt(
            draft.reshaped(copies[repeat.base], repeat.dims, tensor), reshaped
        )
        return reshaped

    for node in region.work + region.joins:
        copies[node.tensor] = draft.build.copy(node, map(compact, node.inputs))
    results = {node.tensor: copies[node.tensor] for node in region.joins}
    for tensor in read_outside:
        results[tensor] = repeated(draft, region.repeats[tensor], compact(tensor), tensor)
    if read_outside and (test := few_are_picked_from(draft, region.repeats[read_outside[0]])):
        require(len(results) == 1, "it needs a guard on the number of ids, but has several results")
        results = {old: draft.guarded(test, new, graph[old]) for old, new in results.items()}
    count = len(region.work)
    detail = f"{count} ops run before the rows are repeated" if count else "no row is copied"
    return draft.replacement(results, detail)


def once_or_never(draft: Draft, repeat: Repeat) -> Tensor | None:
    """1, or 0 in a request that repeats the rows no time. None if no request does."""
    if not repeat.counted_by or (isinstance(repeat.count, int) and repeat.count):
        return None
    return draft.build.minimum(draft.element(*repeat.counted_by), 1, "is_used")


def used_rows(draft: Draft, repeat: Repeat, once: Tensor, near: Tensor) -> Tensor:
    """The rows that are repeated, or none of them. They are priced as all."""
    rows = draft.reshaped(repeat.base, repeat.dims, near)
    counts = [
        once if axis == repeat.axis else draft.build.integers(1) for axis in range(len(repeat.dims))
    ]
    used = draft.build.op("Tile", [rows, draft.vector(counts)], "used")
    draft.workspace.declared_shapes.adopt(rows, used)
    return used


def few_are_picked_from(draft: Draft, repeat: Repeat) -> Predicate | None:
    """Whether a request brings no more rows than it picks. None if they are simply repeated."""
    if repeat.ids is None or repeat.counted_by:
        return None
    return repeats_rows(draft, draft.dims(repeat.ids)[0], repeat.rows, repeat.ids)


def repeated(draft: Draft, repeat: Repeat, rows: Tensor, near: Tensor) -> Tensor:
    """`rows`, repeated in the way that the tensor `near` is."""
    build, axis = draft.build, repeat.axis
    count = repeat.counted_by and draft.element(*repeat.counted_by)
    if repeat.ids:
        ids = repeat.ids
        if count:
            ids = build.floor_div(ids, build.cast(count, draft.graph.dtype(ids)), "ids")
        picked = build.op("GatherV2", [rows, ids, axis], "repeated")
        draft.graph[picked].tags |= set() if count else {MOVED_GATHER}
        return picked
    assert count
    dims = draft.dims(rows)
    if repeat.order is Order.STRETCHED:
        shape = [count if i == axis else draft.size(dim, rows) for i, dim in enumerate(dims)]
        return build.op("BroadcastTo", [rows, draft.vector(shape)], "repeated")
    counts = [build.integers(1)] * len(dims)
    if repeat.order is Order.TILED:
        counts[axis] = count
        return build.op("Tile", [rows, draft.vector(counts)], "repeated")
    counts.insert(axis + 1, count)
    apart = build.op("ExpandDims", [rows, axis + 1], "rows")
    tiled = build.op("Tile", [apart, draft.vector(counts)], "repeated")
    *outer, own, times = draft.dims(tiled)[: axis + 2]
    return draft.reshaped(tiled, [*outer, product([own, times]), *dims[axis + 1 :]], tiled)


PASS = Pass("once per request", Numerics.ROUNDING, _before_repeating, Stage.ALGEBRA + 50)
