"""Runs the reference and writes down one sequence of calls with its answers.

The reference is unloaded before the model is served, so the two never share the memory.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from finalizer.base.errors import RequestError
from finalizer.base.progress import track
from finalizer.check.answers import Answer, AnswerStore
from finalizer.check.reference import variants, variation
from finalizer.check.reference.ancestry import ancestries
from finalizer.check.reference.originals import Original, ask_again, asking, original_of
from finalizer.check.reference.probing import SignatureProbe, same_requests
from finalizer.check.reference.requesting import probe_signatures
from finalizer.check.reference.twins import find_twins
from finalizer.inputs.synthetic.requests import RequestSource
from finalizer.runtime.effects import is_random, writes_state, writing_signatures
from finalizer.runtime.meta_graph import Signature, reachable_nodes, signatures_of
from finalizer.runtime.session import Arrays, SessionModel
from finalizer.serving.protocol.codec import decode
from finalizer.serving.protocol.messages import DEFAULT_SIGNATURE
from finalizer.serving.protocol.warmup import read_warmup
from finalizer.storage.saved_model import SavedModel

_MIN_WRITES = 3
_METHODS = {f"tensorflow/serving/{method}": method for method in ("classify", "regress")}


@dataclass(frozen=True)
class Call:
    signature: str
    inputs: Arrays
    expected: Answer | None  # None: the reference refused it, in the state that it was in.
    method: str = "predict"
    is_repeat: bool = False  # One of many alike, which sample a random output.
    position: int = 0  # Among the repeats, or in a sequence of calls that changes the state.

    @property
    def key(self) -> Hashable:
        return self.signature, id(self.inputs), self.method, self.is_repeat, self.position


@dataclass
class Recording:
    """The last three fields fill up when a check needs more from the reference."""

    probes: dict[str, SignatureProbe]
    calls: list[Call]
    twins: dict[str, str] = field(default_factory=dict)
    seeded_answers: dict[str, list[list[Answer | None]]] = field(default_factory=dict)
    jittered_answers: dict[Hashable, list[Answer]] = field(default_factory=dict)
    served_answers: dict[Hashable, Answer | None] = field(default_factory=dict)

    def for_model(self, model_graph: Any) -> Recording:
        """Leaves one request to a signature that repeats another in the model's graph too."""
        shared = self.twins.items() & find_twins(model_graph).items() if self.twins else set()
        if not shared:
            return self
        probes = dict(self.probes)
        for name, original in shared:
            probes[name] = dataclasses.replace(probes[name], twin_of=original)
        calls = [call for probe in probes.values() for call in _calls_of(probe)]
        return dataclasses.replace(self, probes=probes, calls=calls)


def record(
    reference: SavedModel, given: Mapping[str, list[Arrays]], *, writers: Collection[str] = ()
) -> Recording:
    """`writers` are signatures to treat as writing state, whether or not the reference's do."""
    probes = {
        name: _new_probe(reference, signature, name in writers)
        for name, signature in signatures_of(reference.meta_graph).items()
    }
    keras_model = original_of(reference.folder)
    if any(probe.writes_state for probe in probes.values()):
        _run_probes(reference, list(probes.values()), given)
        calls = _record_stateful(reference, probes)
        return Recording(probes, _asked_again(keras_model, probes, calls) if keras_model else calls)
    twins = {
        name: original
        for name, original in find_twins(reference.meta_graph).items()
        if same_requests(given.get(name, []), given.get(original, []))
    }
    given = {name: requests for name, requests in given.items() if name not in twins}
    _run_probes(reference, distinct := [probes[n] for n in probes if n not in twins], given)
    if keras_model:
        for probe in distinct:
            ask_again(keras_model, probe, _smallest_request(probe))
    for name, original in twins.items():
        probes[name] = dataclasses.replace(probes[original], signature=probes[name].signature)
    calls = [call for probe in probes.values() for call in _calls_of(probe)]
    return Recording(probes, calls, twins)


def _new_probe(reference: SavedModel, signature: Signature, model_writes: bool) -> SignatureProbe:
    graph_def = reference.meta_graph.graph_def
    ops = frozenset(node.op for node in reachable_nodes(graph_def, signature))
    writes = model_writes or any(map(writes_state, ops))
    return SignatureProbe(signature, ops, ancestries(graph_def, signature), writes)


def _run_probes(
    reference: SavedModel, probes: list[SignatureProbe], given: Mapping[str, list[Arrays]]
) -> None:
    readers = [probe for probe in probes if not probe.writes_state]
    writers = [probe for probe in probes if probe.writes_state]

    def in_turn(session: SessionModel) -> Iterator[SignatureProbe]:
        for probe in track([*readers, *writers], "Running the reference"):
            yield probe  # Probed by the time that this resumes, and no writer has run since.
            if probe.requests and not probe.writes_state:
                variation.study_reader(session, probe)

    with reference.load() as session:
        probe_signatures(session, RequestSource(reference), in_turn(session), given)


