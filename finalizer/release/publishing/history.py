"""`versions` and `rollback`: what a base holds, and going back to an earlier model in it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log, track
from finalizer.base.reports import Report
from finalizer.release.loading import why_unloadable
from finalizer.release.publishing.lineage import Entry, entries_of, rejected_in
from finalizer.release.stored_report import clean_copied_report
from finalizer.storage import files
from finalizer.storage.files import PathLike
from finalizer.storage.locks import locked
from finalizer.storage.saved_model import is_saved_model
from finalizer.storage.versioning.uploads import uploaded
from finalizer.storage.versioning.versions import add_version, check_export_base, list_versions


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


@dataclass(frozen=True)
class VersionsReport(Report):
    """The `versions` of `base`, oldest first. A server holds the last that is loadable."""

    base: str
    versions: list[Version]


@dataclass(frozen=True)
class RollbackReport(Report):
    """The new folder `version` is a copy of version `restored`, and follows version `replaced`."""

    version: str
    restored: int
    replaced: int


def versions(export_base: PathLike, *, quick: bool = False) -> VersionsReport:
    """Lists everything in a base that a server would take for a version. Writes nothing.

    Args:
        export_base: The folder that holds the numbered versions.
        quick: Judge weights by their size alone, and do not read them against their checksums.

    Returns:
        Each version's time, size, source, step, check and gate, as far as they are known.

    Raises:
        InputError: `export_base` is not a folder of versions.
    """
    base = _existing_base(export_base)
    entries = entries_of(base)
    rejected = rejected_in(entries)
    listed = [_listed(each, rejected, quick) for each in track(entries, "Reading the versions")]
    return VersionsReport(base, listed)


def rollback(export_base: PathLike, to: int | None = None) -> RollbackReport:
    """Publishes an earlier version again, under a new number. Deletes nothing.

    Args:
        export_base: The folder that holds the numbered versions.
        to: The version to go back to. By default, the model before the newest one, passing over
            those that a rollback has left behind and those that cannot load.

    Returns:
        The new version's folder, and the numbers of the versions that it restores and replaces.

    Raises:
        InputError: There is no such version, its files are damaged, the base cannot be written,
            or another version was published meanwhile. Nothing was changed.
    """
    base = _existing_base(export_base)
    check_export_base(base)
    if not (entries := entries_of(base)):
        raise InputError(f"{base} holds no version. Publish one first.")
    problem_of = functools.cache(_known_problem)
    newest, rejected = entries[-1], rejected_in(entries)
    target = _previous(base, entries, problem_of) if to is None else _named(base, entries, to)
    if problem := problem_of(target.path):
        raise InputError(
            f"No server could load version {target.number}. {problem} "
            "Or name another version, with --to."
        )
    for each in reversed(entries):  # Down to the one in service.
        rejected.add(each.original)
        if not problem_of(each.path):
            break
    record = dataclasses.replace(
        target.record,
        restores=target.original,
        replaces=newest.number,
        rejected=sorted(rejected - {target.original}),
    )
    log.info("Copying version %d", target.number)
    with files.staging_folder(base, target.path) as staging:
        files.copy_folder(target.path, staged := os.path.join(staging, "model"))
        clean_copied_report(staged)
        with uploaded(staged, base) as hidden:
            is_whole = why_unloadable(staged) is None
            with locked(base):
                if not is_whole or list_versions(base)[-1:] != [(newest.number, newest.path)]:
                    raise InputError(
                        f"The versions of {base} changed during the rollback, so it was not made. "
                        "See `finalizer versions`, and roll back again if that is still needed."
                    )
                version = add_version(hidden, base, record)
    return RollbackReport(version, target.number, newest.number)


def _existing_base(export_base: PathLike) -> str:
    base = files.as_path(export_base)
    files.refuse_dangling_link(base)
    if not tf.io.gfile.isdir(base) or is_saved_model(base):
        raise InputError(
            f"{base} is not a folder of versions. Pass the folder that a server gets as "
            "--model_base_path."
        )
    return base


def _listed(entry: Entry, rejected: set[int], quick: bool) -> Version:
    """One damaged version must not hide the others."""
    record, size, loadable, problem = entry.record, None, None, None
    try:
        problem = why_unloadable(entry.path, read_weights=not quick)
        loadable = problem is None
        size = files.folder_bytes(entry.path) if is_saved_model(entry.path) else None
    except (InputError, tf.errors.OpError) as error:
        problem = problem or str(error)
    return Version(
        entry.number,
        entry.path,
        record.time,
        size,
        record.source,
        record.step,
        record.check,
        record.runtimes,
        record.restores,
        entry.original in rejected,
        problem or entry.damage,
        record.reduced_precision,
        loadable,
        record.gate,
    )


def _known_problem(version: str) -> str | None:
    """A bad version that this process cannot judge must not block the rollback from it."""
    try:
        return why_unloadable(version)
    except InputError:
        return None


def _named(base: str, entries: list[Entry], to: object) -> Entry:
    by_number = {each.number: each for each in entries}
    if isinstance(to, bool) or not isinstance(to, int) or to not in by_number:
        numbers = ", ".join(map(str, list(by_number)[-20:]))
        raise InputError(f"{base} has no version {to!r}. Choose one of: {numbers}.")
    if to == entries[-1].number:
        raise InputError(f"Version {to} is the newest in {base} already. Choose an earlier one.")
    return by_number[to]


def _previous(base: str, entries: list[Entry], problem_of: Callable[[str], str | None]) -> Entry:
    """If the newest cannot load, going back means the last model that can."""
    newest, rejected = entries[-1], rejected_in(entries)
    for each in reversed(entries[:-1]):
        is_earlier = each.original < newest.original or problem_of(newest.path)
        if is_earlier and each.original not in rejected and not problem_of(each.path):
            return each
    raise InputError(
        f"{base} has no earlier model to go back to that can load and was not rolled back."
        " See `finalizer versions`, and name one with --to."
    )
