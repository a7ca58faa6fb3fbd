"""Settles by measurement what the cost model can only estimate.

Each alternative changes one thing in the best model so far, and replaces it if it is measurably
faster on the user's requests and passes the check.
"""

from __future__ import annotations

import dataclasses
import os
import time
from collections import defaultdict
from dataclasses import dataclass

from finalizer.base.errors import CheckError, InputError
from finalizer.base.progress import log
from finalizer.base.timing import Ratio
from finalizer.check.options import CheckOptions
from finalizer.check.run import Checker
from finalizer.release.candidates.bisection import Trial
from finalizer.release.candidates.speedup import speedup_of
from finalizer.rewrite.decisions import Decisions, Numerics, Site
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.order import PASSES
from finalizer.rewrite.pipeline import Rewriter, Rewritten
from finalizer.runtime.session import Arrays
from finalizer.storage.files import remove_tree
from finalizer.storage.saved_model import Tags, open_saved_model

_SLOWER = "tuning found the model faster without it"


@dataclass(frozen=True)
class Alternative:
    """`outcome` is "kept", "not faster", "failed the check", "same graph" or "out of time".

    `speedup` is over the best model before it.
    """

    change: str
    outcome: str
    speedup: Ratio | None = None


@dataclass(frozen=True)
class TuneReport:
    """`chosen` are the changes that were kept. If it is empty, the cost model's choice stands."""

    chosen: list[str]
    alternatives: list[Alternative]
    seconds: float


@dataclass(frozen=True)
class _Flip:
    """Turns these sites of one rule on or off."""

    sites: tuple[Site, ...]
    is_on: bool

    def __str__(self) -> str:
        first, *others = self.sites
        where = f"{len(self.sites)} places" if others else first.origin[1]
        return f"{'with' if self.is_on else 'without'} {first.rule} at {where}"

    def of(self, decisions: Decisions) -> Decisions:
        if not self.is_on:
            return decisions.with_vetoes(dict.fromkeys(self.sites, _SLOWER))
        return dataclasses.replace(decisions, preferred=decisions.preferred | set(self.sites))


def require_requests_to_tune(options: RewriteOptions, checks: CheckOptions | None) -> None:
    if options.tune and checks is None:
        raise InputError("--tune (tune=) checks what it keeps. Drop --no-verify (verify=False).")
    if options.tune and checks and checks.inputs is None:
        raise InputError(
            "--tune (tune=) times real requests. Give them with --inputs FILE (inputs=)."
        )


class Tuner:
    """Replaces the model in `folder`. The checker has the reference's answers already."""

    def __init__(
        self, rewriter: Rewriter, checker: Checker, tags: Tags, folder: str, label: str | None
    ) -> None:
        self._rewriter, self._checker, self._tags = rewriter, checker, tags
        self._folder, self._candidate, self._label = folder, f"{folder}_tuned", label

    def run(self, best: Trial, requests: dict[str, list[Arrays]]) -> tuple[Trial, TuneReport]:
        """No alternative is begun once the time is up."""
        start, tried = time.monotonic(), []
        assert best.check is not None
        skipped = best.check.report.not_verified
        requests = {name: each for name, each in requests.items() if name not in skipped}
        if not requests:
            raise InputError("--tune has no request that the model answers. Correct the inputs.")
        for flip in _flips(best.rewritten):
            if time.monotonic() - start >= self._rewriter.options.tune_seconds:
                tried.append(Alternative(str(flip), "out of time"))
                continue
            log.info("Tuning: trying it %s", flip)
            best, alternative = self._try(flip, best, requests)
            tried.append(alternative)
            remove_tree(self._candidate)
        chosen = [each.change for each in tried if each.outcome == "kept"]
        return best, TuneReport(chosen, tried, time.monotonic() - start)

    def _try(
        self, flip: _Flip, best: Trial, requests: dict[str, list[Arrays]]
    ) -> tuple[Trial, Alternative]:
        rewritten = self._rewriter.run(flip.of(best.rewritten.decisions), self._candidate)
        new, old = (open_saved_model(each, self._tags) for each in (self._candidate, self._folder))
        if new.meta_graph.graph_def == old.meta_graph.graph_def:
            return best, Alternative(str(flip), "same graph")
        ratio = speedup_of(self._candidate, self._folder, requests, self._tags)
        if ratio.low <= 1:
            return best, Alternative(str(flip), "not faster", ratio)
        try:
            check = self._checker.check(self._candidate, self._label)
        except CheckError as error:
            if not error.blames_model:
                raise
            return best, Alternative(str(flip), "failed the check", ratio)
        remove_tree(self._folder)
        os.rename(self._candidate, self._folder)
        return Trial(rewritten, check, None), Alternative(str(flip), "kept", ratio)


def _flips(rewritten: Rewritten) -> list[_Flip]:
    """The likeliest first: close calls by rule, then whole rules off, then close calls alone.

    Only rules that the report names and that change rounding are turned off as a whole. The
    others prepare for those, remove work for certain, or keep the answers right.
    """
    close, made = defaultdict(list), defaultdict(list)
    for site in rewritten.close_calls:
        close[site.rule, site not in rewritten.sites].append(site)
    rules = {each.name for each in PASSES if each.numerics is Numerics.ROUNDING}
    rules &= {each.rule for each in rewritten.changes.rewrites}
    for site in (each for each in rewritten.sites if each.rule in rules):
        made[site.rule].append(site)
    flips = [_Flip(tuple(sites), is_on) for (_, is_on), sites in close.items()]
    flips += (_Flip(tuple(sites), False) for sites in made.values())
    flips += (_Flip((site,), is_on) for (_, is_on), sites in close.items() for site in sites)
    return list(dict.fromkeys(flips))
