"""Tries a change to a model: builds the candidate, checks or times it, and adopts it."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from finalizer.base.errors import CheckError
from finalizer.base.timing import Ratio, interleaved
from finalizer.check.run import Check, Checker
from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.pipeline import Rewriter, Rewritten
from finalizer.runtime.session import Arrays, SessionModel
from finalizer.storage.files import remove_tree
from finalizer.storage.saved_model import Tags, open_saved_model

Requests = Mapping[str, Sequence[Arrays]]
_SECONDS, _MOST_REQUESTS = 2.0, 8


@dataclass(frozen=True)
class Trial:
    """A candidate with its check, which either passed or gave `error`."""

    rewritten: Rewritten
    check: Check | None
    error: CheckError | None = None


@dataclass
class Trials:
    """`folder` holds the adopted model. One candidate at a time is built beside it.

    A candidate is named by its decisions, and is built when a method first needs it. `label` names
    it in reports.
    """

    rewriter: Rewriter
    checker: Checker
    tags: Tags
    folder: str
    label: str | None
    _built: tuple[Decisions, Rewritten] | None = field(init=False, default=None)

    @property
    def _candidate(self) -> str:
        return f"{self.folder}_candidate"

    def build(self, decisions: Decisions) -> Rewritten:
        if self._built is None or self._built[0] != decisions:
            self.discard()
            self._built = decisions, self.rewriter.run(decisions, self._candidate)
        return self._built[1]

    def path(self, decisions: Decisions) -> str:
        """The candidate's folder, until another is built."""
        self.build(decisions)
        return self._candidate

    def check(self, decisions: Decisions, checker: Checker | None = None) -> Trial:
        """Against the reference, which runs once for all candidates, unless `checker` is given.

        The two sides of a guard are compared only with the reference.
        """
        rewritten = self.build(decisions)
        checker, guards = (checker, []) if checker else (self.checker, rewritten.guards)
        try:
            return Trial(rewritten, checker.check(self._candidate, self.label, guards))
        except CheckError as error:
            return Trial(rewritten, None, error)

    def changes_graph(self, decisions: Decisions) -> bool:
        new, old = (
            open_saved_model(each, self.tags) for each in (self.path(decisions), self.folder)
        )
        return new.meta_graph.graph_def != old.meta_graph.graph_def

    def speedup(self, decisions: Decisions, requests: Requests) -> Ratio:
        """Above 1, the candidate is faster than the adopted model."""
        return speedup_of(self.path(decisions), self.folder, requests, self.tags)

    def adopt(self, decisions: Decisions) -> Rewritten:
        rewritten, self._built = self.build(decisions), None
        remove_tree(self.folder)
        os.rename(self._candidate, self.folder)
        return rewritten

    def discard(self) -> None:
        self._built = None
        remove_tree(self._candidate)


def speedup_of(folder: str, over: str, requests: Requests, tags: Tags) -> Ratio:
    """In sessions, on an even sample of the requests. Above 1, `folder` is the faster."""
    calls = [(name, request) for name, each in requests.items() for request in each]
    sample = calls[:: math.ceil(len(calls) / _MOST_REQUESTS)]

    def run(session: SessionModel) -> None:
        for name, request in sample:
            session.run(name, request)

    with open_saved_model(folder, tags).load() as new, open_saved_model(over, tags).load() as old:
        runs = {"new": functools.partial(run, new), "old": functools.partial(run, old)}
        timings = interleaved(runs, _SECONDS, description="Timing")
    return timings.speedup("new", over="old").across_loads()
