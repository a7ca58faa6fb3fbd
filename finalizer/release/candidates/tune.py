"""Settles by measurement what the cost model can only estimate.

Each alternative changes one thing in the best model so far, and replaces it if it is measurably
faster on the user's requests and passes the check.
"""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from dataclasses import dataclass

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.base.timing import Ratio
from finalizer.release.candidates.trials import Requests, Trial, Trials
from finalizer.rewrite.decisions import Decisions, Numerics, Site
from finalizer.rewrite.passes.order import PASSES
from finalizer.rewrite.pipeline import Rewritten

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


def tuned(trials: Trials, best: Trial, requests: Requests) -> tuple[Trial, TuneReport]:
    """`best` is the adopted model. No alternative is begun once the time is up."""
    start, tried = time.monotonic(), []
    assert best.check is not None
    skipped = best.check.report.not_verified
    requests = {name: each for name, each in requests.items() if name not in skipped}
    if not requests:
        raise InputError("--tune has no request that the model answers. Correct the inputs.")
    for flip in _flips(best.rewritten):
        if time.monotonic() - start >= trials.rewriter.options.tune_seconds:
            tried.append(Alternative(str(flip), "out of time"))
            continue
        log.info("Tuning: trying the model %s", flip)
        best, alternative = _try(trials, flip, best, requests)
        tried.append(alternative)
    trials.discard()
    chosen = [each.change for each in tried if each.outcome == "kept"]
    return best, TuneReport(chosen, tried, time.monotonic() - start)


def _try(trials: Trials, flip: _Flip, best: Trial, requests: Requests) -> tuple[Trial, Alternative]:
    decisions = flip.of(best.rewritten.decisions)
    if not trials.changes_graph(decisions):
        return best, Alternative(str(flip), "same graph")
    ratio = trials.speedup(decisions, requests)
    if ratio.low <= 1:
        return best, Alternative(str(flip), "not faster", ratio)
    trial = trials.check(decisions)
    if trial.error and not trial.error.blames_model:
        raise trial.error
    if trial.error:
        return best, Alternative(str(flip), "failed the check", ratio)
    trials.adopt(decisions)
    return trial, Alternative(str(flip), "kept", ratio)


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
