"""Builds an index in NumPy: k-means partitions, and links between near items of different ones.

It only chooses which items get scored, so a poor index costs recall and never changes a score.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from finalizer.base.progress import track
from finalizer.runtime.session import Array

_ROUNDS, _SAMPLE_PER_PARTITION = 6, 32
_CHUNK_ELEMENTS = 1 << 22
_MOST_LINKS = 32
_MOST_LINKS_IN_ALL = 1 << 27  # They pass through a GraphDef, which ends at 2 GB.


@dataclass(frozen=True)
class Partitions:
    """`order` lists the items, partition by partition. An item's *place* is where it stands there.

    `centroids` have a last column for the bias. `links` has the places of each place's neighbours.
    """

    order: Array
    sizes: Array
    centroids: Array
    links: Array


def partition_count(count: int) -> int:
    return max(1, min(round(4 * math.sqrt(count)), count // 16))


def link_count(count: int, width: int) -> int:
    """They take an eighth of the items' size at most."""
    return max(1, min(_MOST_LINKS, width // 8, _MOST_LINKS_IN_ALL // count))


def partitioned(vectors: Array, bias: Array) -> Partitions:
    """For the scores `query @ vectors.T + bias`. The same items give the same index."""
    points = np.column_stack([vectors, bias])
    centroids = _k_means(points, partition_count(len(points)))
    degree = link_count(*vectors.shape)
    nearest = _nearest(points, centroids, min(len(centroids), 2 + degree * 3 // 4))
    groups = _groups(nearest[:, 0], len(centroids))
    filled = [each for each in groups if each.size]
    order = np.concatenate(filled)
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order))
    links = _links(vectors, groups, nearest[:, 1:], degree)
    sizes = np.array([len(each) for each in filled])
    return Partitions(order, sizes, _centroids(points, filled), places[links[order]])


def _k_means(points: Array, count: int) -> Array:
    """Each round takes a new sample, and puts back at random the centroids that got no point."""
    draw, size = np.random.default_rng(0), min(len(points), count * _SAMPLE_PER_PARTITION)
    centroids = points[draw.choice(len(points), count, replace=False)]
    for _ in track(range(_ROUNDS), "Clustering the items"):
        sample = points[draw.choice(len(points), size, replace=False)]
        groups = _groups(_nearest(sample, centroids, 1)[:, 0], count)
        centroids = _centroids(
            sample, [g if g.size else draw.integers(size, size=1) for g in groups]
        )
    return centroids


def _centroids(points: Array, groups: list[Array]) -> Array:
    """Means, stretched to their members' mean length.

    Otherwise a loose partition would score low for every query, and attract every stray point.
    """
    means = np.empty((len(groups), points.shape[1]), np.float32)
    for mean, group in zip(means, groups, strict=True):
        members = points[group]
        mean[:] = members.mean(0)
        if length := np.linalg.norm(mean[:-1]):
            mean[:-1] *= np.linalg.norm(members[:, :-1], axis=1).mean() / length
    return means


def _nearest(points: Array, centroids: Array, count: int) -> Array:
    """Each point's `count` nearest centroids, with the very nearest first."""
    found, halves = [], np.square(centroids).sum(1) / 2
    for chunk in _chunks(points, len(centroids)):
        distances = halves - chunk @ centroids.T
        if count == 1:
            found.append(distances.argmin(1)[:, None])
        else:
            near = distances.argpartition(count - 1)[:, :count]
            ranks = np.take_along_axis(distances, near, 1).argsort(1)
            found.append(np.take_along_axis(near, ranks, 1))
    return np.concatenate(found)


def _chunks(rows: Array, width: int) -> list[Array]:
    """Small enough for `width` scores a row."""
    step = max(1, _CHUNK_ELEMENTS // width)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _groups(labels: Array, count: int) -> list[Array]:
    """The positions of each label."""
    ends = np.cumsum(np.bincount(labels, minlength=count))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def _links(vectors: Array, groups: list[Array], nearby: Array, degree: int) -> Array:
    """Pairs each item with its best match in each partition `nearby`, and keeps the best pairs.

    A pair counts for both items: one that no query's partitions hold is then found from many.
    """
    firsts, seconds, weights = ([np.zeros(0, kind)] for kind in (int, int, np.float32))
    visitors = _groups(nearby.ravel(), len(groups))
    for group, visits in track(list(zip(groups, visitors, strict=True)), "Linking the items"):
        members = vectors[group].T
        for chunk in _chunks(visits // nearby.shape[1], len(group)) if group.size else ():
            scores = vectors[chunk] @ members
            best = scores.argmax(1)
            firsts.append(chunk)
            seconds.append(group[best])
            weights.append(scores[np.arange(len(chunk)), best])
    first, second, weight = map(np.concatenate, (firsts, seconds, weights))
    return _best_pairs(first, second, weight, len(vectors), degree)


def _best_pairs(first: Array, second: Array, weights: Array, count: int, degree: int) -> Array:
    """Each item's partners, heaviest first. It stands in itself for those that it lacks."""
    keys = np.minimum(first, second) * count + np.maximum(first, second)
    distinct = np.unique(keys, return_index=True)[1]
    heaviest = distinct[np.argsort(-weights[distinct])]
    pairs = np.column_stack([first[heaviest], second[heaviest]])
    owners, partners = pairs.ravel(), pairs[:, ::-1].ravel()
    by_owner = np.sort(owners * len(owners) + np.arange(len(owners)))  # A stable sort, but faster.
    owners, positions = np.divmod(by_owner, max(1, len(owners)))
    ranks = np.arange(len(owners)) - np.searchsorted(owners, np.arange(count))[owners]
    links, kept = np.repeat(np.arange(count)[:, None], degree, 1), ranks < degree
    links[owners[kept], ranks[kept]] = partners[positions[kept]]
    return links