def _calls_of(probe: SignatureProbe) -> list[Call]:
    calls = [
        Call(probe.name, request, answer)
        for request, answer in zip(probe.requests, probe.answers, strict=True)
    ]
    if probe.twin_of and calls:
        calls = [min(calls, key=lambda call: variation.request_size(call.inputs))]
    method = _METHODS.get(probe.signature.definition.method_name, "")
    # These calls carry tf.Examples. A signature of theirs may take raw text all the same.
    parses = any(op.startswith("Parse") and "Example" in op for op in probe.ops)
    fitting = [call for call in calls[:3] if parses and _fits(method, call)]
    by_method = [dataclasses.replace(call, method=method) for call in fitting]
    if method and calls and not by_method:
        note = f"Checked over Predict only: the {method.title()} API cannot carry its tensors."
        probe.notes = list(dict.fromkeys([*probe.notes, note]))
    smallest = _smallest_request(probe)
    repeats = [
        Call(probe.name, smallest, answer, is_repeat=True, position=position)
        for position, answer in enumerate([] if probe.twin_of else probe.samples)
    ]
    return calls + by_method + repeats


def _smallest_request(probe: SignatureProbe) -> Arrays:
    return min(probe.requests, key=variation.request_size, default={})


def _fits(method: str, call: Call) -> bool:
    """Whether Classify or Regress can carry the request and its answer."""
    examples, answer = call.inputs.get("inputs"), call.expected or {}
    if examples is None or len(call.inputs) != 1 or examples.dtype != object or examples.ndim != 1:
        return False
    rows, scores, classes = len(examples), answer.get("scores"), answer.get("classes")
    if method == "regress":
        values = answer.get("outputs")
        is_alone = values is not None and len(answer) == 1
        return is_alone and values.dtype == "float32" and values.shape in ((rows,), (rows, 1))  # type: ignore[union-attr]
    shapes = {value.shape for value in (scores, classes) if value is not None}
    return (
        method == "classify"
        and len(shapes) == 1
        and all(len(shape) == 2 and shape[0] == rows for shape in shapes)
        and answer.keys() <= {"scores", "classes"}
        and (scores is None or scores.dtype == "float32")
        and (classes is None or classes.dtype == object)
    )


def _record_stateful(reference: SavedModel, probes: Mapping[str, SignatureProbe]) -> list[Call]:
    """Probing has changed the state, so the answers come from a fresh load."""
    sequence = _interleaved([probe for probe in probes.values() if probe.requests])
    answers = answers_of(reference, sequence)
    by_state = any(p.writes_state and any(map(is_random, p.ops)) for p in probes.values())
    if by_state or any(map(variation.may_be_random, probes.values())):
        for count in variation.while_time_remains(1.0, at_least=1, at_most=8):
            # Seeded ops would draw the same numbers in each fresh load.
            others = answers_of(variants.seeded(reference, count + 1), sequence)
            for call, first, second in zip(sequence, answers, others, strict=True):
                if first and second:
                    probe = probes[call.signature]
                    variation.note_variation(probe, call.inputs, first, second, by_state=by_state)
    for probe in probes.values():
        probe.has_random_state = by_state
    return [
        dataclasses.replace(call, expected=answer, position=position)
        for position, (call, answer) in enumerate(zip(sequence, answers, strict=True))
    ]


def _asked_again(
    original: Original, probes: Mapping[str, SignatureProbe], calls: list[Call]
) -> list[Call]:
    ask = asking(original, list(probes.values()))
    return [
        dataclasses.replace(c, expected=c.expected and ask(c.signature, c.inputs, c.expected))
        for c in calls
    ]


def _interleaved(probes: list[SignatureProbe]) -> list[Call]:
    """Every reader; each writer, with the readers after it; and each writer once more.

    Writers that no server can run come last, so a server can replay all that goes before.
    """
    calls = {probe.name: _calls_of(probe) for probe in probes}
    readers = [probe.name for probe in probes if not probe.writes_state]
    sequence = [call for name in readers for call in calls[name]]
    rereads = [calls[name][0] for name in readers]
    for is_unservable in (False, True):
        writers = [p.name for p in probes if p.writes_state and bool(p.unservable) == is_unservable]
        for name in writers:
            sequence += calls[name] + calls[name][:1] * (_MIN_WRITES - len(calls[name])) + rereads
        sequence += [calls[name][0] for name in reversed(writers)]
        sequence += rereads if writers else []
    return sequence


def answers_of(model: SavedModel, calls: list[Call]) -> list[Answer | None]:
    answers: list[Answer | None] = []
    store = AnswerStore()
    with fresh_session(model) as session:
        for call in calls:
            try:
                answers.append(store.keep(session.run(call.signature, call.inputs)))
            except tf.errors.OpError:
                answers.append(None)
    return answers


def fresh_session(model: SavedModel) -> SessionModel:
    """In the state that a server starts in: a model's own warmup requests may write."""
    session, writers = model.load(), writing_signatures(model.meta_graph)
    # A bad warmup file fails the server's load, which reports it.
    with contextlib.suppress(RequestError, KeyError, tf.errors.OpError):
        for log in read_warmup(model.folder) if writers else ():
            request = log.predict_log.request
            name = request.model_spec.signature_name or DEFAULT_SIGNATURE
            if log.HasField("predict_log") and name in writers:
                session.run(name, {key: decode(value) for key, value in request.inputs.items()})
    return session
