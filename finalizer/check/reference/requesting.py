"""Finds the requests that the reference accepts for each signature, and keeps its answers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.check.answers import Answer
from finalizer.check.compare.arrays import Scale, has_evidence
from finalizer.check.coverage import gaps
from finalizer.check.coverage.sweep import Sweep
from finalizer.check.coverage.tracker import Tracker
from finalizer.check.reference.probing import (
    SignatureProbe,
    batch_size,
    same_requests,
    tells_of_missing_state,
)
from finalizer.check.tolerances import output_tolerance
from finalizer.inputs.synthetic.requests import RequestMaker, RequestSource
from finalizer.runtime.effects import PYTHON_OPS
from finalizer.runtime.session import Arrays, SessionModel, error_text

_MAX_LAYOUTS = 60
_HANDLE_TYPES = (tf.variant, tf.resource)
_GENERATED_TIMEOUT = 120.0
_NUDGED_SHARE = 0.5  # Of the tolerance: how far other last bits of the inputs may move an answer.
_FILE_WRITES = ("WriteFile", "Save", "MergeV2Checkpoints")


def probe_signatures(
    session: SessionModel,
    source: RequestSource,
    probes: Iterable[SignatureProbe],
    given: Mapping[str, list[Arrays]],
) -> None:
    """Fills in each probe. Values given without a signature's name need only suit one."""
    refusals = {}
    for probe in probes:
        try:
            if probe.name in given and (refusal := _use_given(session, probe, given[probe.name])):
                refusals[probe.name] = refusal
                probe.notes.append(f"This signature rejects the given inputs. On {refusal}")
            if probe.requests:
                _cover(session, source, probe, None)
            elif not probe.skipped:
                _generate(session, source, probe)
            if not probe.requests:
                probe.coverage = Tracker(source, probe.signature).coverage()
        except KeyError as error:
            if "does not exist" not in str(error):
                raise
            probe.skipped = f"It names a tensor that is not in the graph. {error.args[0]}"
    accepted = [requests for name, requests in given.items() if name not in refusals]
    for name, refusal in refusals.items():
        if not any(same_requests(given[name], requests) for requests in accepted):
            raise InputError(
                f"The reference itself rejects the given inputs of {name!r}, {refusal} "
                "Correct them, or leave them out to have inputs generated."
            )


def _use_given(session: SessionModel, probe: SignatureProbe, requests: list[Arrays]) -> str | None:
    answers = []
    for number, request in enumerate(requests, 1):
        try:
            answers.append(probe.store.keep(session.run(probe.name, request)))
        except tf.errors.OpError as error:
            if _is_hopeless(probe, error):
                return None
            return f"request {number}: {error_text(error)}"
    probe.inputs, probe.requests, probe.answers = "given", list(requests), answers
    probe.given = len(requests)
    first, ports = requests[0], probe.signature.inputs
    if probe.signature.is_dense and not any((ports[key].shape or [None])[0] for key in first):
        sizes = {batch_size(request) for request in requests}
        smaller = [size for size in (1, 3) if size < (batch_size(first) or 0) and size not in sizes]
        for size in smaller:
            _add(session, probe, {key: value[:size] for key, value in first.items()})
    return None


def _generate(session: SessionModel, source: RequestSource, probe: SignatureProbe) -> None:
    if any(op.startswith(_FILE_WRITES) for op in probe.ops):
        probe.skipped = "It writes files, so it is run only on given inputs."
        return
    if odd := [k for k, port in probe.signature.inputs.items() if port.dtype in _HANDLE_TYPES]:
        probe.skipped = f"Its input {odd[0]!r} is a variant or resource, which cannot be sent."
        return
    if found := _first_request(session, source, probe):
        maker, request, answer = found
        probe.requests, probe.answers = [request], [answer]
        refused = sum(not _add(session, probe, each) for each in maker.others())
        if refused > 1:  # One is the trial of unknown words, which many models refuse.
            probe.notes.append(f"Left out {refused} generated requests that the reference rejects.")
        _add_other_ranges(session, probe, maker)
        _cover(session, source, probe, maker)


