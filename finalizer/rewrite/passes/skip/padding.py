"""Skips the padded positions of a batch of sequences.

    f(x, mask)  =  f(x[needed], mask[needed])   where no other position can affect the result

One guard tests that the request's shapes fit and that it is large enough, and then finds the
needed positions. A second takes the quick side if enough of them can be skipped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.inputs.guard_requests import LARGEST_AXIS, RequestChanges
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.guards import Predicate
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule, require
from finalizer.rewrite.passes.skip.assumed import AssumedShapes
from finalizer.rewrite.passes.skip.gates import Attended, Weighted
from finalizer.rewrite.passes.skip.links import operands
from finalizer.rewrite.passes.skip.masks import PRODUCTS
from finalizer.rewrite.passes.skip.needed import Needed, gates_of
from finalizer.rewrite.passes.skip.packing import Packing, on_tokens
from finalizer.rewrite.passes.skip.region import (
    Region,
    candidates,
    components,
    is_share_below,
    prefiltered,
    without_cycles,
)
from finalizer.rewrite.passes.skip.sequences import Sequences, find_sequences

RULE = "skip padding"
_LEAST_SECONDS = 4e-3  # Of priced work, beside which it costs little to find the padding.
_LEAST_SHARE = 0.2  # Of a request's work.
_MOST_NEEDED = 0.9
_SHORTEST = 8  # For the check's request, if its length is open.
_Found = tuple[Sequences, Region]


def _regions(editor: Editor) -> Iterator[tuple[Node, _Found]]:
    """After each rewrite the graph is another, and the pass begins again."""
    workspace = editor.workspace
    kinds = {node.op for node in workspace.live_nodes()}
    if kinds.isdisjoint(PRODUCTS) or kinds.isdisjoint(ops.SELECTS | {"Softmax", "Mul", "Max"}):
        return
    shapes = AssumedShapes(workspace)
    for sequences in find_sequences(shapes, candidates(shapes, RULE)):
        sequences.find_members()
        regions = [
            Region(shapes, members)
            for members in components(editor.graph, sequences.members)
            if any(sequences.positions(node.tensor) for node in members)
            and without_cycles(shapes, members) == members
        ]
        masked = [each for each in regions if each.exits and _masks(sequences, each)]
        for region in masked:
            members = sorted(region.members.values(), key=lambda node: node not in sequences.gates)
            # Each side of another guard has a copy of the nodes, and needs a site of its own.
            yield members[-1 if region.only_when().changes else 0], (sequences, region)
            if editor.changed:
                return
        mask = sequences.start.tensor
        if sequences.leak and sequences.masks.is_surely_one(mask):
            editor.decline(editor.graph[mask], sequences.leak)


def _masks(sequences: Sequences, region: Region) -> list[Tensor]:
    gates = [each.gate for each in gates_of(sequences, region)]
    masks = [each.mask for each in gates if isinstance(each, Weighted)]
    return masks + [mask for each in gates if isinstance(each, Attended) for mask in each.masks]


@region_rule(_regions)
def _skip(at: Attempt, found: _Found) -> Replacement:
    (sequences, region), build = found, at.build
    region.require_own_signature()
    least, most_needed = _where_it_pays(at, sequences, region)
    padded = _padded_request(sequences, region, least)
    sizes = region.sizes(at)
    tokens = build.mul(sizes.of(sequences.rows), sizes.of(sequences.length), "size")
    is_large = build.both(sizes.fit(region.shapes), build.at_least(tokens, least), "is_large")
    needed = Needed(at, sequences, region).positions()
    needed = prefiltered(at, Predicate(is_large, padded, ()), needed, [[True]])
    share = build.op("Mean", [build.cast(needed, tf.float32), [0, 1]], "needed_share")
    test = Predicate(is_share_below(at, share, most_needed), padded, ())
    packing = Packing(at, sequences, region, needed)
    detail = f"{len(region.members)} ops skip padded positions, if a request has {least} or more"
    return region.guarded(at, test, packing.entries, list(map(packing.exit, region.exits)), detail)


def _where_it_pays(at: Attempt, sequences: Sequences, region: Region) -> tuple[int, float]:
    """The fewest positions in a request, and the largest share of them that may be needed."""
    request, whole = at.workspace.requests[-1], at.workspace.request_work[-1]
    packed, members = on_tokens(sequences, region), list(region.members.values())
    work = request.work(members)
    is_preferred = at.editor.is_preferred(at.node, is_close_call=False)
    has_layers = any(node.op in PRODUCTS for node in packed)
    require(is_preferred or has_layers)
    is_much = work.seconds >= _LEAST_SHARE * whole.seconds
    require(is_preferred or is_much)
    crossing = {
        each
        for node in members
        for each in operands(node).values()
        if sequences.positions(each)[:1] == [1] and (node in packed) != (at.graph[each] in packed)
    }
    copying = cost.Work(bytes_read=3 * sum(map(request.bytes, crossing)))
    tokens = math.prod(request.shape(tensor)[axis] for tensor, axis in sequences.example())
    seconds = cost.Work(0, work.flops, work.bytes_read).seconds / request.runs(at.node)
    least = max(2, math.ceil(_LEAST_SECONDS * tokens / seconds))
    return least, _MOST_NEEDED if is_preferred else _MOST_NEEDED / (1 + copying.seconds / seconds)


def _padded_request(sequences: Sequences, region: Region, least: int) -> RequestChanges:
    outer = region.only_when()
    least, batch = least * outer.growth, region.shapes.resolved(outer.rows or sequences.rows)
    length = sequences.length
    if not isinstance(length, int):
        length = max(_SHORTEST, math.ceil(least / LARGEST_AXIS))
    rows = max(4 * outer.growth, math.ceil(least / length))
    if batch in region.shapes.pinned:
        require(region.shapes.pinned[batch] * length >= least or length != sequences.length)
        length = max(length, math.ceil(least / region.shapes.pinned[batch]))
    is_common = rows <= LARGEST_AXIS and (length == sequences.length or length <= LARGEST_AXIS // 4)
    require(is_common, "its positions cost too little to be worth skipping")
    larger = region.at_least({batch: rows, sequences.length: length})
    return larger + sequences.masks.with_padding(_masks(sequences, region)) + outer.changes


PASS = Pass(RULE, Numerics.ROUNDING, _skip, Stage.LOWER + 16, repeats=True)
