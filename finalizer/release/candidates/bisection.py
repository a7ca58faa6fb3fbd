"""When the check fails, finds the rewrite at fault and leaves out that one alone."""

from __future__ import annotations

import bisect
import dataclasses
from collections import Counter
from collections.abc import Iterator

from finalizer.base.progress import log
from finalizer.check.guards.sides import GuardNotRunError
from finalizer.release.candidates.trials import Trial, Trials
from finalizer.rewrite.decisions import Decisions, Site, Vetoes

# Each search costs several checks, so a rule that is at fault this often goes as a whole.
_FAULTS_PER_RULE = 3


def first_passing(trials: Trials, decisions: Decisions, notes: list[str]) -> Trial:
    """A trial that passed and was adopted, or a failure that no rewrite explains.

    Adds a line to `notes` for each rewrite that it left out.
    """
    trial, faults = trials.check(decisions), Counter[str]()
    while (error := trial.error) and error.blames_model and trial.rewritten.sites:
        if vetoes := _never_run(trial):  # The check names these itself, so there is no search.
            decisions = trial.rewritten.decisions.with_vetoes(vetoes)
            notes += _notes_on(vetoes)
            trial = trials.check(decisions)
            continue
        if not faults:
            log.info("The check failed. Looking for the rewrite at fault")
            if _fails_with(trials, trial, 0):
                break
        site, decisions = _first_fault(trials, trial), trial.rewritten.decisions
        if decisions.objection(site):
            break  # The check gives different results for the same model.
        faults[site.rule] += 1
        cause = " ".join(str(error).splitlines()[:2])
        what = f"{site.rule} at {site.origin[1]}, so that rewrite is left out"
        decisions = decisions.with_vetoes({site: "the check failed with it"})
        if faults[site.rule] == _FAULTS_PER_RULE:
            what = f"{site.rule} again, at {site.origin[1]}, so that rule is left out everywhere"
            disabled = {**decisions.disabled, site.rule: "the check failed with this rule"}
            decisions = dataclasses.replace(decisions, disabled=disabled)
        notes.append(f"The check failed with {what}. {cause}")
        trial = trials.check(decisions)
    if trial.check:
        taken, unchecked = trial.rewritten.decisions, frozenset(trial.check.report.not_verified)
        if unchecked - taken.unchecked and not trials.rewriter.options.exact:
            return first_passing(trials, dataclasses.replace(taken, unchecked=unchecked), notes)
        trials.adopt(decisions)
    return trial


def _never_run(trial: Trial) -> Vetoes:
    reasons = trial.error.reasons if isinstance(trial.error, GuardNotRunError) else {}
    found = {Site(guard.rule, guard.origin): reason for guard, reason in reasons.items()}
    return {k: v for k, v in found.items() if not trial.rewritten.decisions.objection(k)}


def _notes_on(never_run: Vetoes) -> Iterator[str]:
    for (rule, reason), count in Counter((k.rule, v) for k, v in never_run.items()).items():
        places = "1 place" if count == 1 else f"{count} places"
        yield f"Left out {rule} in {places}: {reason}. {GuardNotRunError.ADVICE}"


def _first_fault(trials: Trials, failed: Trial) -> Site:
    """The rewrite that ends the shortest failing run of them. Later ones build on earlier."""
    sites = failed.rewritten.sites
    counts = range(1, len(sites))
    return sites[bisect.bisect_left(counts, True, key=lambda n: _fails_with(trials, failed, n))]


def _fails_with(trials: Trials, failed: Trial, count: int) -> bool:
    only = frozenset(failed.rewritten.sites[:count])
    return trials.check(dataclasses.replace(failed.rewritten.decisions, only=only)).check is None
