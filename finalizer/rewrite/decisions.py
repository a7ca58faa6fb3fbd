"""Which rewrites an attempt may make. A rewrite is undone by starting again without it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from finalizer.graph.ir import Origin

CACHE = "cache"  # The rule under which a tensor is stored, or left live.


class Numerics(enum.Enum):
    EXACT = "exact"  # The same operations on the same values.
    ROUNDING = "rounding"  # Equal in real arithmetic, and rounded differently.
    LOSSY = "lossy"  # Gives up precision, and so runs only on request.


def rounding_reaches(step: str) -> str:
    """The reason to decline a rewrite ahead of a step function, such as a floor."""
    return (
        f"it would round the last bits differently, and its result reaches {step}, "
        "where rounding shows as a jump in the answer"
    )


class Site(NamedTuple):
    """One rule at one node of the source."""

    rule: str
    origin: Origin


Vetoes = dict[Site, str]


@dataclass(frozen=True)
class Indexing:
    """How to replace a top-k with an index. With more `effort`, a search scores more items.

    `measured` has, by signature, the output nodes whose recall is measured. With `is_audit`, the
    model only tests what the index finds. `built` keeps each index for later attempts.
    """

    effort: float
    measured: Mapping[str, frozenset[str]]
    is_audit: bool = False
    built: dict[bytes, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Decisions:
    """`vetoes` and `disabled` rules carry their reasons. `only`, if set, allows no other site.

    `preferred` sites are rewritten though the cost model is against it. `judged` are the
    signatures whose loss of precision is being measured. Without any, nothing is quantised.
    `broken` rules raised an error, and are not run again. `unchecked` are the signatures that the
    check cannot run, which get exact rules only. With `shares_scales`, an int8 table may have one
    scale for all its rows.
    """

    vetoes: Mapping[Site, str] = field(default_factory=dict)
    disabled: Mapping[str, str] = field(default_factory=dict)
    only: frozenset[Site] | None = None
    preferred: frozenset[Site] = frozenset()
    judged: frozenset[str] = frozenset()
    broken: Mapping[str, str] = field(default_factory=dict)
    unchecked: frozenset[str] = frozenset()
    shares_scales: bool = False
    indexing: Indexing | None = None

    def objection(self, site: Site) -> str | None:
        if self.only is not None and site.rule != CACHE and site not in self.only:
            return "it is left out of this trial"
        return self.vetoes.get(site) or self.disabled.get(site.rule)

    def with_vetoes(self, vetoes: Mapping[Site, str]) -> Decisions:
        return replace(self, vetoes={**self.vetoes, **vetoes})
