"""Finds the variables that a user names, and fits the values given for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from finalizer.base.errors import InputError
from finalizer.mapping.assignable import fit_value
from finalizer.mapping.catalog import Entry, averaged_variables, closest_names
from finalizer.mapping.rules import LoadPlan, why_unread
from finalizer.runtime.session import Arrays
from finalizer.storage.checkpoints import CheckpointReader


def fit_values(
    values: Mapping[str, Any],
    targets: Sequence[Entry],
    plan: LoadPlan,
    *,
    may_resize: bool = False,
    unread: Sequence[Entry] = (),
) -> Arrays:
    """The values by key. What is wrong with them joins the plan's problems.

    `may_resize` and `unread` are as for `make_plan`.
    """
    given: Arrays = {}
    for name, value in values.items():
        wanted = str(name).removesuffix(":0")
        found = [entry for entry in targets if entry.is_called(wanted)]
        if not found and any(entry.is_called(wanted) for entry in unread):
            plan.problems.append(why_unread(wanted))
        elif not found:
            known = [each for entry in targets for each in (entry.name, entry.path)]
            plan.problems.append(
                f"The model has no variable {name!r}. {closest_names(str(name), known)}"
            )
        elif len(found) > 1:
            paths = ", ".join(entry.path for entry in found)
            plan.problems.append(f"{name} is ambiguous. Use one of these paths: {paths}.")
        elif found[0].key in plan.loads or found[0].key in given:
            plan.problems.append(f"{name} is given twice: its sources overlap. Give it once.")
        else:
            try:
                given[found[0].key] = fit_value(value, found[0].shape, found[0].dtype, may_resize)
            except InputError as error:
                plan.problems.append(f"Cannot set {name}: {error}.")
    for average, variable in averaged_variables(targets).items():
        if variable in given and average not in plan.loads:
            given.setdefault(average, given[variable])
    return given


def refuse_new_nan(plan: LoadPlan, old: CheckpointReader) -> None:
    """A variable that held NaN or infinity already, as a mask may, can be given more."""
    readers = {load.checkpoint: CheckpointReader(load.checkpoint) for load in plan.loads.values()}
    for key, load in plan.loads.items():
        if old.dtypes[key].is_floating or old.dtypes[key].is_complex:
            is_finite = np.isfinite(readers[load.checkpoint].read(load.source)).all()
            if not is_finite and np.isfinite(old.read(key)).all():
                raise InputError(
                    f"{load.source} in {load.checkpoint} is not finite: it holds NaN or infinity. "
                    "Take a checkpoint from before the training diverged."
                )
