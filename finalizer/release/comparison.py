"""`compare`: how far one training's answers are from another's."""

from __future__ import annotations

from finalizer.base.options import takes
from finalizer.measure.drift.comparer import Comparer
from finalizer.measure.drift.report import CompareReport
from finalizer.release.options.commands import CompareArguments
from finalizer.storage.saved_model import open_saved_model


@takes(CompareArguments)
def compare(given: CompareArguments) -> CompareReport:
    """Measures how far each output of `model` moved from that of `reference`.

    With any threshold it is a gate, and raises if the model misses one.

    Returns:
        Each output's measures, and the rows that moved most.

    Raises:
        MismatchError: The gate failed. Its `report` is the CompareReport.
        InputError: A model or the inputs cannot be used, or a threshold suits no output.
    """
    thresholds, tags = given.thresholds, given.tags
    open_saved_model(given.model, tags)  # Fails before the reference's long run.
    comparer = Comparer(
        given.reference, given.inputs, thresholds, tags=tags, signatures=given.signatures
    )
    return comparer.require(given.model)
