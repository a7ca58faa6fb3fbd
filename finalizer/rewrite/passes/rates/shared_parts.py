"""Splits a matmul over a concatenation, where a part changes less often than the rest.

    concat(tile(user), items) @ W + b     =  items @ W[k:] + (user @ W[:k] + b)
    concat(gather(E, ids), x) @ W         =  gather(E @ W[:k], ids) + x @ W[k:]

A repeated part becomes a bias. A fixed part, or a table, is multiplied once, for the export.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from finalizer.graph import dimensions, ops
from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.indicators import behind_reshapes
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS
from finalizer.rewrite.forms.repeats import MOVES, Order, Repeat, find_repeat
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rates.once_per_request import (
    few_are_picked_from,
    once_or_never,
    repeated,
    used_rows,
)
from finalizer.rewrite.passes.rates.split import Part, Split, Terms
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    form_rule,
    region_rule,
    require,
)
from finalizer.rewrite.workspace import Workspace

# A narrower row is multiplied faster than the wide row of its matmul is fetched and added.
_NARROWEST_LOOKUP = 16
_Lookups = dict[Part, list[Node]]


def _split_shared(at: Attempt, split: Split, *, has_fixed: bool) -> Replacement:
    workspace = at.workspace
    require(len(split.parts) > 1)
    repeats = {part: found for part in split.parts if (found := _repeat_in(workspace, part))}
    fixed = [part for part in split.parts if workspace.is_fixed(part.tensor)]
    is_fixed = bool(fixed) or any(workspace.is_fixed(each.base) for each in repeats.values())
    require((fixed or repeats) and is_fixed == has_fixed)
    terms = Terms(at, split, (each for part in repeats for each in _moves(workspace, part.tensor)))
    rest = [part for part in split.parts if part not in repeats and part not in fixed]
    full = [terms.matmul(parts) for parts in (rest, fixed) if parts]
    small, groups = list[Tensor](), _alike(workspace, repeats)
    sizes = [_unrepeated_size(split, repeats, axis) for axis in range(len(split.parts[0].leading))]
    is_broadcast = [_is_one_row(repeats[group[0]], sizes) for group in groups]
    for part in repeats if any(is_broadcast) else ():  # The sum would accept a size of 1.
        for own, size, other in zip(part.leading, sizes, split.parts[0].leading, strict=True):
            terms.draft.require_equal(own, other if size is None else size, split.joined)
    for group, is_small in zip(groups, is_broadcast, strict=True):
        (small if is_small else full).append(_repeated_term(terms, repeats, group, is_small))
    cheapest = small or full
    cheapest[-1] = terms.biased(cheapest[-1])
    width = sum(part.width for part in (*repeats, *fixed))
    detail = f"{width} of the {split.matmul.rows} inputs of the matmul are not multiplied per row"
    return terms.replacement(_sum(terms, full, small), detail)


def _repeat_in(workspace: Workspace, part: Part) -> Repeat | None:
    found = None if workspace.is_fixed(part.tensor) else find_repeat(workspace.shapes, part.tensor)
    if found is None or found.axis == len(part.leading):
        return None
    if found.ids and not found.counted_by:
        elements = workspace.requests[-1].elements
        is_growing = elements(found.base) < elements(part.tensor)
        return found if is_growing and not workspace.is_fixed(found.base) else None
    return found


def _moves(workspace: Workspace, tensor: Tensor) -> list[Node]:
    """The nodes from a repeat back to its base."""
    found, nodes = find_repeat(workspace.shapes, tensor), []
    while found and tensor != found.base and (node := workspace.graph[tensor]).op in MOVES:
        nodes.append(node)
        tensor = node.inputs[0]
    return nodes


def _alike(workspace: Workspace, repeats: Mapping[Part, Repeat]) -> list[list[Part]]:
    """The parts that can share one small matmul."""
    groups: dict[object, list[Part]] = {}
    for part, each in repeats.items():
        rows = each.rows if each.order in (Order.STRETCHED, Order.PICKED) else None
        key = (each.axis, each.order, each.times, rows, workspace.is_fixed(each.base))
        groups.setdefault(key, []).append(part)
    return list(groups.values())


def _is_one_row(repeat: Repeat, sizes: Sequence[Dim | None]) -> bool:
    """With as many copies as the other parts have rows, only a single row fits."""
    size = sizes[repeat.axis]
    is_forced = repeat.order in (Order.TILED, Order.EACH) and repeat.count == size
    return size is not None and (repeat.is_single or is_forced)


def _repeated_term(
    terms: Terms, repeats: Mapping[Part, Repeat], group: Sequence[Part], is_one_row: bool
) -> Tensor:
    """The matmul of the group. One row is left for the sum to broadcast."""
    draft, first, repeat = terms.draft, group[0], repeats[group[0]]
    # Different numbers of rows fit each other where they are repeated no time.
    if len({repeats[each].rows for each in group}) > 1 and (once := once_or_never(draft, repeat)):
        bases = [used_rows(draft, repeats[p], once, p.tensor) for p in group]
    else:
        bases = [draft.reshaped(repeats[p].base, repeats[p].dims, p.tensor) for p in group]
    if not is_one_row:
        quick = repeated(draft, repeat, terms.matmul(group, bases), first.tensor)
        return terms.guarded(few_are_picked_from(draft, repeat), quick, group)
    rows = terms.build.concat(bases, -1, "parts")
    if not all(repeats[each].is_single for each in group):  # Or none, in an empty request.
        rows = terms.build.op("Sum", [rows, repeat.axis], keep_dims=True)
    return terms.matmul(group, [rows if draft.workspace.is_fixed(rows) else draft.checked(rows)])


def _unrepeated_size(split: Split, repeats: Mapping[Part, Repeat], axis: int) -> Dim | None:
    parts = sorted(split.parts, key=repeats.__contains__)
    sizes = (p.leading[axis] for p in parts if p not in repeats or repeats[p].axis != axis)
    return next(sizes, None)


def _sum(terms: Terms, full: Sequence[Tensor], small: Sequence[Tensor]) -> Tensor:
    build, draft = terms.build, terms.draft
    rows = [term for term in small if set(draft.dims(term)[:-1]) == {1}]
    others = [terms.total(full)] if full else []
    others += [term for term in small if term not in rows]
    add = functools.partial(functools.reduce, lambda a, b: build.add(a, b, "sum"))
    if rows and others:  # TensorFlow fuses this form with the matmul and its activation.
        return draft.checked(build.op("BiasAdd", [add(others), build.reshape(add(rows), [-1])]))
    return draft.checked(add([*others, *rows]))


def _lookups(editor: Editor) -> Iterator[tuple[Node, tuple[Split, _Lookups]]]:
    """All the look-ups ahead of a matmul, and then ever fewer until a rewrite is worth it."""
    workspace = editor.workspace
    for node in workspace.live_nodes(MATMUL_SPELLINGS):
        split = Split.match(workspace, node)
        if not split or len(split.parts) < 2:
            continue
        lookups = [(part, found) for part in split.parts if (found := _lookup_in(workspace, part))]
        # Each table grows to the width of the matmul, so the shortest are the first to be worth it.
        lookups.sort(key=lambda each: workspace.shapes.bytes(each[1][-1].inputs[0]) / each[0].width)
        while lookups and node.name in editor.graph.nodes:
            yield node, (split, dict(lookups))
            del lookups[len(lookups) // 2 :]


def _lookup_in(workspace: Workspace, part: Part) -> list[Node] | None:
    """The reshapes that lead back from the part, and then the look-up."""
    tensor, views = behind_reshapes(workspace, part.tensor)
    node = workspace.graph[tensor]
    if not ops.gathers_rows(workspace.graph, node) or not workspace.is_replaceable(node):
        return None
    table, ids = node.inputs[:2]
    shape, dims = workspace.shapes.full(table) or (), workspace.shapes.dims(ids)
    is_one_row = dims is not None and dimensions.product(dims) == dimensions.product(part.leading)
    is_wide = shape[1:] == (part.width,) and part.width >= _NARROWEST_LOOKUP
    return [*views, node] if workspace.is_fixed(table) and is_one_row and is_wide else None


@region_rule(_lookups)
def _split_lookups(at: Attempt, found: tuple[Split, _Lookups]) -> Replacement:
    split, lookups = found
    terms, rows = Terms(at, split, (node for nodes in lookups.values() for node in nodes)), []
    for part, (*_, lookup) in lookups.items():
        table, ids, *axis = lookup.inputs
        ids = terms.draft.reshaped(ids, part.leading, part.tensor)
        rows.append(at.build.copy(lookup, [terms.matmul([part], [table]), ids, *axis]))
    detail = f"{len(lookups)} tables are multiplied by their part of the kernel ahead of time"
    return terms.replacement(terms.with_the_rest(rows, list(lookups)), detail)


_rule = form_rule(MATMUL_SPELLINGS, Split.match)
_split_fixed = _rule(functools.partial(_split_shared, has_fixed=True))
_split_repeated = _rule(functools.partial(_split_shared, has_fixed=False))
_pass = functools.partial(Pass, needs_finite=True)
FIXED = _pass("partly weights-only", Numerics.ROUNDING, _split_fixed, Stage.MERGE + 20)
REPEATED = _pass("once per request", Numerics.ROUNDING, _split_repeated, Stage.MERGE + 30)
LOOKED_UP = _pass("partly weights-only", Numerics.ROUNDING, _split_lookups, Stage.MERGE + 50)
