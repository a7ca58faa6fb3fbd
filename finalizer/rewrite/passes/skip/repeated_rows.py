"""Runs the work that depends on some of the inputs once for each distinct row of those.

    f(user)  =  gather(f(distinct rows of user), number of each row)

A ranking client sends one user beside every candidate, and a server may batch several such
requests. One guard tests that the request's shapes fit and that it is large enough, and then
numbers its rows. A second takes the quick side if enough of them repeat.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import tensorflow as tf

from finalizer.graph.dimensions import Dim, quotient
from finalizer.graph.ir import Node, Tensor
from finalizer.inputs.guard_requests import LARGEST_AXIS, Repeated
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.guards import Predicate
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule, require
from finalizer.rewrite.passes.side_requests import input_name, inputs_behind
from finalizer.rewrite.passes.skip.assumed import AssumedShapes
from finalizer.rewrite.passes.skip.links import axes_with, is_shaped, operands, resized
from finalizer.rewrite.passes.skip.region import (
    Entries,
    OnlyWhen,
    is_share_below,
    prefiltered,
)
from finalizer.rewrite.passes.skip.towers import Tower, find_towers

RULE = "repeated rows"
_LEAST_SECONDS = 4e-3  # Of priced work, beside which it costs little to number the rows.
_MOST_DISTINCT = 0.75


def _towers(editor: Editor) -> Iterator[tuple[Node, Tower]]:
    """After each rewrite the graph is another, and the pass begins again."""
    workspace = editor.workspace
    if len(workspace.model.inputs) > 1 or workspace.options.request_rows:
        for tower in find_towers(AssumedShapes(workspace), RULE):
            yield editor.graph[tower.region.exits[0]], tower
            if editor.changed:
                return


@region_rule(_towers)
def _once_for_each(at: Attempt, tower: Tower) -> Replacement:
    region, build, workspace = tower.region, at.build, at.workspace
    is_preferred = at.editor.is_preferred(at.node, is_close_call=False)
    require(is_preferred or tower.pays)
    region.require_own_signature()
    least = max(2, math.ceil(_LEAST_SECONDS / tower.seconds_per_row))
    require(least <= region.shapes.pinned.get(tower.rows, LARGEST_AXIS))
    names = [input_name(workspace, each) for each in inputs_behind(workspace, tower.sources)]
    repeats = tuple(map(Repeated, names))
    request = region.at_least({tower.rows: max(least, 8)}) + repeats
    sizes = region.sizes(at)
    is_large = build.at_least(sizes.of(tower.rows), least, "is_large")
    is_large = build.both(sizes.fit(region.shapes), is_large, "is_large")
    numbers = prefiltered(at, Predicate(is_large, request, ()), _row_numbers(at, tower), [0])
    count = build.add(build.op("Max", [numbers, 0], "distinct"), 1, "distinct")
    counts = (count, build.op("Size", [numbers], "rows"))
    share = build.div(*(build.cast(each, tf.float32) for each in counts), "needed_share")
    test = Predicate(is_share_below(at, share, _MOST_DISTINCT), request, ())
    distinct = _OnDistinctRows(at, tower, numbers, count, OnlyWhen(repeats, tower.rows, 2))
    detail = f"{len(region.members)} ops run once for each distinct row of {tower.description}"
    return region.guarded(
        at, test, distinct.entries, list(map(distinct.exit, region.exits)), detail
    )


def _row_numbers(at: Attempt, tower: Tower) -> Tensor:
    """Equal for equal rows, and counted up from 0. A hash finds them, and a comparison confirms."""
    build, entries = at.build, Entries(at, tower.region)
    count, method = entries.sizes.of(tower.rows), build.constant(b"farmhash64", tf.string)
    sources = [entries[each] for each in tower.sources]
    hashes = [build.op("Fingerprint", [each, method], "hash") for each in sources]
    if len(hashes) > 1:
        hashes = [build.op("Fingerprint", [build.concat(hashes, 1, "hash"), method], "hash")]
    unique = build.op("Unique", [build.op("Bitcast", hashes, "hash", type=tf.int64)], "distinct")
    numbers, own = Tensor(unique.node, 1), build.op("Range", [0, count, 1], "rows")
    firsts = build.op("UnsortedSegmentMin", [own, numbers, count], "firsts")
    models = build.gather(firsts, numbers, "firsts")
    unequal = [build.op("NotEqual", [build.gather(t, models), t], "differs") for t in sources]
    flat = build.concat([build.reshape(each, [-1]) for each in unequal], 0, "differs")
    # Where is several times as fast as Any.
    is_same = build.equal(build.op("Size", [build.op("Where", [flat], "differs")]), 0, "is_same")
    return build.where(is_same, numbers, own, "numbers")


class _OnDistinctRows:
    def __init__(
        self, at: Attempt, tower: Tower, numbers: Tensor, count: Tensor, when: OnlyWhen
    ) -> None:
        self._build, self._shapes, self._rows = at.build, tower.region.shapes, tower.rows
        self._numbers, self._count, self.entries = numbers, count, Entries(at, tower.region)
        build, declared = at.build, at.workspace.declared_shapes
        own = build.op("Range", [0, self.entries.sizes.of(tower.rows), 1], "rows")
        firsts = build.op("UnsortedSegmentMin", [own, numbers, count], "firsts")
        # Later rules price the quick side as if no row repeated.
        declared.declare(firsts, (declared.dims(tower.sources[0]) or ())[:1])
        self._made = {t: build.gather(self.entries[t], firsts, "distinct") for t in tower.sources}
        self._count = build.op("Size", [firsts], "distinct")
        for node in tower.region.members.values():
            inputs = [self._made.get(t) or self.entries[t] for t in operands(node).values()]
            sizes = list(map(self._fewer, self._shapes[node.tensor])) if is_shaped(node) else None
            shape = None if sizes is None else self.entries.sizes.vector(sizes)
            copy = at.graph[resized(build, node, inputs, shape)]
            copy.tags |= {when}
            self._made |= dict(zip(at.graph.outputs(node), at.graph.outputs(copy), strict=True))

    def _fewer(self, size: Dim) -> Dim | Tensor:
        if (inner := quotient(size, self._rows)) is None or not size:
            return size
        return (
            self._count
            if inner == 1
            else self._build.mul(self._count, self.entries.sizes.of(inner))
        )

    def exit(self, tensor: Tensor) -> Tensor:
        build, dims, vector = self._build, self._shapes[tensor], self.entries.sizes.vector
        (axis,) = axes_with(dims, self._rows)
        if dims[axis] == self._rows:
            return build.op("GatherV2", [self._made[tensor], self._numbers, axis], "repeated")
        apart = build.op("Reshape", [self._made[tensor], vector([*dims[:axis], self._count, -1])])
        repeated = build.op("GatherV2", [apart, self._numbers, axis], "repeated")
        return build.op("Reshape", [repeated, vector(dims)], "repeated")


PASS = Pass(RULE, Numerics.ROUNDING, _once_for_each, Stage.LOWER + 14, repeats=True)
