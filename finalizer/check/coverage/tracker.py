"""Keeps count of what the requests of one signature have exercised."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

import numpy as np

from finalizer.check.compare.arrays import has_evidence, is_inexact
from finalizer.check.coverage.choices import Choice
from finalizer.check.coverage.gaps import Coverage, WeightCoverage
from finalizer.check.coverage.observer import Observer
from finalizer.check.coverage.reach import Reach, Read
from finalizer.inputs.synthetic.draws import is_mask
from finalizer.inputs.synthetic.requests import RequestSource
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Array, Arrays

Picks = dict[Choice, Array]


class Tracker(contextlib.ExitStack):
    def __init__(self, source: RequestSource, signature: Signature) -> None:
        super().__init__()
        self._signature, self.reach = signature, Reach(source.finder, signature)
        self._choices = [*self.reach.lookups.values(), *self.reach.branches]
        observer = Observer(source.model, source.finder.flow, signature, self._choices)
        self._observer = self.enter_context(observer)
        self.possible_reads = self.reach.reads(signature.outputs, as_seen=False)
        self._values: dict[str, set[complex]] = {key: set() for key in signature.outputs}
        self._sizes = dict.fromkeys(signature.outputs, 0)

    def new_picks(self, request: Arrays, among: Iterable[Choice] | None = None) -> Picks:
        """The rows and sides that this request would be the first to pick."""
        choices = self._choices if among is None else among
        open_choices = [each for each in choices if each.count and not each.is_complete]
        observed = self._observer.observe(self._without_padding(request), open_choices)
        picks = {choice: choice.unseen_in(values) for choice, values in observed.items()}
        return {choice: picked for choice, picked in picks.items() if picked.size}

    def add(self, request: Arrays, answer: Mapping[str, Array]) -> None:
        """Counts a request that the reference answered, unless the answer is no evidence."""
        telling = {key: value for key, value in answer.items() if has_evidence(value)}
        for key, value in telling.items():
            self._sizes[key] += value.size
            self._values[key] |= {value.min(), value.max()} if is_inexact(value) else {0, 1}
        for choice, picked in self.new_picks(request).items() if telling else ():
            choice.seen[picked] = True

    def coverage(self) -> Coverage:
        telling = [key for key in self._signature.outputs if self._tells_of_weights(key)]
        reachable = {read.weight for read in self.reach.reads(telling, as_seen=False)}
        found: Coverage = {}
        for weight in sorted({read.weight for read in self.possible_reads}):
            reason = "it feeds only outputs that are empty, not finite or always the same"
            if weight in reachable:
                reason = "no request takes the branch that reads it"
            found[weight] = WeightCoverage(reason)
        for read in self.reach.reads(telling, as_seen=True):
            _credit(found[read.weight], read)
        return found

    def _tells_of_weights(self, key: str) -> bool:
        """Dead or saturated units give one value, and would with wrong weights too."""
        is_stuck = len(self._values[key]) == 1 and self._sizes[key] > 1
        return bool(self._sizes[key]) and not (is_stuck and self.reach.depends_on_request(key))

    def _without_padding(self, request: Arrays) -> Arrays:
        """The ids that a mask leaves out are read, but do not reach the answer."""
        masks = [value != 0 for key, value in request.items() if is_mask(key, value.shape)]
        if not masks or masks[0].all() or not masks[0].any():
            return request
        mask, changed = masks[0], dict(request)
        for key, value in request.items():
            if value.shape == mask.shape:
                is_free = (self._signature.inputs[key].shape or (None,))[-1] is None
                length = np.flatnonzero(mask.any(axis=0))[-1] + 1 if is_free else None
                changed[key] = np.where(mask, value, value[mask][:1])[:, :length]
        return changed


def _credit(coverage: WeightCoverage, read: Read) -> None:
    lookup, shape = read.lookup, read.weight.shape
    if lookup is None:
        coverage.is_read_whole = True
    elif read.keeps_rows and lookup.count and _has_rows_of(shape, lookup):
        coverage.add_rows(lookup.axis, lookup.seen)
    elif lookup.is_complete or (read.keeps_rows and lookup.seen.any()):
        coverage.is_read_whole = True  # As a bias that is added to every row.
    else:
        coverage.reason = "requests read only part of a table that is computed from it"


def _has_rows_of(shape: tuple[int, ...], lookup: Choice) -> bool:
    """GatherNd's rows may span several axes."""
    return bool(shape) and lookup.count in np.cumprod(shape[lookup.axis :])
