"""What `publish`, `versions`, `promote` and `rollback` report. It needs no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from finalizer.base.reports import Report
from finalizer.check.report import VerifyReport
from finalizer.measure.drift.report import CompareReport


@dataclass
class PublishReport(Report):
    """`warmup` is "written", "the model's own" or "none". `check` is None if it was turned off.

    `gate` is the comparison with the version in service, if there were thresholds and such a
    version. `labels` are all of the model's labels, if one was given.
    """

    version: str
    warmup: str
    check: VerifyReport | None
    gate: CompareReport | None = None
    labels: dict[str, int] | None = None


@dataclass(frozen=True)
class Version:
    """One version of a base. None stands for what is not known.

    Attributes:
        number: The version's number.
        path: Its folder.
        time: When it was published, in ISO 8601 and UTC.
        bytes: The size of its files.
        source: The name of the model or checkpoint that it was made from.
        step: The training step of its weights.
        check: The check's verdict, as in `VerifyReport`, or "not checked".
        runtimes: Where that check ran.
        restores: For a rollback, the version that it is a copy of.
        rolled_back: Whether a rollback has left this model behind.
        problem: What is wrong with its files, if anything.
        reduced_precision: What it has in reduced precision, such as "int8 tables".
        loadable: Whether a server can load it and answer from it.
        gate: The gate that it passed: its `thresholds`, the version that it was held `against`,
            the `outputs` with their measures, and those that were `ungated`.
        labels: Its labels in the model config files that serve the base.
        pinned: Whether one of those files pins it.
    """

    number: int
    path: str
    time: str | None
    bytes: int | None
    source: str | None
    step: int | None
    check: str | None
    runtimes: list[str]
    restores: int | None
    rolled_back: bool
    problem: str | None
    reduced_precision: list[str]
    loadable: bool | None
    gate: dict[str, Any] | None
    labels: list[str] = field(default_factory=list)
    pinned: bool = False


@dataclass(frozen=True)
class VersionsReport(Report):
    """The `versions` of `base`, oldest first. A server holds the last that is loadable."""

    base: str
    versions: list[Version]


@dataclass(frozen=True)
class RollbackReport(Report):
    """The new folder `version` is a copy of version `restored`, and follows version `replaced`.

    If labels moved, no copy is made: `version` is that of `restored`, and `labels` has them all.
    """

    version: str
    restored: int
    replaced: int
    labels: dict[str, int] | None = None


@dataclass(frozen=True)
class PromoteReport(Report):
    """Version `promoted`, the folder `version`, is stable in place of version `replaced`."""

    version: str
    promoted: int
    replaced: int | None
    labels: dict[str, int]
