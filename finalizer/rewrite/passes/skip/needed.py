"""Computes, from a request's masks, the positions that can affect its answer.

Where it is not certain that the others cannot, as with a NaN among them, every position is needed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.dimensions import Axis, Dim
from finalizer.graph.ir import Tensor
from finalizer.rewrite.passes.rule import Attempt
from finalizer.rewrite.passes.skip.gates import Attended, Gated, Read, Weighted
from finalizer.rewrite.passes.skip.peaks import MOVERS, Peaks
from finalizer.rewrite.passes.skip.projections import length_bound
from finalizer.rewrite.passes.skip.region import Entries, Region
from finalizer.rewrite.passes.skip.sequences import Sequences
from finalizer.runtime.session import Array

_LARGEST = 1e15  # Sums of squares of values below this are finite.
_LIGHTEST_PENALTY = 100  # A query must have some key that is penalised by no more than this.
_UNDERFLOW = 110  # The exponential of minus this is 0 in float32, and under 1e-47 in any case.
_SPAN = 2.02  # Two scores differ by twice their bound at most, and a little for rounding.
_Penalty = Tensor | tuple[str, tuple["_Penalty", ...]] | None  # None stands for 0.


def gates_of(sequences: Sequences, region: Region) -> list[Gated]:
    """Those of the members, and those that make an exit's padded positions 0."""
    gates = [sequences.gates[node] for node in region.members.values() if node in sequences.gates]
    axes = (Axis(each, axis) for each in region.exits for axis in sequences.positions(each))
    return [*gates, *map(sequences.zeros.__getitem__, axes)]


