"""The tensors that an index stores, each made from the items as they are in this very source."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Tensor
from finalizer.rewrite.cache.evaluate import evaluate_lazily
from finalizer.rewrite.decisions import Indexing
from finalizer.rewrite.passes.index.partitions import Partitions, partitioned
from finalizer.rewrite.passes.index.searches import SCALES, Search
from finalizer.rewrite.passes.lower.quantised_tables import int8_rows
from finalizer.rewrite.passes.rule import Attempt, require
from finalizer.runtime.session import Array

_LARGEST = 1e15  # Stands for the infinity of a mask. Its square is a float32 still.


@dataclass(frozen=True)
class Index:
    """`ids`, `codes`, `scales`, `bias` and `links` are by place: see `Partitions`.

    A query's approximate score is `query @ codes * scales + bias`, but for a constant.
    """

    partitions: Partitions
    centroids: Tensor
    centroid_bias: Tensor | None
    sizes: Tensor
    ends: Tensor
    ids: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    links: Tensor


def index_for(at: Attempt, search: Search, indexing: Indexing) -> Index:
    build, (vectors, bias) = at.build, _as_ranked(at, search)
    found = _partitions(at, vectors, bias, indexing)

    def stored(values: Array, part: str) -> Tensor:
        """Only what is computed is cached: a bare constant would stay in the graph's file."""
        return build.cast(build.constant(values, tf.uint32), tf.int32, part)

    ids = stored(found.order, "ids")
    codes, scales = int8_rows(build, build.gather(vectors, ids), 2)
    by_row = build.constant(found.centroids[:, :-1], tf.float32)
    centroids = build.op("Transpose", [by_row, [1, 0]], "centroids")
    return Index(
        found,
        centroids,
        bias and build.constant(found.centroids[:, -1], tf.float32),
        stored(found.sizes, "sizes"),
        stored(np.cumsum(found.sizes), "ends"),
        ids,
        codes,
        build.cast(build.reshape(scales, [-1]), tf.float32, "scales"),
        bias and build.gather(bias, ids, "bias"),
        stored(found.links, "links"),
    )


def _partitions(
    at: Attempt, vectors: Tensor, bias: Tensor | None, indexing: Indexing
) -> Partitions:
    """The one place where a pass reads weights: k-means is too slow to run for each attempt."""
    wanted = [vectors, bias] if bias else [vectors]
    values = dict(evaluate_lazily(at.workspace.model, wanted, at.shapes))
    rows = values[vectors]
    offsets = values[bias] if bias else np.zeros(len(rows), np.float32)
    is_finite = max(rows.max(), -rows.min()) < _LARGEST and np.isfinite(offsets).all()
    require(is_finite, "an item is NaN, infinite or too large")
    digest = hashlib.sha256(np.ascontiguousarray(rows).data)
    digest.update(np.ascontiguousarray(offsets).data)
    if (key := digest.digest()) not in indexing.built:
        indexing.built[key] = partitioned(rows, offsets)
    return indexing.built[key]


def _as_ranked(at: Attempt, search: Search) -> tuple[Tensor, Tensor | None]:
    """Vectors and a bias that rank as the steps' result does. The vectors' mean is zero."""
    build, count = at.build, search.count
    scale, bias = build.broadcast(build.number(1), [count]), None
    for step in search.steps:
        if step.op == "Neg":
            scale, bias = build.op("Neg", [scale]), bias and build.op("Neg", [bias])
        elif step.operands and all(map(at.workspace.is_fixed, step.operands)):
            operands = [build.reshape(each, [-1]) for each in step.operands]
            if step.op in SCALES:
                scale = step.apply(build, scale, operands)
            if bias or step.op not in SCALES:
                bias = step.apply(build, bias or _zeros(build, count), operands)
    rows = build.transpose(search.items) if search.axis else search.items
    if search.steps:
        rows = build.mul(rows, build.reshape(scale, [count, 1]))
    bias = bias and build.minimum(build.maximum(bias, -_LARGEST), _LARGEST)
    return build.sub(rows, build.op("Mean", [rows, 0])), bias


def _zeros(build: Builder, count: int) -> Tensor:
    return build.broadcast(build.number(0), [count])