def _first_request(
    session: SessionModel, source: RequestSource, probe: SignatureProbe
) -> tuple[RequestMaker, Arrays, Arrays] | None:
    """The likeliest request that gets a useful answer. If there is none, says why in the probe."""
    refusal, unsteady = "", None
    for makers in itertools.islice(source.candidates(probe.signature), _MAX_LAYOUTS):
        best: tuple[RequestMaker, Arrays, Arrays] | None = None
        for maker in makers:
            request = maker.first()
            try:
                answer = session.run(probe.name, request, timeout=_GENERATED_TIMEOUT)
            except tf.errors.OpError as error:
                if _is_hopeless(probe, error):
                    return None
                refusal = refusal or error_text(error)
                continue
            if best is None or _usefulness(answer) > _usefulness(best[2]):
                best = maker, request, answer
            if _usefulness(answer) == 1:
                break
        # An image that is too small can make an op read memory that nothing wrote.
        is_tested = best and best[0].has_length and _is_repeatable(probe)
        if best and is_tested and not _agree(probe, best[2], _answer(session, probe, best[1]), 1):
            unsteady = unsteady or best
        elif best:
            return best
    if not unsteady:
        probe.skipped = f"The reference accepts none of the generated inputs: {refusal[:300]}"
    return unsteady


def _usefulness(answer: Answer) -> float:
    """1 when every output has values and none is NaN."""
    shares = [float(np.mean(v == v)) if has_evidence(v) else 0.0 for v in answer.values()]
    return sum(shares) / len(shares) if shares else 1.0


def _add_other_ranges(session: SessionModel, probe: SignatureProbe, maker: RequestMaker) -> None:
    """Leaves out a range in which rounding alone would move the answer by about its tolerance."""
    for request, nudged in maker.other_ranges() if _is_repeatable(probe) else ():
        answer = _answer(session, probe, request)
        if answer is None or _usefulness(answer) < _usefulness(probe.answers[0]):
            continue
        if _agree(probe, answer, _answer(session, probe, nudged), share=_NUDGED_SHARE):
            probe.requests.append(request)
            probe.answers.append(probe.store.keep(answer))
            probe.other_ranges.add(id(request))


def _cover(
    session: SessionModel, source: RequestSource, probe: SignatureProbe, maker: RequestMaker | None
) -> None:
    """Finds what the requests exercise. With a `maker`, adds requests for the rest."""
    with Tracker(source, probe.signature) as tracker:

        def send(request: Arrays) -> bool:
            if is_accepted := _add(session, probe, request):
                tracker.add(request, probe.answers[-1])
            return is_accepted

        for request, answer in zip(probe.requests, probe.answers, strict=True):
            tracker.add(request, answer)
        if maker:
            Sweep(tracker, maker, probe.ops, (probe.requests[0], probe.answers[0]), send).run()
        probe.coverage = tracker.coverage()
    if note := gaps.note(probe.coverage):
        probe.notes.append(note)


def _is_repeatable(probe: SignatureProbe) -> bool:
    return not probe.writes_state and not any(a.random_ops for a in probe.ancestry.values())


def _agree(probe: SignatureProbe, one: Arrays, other: Arrays | None, share: float) -> bool:
    """Whether two answers are within that share of each output's default tolerance."""
    return other is not None and all(
        Scale([one[key]]).difference(one[key], other[key]).relative
        <= share * output_tolerance(port.dtype, probe.ancestry[key].precision)
        for key, port in probe.signature.outputs.items()
    )


def _answer(session: SessionModel, probe: SignatureProbe, request: Arrays) -> Arrays | None:
    try:
        return session.run(probe.name, request, timeout=_GENERATED_TIMEOUT)
    except tf.errors.OpError:
        return None


def _add(session: SessionModel, probe: SignatureProbe, request: Arrays) -> bool:
    """Keeps the request if the reference accepts it."""
    if (answer := _answer(session, probe, request)) is not None:
        probe.requests.append(request)
        probe.answers.append(probe.store.keep(answer))
    return answer is not None


def _is_hopeless(probe: SignatureProbe, error: tf.errors.OpError) -> bool:
    """Whether no other input would help. If so, says why in the probe."""
    text = error_text(error)[:300]
    if isinstance(error, tf.errors.FailedPreconditionError) and tells_of_missing_state(text):
        probe.skipped, probe.lacks_state = f"It does not run in a session: {text}", True
    elif probe.ops & PYTHON_OPS and "callback" in text:
        probe.skipped = "It calls a tf.py_function, whose code a SavedModel does not store."
    elif "No OpKernel" in text or "Op type not registered" in text:
        probe.skipped = f"This TensorFlow cannot run it: {text.partition(' used by')[0]}."
    elif isinstance(error, tf.errors.DeadlineExceededError):
        probe.skipped = f"A generated request took over {_GENERATED_TIMEOUT:.0f} s. Give --inputs."
    return bool(probe.skipped)
