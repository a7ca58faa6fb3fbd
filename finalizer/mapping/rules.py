"""Works out which tensor of which checkpoint goes into which variable, and checks all of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from finalizer.base.errors import InputError
from finalizer.mapping.assignable import ONLY_ONE_AXIS, shape_fits
from finalizer.mapping.catalog import (
    Entry,
    ScopeView,
    averaged_variables,
    closest_names,
    entries_of,
    open_source,
    scope_views,
    why_no_match,
)
from finalizer.storage.files import as_path

# Keys are paths. Mapping is invariant in its key, so a narrower type would reject dict[str, ...].
Sources = Mapping[Any, Mapping[str, str | Sequence[str]]]

_EXAMPLE = "{checkpoint: {source_scope: target_scope}}"


@dataclass(frozen=True)
class Rule:
    checkpoint: str
    source: str
    target: str
    include_optimizer: bool = False
    allow_missing: bool = False

    def __str__(self) -> str:
        return f"{self.source!r} -> {self.target!r} from {self.checkpoint}"


@dataclass(frozen=True)
class Load:
    """The variable `target` gets the tensor `source` of the prefix `checkpoint`."""

    target: str
    checkpoint: str
    source: str
    shape: tuple[int, ...]
    dtype: str


@dataclass
class LoadPlan:
    """`left_alone` says why a variable in a mapped scope is not loaded."""

    loads: dict[str, Load] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def raise_problems(self) -> None:
        if problems := list(dict.fromkeys(self.problems)):
            count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
            lines = "".join(f"\n  - {problem}" for problem in problems)
            raise InputError(f"Nothing was loaded. The mapping has {count}:{lines}")


def parse_rules(sources: Sources, *, include_optimizer: bool, allow_missing: bool) -> list[Rule]:
    """Checks the form of a mapping. Opens no file."""
    if not isinstance(sources, Mapping):
        raise InputError(f"Expected a dict such as {_EXAMPLE}, got {sources!r}.")
    rules = []
    for checkpoint, scopes in sources.items():
        if not isinstance(scopes, Mapping) or not scopes:
            raise InputError(
                f"{checkpoint} needs a dict of scopes, as in {_EXAMPLE}, got {scopes!r}. "
                'To load everything under the same names, pass {"": ""}.'
            )
        for source, given in scopes.items():
            targets: Any = given if isinstance(given, list | tuple) and given else [given]
            if not all(isinstance(scope, str) for scope in (source, *targets)):
                raise InputError(
                    f"Scopes are strings, got {source!r}: {given!r}. For a variable, pass its name."
                )
            for target in targets:
                pair = [scope.removesuffix(":0").strip("/") for scope in (source, target)]
                rules.append(
                    Rule(as_path(checkpoint), pair[0], pair[1], include_optimizer, allow_missing)
                )
    return rules


def make_plan(
    rules: Iterable[Rule],
    targets: Sequence[Entry],
    *,
    may_resize: bool = False,
    unread: Sequence[Entry] = (),
) -> LoadPlan:
    """Reads no weights. Collects every problem, and raises none.

    With `may_resize`, a source may have more or fewer rows. `unread` are stored variables that are
    no targets, since no signature reads them.
    """
    plan = LoadPlan()
    opened: dict[str, tuple[str, list[Entry]]] = {}
    claimed: dict[str, Rule] = {}
    averaged = averaged_variables(targets)
    for rule in dict.fromkeys(rules):
        target_views = scope_views(targets, rule.target, rule.include_optimizer)
        if not target_views and scope_views(unread, rule.target, rule.include_optimizer):
            plan.problems.append(why_unread(rule.target))
        elif not target_views:
            plan.problems.append(why_no_match("The model", targets, rule.target))
        try:
            if rule.checkpoint not in opened:
                reader = open_source(rule.checkpoint)
                opened[rule.checkpoint] = reader.prefix, entries_of(reader)
        except InputError as error:
            plan.problems.append(str(error))
            continue
        prefix, sources = opened[rule.checkpoint]
        source_views = scope_views(sources, rule.source, rule.include_optimizer)
        if not source_views:
            plan.problems.append(why_no_match(rule.checkpoint, sources, rule.source))
        if not source_views or not target_views:
            continue
        for source, target in _pair(rule, source_views, target_views, averaged, plan):
            if (rival := claimed.setdefault(target.key, rule)) != rule:
                plan.problems.append(
                    f"{target.path} is mapped twice: {rival} and {rule} overlap. "
                    "Give one of them a smaller scope."
                )
            plan.problems += _misfits(rule, source, target, may_resize)
            plan.loads[target.key] = Load(
                target.key, prefix, source.key, source.shape, target.dtype.name
            )
    # An average of weights that were replaced would be served in their place.
    for average, variable in averaged.items():
        if variable in plan.loads and average not in plan.loads:
            plan.loads[average] = replace(plan.loads[variable], target=average)
    plan.loads = dict(sorted(plan.loads.items()))
    plan.left_alone = {k: why for k, why in plan.left_alone.items() if k not in plan.loads}
    return plan


def why_unread(name: str) -> str:
    return (
        f"No signature reads {name!r}, so replacing it would change no answer. Replace what the "
        "model serves in its place, such as a moving average or a tensor computed from it."
    )


def _pair(
    rule: Rule,
    source_views: list[ScopeView],
    target_views: list[ScopeView],
    averaged: Mapping[str, str],
    plan: LoadPlan,
) -> list[tuple[Entry, Entry]]:
    """Pairs variables by the rest of their names, under the naming that leaves fewest unpaired."""
    readings = list(itertools.product(source_views, target_views))
    pairings = [_unique_pairs(*reading) for reading in readings]
    best = max(range(len(readings)), key=lambda index: len(pairings[index]))
    (sources, targets), pairs = readings[best], pairings[best]
    if any(len(other) == len(pairs) and set(other) != set(pairs) for other in pairings):
        plan.problems.append(
            f"{rule} is ambiguous: variable names and attribute paths pair different variables. "
            "Map them one by one, by their full keys."
        )
        return []

    for entry in targets.left_out:
        plan.left_alone[entry.key] = "step counter" if entry.is_counter else "optimizer state"
    for rest, entries in targets.members.items():
        candidates = sources.members.get(rest, [])
        wanted = f"{rule.source}/{rest}".strip("/")
        if candidates:
            for twins in (candidates, entries):
                if len(twins) > 1:
                    plan.problems.append(
                        f"{rule} is ambiguous: {len(twins)} variables are named {twins[0].name}. "
                        f"Use their paths: {', '.join(entry.path for entry in twins)}."
                    )
        elif rule.allow_missing and pairs:
            plan.left_alone |= {entry.key: f"not in {rule.checkpoint}" for entry in entries}
        elif entries[0].key not in averaged or not pairs:
            known = [f"{rule.source}/{each}".strip("/") for each in sources.members]
            fix = "Map smaller scopes, or pass allow_missing=True (--allow-missing)."
            plan.problems.append(
                f"{entries[0].path} has no match: {rule.checkpoint} has no variable {wanted!r}. "
                f"{closest_names(wanted, known)} {fix if pairs else 'Check both scopes.'}"
            )
    return pairs


def _unique_pairs(sources: ScopeView, targets: ScopeView) -> list[tuple[Entry, Entry]]:
    return [
        (sources.members[rest][0], entries[0])
        for rest, entries in targets.members.items()
        if len(entries) == 1 and len(sources.members.get(rest, ())) == 1
    ]


def _misfits(rule: Rule, source: Entry, target: Entry, may_resize: bool) -> list[str]:
    compared = {
        "shape": (target.shape, source.shape),
        "dtype": (target.dtype.name, source.dtype.name),
    }
    if shape_fits(source.shape, target.shape, may_resize):
        del compared["shape"]
    return [
        f"{target.path} has {what} {ours}, but {source.path} in {rule.checkpoint} has "
        f"{what} {theirs}.{f' {ONLY_ONE_AXIS}.' if may_resize and what == 'shape' else ''}"
        for what, (ours, theirs) in compared.items()
        if ours != theirs
    ]
