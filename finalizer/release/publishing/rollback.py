"""`rollback`: back to an earlier model, by a copy under a new number or by moving labels."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable

from finalizer.base.errors import InputError
from finalizer.base.options import takes
from finalizer.base.progress import log
from finalizer.release.options.labels import CANARY, STABLE, RollbackArguments
from finalizer.release.publishing.labels import Labels, stable_version
from finalizer.release.publishing.lineage import Entry, entries_of, entry_numbered, rejected_in
from finalizer.release.publishing.reports import RollbackReport
from finalizer.release.publishing.soundness import known_problem, problem_of
from finalizer.release.stored_report import clean_copied_report
from finalizer.storage import files
from finalizer.storage.locks import locked
from finalizer.storage.versioning.checksums import checksums_of
from finalizer.storage.versioning.deployments import RECORD_NAME, Deployment, deployments_of
from finalizer.storage.versioning.uploads import uploaded
from finalizer.storage.versioning.versions import (
    add_version,
    check_export_base,
    existing_base,
    list_versions,
)

Judge = Callable[[str], str | None]


@takes(RollbackArguments)
def rollback(given: RollbackArguments) -> RollbackReport:
    """Publishes an earlier version again, under a new number. Deletes nothing.

    Where `model_config` pins versions, it moves labels instead: a canary that is out goes back to
    the stable version, and otherwise the stable label to the version that had it before.

    Returns:
        The folder that is served now, and the numbers of the versions restored and replaced.

    Raises:
        InputError: There is no such version, its files are damaged, the base cannot be written,
            or another version was published meanwhile. Nothing was changed.
        CheckError: A server in `wait_for` did not follow.
    """
    check_export_base(base := existing_base(given.export_base))
    if not (entries := entries_of(base)):
        raise InputError(f"{base} holds no version. Publish one first.")
    judge = functools.cache(known_problem)
    if given.model_config is None:
        _refuse_if_pinned(base)
    elif (stable := stable_version(base, labels := Labels(base, given))) is not None:
        return _move_labels(base, entries, labels, stable, given.to, judge)
    if given.to is None:
        target = _previous(base, entries[:-1], entries[-1], rejected_in(entries), judge)
    elif (target := entry_numbered(base, entries, given.to)) is entries[-1]:
        raise InputError(
            f"Version {given.to} is the newest in {base} already. Choose an earlier one."
        )
    _require_loadable(target, judge)
    return _copy(base, entries, target, judge)


def _refuse_if_pinned(base: str) -> None:
    for each in reversed(deployments_of(base)):
        if each.pinned:
            raise InputError(
                f"{each.config} pins versions of {base}, so its servers would not follow. Add "
                f"--model-config {each.config} (model_config=). If no server reads that file any "
                f"more, delete {os.path.join(base, RECORD_NAME)}."
            )


def _move_labels(
    base: str, entries: list[Entry], labels: Labels, stable: int, to: int | None, judge: Judge
) -> RollbackReport:
    now = labels.now()
    newest = max(stable, now.labels.get(CANARY, stable))
    if to is None and newest == stable:
        target = _previous_stable(base, entries, now, stable, judge)
    else:
        target = entry_numbered(base, entries, stable if to is None else to)
    if target.number == stable == newest:
        raise InputError(f"Version {to} is stable in {now.config} already. Choose another.")
    _require_loadable(target, judge)
    left = {stable, newest} - {target.number}
    moved = [STABLE, *(label for label, n in now.labels.items() if n in left or label == CANARY)]
    labels.adopt()
    result = labels.move(
        dict.fromkeys(moved, target.number), expected={STABLE: stable} | now.labels, rejected=left
    )
    replaced = newest if target.number == stable else stable
    return RollbackReport(target.path, target.number, replaced, result)


def _previous_stable(
    base: str, entries: list[Entry], now: Deployment, stable: int, judge: Judge
) -> Entry:
    """A canary that was never promoted is passed over. Before the record, pins tell."""
    trusted = now.stables or now.pinned
    first = min(trusted, default=stable)
    earlier = [
        each
        for each in entries
        if each.number < stable and (each.number in trusted or each.number < first)
    ]
    current = next((each for each in entries if each.number == stable), None)
    return _previous(base, earlier, current, rejected_in(entries) | now.rejected, judge)


def _previous(
    base: str, earlier: list[Entry], current: Entry | None, rejected: set[int], judge: Judge
) -> Entry:
    """If the current one cannot load, going back means the last model that can."""
    for each in reversed(earlier):
        is_earlier = current is None or each.original < current.original or judge(current.path)
        if (
            is_earlier
            and rejected.isdisjoint({each.original, each.number})
            and not judge(each.path)
        ):
            return each
    raise InputError(
        f"{base} has no earlier model to go back to that can load and was not rolled back."
        " See `finalizer versions`, and name one with --to."
    )


def _require_loadable(target: Entry, judge: Judge) -> None:
    if problem := judge(target.path):
        raise InputError(
            f"No server could load version {target.number}. {problem} "
            "Or name another version, with --to."
        )


def _copy(base: str, entries: list[Entry], target: Entry, judge: Judge) -> RollbackReport:
    newest, rejected = entries[-1], rejected_in(entries)
    for each in reversed(entries):  # Down to the one in service.
        rejected.add(each.original)
        if not judge(each.path):
            break
    log.info("Copying version %d", target.number)
    with files.staging_folder(base, target.path) as staging:
        files.copy_folder(target.path, staged := os.path.join(staging, "model"))
        clean_copied_report(staged)
        record = dataclasses.replace(
            target.record,
            restores=target.original,
            replaces=newest.number,
            rejected=sorted(rejected - {target.original}),
            checksums=checksums_of(staged),
        )
        with uploaded(staged, base) as hidden:
            is_whole = problem_of(staged) is None
            with locked(base):
                if not is_whole or list_versions(base)[-1:] != [(newest.number, newest.path)]:
                    raise InputError(
                        f"The versions of {base} changed during the rollback, so it was not made. "
                        "See `finalizer versions`, and roll back again if that is still needed."
                    )
                version = add_version(hidden, base, record)
    return RollbackReport(version, target.number, newest.number)
