"""Which model each version holds, and which models a rollback has left behind."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from finalizer.base.errors import InputError
from finalizer.storage.versioning.version_record import (
    VersionRecord,
    fingerprint_of,
    inferred_record,
    own_record,
)
from finalizer.storage.versioning.versions import list_versions


@dataclass(frozen=True)
class Entry:
    """`damage` says why its record could not be read. That keeps no server from loading it."""

    number: int
    path: str
    record: VersionRecord
    damage: str | None = None

    @property
    def original(self) -> int:
        """The number under which this model was first published."""
        return self.number if self.record.restores is None else self.record.restores


def entries_of(export_base: str) -> list[Entry]:
    """Everything that a server would take for a version, oldest first."""
    entries: list[Entry] = []
    for number, path in list_versions(export_base):
        try:
            record = own_record(path, number) or inferred_record(path, number)
            entries.append(Entry(number, path, record))
        except InputError as error:
            entries.append(
                Entry(number, path, _in_place_of_record(number, path, entries), str(error))
            )
    return entries


def entry_numbered(base: str, entries: list[Entry], number: object) -> Entry:
    by_number = {each.number: each for each in entries}
    if isinstance(number, bool) or not isinstance(number, int) or number not in by_number:
        numbers = ", ".join(map(str, list(by_number)[-20:]))
        raise InputError(f"{base} has no version {number!r}. Choose one of: {numbers}.")
    return by_number[number]


def rejected_in(entries: list[Entry]) -> set[int]:
    """The latest rollback lists them all, so retention may delete the earlier ones."""
    rollbacks = [each.record for each in entries if each.record.restores is not None]
    return set(rollbacks[-1].rejected if rollbacks else ())


def _in_place_of_record(number: int, path: str, earlier: list[Entry]) -> VersionRecord:
    """A copy of an older model was a rollback. Forgetting that would bring the bad model back."""
    record = inferred_record(path, number)
    files = fingerprint_of(path)
    same = (each for each in reversed(earlier) if files and fingerprint_of(each.path) == files)
    if (twin := next(same, None)) is None or twin is earlier[-1]:
        return record
    rejected = sorted((rejected_in(earlier) | {earlier[-1].original}) - {twin.original})
    return dataclasses.replace(
        twin.record, number=number, time=record.time, restores=twin.original, rejected=rejected
    )
