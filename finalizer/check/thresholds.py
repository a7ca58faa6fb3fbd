"""How far a model's answers may move from those of another training."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass

from finalizer.base.errors import InputError

Limit = float | Mapping[str, float] | None
EVERY_OUTPUT = "*"
KINDS = ("scores", "probabilities", "embedding", "labels", "top-k")
OPTION_OF = {
    "drift": "max_drift",
    "cosine": "min_cosine",
    "agreement": "min_agreement",
    "overlap": "min_overlap",
}


@dataclass(frozen=True)
class Thresholds:
    """Each is a number, or numbers by "output", "signature/output" or "*". False if none is set.

    `kinds` replaces the guess of an output's kind, which decides the thresholds that apply to it.
    """

    max_drift: Limit = None
    min_cosine: Limit = None
    min_agreement: Limit = None
    min_overlap: Limit = None
    kinds: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        kinds = self.kinds or {}
        if not isinstance(kinds, Mapping) or any(kind not in KINDS for kind in kinds.values()):
            raise InputError(
                f"--kind (kinds=) maps an output to one of {', '.join(KINDS)}, not {kinds}."
            )
        for measure in OPTION_OF:
            for value in self.limits(measure).values():
                _check_limit(measure, value)

    def __bool__(self) -> bool:
        return any(map(self.limits, OPTION_OF))

    def limits(self, measure: str) -> Mapping[str, float]:
        limit = getattr(self, OPTION_OF[measure])
        if limit is None:
            return {}
        return limit if isinstance(limit, Mapping) else {EVERY_OUTPUT: limit}


def require_check_for(gate: Thresholds, verify: bool) -> None:
    if gate and not verify:
        raise InputError(
            "Thresholds such as --max-drift are part of the check. Drop them, or drop "
            "--no-verify (verify=False)."
        )


def flag_of(measure: str) -> str:
    return f"--{OPTION_OF[measure].replace('_', '-')}"


def _check_limit(measure: str, value: object) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if is_number else math.nan  # type: ignore[arg-type]
    if measure == "drift":
        is_valid, wanted = 0 <= number < math.inf, "of 0 or more, such as 0.05"
    else:
        is_valid, wanted = 0 <= number <= 1, "from 0 to 1, such as 0.95"
    if not is_valid:
        raise InputError(
            f"{flag_of(measure)} ({OPTION_OF[measure]}=) takes a number {wanted}, not {value!r}."
        )
