"""Small catalogues, and prices under which an index pays for them."""

import numpy as np
import tensorflow as tf

from finalizer.rewrite.decisions import Decisions, Indexing
from finalizer.rewrite.passes.index import budgets

COUNT, WIDTH = 3000, 32


def clustered(count, seed=0, width=WIDTH):
    """Around the same 40 topics, whatever the seed."""
    topics, draw = (
        np.random.default_rng(width).normal(size=(40, width)),
        np.random.default_rng(seed),
    )
    noise = draw.normal(size=(count, width))
    return ((topics[draw.integers(40, size=count)] + noise) / 6).astype("float32")


ITEMS = clustered(COUNT)


def best(scores, k=10):
    return dict(zip(["scores", "ids"], tf.math.top_k(scores, k), strict=True))


def make_indexes_pay(patch):
    """For a few queries, as they do at the usual prices in a catalogue 100 times as large."""
    patch.setattr(budgets, "_OVERHEAD", 0)
    patch.setattr(budgets, "_MOST_SHARE", 8)


def indexing(*outputs, effort=6, **settings):
    measured = {"serving_default": frozenset(outputs)}
    return Decisions(indexing=Indexing(effort, measured, **settings))


def recall(expected, actual):
    rows = (each.reshape(-1, each.shape[-1]) for each in (expected, actual))
    return np.mean([np.isin(one, other).mean() for one, other in zip(*rows, strict=True)])
