"""Whether an answer keeps the contract in docs/rules.md, given the source's answers."""

import numpy as np

from .requests import Request
from .runner import Answer, Refusal, is_crash

_TOLERANCE = 1e-3  # Of the output's largest value.
_ROUNDING_MARGIN = 30


def difference(
    request: Request,
    expected: Answer,
    actual: Answer,
    *,
    clean: Answer | None = None,
    moved: Answer | None = None,
) -> str | None:
    """None if they agree. `moved` is the source's answer to the request with other last bits.

    With `clean`, its answer to finite values, NaN may stand in the rows where that differs.
    """
    if is_crash(expected) or is_crash(actual):
        is_shared = is_crash(expected) and is_crash(actual)
        return None if is_shared else f"{_short(actual)}, not {_short(expected)}"
    if isinstance(actual, Refusal):
        names_it = request.outside and request.outside in actual.message
        is_allowed = names_it and actual.code == "InvalidArgumentError"
        return None if isinstance(expected, Refusal) or is_allowed else f"refused: {actual.message}"
    if isinstance(expected, Refusal):
        return f"answered, though the source says: {expected.message}"
    for key, wanted in expected.items():
        if (got := actual[key]).shape != wanted.shape:
            return f"{key} has shape {got.shape}, not {wanted.shape}"
        with np.errstate(all="ignore"):
            slack = _TOLERANCE * max(_peak(wanted), 1e-3)
            if isinstance(moved, dict) and moved[key].shape == wanted.shape:
                slack = max(slack, _ROUNDING_MARGIN * _peak(moved[key] - wanted))
            agrees = (got == wanted) | (np.abs(got - wanted) <= slack)
        agrees |= np.isnan(got) & np.isnan(wanted)
        if isinstance(clean, dict):
            agrees |= np.isnan(got) & (clean[key] != wanted).any(-1, keepdims=True)
        if not agrees.all():
            index = tuple(int(each[0]) for each in np.nonzero(~agrees))
            return f"{key}{list(index)} is {got[index]}, not {wanted[index]}"
    return None


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _short(answer: Answer) -> str:
    return answer.code if isinstance(answer, Refusal) else "an answer"
