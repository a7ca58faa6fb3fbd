"""The ops that search an index. Every tensor has a row for each query.

1. Score the centroids, and scan the best partitions until the budget is spent.
2. Follow the links of the best items found, which reach near items in far partitions.
3. Score a shortlist of both exactly, from the source's own items.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Tensor
from finalizer.rewrite.passes.index.searches import Search
from finalizer.rewrite.passes.index.stored import Index
from finalizer.rewrite.passes.rule import Attempt


def top(build: Builder, scores: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    values = build.op("TopKV2", [scores, k], "best")
    return values, Tensor(values.node, 1)


def picked(build: Builder, rows: Tensor, columns: Tensor, batch_dims: int = 1) -> Tensor:
    return build.op("GatherV2", [rows, columns, batch_dims], "picked", batch_dims=batch_dims)


def packed(build: Builder, values: Tensor, ids: Tensor) -> Tensor:
    """A guard has one result, so the scores travel with the ids as their bits."""
    return build.op("Pack", [build.op("Bitcast", [values], "bits", type=tf.int32), ids], "results")


def unpacked(build: Builder, results: Tensor) -> tuple[Tensor, Tensor]:
    bits = build.op("Unpack", [results], "results", num=2)
    return build.op("Bitcast", [bits], "scores", type=tf.float32), Tensor(bits.node, 1)


@dataclass(frozen=True)
class Probe:
    """`queries` is a matrix of `rows`. `excluded` are masks by item, as `Admission` has them."""

    at: Attempt
    search: Search
    index: Index
    queries: Tensor
    rows: Tensor
    excluded: list[tuple[Tensor, int]]

    def shortlist(
        self, scanned: Tensor, seeds: Tensor, count: Tensor, partitions: Tensor
    ) -> Tensor:
        """The ids of `count` distinct items, none excluded. They ascend, as ties do in a top-k."""
        build, index = self.at.build, self.index
        places = self._scan(scanned, partitions)
        seed_scores, best = top(build, self._approximate(places), seeds)
        seed_places = picked(build, places, best)
        by_row = build.op("Pack", [self.rows, -1], "by_row")
        linked = build.op("Reshape", [build.gather(index.links, seed_places), by_row], "linked")
        places = build.concat([seed_places, linked], 1, "candidates")
        scores = build.concat([seed_scores, self._approximate(linked)], 1, "candidates")
        scores = build.where(self._is_first(places), scores, -math.inf, "distinct")
        ids = build.gather(index.ids, picked(build, places, top(build, scores, count)[1]), "ids")
        return build.op("Neg", [top(build, build.op("Neg", [ids]), count)[0]], "shortlist")

    def exact_scores(self, ids: Tensor) -> Tensor:
        build, search = self.at.build, self.search
        items = build.op("GatherV2", [search.items, ids, search.axis], "items")
        if search.axis:  # To transpose so few for a matmul takes longer than this.
            columns = build.op("ExpandDims", [build.transpose(self.queries), 2], "columns")
            scores = build.op("Sum", [build.mul(items, columns), 0], "scores")
        else:
            scores = self._times_queries(items)
        for step in search.steps:
            scores = step.apply(build, scores, [self._at(ids, each) for each in step.operands])
        return scores

    def _at(self, ids: Tensor, operand: Tensor) -> Tensor:
        if not self.at.workspace.is_fixed(operand):
            return operand
        flat = self.at.build.reshape(operand, [-1])
        return flat if self.at.shapes.full(flat) == (1,) else self.at.build.gather(flat, ids)

    def _scan(self, scanned: Tensor, partitions: Tensor) -> Tensor:
        """The first `scanned` places, were the partitions laid end to end with the best first."""
        build, index = self.at.build, self.index
        scores = build.matmul(self.queries, index.centroids, "partition_scores")
        scores = build.add(scores, index.centroid_bias) if index.centroid_bias else scores
        best = top(build, scores, partitions)[1]
        ends = build.op("Cumsum", [build.gather(index.sizes, best), 1], "ends")
        shape = build.op("Pack", [self.rows, scanned], "shape")
        steps = build.op("BroadcastTo", [build.op("Range", [0, scanned, 1]), shape], "steps")
        shifts = build.sub(build.gather(index.ends, best), ends, "shifts")
        within = build.op("UpperBound", [ends, steps], "partition")
        return build.add(steps, picked(build, shifts, within), "places")

    def _approximate(self, places: Tensor) -> Tensor:
        build, index = self.at.build, self.index
        codes = build.cast(build.gather(index.codes, places, "codes"), tf.float32)
        scores = build.mul(self._times_queries(codes), build.gather(index.scales, places))
        scores = build.add(scores, build.gather(index.bias, places)) if index.bias else scores
        for mask, batch_dims in self.excluded:
            is_excluded = picked(build, mask, build.gather(index.ids, places), batch_dims)
            scores = build.where(is_excluded, -math.inf, scores, "allowed")
        return scores

    def _times_queries(self, vectors: Tensor) -> Tensor:
        build = self.at.build
        columns = build.op("ExpandDims", [self.queries, 2], "columns")
        return build.squeeze(build.op("BatchMatMulV2", [vectors, columns], "scores"), [2])

    def _is_first(self, places: Tensor) -> Tensor:
        """False where a row has had that place already."""
        build = self.at.build
        row = build.reshape(build.op("Range", [0, self.rows, 1]), [-1, 1])
        offsets = build.mul(build.cast(row, tf.int64), self.search.count)
        keys = build.reshape(build.add(build.cast(places, tf.int64), offsets), [-1], "keys")
        numbers, count = Tensor(build.op("Unique", [keys]).node, 1), build.op("Size", [keys])
        positions = build.op("Range", [0, count, 1], "positions")
        firsts = build.op("UnsortedSegmentMin", [positions, numbers, count], "firsts")
        is_first = build.equal(build.gather(firsts, numbers), positions)
        return build.op("Reshape", [is_first, build.op("Shape", [places])], "is_first")
