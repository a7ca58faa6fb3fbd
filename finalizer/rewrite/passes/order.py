"""Finds every pass in this package, and runs them in the order that they state."""

from __future__ import annotations

import importlib
import pkgutil

from finalizer.base.errors import FinalizerError
from finalizer.rewrite import passes
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass
from finalizer.rewrite.report import Declined
from finalizer.rewrite.workspace import Workspace


def _find_passes() -> list[Pass]:
    """Passes at the same place run in the order of their modules' names."""
    places: dict[Pass, tuple[int, ...]] = {}
    for module in pkgutil.walk_packages(passes.__path__, f"{passes.__name__}."):
        for name, each in vars(importlib.import_module(module.name)).items():
            if isinstance(each, Pass):
                if not each.place:
                    raise ValueError(f"{module.name}.{name} has no place. Give it a Stage.")
                places[each] = each.place if isinstance(each.place, tuple) else (each.place,)
    runs = [(place, each) for each in places for place in places[each]]
    return [each for _, each in sorted(runs, key=lambda run: run[0])]


PASSES = _find_passes()


class PassError(Exception):
    """A bug in a pass, which may have left the graph half edited. The message is the rule."""


def run_passes(workspace: Workspace) -> None:
    broken = workspace.decisions.broken
    workspace.declined += (Declined(rule, "the whole model", why) for rule, why in broken.items())
    workspace.declined += (
        Declined("rules that change rounding", name, "the check cannot run this signature")
        for name in sorted(workspace.decisions.unchecked)
    )
    for each in PASSES:
        is_allowed = each.numerics is Numerics.EXACT or not workspace.options.exact
        try:
            if is_allowed and each.name not in broken:
                each.apply(workspace)
        except (FinalizerError, MemoryError):
            raise
        except Exception as error:
            raise PassError(each.name) from error
