"""Leaves out of a report what a twin signature, such as Keras' `serve`, only repeats.

Both twins were run and judged, so whatever differs between them stays.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

from finalizer.measure.drift.report import CompareReport


def drop_repeats(report: CompareReport, twins: Mapping[str, str]) -> None:
    for twin, first in twins.items():
        rows = [_rows(report, name) for name in (twin, first)]
        if rows[0] != rows[1]:
            continue
        if rows[0]:
            report.twins[twin] = first
        report.outputs = [each for each in report.outputs if each.signature != twin]
        for lines in (report.problems, report.failures, report.notes, report.ungated):
            lines[:] = [line for line in lines if not _repeats(line, twin, first, lines)]


def _rows(report: CompareReport, signature: str) -> list[str]:
    """As text, in which NaN equals itself."""
    own = (each for each in report.outputs if each.signature == signature)
    return [repr(dataclasses.replace(each, signature="")) for each in own]


def _repeats(line: str, twin: str, first: str, lines: list[str]) -> bool:
    renamed = re.sub(rf"^{re.escape(twin)}(?=[/: ])", lambda _: first, line)
    return renamed != line and renamed in lines
