"""Decides which outputs each threshold applies to."""

from __future__ import annotations

from collections.abc import Mapping

from finalizer.base.errors import InputError
from finalizer.check.thresholds import EVERY_OUTPUT, OPTION_OF, Thresholds, flag_of
from finalizer.measure.drift.outputs import ReferenceOutput
from finalizer.runtime.meta_graph import Signature


def check_names(signatures: Mapping[str, Signature], thresholds: Thresholds) -> None:
    labels = {f"{name}/{key}": key for name, each in signatures.items() for key in each.outputs}
    named = [name for each in OPTION_OF for name in thresholds.limits(each) if name != EVERY_OUTPUT]
    for name in (*named, *(thresholds.kinds or ())):
        if name not in labels and name not in labels.values():
            raise InputError(f"There is no output {name!r}. The outputs are: {', '.join(labels)}.")


def set_limits(outputs: list[ReferenceOutput], thresholds: Thresholds) -> None:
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
    return any(each.sources.has_weights for each in outputs)


def _suits_none(outputs: list[ReferenceOutput], measure: str, name: str) -> InputError:
    found = ", ".join(
        f"{each.label} ({each.kind.name}{'' if each.sources.has_weights else ', no weights'})"
        for each in outputs
    )
    which = "that the weights affect" if name == EVERY_OUTPUT else repr(name)
    return InputError(
        f"{flag_of(measure)} applies to no output {which} among those compared: {found or 'none'}. "
        "Use another threshold, name the output as OUTPUT=NUMBER, or correct an output's kind "
        "with --kind NAME=KIND."
    )
