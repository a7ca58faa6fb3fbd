"""Compares any number of models with one reference, which runs once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.arguments import Names, as_names
from finalizer.base.errors import InputError, MismatchError, RequestError
from finalizer.base.progress import track
from finalizer.check.compare.arrays import is_inexact
from finalizer.check.reference.ancestry import TOP_K_OPS
from finalizer.check.reference.originals import original_of
from finalizer.check.reference.twins import find_twins
from finalizer.check.reference.variants import unpinned
from finalizer.check.thresholds import EVERY_OUTPUT, OPTION_OF, Thresholds, flag_of
from finalizer.graph.dataflow import Dataflow
from finalizer.measure.drift.interface import breaking_changes
from finalizer.measure.drift.kinds import as_rows, kind_of
from finalizer.measure.drift.outputs import ReferenceOutput, sources_of
from finalizer.measure.drift.repeats import drop_repeats
from finalizer.measure.drift.report import CompareReport, OutputComparison
from finalizer.measure.requests import generated_requests, given_requests, requests_for_any
from finalizer.runtime.effects import is_random, writing_signatures
from finalizer.runtime.meta_graph import Signature, reachable_nodes, signatures_of
from finalizer.runtime.session import Arrays, error_text
from finalizer.storage.files import PathLike, as_path
from finalizer.storage.saved_model import SavedModel, Tags, open_saved_model

Answers = dict[str, list[Arrays]]


class Comparer:
    """Holds the reference's answers. Only one model is in memory at a time, in a session.

    `inputs` is what `verify` takes, and `requests` what was made of it, by signature.
    Raises InputError if a threshold suits no output.
    """

    def __init__(
        self,
        reference: PathLike,
        inputs: Any,
        thresholds: Thresholds,
        *,
        tags: Tags = None,
        signatures: Names = (),
    ) -> None:
        model = unpinned(open_saved_model(reference, tags))
        self._reference, self._tags, self._is_gate = model.folder, tags, bool(thresholds)
        self._inputs = "generated" if inputs is None else "given"
        self._signatures, self._twins = (
            signatures_of(model.meta_graph),
            find_twins(model.meta_graph),
        )
        names = as_names(signatures, "signatures")
        _check_names(self._signatures, thresholds)
        if inputs is None:
            self.requests = generated_requests(model, names)
        else:
            self.requests = given_requests(self._signatures, inputs, names)
        # No threshold is held to generated requests beside given ones, but a collapse shows on any.
        others = self._signatures.keys() - self.requests - writing_signatures(model.meta_graph)
        is_partial = self._is_gate and inputs is not None and not names
        self._spot_checks = requests_for_any(model, others) if is_partial and others else {}
        answers, refusals = _answers(
            model, self.requests | self._spot_checks, "Running the reference"
        )
        self.requests = {name: each for name, each in self.requests.items() if name in answers}
        if not self.requests:
            raise InputError(
                f"The reference itself {' '.join(refusals.values())} Correct the inputs."
            )
        self._notes = [
            f"{name} was not compared: the reference {refusals.get(name, 'has no request for it.')}"
            for name in names or self._signatures
            if name not in self.requests
        ]
        flow, kinds = Dataflow(model.meta_graph), thresholds.kinds or {}
        self._outputs = [
            output
            for name in answers
            for output in self._study(model, flow, name, answers[name], kinds)
        ]
        _set_limits([each for each in self._outputs if each.signature in self.requests], thresholds)

    def compare(self, model: PathLike, label: str | None = None) -> CompareReport:
        """A missed threshold shows in the verdict. `label` names a staged model in the report."""
        opened = unpinned(open_saved_model(model, self._tags))
        report = CompareReport(label or as_path(model), self._reference, self._inputs)
        theirs, requests = signatures_of(opened.meta_graph), self.requests | self._spot_checks
        for name, signature in self._signatures.items():
            if breaks := list(breaking_changes(theirs.get(name), signature)):
                report.problems += (f"{name}: {each}" for each in breaks)
                requests.pop(name, None)
        answers, refusals = _answers(opened, requests, "Running the model")
        report.problems += (f"The model {why}" for n, why in refusals.items() if n in self.requests)
        for name, found in answers.items():
            self._judge(name, found, report)
        report.failures = [line for output in report.outputs for line in _failures(output)]
        report.notes = list(self._notes)
        if self._is_gate:
            gated = {each.label for each in self._outputs if each.limits}
            labels = (f"{name}/{key}" for name, each in theirs.items() for key in each.outputs)
            report.ungated = [each for each in labels if each not in gated]
            report.verdict = "failed" if report.problems or report.failures else "passed"
        drop_repeats(report, self._twins)
        return report

    def _judge(self, name: str, answers: list[Arrays], report: CompareReport) -> None:
        outputs = [
            (output, [answer[output.name] for answer in answers])
            for output in self._outputs
            if output.signature == name
        ]
        # If these scores have collapsed, that fails the gate by itself.
        has_scores = any(output.has_weights and is_inexact(values[0]) for output, values in outputs)
        for output, values in outputs:
            if name in self.requests:
                report.outputs.append(output.compare(values))
                report.problems += output.problems(values, has_live_scores=has_scores)
            elif output.has_collapsed(values, has_live_scores=has_scores):
                report.problems.append(f"{output.label} has collapsed on generated requests.")

    def require(self, model: PathLike, label: str | None = None) -> CompareReport:
        """Like `compare`, but raises MismatchError if the gate fails."""
        report = self.compare(model, label)
        if report.verdict == "failed":
            heading = f"The outputs moved too far from those of {report.reference}."
            lines = [heading, *report.problems, *report.failures]
            raise MismatchError("\n".join(lines), report=report)
        return report

    def _study(
        self,
        model: SavedModel,
        flow: Dataflow,
        name: str,
        answers: list[Arrays],
        kinds: Mapping[str, str],
    ) -> Iterator[ReferenceOutput]:
        nodes = reachable_nodes(model.meta_graph.graph_def, self._signatures[name])
        ops, requests = {node.op for node in nodes}, (self.requests | self._spot_checks)[name]
        if any(map(is_random, ops)):
            self._notes.append(f"{name} draws random numbers, so some of its drift may be noise.")
        for key in answers[0]:
            rows = list(map(as_rows, (answer[key] for answer in answers), requests))
            if filled := [each for each in rows if each.size]:
                chosen = kinds.get(f"{name}/{key}", kinds.get(key))
                kind = kind_of(key, filled, bool(ops & TOP_K_OPS), chosen)
                sources = sources_of(flow, self._signatures[name].outputs[key].tensor)
                shapes = [answer[key].shape for answer in answers]
                yield ReferenceOutput(name, key, kind, *sources, requests, rows, shapes)
            else:
                self._notes.append(f"{name}/{key} was not compared: it is empty in the reference.")


def _answers(model: SavedModel, requests: Answers, title: str) -> tuple[Answers, dict[str, str]]:
    """From a fresh load and in one order, so that models with state stay in step."""
    answers: Answers = {name: [] for name in requests}
    refusals: dict[str, str] = {}
    calls = [(name, request) for name, each in requests.items() for request in each]
    if original := original_of(model.folder):
        original.reset()
    with contextlib.nullcontext(original) if original else model.load() as session:
        for name, request in (call for call in track(calls, title) if call[0] in answers):
            try:
                answers[name].append(session.run(name, request))
            except (tf.errors.OpError, RequestError) as error:
                number = len(answers.pop(name)) + 1
                refusals[name] = f"rejects request {number} of {name}: {error_text(error)}"
    return answers, refusals


def _failures(output: OutputComparison) -> Iterator[str]:
    for name, measure in output.measures.items():
        if not measure.passed:
            yield (
                f"{output.signature}/{output.name}: the {name} is {measure.mean:.6g}, and "
                f"{flag_of(name)} is {measure.limit:g}."
            )


def _check_names(signatures: Mapping[str, Signature], thresholds: Thresholds) -> None:
    labels = {f"{name}/{key}": key for name, each in signatures.items() for key in each.outputs}
    named = [name for each in OPTION_OF for name in thresholds.limits(each) if name != EVERY_OUTPUT]
    for name in (*named, *(thresholds.kinds or ())):
        if name not in labels and name not in labels.values():
            raise InputError(f"There is no output {name!r}. The outputs are: {', '.join(labels)}.")


def _set_limits(outputs: list[ReferenceOutput], thresholds: Thresholds) -> None:
    """A threshold that no training could fail would pass every model, so it is refused."""
    for measure in OPTION_OF:
        limits = thresholds.limits(measure)
        able = [each for each in outputs if measure in each.kind.own | each.kind.derived]
        # The more exact name comes later, and wins.
        for name in sorted(limits, key=lambda name: (name != EVERY_OUTPUT, len(name))):
            if name == EVERY_OUTPUT:
                gated = _covered(outputs, able, measure)
            else:
                gated = [each for each in able if name in (each.name, each.label)]
            if not gated:
                raise _suits_none(outputs, measure, name)
            for output in gated:
                output.limits[measure] = float(limits[name])


def _covered(
    outputs: list[ReferenceOutput], able: list[ReferenceOutput], measure: str
) -> list[ReferenceOutput]:
    """What a threshold with no output name applies to: all it can, but an embedding's argmax."""
    meaningful = [each for each in able if measure in each.kind.own or not each.kind.has_no_classes]
    if not _has_weights(outputs):
        return meaningful or able
    return next(filter(_has_weights, (meaningful, able)), [])


def _has_weights(outputs: list[ReferenceOutput]) -> bool:
    return any(each.has_weights for each in outputs)


def _suits_none(outputs: list[ReferenceOutput], measure: str, name: str) -> InputError:
    found = ", ".join(
        f"{each.label} ({each.kind.name}{'' if each.has_weights else ', no weights'})"
        for each in outputs
    )
    which = "that the weights affect" if name == EVERY_OUTPUT else repr(name)
    return InputError(
        f"{flag_of(measure)} applies to no output {which} among those compared: {found or 'none'}. "
        "Use another threshold, name the output as OUTPUT=NUMBER, or correct an output's kind "
        "with --kind NAME=KIND."
    )
