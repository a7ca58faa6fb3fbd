"""Whether an answer keeps the contract in docs/reference/rules.md, given the source's answers."""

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
    if is_crash(actual) and not is_crash(expected):
        return "the process ended"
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


def is_garbage(
    request: Request, expected: Answer, without_onednn: Answer, actual: Answer, usual: Answer
) -> bool:
    """For an image smaller than its window, oneDNN answers with memory that nothing wrote.

    `usual` is the answer to an ordinary request without oneDNN: strides can make any image small.
    """
    sides = [min(x.shape[1:3]) for x in request.arrays.values() if x.ndim == 4]
    has_small_image = bool(sides) and (min(sides) < 8 or _has_no_pixels(usual))
    if not (has_small_image and isinstance(expected, dict) and isinstance(actual, dict)):
        return False
    has_same_shapes = all(actual[key].shape == each.shape for key, each in expected.items())
    if difference(request, without_onednn, expected):
        return has_same_shapes
    return has_same_shapes and any(np.isnan(x).any() for x in expected.values())  # A mean of none.


def _has_no_pixels(answer: Answer) -> bool:
    if isinstance(answer, Refusal):
        return answer.code == "InvalidArgumentError"
    return any(np.isnan(x).all() for x in answer.values())


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
