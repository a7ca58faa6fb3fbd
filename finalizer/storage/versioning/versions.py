"""The numbered version folders under an export base, and the plain exports they were made from.

An exporter keeps those so that a version can be refreshed. They lie beside the versions, so that a
version stays small. A version's record names its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import PurePath

from finalizer.base.errors import InputError
from finalizer.storage import gfile
from finalizer.storage.files import (
    PathLike,
    as_path,
    check_destination,
    has_graph,
    is_local,
    list_folder,
    refuse_dangling_link,
    remove_tree,
)
from finalizer.storage.versioning.numbering import highest_number, record_number
from finalizer.storage.versioning.uploads import reveal
from finalizer.storage.versioning.version_record import VersionRecord, own_record, write_record

_NUMBER = re.compile(r"\s*[+-]?[0-9]+\s*")  # What TF Serving takes for a version, file or folder.
_LARGEST = 2**63 - 1
# Hidden, since scripts often take the last name in a base for its newest version.
PLAIN_FOLDER = ".plain-exports"
_PLAIN_NAME = re.compile(r"([0-9]+)-[0-9a-f]{8}")


def list_versions(export_base: str) -> list[tuple[int, str]]:
    """The number and path of everything that a server would take for a version, oldest first."""
    if not gfile.isdir(export_base):
        return []
    names = list_folder(export_base)
    numbered = [name for name in names if _NUMBER.fullmatch(name) and int(name) <= _LARGEST]
    found = sorted((int(name), os.path.join(export_base, name)) for name in numbered)
    # A store that lists by prefix shows the folder "ranker2" as the entry "2" of "ranker".
    return [each for each in found if is_local(export_base) or gfile.exists(each[1])]


def list_models(export_base: str) -> list[tuple[int, str]]:
    """The versions that hold a graph, whether or not the rest is there."""
    return [each for each in list_versions(export_base) if has_graph(each[1])]


def plain_export_of(version_folder: PathLike) -> str | None:
    """The plain export that an exporter made this version from, or None if none was kept."""
    given = as_path(version_folder)
    for version in (
        (os.path.abspath(given), os.path.realpath(given)) if is_local(given) else [given]
    ):
        base, name = os.path.split(version)
        if _NUMBER.fullmatch(name):
            path = _recorded_plain_export(base, int(name), version)
            if path and has_graph(path):
                return path
    return None


def unused_plain_exports(export_base: str) -> Iterator[str]:
    """Those that belong to no version, and that no rollback lists."""
    versions = list_versions(export_base)
    listed = {_recorded_plain_export(export_base, number, path) for number, path in versions}
    folder = os.path.join(export_base, PLAIN_FOLDER)
    for name in list_folder(folder) if gfile.isdir(folder) else ():
        found, path = _PLAIN_NAME.fullmatch(name), os.path.join(folder, name)
        if found and int(found[1]) not in dict(versions) and path not in listed:
            yield path


def _recorded_plain_export(export_base: str, number: int, version: str) -> str | None:
    """None unless the name is one of ours: it comes from a file."""
    with contextlib.suppress(InputError):
        name = (own_record(version, number) or VersionRecord()).plain_export
        if name and _PLAIN_NAME.fullmatch(name):
            return os.path.join(export_base, PLAIN_FOLDER, name)
    return None


def existing_base(export_base: PathLike) -> str:
    refuse_dangling_link(base := as_path(export_base))
    if not gfile.isdir(base) or has_graph(base):
        raise InputError(
            f"{base} is not a folder of versions. Pass the folder that a server gets as "
            "--model_base_path."
        )
    return base


def check_export_base(export_base: str) -> None:
    """Refuses, before any work is done, what could not be published to."""
    check_destination(export_base)
    if is_local(export_base) and os.path.lexists(export_base) and not os.path.isdir(export_base):
        raise InputError(f"{export_base} is a file. Pass the folder that holds the versions.")
    if has_graph(export_base):
        raise InputError(
            f"{export_base} is a SavedModel itself. Pass the folder that holds the versions, "
            "which a server gets as --model_base_path."
        )
    highest_number(export_base)


def add_version(
    staged: str, export_base: str, record: VersionRecord, plain_export: str | None = None
) -> str:
    """Moves a finished folder to a number that the base never had. Returns its path.

    The caller holds the base's lock. `staged` and `plain_export` are what `uploaded` gave.
    """
    if not has_graph(staged):
        raise InputError(f"The staged version was deleted from {export_base}. Publish it again.")
    number, kept = _take_number(export_base, highest_number(export_base)), None
    try:
        if plain_export:
            # Unlike the number alone, this fits no version that was copied in from another base.
            name = f"{number}-{uuid.uuid4().hex[:8]}"
            record = dataclasses.replace(record, plain_export=name)
            kept = os.path.join(export_base, PLAIN_FOLDER, name)
            gfile.makedirs(os.path.dirname(kept))
            reveal(plain_export, kept)
        while True:
            write_record(staged, record, number)
            with contextlib.suppress(FileExistsError):  # A writer without the lock was faster.
                reveal(staged, destination := os.path.join(export_base, str(number)))
                return destination
            number = _take_number(export_base, number)
    except Exception:
        if kept:
            remove_tree(kept)
        raise


def _take_number(export_base: str, above: int) -> int:
    number = max([above, *(existing for existing, _ in list_versions(export_base))]) + 1
    if number > _LARGEST:
        raise InputError(f"{export_base} has used the largest version number. Use another folder.")
    record_number(export_base, number)  # Before its use: a crash may skip a number, not repeat it.
    return number


def contains(folder: str, path: str) -> bool:
    """Whether `path` is `folder` or lies inside it."""
    outer, inner = (os.path.realpath(p) if is_local(p) else p for p in (folder, path))
    return PurePath(inner).is_relative_to(outer)
