"""How much the reference differs from itself: through random ops, and through rounding."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from finalizer.check.answers import Answer
from finalizer.check.compare.arrays import Scale, are_identical, is_inexact, widened
from finalizer.check.reference.probing import SignatureProbe
from finalizer.check.tolerances import ROUNDING_MARGIN, output_tolerance
from finalizer.runtime.session import Array, Arrays, SessionModel

MIN_REPEATS = 8
_MAX_REPEATS, _REPEAT_SECONDS = 64, 3.0
_MAX_ROUNDING = 5  # In tolerances.
_FIRST_REQUESTS, _NUDGED_REQUESTS = 3, 16


def may_be_random(probe: SignatureProbe) -> bool:
    return any(each.random_ops for each in probe.ancestry.values())


def while_time_remains(seconds: float, *, at_least: int, at_most: int) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    return itertools.takewhile(
        lambda count: count < at_least or time.monotonic() < deadline, range(at_most)
    )


def request_size(request: Arrays) -> int:
    return sum(value.size for value in request.values())


def request_form(request: Arrays) -> tuple[object, ...]:
    """What requests share that differ only in their values and their batch size."""
    return tuple((key, value.shape[1:]) for key, value in sorted(request.items()))


def _tolerance(probe: SignatureProbe, key: str) -> float:
    return output_tolerance(probe.signature.outputs[key].dtype, probe.ancestry[key].precision)


def note_variation(
    probe: SignatureProbe, request: Arrays, first: Answer, second: Answer, *, by_state: bool = False
) -> set[str]:
    """Records and returns the outputs that differ between two runs on one request and one state.

    With `by_state`, randomness may reach any output through a variable.
    """
    found = set()
    for key, value in first.items():
        is_random = by_state or bool(probe.ancestry[key].random_ops)
        # Threads that add in another order change the last bits, and that is not randomness.
        allowed = _tolerance(probe, key) / (8 if is_random else 1)
        if are_identical(value, other := second[key]):
            continue
        if Scale([value]).difference(value, other).relative <= allowed:
            continue
        found.add(key)
        if not is_random:
            # Such as uninitialised memory. Other requests of the form may agree by luck.
            probe.unsteady.setdefault(key, set()).add(request_form(request))
            continue
        probe.random.add(key)
        if value.shape != other.shape:
            probe.random_shapes.add(key)
    return found


def study_reader(session: SessionModel, probe: SignatureProbe) -> None:
    """Repeats and perturbs the requests of a signature that writes no state."""
    pairs = list(zip(probe.requests, probe.answers, strict=True))
    by_size = sorted(pairs, key=lambda pair: request_size(pair[0]))
    repeated = list({request_form(pair[0]): pair for pair in reversed(by_size)}.values())
    ports = probe.signature.inputs.values()
    if may_be_random(probe):
        _sample(session, probe, *by_size[0])
        repeated = pairs
    elif any(p.dtype.is_floating and (p.shape is None or None in p.shape[1:]) for p in ports):
        # Below a network's minimum size, an answer is whatever the request before left in memory.
        repeated += pairs[:_FIRST_REQUESTS]
    for request, answer in repeated:
        with contextlib.suppress(tf.errors.OpError):
            note_variation(probe, request, answer, session.run(probe.name, request))
    _measure_rounding(session, probe, pairs[:_NUDGED_REQUESTS])


def _sample(session: SessionModel, probe: SignatureProbe, request: Arrays, answer: Answer) -> None:
    samples, varied = [], []
    for _ in while_time_remains(_REPEAT_SECONDS, at_least=MIN_REPEATS, at_most=_MAX_REPEATS):
        with contextlib.suppress(tf.errors.OpError):
            samples.append(probe.store.keep(session.run(probe.name, request)))
            varied.append(note_variation(probe, request, answer, samples[-1]))
    if probe.random:
        probe.samples = samples
        probe.always_varies = probe.random.intersection(*varied[:MIN_REPEATS])


def _measure_rounding(
    session: SessionModel, probe: SignatureProbe, pairs: list[tuple[Arrays, Answer]]
) -> None:
    """Moves float inputs by their last bit. No other order of arithmetic can do much better."""
    ports = probe.signature.outputs
    floats = [k for k, port in ports.items() if port.dtype.is_floating or port.dtype.is_complex]
    for request, answer in pairs if floats else ():
        moved_inputs = {key: nudged(value) for key, value in request.items()}
        if all(are_identical(moved_inputs[key], value) for key, value in request.items()):
            continue
        try:
            moved = session.run(probe.name, moved_inputs)
        except tf.errors.OpError:
            continue
        for key in set(floats) - probe.random:
            scale, before, after = probe.scale(key, request), answer[key], moved[key]
            if before.shape == after.shape and is_inexact(before):
                with np.errstate(all="ignore"):
                    movement = np.abs(widened(after) - widened(before))
                scale.keep_columns_above(movement * (ROUNDING_MARGIN / _tolerance(probe, key)))
                error = scale.difference(before, after).relative
                probe.rounding.setdefault(key, {})[id(request)] = error


def note_rounding(probe: SignatureProbe, request: Arrays, first: Answer, second: Answer) -> bool:
    """Records how two runs with other kernels differ. Returns whether that widens a tolerance."""
    widens = False
    for key in first.keys() - probe.random:
        tolerance, known = _tolerance(probe, key), probe.rounding.setdefault(key, {})
        error = probe.scale(key).difference(first[key], second[key]).relative
        explained = max(known.get(id(request), 0.0), tolerance / ROUNDING_MARGIN)
        # A difference far beyond the tolerance is a bug in one kernel, not rounding.
        if explained < error <= _MAX_ROUNDING * tolerance:
            known[id(request)], widens = error, True
    return widens


def nudged(value: Array) -> Array:
    if value.dtype not in (np.float16, np.float32, np.float64):
        return value
    towards = np.random.default_rng(0).choice([-np.inf, np.inf], value.shape).astype(value.dtype)
    # Whole numbers may be ids, counts or flags. Only an image's move, and up, which a cast undoes.
    is_whole = value == np.round(value)
    moved = np.nextafter(value, np.where(is_whole, np.abs(towards), towards))
    return np.where(is_whole & ((value <= 1) | (value.ndim < 3)), value, moved)
