"""The numbered version folders under an export base."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import uuid

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.storage import plain_exports
from finalizer.storage.files import (
    GRAPH_FILES,
    PathLike,
    as_path,
    check_destination,
    is_local,
    list_folder,
    move_into_place,
    remove_tree,
)
from finalizer.storage.links import holds, places_behind
from finalizer.storage.numbering import highest_number, locked, record_number
from finalizer.storage.saved_model import is_saved_model
from finalizer.storage.version_record import VersionRecord, own_record, write_record

_NUMBER = re.compile(r"\s*[+-]?[0-9]+\s*")  # What TF Serving takes for a version, file or folder.
_LARGEST = 2**63 - 1


def list_versions(export_base: str) -> list[tuple[int, str]]:
    """The number and path of everything that a server would take for a version, oldest first."""
    if not tf.io.gfile.isdir(export_base):
        return []
    names = list_folder(export_base)
    numbered = [name for name in names if _NUMBER.fullmatch(name) and int(name) <= _LARGEST]
    found = sorted((int(name), os.path.join(export_base, name)) for name in numbered)
    # A store that lists by prefix shows the folder "ranker2" as the entry "2" of "ranker".
    return [each for each in found if is_local(export_base) or tf.io.gfile.exists(each[1])]


def list_models(export_base: str) -> list[tuple[int, str]]:
    """The versions that hold a SavedModel."""
    return [each for each in list_versions(export_base) if is_saved_model(each[1])]


def plain_export_of(version_folder: PathLike) -> str | None:
    """The plain export that an exporter made this version from, or None if none was kept."""
    given = as_path(version_folder)
    for version in (
        (os.path.abspath(given), os.path.realpath(given)) if is_local(given) else [given]
    ):
        base, name = os.path.split(version)
        if _NUMBER.fullmatch(name):
            path = plain_exports.path_of(base, _plain_export_name(version, int(name)))
            if path and is_saved_model(path):
                return path
    return None


def _plain_export_name(version: str, number: int) -> str | None:
    with contextlib.suppress(InputError):
        return (own_record(version, number) or VersionRecord()).plain_export
    return None


def check_keep(keep: object, option: str = "keep") -> None:
    if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int) or keep < 1):
        raise InputError(f"{option} must be 1 or more, or None to keep all; got {keep!r}.")


def check_export_base(export_base: str, keep: int | None = None) -> None:
    """Refuses, before any work is done, what could not be published to."""
    check_keep(keep)
    check_destination(export_base)
    if is_local(export_base) and os.path.lexists(export_base) and not os.path.isdir(export_base):
        raise InputError(f"{export_base} is a file. Pass the folder that holds the versions.")
    if is_saved_model(export_base):
        raise InputError(
            f"{export_base} is a SavedModel itself. Pass the folder that holds the versions, "
            "which a server gets as --model_base_path."
        )
    highest_number(export_base)


def add_version(
    staged: str, export_base: str, record: VersionRecord, plain_export: str | None = None
) -> str:
    """Moves a finished local folder to a number that the base never had. Returns its path.

    `plain_export` is staged too, and is moved first.
    """
    with locked(export_base):
        if record.replaces is not None and _newest_model(export_base) != record.replaces:
            raise InputError(
                f"The versions of {export_base} changed during the rollback, so it was not made. "
                "See `finalizer versions`, and roll back again if that is still needed."
            )
        number, kept = _take_number(export_base, highest_number(export_base)), None
        if plain_export:
            record = dataclasses.replace(record, plain_export=plain_exports.new_name(number))
            kept = plain_exports.path_of(export_base, record.plain_export)
        try:
            if plain_export and kept:
                tf.io.gfile.makedirs(os.path.dirname(kept))
                move_into_place(plain_export, kept)
            while True:
                write_record(staged, record, number)
                destination = os.path.join(export_base, str(number))
                with contextlib.suppress(FileExistsError):  # A writer without the lock was faster.
                    move_into_place(staged, destination)
                    return destination
                number = _take_number(export_base, number)
        except Exception:
            if kept:
                remove_tree(kept)
            raise


def _take_number(export_base: str, above: int) -> int:
    number = max([above, *(existing for existing, _ in list_versions(export_base))]) + 1
    if number > _LARGEST:
        raise InputError(f"{export_base} has had the largest version. Use another base.")
    record_number(export_base, number)  # Before its use: a crash may skip a number, not repeat it.
    return number


def _newest_model(export_base: str) -> int | None:
    return max((number for number, _ in list_models(export_base)), default=None)


def remove_old_versions(export_base: str, keep: int, *, spare: tuple[str, ...] = ()) -> None:
    """Deletes all but the newest `keep` models, except those that `spare` or a kept one needs."""
    with locked(export_base):
        for path in _old_versions(export_base, keep, spare):
            _try_to_remove(path)
        left = list_versions(export_base)
        names = {_plain_export_name(path, number) for number, path in left}
        places = [place for path in spare for place in places_behind(path)]
        for path in plain_exports.unused(export_base, dict(left), names):
            if not any(holds(path, place) for place in places):
                _try_to_remove(path)


def _try_to_remove(path: str) -> None:
    try:
        _remove(path)
    except (FileNotFoundError, tf.errors.NotFoundError):
        return  # Someone else removed it.
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "strerror", error)
        log.warning("The new version is published, but %s was not removed: %s", path, cause)


def _old_versions(export_base: str, keep: int, spare: tuple[str, ...]) -> list[str]:
    models = [path for _, path in list_models(export_base)]
    old = models[:-keep]
    needed = [*models[-keep:], *spare]
    for path in needed:  # Grows while it is read.
        places = list(places_behind(path))
        for version in [each for each in old if any(holds(each, place) for place in places)]:
            old.remove(version)
            needed.append(version)
    return old


def contains(folder: str, path: str) -> bool:
    """Whether `path` is `folder` or lies inside it."""
    outer, inner = (os.path.realpath(p) if is_local(p) else p for p in (folder, path))
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def _remove(version: str) -> None:
    """A server must never find a graph whose variables are gone."""
    if os.path.islink(version):
        os.unlink(version)
    elif is_local(version):
        hidden = os.path.join(os.path.dirname(version), f".finalizer-{uuid.uuid4().hex}")
        os.rename(version, hidden)
        remove_tree(hidden)
    else:
        for name in GRAPH_FILES:
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(os.path.join(version, name))
        remove_tree(version)
