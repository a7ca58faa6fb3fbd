"""The demo's task: learn made-up users' ratings, then recommend from the whole catalogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

USERS, ITEMS, FEATURES = 4_000, 20_000, 16
HIDDEN, WIDTH, TOP = 128, 16, 5
EPOCHS, STEPS_PER_EPOCH, BATCH = 6, 100, 512
LEARNING_RATE = 0.01
_TASTES, _NOISE = 4, 0.1


class Ratings:
    """A rating is a user's taste times an item's hidden traits, which its features determine."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.catalogue = random.normal(size=(ITEMS, FEATURES)).astype(np.float32)
        self._traits = np.tanh(self.catalogue @ random.normal(size=(FEATURES, _TASTES)) / 3)
        self._tastes = random.normal(size=(USERS, _TASTES))

    def true(self, user: Any, item: Any) -> NDArray[np.float64]:
        return (self._tastes[user] * self._traits[item]).sum(-1)

    def observed(self) -> tuple[dict[str, NDArray[np.int64]], NDArray[np.float32]]:
        """Noisy ratings, enough that no step sees a batch twice."""
        random, count = np.random.default_rng(1), EPOCHS * STEPS_PER_EPOCH * BATCH
        user, item = random.integers(USERS, size=count), random.integers(ITEMS, size=count)
        ratings = self.true(user, item) + random.normal(scale=_NOISE, size=count)
        return {"user": user, "item": item}, ratings.astype(np.float32)


@dataclass(frozen=True)
class Trained:
    """`plain` is the stock export of the same weights, made without this library."""

    losses: list[float]
    checkpoint: str
    version: str
    plain: str
