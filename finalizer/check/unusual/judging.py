"""Whether an answer to an unusual request is the one that a reference gave."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finalizer.check.answers import Answer
from finalizer.check.compare.arrays import is_inexact, widened
from finalizer.check.reference.probing import SignatureProbe
from finalizer.check.tolerances import ROUNDING_MARGIN, chosen_tolerance, output_tolerance
from finalizer.check.unusual.requests import Unusual
from finalizer.runtime.meta_graph import INPUT_CHECK
from finalizer.runtime.session import Array

# Such values are far from those of a training, so rounding has more room. A fault has much more.
_WIDENING = 50


@dataclass(frozen=True)
class Refusal:
    message: str
    is_crash: bool = False


Reply = Answer | Refusal


class Expected(NamedTuple):
    """A reference's replies: to the request, to it with other last bits, and to an ordinary one."""

    reply: Reply
    nudged: Reply | None = None
    ordinary: Reply | None = None


def difference(
    request: Unusual,
    expected: Expected,
    actual: Reply,
    probe: SignatureProbe,
    tolerances: Mapping[str, float],
) -> str | None:
    wanted = expected.reply
    if isinstance(actual, Refusal):
        if actual.is_crash:
            is_shared = isinstance(wanted, Refusal) and wanted.is_crash
            return None if is_shared else "crashes or hangs the server"
        is_allowed = request.may_be_refused and INPUT_CHECK in actual.message
        is_right = is_allowed or isinstance(wanted, Refusal)
        return (
            None if is_right else f"is refused, though the reference answers it: {actual.message}"
        )
    if isinstance(wanted, Refusal):
        return "is answered, though the reference refuses it"
    for key in wanted.keys() - probe.random_shapes:
        want, got = wanted[key], actual[key]
        if want.shape != got.shape:
            return f"gives {key!r} the shape {list(got.shape)}, not {list(want.shape)}"
        # A tie, or NaN, leaves an order open.
        is_open = probe.ancestry[key].is_ranked and not is_inexact(want)
        if key in probe.random or key in probe.unsteady or is_open:
            continue
        agrees = want == got
        if is_inexact(want):
            agrees |= _is_near(expected, key, got, _tolerance(probe, key, tolerances))
            agrees |= np.isnan(got) & (np.isnan(want) | _is_reached(request, expected, key))
        if not agrees.all():
            index = np.unravel_index(np.argmin(agrees), want.shape)
            return f"gives {got[index]} in {key!r} at {list(map(int, index))}, not {want[index]}"
    return None


def has_same_form(one: Reply, other: Reply) -> bool:
    if isinstance(one, Refusal) or isinstance(other, Refusal):
        return False
    return all(value.shape == other[key].shape for key, value in one.items())


def _tolerance(probe: SignatureProbe, key: str, given: Mapping[str, float]) -> float:
    default = output_tolerance(probe.signature.outputs[key].dtype, probe.ancestry[key].precision)
    return max(_WIDENING * default, chosen_tolerance(given, probe.signature, key) or 0)


def _is_near(expected: Expected, key: str, got: Array, tolerance: float) -> Array:
    want, nudged, ordinary = (
        _of(each, key) for each in (expected.reply, expected.nudged, expected.ordinary)
    )
    assert want is not None
    with np.errstate(all="ignore"):
        slack = tolerance * max(_peak(each) for each in (want, ordinary) if each is not None)
        if nudged is not None and nudged.shape == want.shape:
            slack = max(slack, ROUNDING_MARGIN * _peak(nudged - want))
        return np.abs(widened(got) - want) <= slack


def _is_reached(request: Unusual, expected: Expected, key: str) -> Array:
    """The rows that a NaN or an infinity changes, and for which NaN is always a right answer."""
    want, ordinary = _of(expected.reply, key), _of(expected.ordinary, key)
    if request.is_finite or want is None or ordinary is None or want.shape != ordinary.shape:
        return np.zeros((), bool)
    return (want != ordinary).any(-1 if want.ndim > 1 else None, keepdims=True)


def _of(reply: Reply | None, key: str) -> Array | None:
    return None if reply is None or isinstance(reply, Refusal) else widened(reply[key])


def _peak(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