class Needed:
    def __init__(self, at: Attempt, sequences: Sequences, region: Region) -> None:
        self._at, self._build, self._sequences, self._region = at, at.build, sequences, region
        self._shapes, self._masks = sequences.shapes, sequences.masks
        self._entries = Entries(at, region)
        length = functools.partial(length_bound, sequences)
        self._peaks = Peaks(
            at.build, region, sequences.links, self._entries, length, self._is_share
        )
        self._safe: list[Tensor] = []

    def positions(self) -> Tensor:
        """Booleans, of [rows, length]."""
        build, sequences, sizes = self._build, self._sequences, self._entries.sizes
        gates = dict.fromkeys(each.gate for each in gates_of(sequences, self._region))
        needs = [self._read(each) for each in gates if isinstance(each, Read)]
        needs += [self._weighted(each) for each in gates if isinstance(each, Weighted)]
        attended = list(self._attended([each for each in gates if isinstance(each, Attended)]))
        needed = self._either([*needs, *(keys for keys, _, _ in attended)])
        # A query whose keys are all masked attends to all of them.
        lost = [
            build.both(needed, q, "lost") if is_position else q for _, q, is_position in attended
        ]
        whole = [build.op("Any", [each, 1], "whole_rows", keep_dims=True) for each in lost]
        # Grappler would turn `not a < b` into `a >= b`, which is false for NaN too.
        needed = build.where(self._is_safe(), self._either([needed, *whole]), True, "needed")
        shape = sizes.vector([sequences.rows, sequences.length])
        return build.op("BroadcastTo", [needed, shape], "needed")

    def _either(self, tests: list[Tensor]) -> Tensor:
        return functools.reduce(lambda a, b: self._build.op("LogicalOr", [a, b], "needed"), tests)

    def _is_share(self, tensor: Tensor, axis: int) -> bool:
        gate, path = self._sequences.zeros.get(Axis(tensor, axis), (None, ()))
        softmax = next((i for i, node in enumerate(path) if node.op == "Softmax"), 0)
        is_unscaled = all(node.op in MOVERS | ops.SELECTS for node in path[softmax + 1 :])
        return isinstance(gate, Attended) and is_unscaled

    def _is_safe(self) -> Tensor:
        build, peaks, region, sequences = self._build, self._peaks, self._region, self._sequences
        zeroed = [each for each in region.exits if sequences.positions(each)]
        for node in region.members.values():
            gated = sequences.gates.get(node)
            if gated and not isinstance(gated.gate, Read) and node.op not in ("Softmax", "Max"):
                zeroed.append(node.tensor)
            if node.op == "GatherV2":  # Also a bad id at a padded position fails a request.
                axis = self._shapes.sizes_in(node.inputs[2]) or (0,)
                assert isinstance(axis[0], int)
                self._require_ids(node.inputs[1], self._shapes[node.inputs[0]][axis[0]])
        bounds = [peaks[each] for each in zeroed]
        self._safe.append(
            build.less(peaks.total(sorted({*bounds, *peaks.limited})), _LARGEST, "is_finite")
        )
        ordered = sorted(self._safe, key=region.workspace.is_fixed, reverse=True)
        return functools.reduce(lambda a, b: build.both(a, b, "is_safe"), ordered)

    def _require_ids(self, ids: Tensor, size: Dim) -> None:
        build = self._build
        flat = build.reshape(self._entries[ids], [-1], "ids")
        low, high = (build.cast(build.op(k, [flat, 0], "ids"), tf.int64) for k in ("Min", "Max"))
        limit = build.cast(self._entries.sizes.of(size), tf.int64)
        self._safe += [build.at_least(low, 0, "in_range"), build.less(high, limit, "in_range")]

    def _per_position(self, kind: str, values: Tensor, like: Tensor, axis: int | None) -> Tensor:
        """Reduces to [rows, the axis] what has the rank of `like`, and broadcasts to it."""
        build, dims = self._build, self._shapes[like]
        rows = dims.index(self._sequences.rows)
        others = [i for i in range(len(dims)) if i not in (rows, axis)]
        reduced = build.op(kind, [values, others], "per_position") if others else values
        if axis is None:
            return build.op("ExpandDims", [reduced, 1], "per_position")
        return reduced if rows < axis else build.transpose(reduced)

    def _read(self, gate: Read) -> Tensor:
        build, length = self._build, self._entries.sizes.of(self._sequences.length)
        if isinstance(gate.position, int):
            self._safe.append(build.at_least(length, max(gate.position + 1, -gate.position)))
            picked = build.add(length, gate.position) if gate.position < 0 else None
            picked = build.reshape(picked or build.integers(gate.position), [1, 1, 1])
        else:
            shape = self._entries.sizes.vector([self._sequences.rows, -1, 1])
            picked = build.op(
                "Reshape", [build.cast(self._entries[gate.position], tf.int32), shape]
            )
        is_read = build.equal(picked, build.op("Range", [0, length, 1], "positions"), "is_read")
        return build.op("Any", [is_read, 1], "is_read")

    def _weighted(self, gate: Weighted) -> Tensor:
        build, mask = self._build, self._entries[gate.mask]
        zero = build.constant(0, self._at.graph.dtype(mask))
        counts = build.op("Equal" if gate.is_inverted else "NotEqual", [mask, zero], "counts")
        return self._per_position("Any", counts, gate.mask, gate.axis)

    def _attended(self, gates: list[Attended]) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """For each distinct penalty: the keys that it leaves, and the queries that it leaves none.

        Last, whether those queries are positions, and so may be padding themselves.
        """
        build, graph = self._build, self._at.graph
        alike: dict[Hashable, tuple[Attended, _Penalty, list[Tensor]]] = {}
        for gate in gates:
            penalty, bound = self._split(gate.scores)
            self._require_outweighed(penalty, bound)
            dims, positions = self._shapes[gate.scores], self._sequences.positions(gate.scores)
            layout = gate.axis, tuple(positions), dims.index(self._sequences.rows), len(dims)
            key = self._key(penalty), layout, graph.dtype(gate.scores)
            alike.setdefault(key, (gate, penalty, []))[2].append(bound)
        for gate, penalty, bounds in alike.values():
            scores, dtype = gate.scores, graph.dtype(gate.scores)
            zero = build.constant(0, dtype)
            ones = build.reshape(zero, [1] * len(self._shapes[scores]))
            values = build.add(self._computed(penalty, zero), ones, "penalty")
            self._peaks.limited += bounds
            largest = functools.reduce(lambda a, b: build.maximum(a, b, "bound"), bounds)
            margin = build.sub(-_LIGHTEST_PENALTY - _UNDERFLOW, build.mul(largest, _SPAN), "bound")
            hidden = build.cast(margin, dtype)
            keys = build.less(hidden, self._per_position("Max", values, scores, gate.axis), "keys")
            best = build.op("Max", [values, gate.axis], "best", keep_dims=True)
            query = next((i for i in self._sequences.positions(scores) if i != gate.axis), None)
            worst = self._per_position("Min", best, scores, query)
            lost = build.less(worst, -_LIGHTEST_PENALTY, "has_no_key")
            top, low, any_lost = (
                build.op(kind, [build.reshape(each, [-1]), 0], "extreme")
                for kind, each in (("Max", best), ("Min", values), ("Any", lost))
            )
            # With -inf, such a query gives NaN, and that spreads even from a padded position.
            is_nan = build.both(any_lost, build.equal(low, -math.inf), "is_nan")
            self._safe += [build.less(top, _LARGEST), build.op("LogicalNot", [is_nan])]
            yield keys, lost, query is not None

    def _split(self, tensor: Tensor) -> tuple[_Penalty, Tensor]:
        """What the tensor is with all scores at 0, and a bound on how far they move it."""
        peaks, masks, node = self._peaks, self._masks, self._at.graph[tensor]
        if node.name not in self._region.members and masks.penalty(tensor):
            return masks.narrowest(tensor), peaks.number(0)
        if node.name not in self._region.members or not self._sequences.scores_in(tensor):
            return None, peaks[tensor]
        if node.op in ("Mul", "RealDiv"):
            inner, scale = sorted(node.inputs, key=self._region.workspace.is_fixed)
            scale = scale if node.op == "Mul" else self._build.op("Reciprocal", [scale])
            penalty, bound = self._split(inner)
            return ("Mul", (penalty, scale)), self._build.mul(bound, peaks.largest(scale), "bound")
        tests = [masks.narrowest(node.inputs[0])] if node.op in ops.SELECTS else []
        penalties, bounds = zip(*map(self._split, node.inputs[len(tests) :]), strict=True)
        kind = "SelectV2" if tests else node.op
        if kind in ops.ADDS and None in penalties:
            return penalties[0] or penalties[1], peaks.total(bounds)
        return (kind, (*tests, *penalties)), peaks.total(bounds)

    def _key(self, penalty: _Penalty) -> Hashable:
        if penalty is None or isinstance(penalty, Tensor):
            return penalty and self._masks.key(penalty)
        return penalty[0], tuple(map(self._key, penalty[1]))

    def _computed(self, penalty: _Penalty, zero: Tensor) -> Tensor:
        if penalty is None or isinstance(penalty, Tensor):
            return self._entries[penalty] if penalty else zero
        return self._build.op(penalty[0], [self._computed(p, zero) for p in penalty[1]], "penalty")

    def _largest_literal(self, penalty: _Penalty) -> float:
        if penalty is None or isinstance(penalty, Tensor):
            return self._masks.penalty(penalty) if penalty else 0
        return max(map(self._largest_literal, penalty[1]))

    def _require_outweighed(self, penalty: _Penalty, bound: Tensor) -> None:
        """Otherwise no position would ever be skipped."""
        literal = self._largest_literal(penalty)

        def objection(score: Array) -> str | None:
            weak = f"a mask of {literal:g} does not fully mask scores, which may reach {score:.3g}"
            return None if _SPAN * score + _LIGHTEST_PENALTY + _UNDERFLOW < literal else weak

        if self._region.workspace.is_fixed(bound):
            self._at.require_of_weight(bound, objection)
