"""When the check fails, finds the rewrite at fault and leaves out that one alone."""

from __future__ import annotations

import bisect
import dataclasses
from collections import Counter
from dataclasses import dataclass

from finalizer.base.errors import CheckError
from finalizer.base.progress import log
from finalizer.check.run import Check, Checker
from finalizer.rewrite.decisions import Decisions, Site
from finalizer.rewrite.pipeline import Rewriter, Rewritten
from finalizer.storage.files import remove_tree

# Each search costs several checks, so a rule that is at fault this often goes as a whole.
_FAULTS_PER_RULE = 3


@dataclass(frozen=True)
class Trial:
    """One rewrite with its check, which either passed or gave `error`."""

    rewritten: Rewritten
    check: Check | None
    error: CheckError | None


class Bisection:
    """Writes each trial into `folder`. The checker runs the reference once for all of them."""

    def __init__(
        self, rewriter: Rewriter, checker: Checker, folder: str, label: str | None
    ) -> None:
        self._rewriter, self._checker, self._folder, self._label = rewriter, checker, folder, label
        self.notes: list[str] = []

    def run(self, decisions: Decisions) -> Trial:
        """A trial that passed and is in the folder, or a failure that no rewrite explains."""
        trial, faults = self._try(decisions), Counter[str]()
        while (error := trial.error) and error.blames_model and trial.rewritten.sites:
            if not faults:
                log.info("The check failed. Looking for the rewrite at fault")
                if self._fails_with(trial, 0):
                    break
            site, decisions = self._first_fault(trial), trial.rewritten.decisions
            if decisions.objection(site):
                break  # The check gives different results for the same model.
            faults[site.rule] += 1
            cause = " ".join(str(error).splitlines()[:2])
            what = f"{site.rule} at {site.origin[1]}"
            decisions = decisions.with_vetoes({site: "the check failed with it"})
            if faults[site.rule] == _FAULTS_PER_RULE:
                what = (
                    f"{site.rule} again, at {site.origin[1]}, so that rule is left out everywhere"
                )
                disabled = {**decisions.disabled, site.rule: "the check failed with this rule"}
                decisions = dataclasses.replace(decisions, disabled=disabled)
            else:
                what += ", so that rewrite is left out"
            self.notes.append(f"The check failed with {what}. {cause}")
            trial = self._try(decisions)
        decisions = trial.rewritten.decisions
        unchecked = frozenset(trial.check.report.not_verified if trial.check else ())
        if unchecked - decisions.unchecked and not self._rewriter.options.exact:
            return self.run(dataclasses.replace(decisions, unchecked=unchecked))
        return trial

    def _first_fault(self, failed: Trial) -> Site:
        """The rewrite that ends the shortest failing run of them. Later ones build on earlier."""
        sites = failed.rewritten.sites
        counts = range(1, len(sites))
        return sites[bisect.bisect_left(counts, True, key=lambda n: self._fails_with(failed, n))]

    def _fails_with(self, failed: Trial, count: int) -> bool:
        only = frozenset(failed.rewritten.sites[:count])
        return self._try(dataclasses.replace(failed.rewritten.decisions, only=only)).check is None

    def _try(self, decisions: Decisions) -> Trial:
        remove_tree(self._folder)
        rewritten = self._rewriter.run(decisions, self._folder)
        try:
            return Trial(rewritten, self._checker.check(self._folder, self._label), None)
        except CheckError as error:
            return Trial(rewritten, None, error)
