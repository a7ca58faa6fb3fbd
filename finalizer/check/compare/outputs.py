"""Judges one output over all the answers that its signature gave."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from finalizer.check.answers import Answer
from finalizer.check.compare.arrays import Difference, Scale, has_evidence, is_inexact
from finalizer.check.compare.distributions import distribution_difference
from finalizer.check.compare.ties import undo_ties
from finalizer.check.reference.probing import SignatureProbe
from finalizer.check.reference.recording import Call
from finalizer.check.reference.reruns import Reruns
from finalizer.check.reference.variation import MIN_REPEATS, request_form
from finalizer.check.report import OutputReport
from finalizer.check.tolerances import (
    EVERY_FLOAT,
    ROUNDING_MARGIN,
    chosen_tolerance,
    default_tolerance,
    output_tolerance,
)
from finalizer.runtime.session import Array

_MAX_WIDENING, _ORDINARY_REQUESTS = 50, 3
_FLIPPED_DRAWS = 1e-4  # The share of sampled classes that rounding may tip to a neighbour.
UNSTEADY = "The output varies between runs of the reference, though no random op reaches it."


@dataclass(frozen=True)
class Answered:
    call: Call
    expected: Answer
    actual: Answer


class OutputJudge:
    def __init__(
        self, probe: SignatureProbe, key: str, given: Mapping[str, float], reruns: Reruns
    ) -> None:
        self._probe, self._key, self._given, self._reruns = probe, key, given, reruns
        self._ancestry, self._scale = probe.ancestry[key], probe.scale(key)
        self._chosen = chosen_tolerance(given, probe.signature, key)
        dtype = probe.signature.outputs[key].dtype
        self._report = OutputReport(key, dtype.name, "ok")
        self._default = output_tolerance(dtype, self._ancestry.precision)
        self._widest = max(self._default, min(_MAX_WIDENING * self._default, 1e-3))
        self._tied = 0

    def judge(self, answers: Sequence[Answered], notes: list[str]) -> OutputReport:
        report = self._report
        if self._key in self._probe.random:
            self._judge_random(answers)
            return report
        forms = self._probe.unsteady.get(self._key, ())
        steady = [each for each in answers if request_form(each.call.inputs) not in forms]
        if not steady:
            return dataclasses.replace(report, status="no evidence", detail=UNSTEADY)
        self._judge_steady(steady)
        if report.status == "mismatch" and self._ancestry.is_racing:
            detail = (
                "Not compared: it reads a variable that the same request writes, which is a race."
            )
            return OutputReport(self._key, report.dtype, "no evidence", detail=detail)
        if len(steady) < len(answers):
            notes.append(f"{self._key!r} was not compared on some requests. {UNSTEADY}")
        if self._chosen is None and report.tolerance > self._default:
            notes.append(
                f"The tolerance of {self._key!r} was widened: the reference's own answer is "
                "sensitive to rounding, of its inputs or in the kernels that compute it."
            )
        return report

    def _judge_steady(self, answers: Sequence[Answered]) -> None:
        """Holds one answer at a time, since they may be on disk."""
        report, evidence = self._report, False
        report.tolerance = self._tolerance()
        worst: tuple[Difference, float] | None = None
        for each in answers:
            wanted, got = each.expected[self._key], each.actual[self._key]
            if problem := _wrong_form(wanted, got):
                self._fail(problem)
                return
            evidence = evidence or has_evidence(wanted)
            scale = self._probe.scale(self._key, each.call.inputs)
            tolerance, found = self._tolerance(each.call), scale.difference(wanted, got)
            if found.relative > tolerance and self._ancestry.is_ranked and not worst:
                found = self._without_ties(each.call, wanted, got, tolerance)
            report.max_error = max(report.max_error, found.absolute)
            report.passing_tolerance = max(report.passing_tolerance, found.relative)
            if report.tolerance < found.relative <= tolerance:
                report.tolerance = tolerance
            if found.relative > tolerance and (not worst or found.relative > worst[0].relative):
                worst = found, tolerance
        if worst:
            report.status, report.detail = "mismatch", f"Got {worst[0].where}."
            report.tolerance = worst[1]
        elif not evidence:
            report.status, report.detail = "no evidence", "It was always empty, NaN or infinite."
        elif self._tied:
            report.detail = f"{self._tied} tied entries were ranked in another order."
        elif self._probe.signature.inputs and _has_one_value(self._values(answers)):
            report.detail = "Weak evidence: every element had the same value on every request."

    def _values(self, answers: Sequence[Answered]) -> Iterable[Array]:
        basis = self._probe.answers if self._probe.twin_of else [a.expected for a in answers]
        return (answer[self._key] for answer in basis)

    def _tolerance(self, call: Call | None = None) -> float:
        """A request of extreme values may get a wider one, which loosens no other."""
        if self._chosen is not None:
            return self._chosen
        rounding = self._probe.rounding.get(self._key, {})
        first = [rounding.get(id(each), 0.0) for each in self._probe.requests[:_ORDINARY_REQUESTS]]
        ordinary = ROUNDING_MARGIN * max(filter(math.isfinite, first), default=0.0)
        own = ROUNDING_MARGIN * rounding.get(id(call.inputs), 0.0) if call else 0.0
        if own > ordinary and self._probe.inputs == "generated" and math.isfinite(own):
            return max(self._default, own)
        return max(self._default, min(max(ordinary, own), self._widest))

    def _without_ties(self, call: Call, wanted: Array, got: Array, tolerance: float) -> Difference:
        amount = self._score_tolerance(call)
        jittered = [each[self._key] for each in self._reruns.with_jittered_scores(call, amount)]
        scale = self._probe.scale(self._key, call.inputs)
        slack = tolerance * scale.of(wanted) if is_inexact(wanted) else np.zeros(wanted.shape)
        mended, count = undo_ties(wanted, got, jittered, np.asarray(slack))
        self._tied += count
        return scale.difference(wanted, mended)

    def _score_tolerance(self, call: Call) -> float:
        """That of the ranked scores that are returned, or else that of their type."""
        probe, precision = self._probe, self._ancestry.precision
        scores = [
            OutputJudge(probe, key, self._given, self._reruns)._tolerance()
            for key, port in probe.signature.outputs.items()
            if port.dtype.is_floating and probe.ancestry[key].is_ranked
        ]
        given = [
            self._given.get(name, 0.0) for name in (EVERY_FLOAT, getattr(precision, "name", ""))
        ]
        return max(*scores, *given, default_tolerance(precision) if precision else 0.0)

    def _judge_random(self, answers: Sequence[Answered]) -> None:
        key, probe, report = self._key, self._probe, self._report
        shape_varies = key in probe.random_shapes
        for each in answers:
            if problem := _wrong_form(each.expected[key], each.actual[key], shape_varies):
                self._fail(problem)
                return
        repeats = [each for each in answers if each.call.is_repeat]
        wanted = [each.expected[key] for each in repeats]
        got = [each.actual[key] for each in repeats]
        is_frozen = len(got) >= MIN_REPEATS and all(np.array_equal(got[0], each) for each in got)
        if is_frozen and key in probe.always_varies:
            self._fail("It is random in the reference, but always the same in the model.")
            return
        ways = []
        if pairs := self._reruns.with_equal_seeds(probe.name, key):
            ways.append("with equal seeds")
            self._compare_draws(pairs)
        # Repeats are independent draws, unless the randomness is in the state or from a clock.
        ops = self._ancestry.random_ops
        if repeats and report.status == "ok" and not (probe.has_random_state or "Timestamp" in ops):
            ways.append("by distribution")
            if problem := distribution_difference(wanted, got, self._scale, self._tolerance()):
                self._fail(problem)
        if report.status == "ok" and not any(has_evidence(each.actual[key]) for each in answers):
            if any(has_evidence(each.expected[key]) for each in answers):
                self._fail("It was always empty, NaN or infinite, unlike the reference's.")
        elif report.status == "ok":
            report.status = "random"
            report.detail = f"Compared {' and '.join(ways or ['only in dtype and shape'])}."

    def _compare_draws(self, pairs: list[tuple[Array, Array]]) -> None:
        report, scale = self._report, Scale([wanted for wanted, _ in pairs])
        differences = [scale.difference(*pair) for pair in pairs]
        worst = max(differences, key=lambda each: each.relative)
        # Rounding cannot be measured apart from randomness, so this allows as much as it ever adds.
        report.tolerance = self._widest if self._chosen is None else self._chosen
        if not is_inexact(pairs[0][0]) and all(a.shape == b.shape for a, b in pairs):
            flipped = sum(np.count_nonzero(a != b) for a, b in pairs)
            if flipped <= _FLIPPED_DRAWS * sum(a.size for a, _ in pairs):
                return
        report.max_error = max(each.absolute for each in differences)
        report.passing_tolerance = worst.relative
        if worst.relative > report.tolerance:
            report.status, report.detail = "mismatch", f"With equal seeds, got {worst.where}."

    def _fail(self, detail: str) -> None:
        self._report.status, self._report.detail = "mismatch", detail
        self._report.max_error = self._report.passing_tolerance = math.inf


def _wrong_form(wanted: Array, got: Array, shape_varies: bool = False) -> str | None:
    if wanted.dtype != got.dtype:
        return f"Its dtype is {got.dtype}, expected {wanted.dtype}."
    if wanted.ndim != got.ndim or (wanted.shape != got.shape and not shape_varies):
        return f"Its shape is {list(got.shape)}, expected {list(wanted.shape)}."
    return None


def _has_one_value(answers: Iterable[Array]) -> bool:
    """Dead or saturated units give one value, and would with wrong weights too."""
    values: list[object] = []
    for answer in (answer for answer in answers if answer.size):
        values.append(answer.flat[0])
        if not is_inexact(answer) or (answer != values[0]).any():
            return False
    return len(values) > 1
