"""The variables that lie in a scope, by their names, attribute paths or checkpoint keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from finalizer.mapping.catalog import Entry, closest_names, names_optimizer_state


@dataclass
class ScopeView:
    """What lies in a scope under one way of naming, by the rest of the name."""

    members: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    left_out: list[Entry] = field(default_factory=list)


def scope_views(entries: Sequence[Entry], scope: str, include_optimizer: bool) -> list[ScopeView]:
    with_optimizer = include_optimizer or names_optimizer_state(scope)
    views: list[ScopeView] = []
    for naming in ("name", "path", "key"):
        view = ScopeView()
        for entry in entries:
            rest = _below(getattr(entry, naming), scope)
            if rest is None or (naming == "key" and rest):
                continue
            if rest and (entry.is_counter or (entry.is_optimizer_state and not with_optimizer)):
                view.left_out.append(entry)
            else:
                view.members[rest].append(entry)
        if view.members and all(view.members != other.members for other in views):
            views.append(view)
    return views


def _below(name: str, scope: str) -> str | None:
    """The rest of `name`, if `scope` is a run of whole segments at its start."""
    if name == scope:
        return ""
    if not scope:
        return name
    return name[len(scope) + 1 :] if name.startswith(f"{scope}/") else None


def why_no_match(owner: str, entries: Sequence[Entry], scope: str) -> str:
    names = [name for entry in entries for name in (entry.name, entry.path)]
    if any(_below(name, scope) is not None for name in names):
        return (
            f"{owner} has only optimizer state or a step counter in {scope!r}. Name a variable in "
            "full, or pass include_optimizer=True (--include-optimizer)."
        )
    weights = [entry for entry in entries if not entry.is_optimizer_state]
    names = [name for entry in weights for name in (entry.name, entry.path)]
    return f"{owner} has no variable or scope {scope!r}. {closest_names(scope, names)}"
