"""Splits a product over a concatenation, where a part changes less often than the rest.

    concat(tile(user), items) @ W + b     =  items @ W[k:] + (user @ W[:k] + b)
    concat(gather(E, ids), x) @ W         =  gather(E @ W[:k], ids) + x @ W[k:]

A repeated part becomes a bias. A fixed part, or a table, is multiplied once, for the export.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from finalizer.graph import dimensions, ops
from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.indicators import behind_reshapes
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS
from finalizer.rewrite.forms.repeats import MOVES, Order, Repeat, find_repeat
from finalizer.rewrite.passes.base import Editor, Pass, at_each
from finalizer.rewrite.passes.rates.once_per_request import few_are_picked_from, repeated
from finalizer.rewrite.passes.rates.split import Part, Split, Terms
from finalizer.rewrite.workspace import Workspace

# A narrower row is multiplied faster than the wide row of its product is fetched and added.
_NARROWEST_LOOKUP = 16


def _split_shared(editor: Editor, node: Node, *, has_fixed: bool) -> None:
    workspace, split = editor.workspace, Split.match(editor, node)
    if not split or len(split.parts) < 2:
        return
    repeats = {part: found for part in split.parts if (found := _repeat_in(workspace, part))}
    fixed = [part for part in split.parts if workspace.is_fixed(part.tensor)]
    is_fixed = bool(fixed) or any(workspace.is_fixed(each.base) for each in repeats.values())
    if not (fixed or repeats) or is_fixed != has_fixed or not split.accepts():
        return
    terms = split.draft([each for part in repeats for each in _moves(workspace, part.tensor)])
    rest = [part for part in split.parts if part not in repeats and part not in fixed]
    full = [terms.product(parts) for parts in (rest, fixed) if parts]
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
    detail = f"{width} of the {split.product.rows} inputs of the product are not multiplied per row"
    terms.commit(_sum(terms, full, small), detail)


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
    """The parts that can share one small product."""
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
    """The product of the group. One row is left for the sum to broadcast."""
    draft, first, repeat = terms.draft, group[0], repeats[group[0]]
    bases = [draft.reshaped(repeats[p].base, repeats[p].dims, p.tensor) for p in group]
    if not is_one_row:
        quick = repeated(draft, repeat, terms.product(group, bases), first.tensor)
        if test := few_are_picked_from(draft, repeat):
            return guards.choose(draft.graph, terms.build, test, quick, terms.product(group))
        return quick
    rows = terms.build.concat(bases, -1, "parts")
    if not repeat.is_single:  # The one row, or one that nothing reads in an empty request.
        rows = terms.build.op("Sum", [rows, terms.build.integers(repeat.axis)], keep_dims=True)
    return terms.product(group, [rows if draft.workspace.is_fixed(rows) else draft.checked(rows)])


def _unrepeated_size(split: Split, repeats: Mapping[Part, Repeat], axis: int) -> Dim | None:
    parts = sorted(split.parts, key=repeats.__contains__)
    sizes = (p.leading[axis] for p in parts if p not in repeats or repeats[p].axis != axis)
    return next(sizes, None)


def _sum(terms: Terms, full: Sequence[Tensor], small: Sequence[Tensor]) -> Tensor:
    build, draft = terms.build, terms.draft
    rows = [term for term in small if set(draft.dims(term)[:-1]) == {1}]
    others = [terms.total(full)] if full else []
    others += [term for term in small if term not in rows]
    add = functools.partial(functools.reduce, lambda a, b: build.op("AddV2", [a, b], "sum"))
    if rows and others:  # TensorFlow fuses this form with the product and its activation.
        return draft.checked(build.op("BiasAdd", [add(others), build.reshape(add(rows), [-1])]))
    return draft.checked(add([*others, *rows]))


def _split_lookups(editor: Editor, node: Node) -> None:
    workspace, split = editor.workspace, Split.match(editor, node)
    if not split or len(split.parts) < 2:
        return
    lookups = {part: found for part in split.parts if (found := _lookup_in(workspace, part))}
    if not lookups or not split.accepts():
        return
    # Each table grows to the width of the product, so the shortest are the first to be worth it.
    parts = sorted(
        lookups, key=lambda p: workspace.shapes.bytes(lookups[p][-1].inputs[0]) / p.width
    )
    while parts and not _try_lookups(split, {part: lookups[part] for part in parts}):
        del parts[len(parts) // 2 :]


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


def _try_lookups(split: Split, lookups: Mapping[Part, list[Node]]) -> bool:
    terms, found = split.draft([node for nodes in lookups.values() for node in nodes]), []
    for part, (*_, lookup) in lookups.items():
        table, ids, *axis = lookup.inputs
        ids = terms.draft.reshaped(ids, part.leading, part.tensor)
        found.append(terms.build.copy(lookup, [terms.product([part], [table]), ids, *axis]))
    detail = f"{len(lookups)} tables hold their part of the product"
    return terms.commit(terms.with_the_rest(found, list(lookups)), detail)


def _pass(name: str, rule: functools.partial[None]) -> Pass:
    return Pass(name, Numerics.ROUNDING, at_each(MATMUL_SPELLINGS, rule), needs_finite=True)


FIXED = _pass("partly weights-only", functools.partial(_split_shared, has_fixed=True))
REPEATED = _pass("once per request", functools.partial(_split_shared, has_fixed=False))
LOOKED_UP = _pass("partly weights-only", functools.partial(_split_lookups))
