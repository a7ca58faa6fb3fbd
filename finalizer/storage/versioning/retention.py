"""Deletes old versions, and what dead publishers left in an object store."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import islice

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.base.walk import walk
from finalizer.storage import scratch
from finalizer.storage.files import is_local, list_folder, remove_tree
from finalizer.storage.links import holds, places_behind, places_linked_from
from finalizer.storage.locks import locked
from finalizer.storage.saved_model import is_saved_model
from finalizer.storage.versioning import uploads
from finalizer.storage.versioning.deployments import versions_in_use
from finalizer.storage.versioning.version_record import own_record
from finalizer.storage.versioning.versions import (
    PLAIN_FOLDER,
    list_models,
    list_versions,
    unused_plain_exports,
)


def remove_old_versions(
    export_base: str, keep: int, can_load: Callable[[str], bool], *, spare: tuple[str, ...] = ()
) -> None:
    """Deletes the models before the newest `keep` that can load, unless something needs them."""
    try:
        # Without the lock, since it reads weights. A version that appears meanwhile only adds one.
        models = list_models(export_base)
        loadable = (number for number, path in reversed(models) if can_load(path))
        oldest_kept = next(islice(loadable, keep - 1, None), None) if len(models) > keep else None
        with locked(export_base):
            in_use = versions_in_use(export_base)
            older = [each for each in models if oldest_kept is not None and each[0] < oldest_kept]
            old = [path for number, path in older if number not in in_use]
            needed = _needed_places(export_base, old, spare)
            _remove_unneeded(old, needed)
            _remove_unneeded(unused_plain_exports(export_base), needed)
    except InputError as error:
        log.warning("The new version is published, but no old one was removed. %s", error)


def _needed_places(export_base: str, old: list[str], spare: tuple[str, ...]) -> list[str]:
    """What `spare` or a link in the base leads to. An old version among those keeps its own too."""
    behind = functools.cache(places_behind)
    places = [place for path in spare for place in behind(path)]
    for name in list_folder(export_base) if is_local(export_base) else ():
        if (path := os.path.join(export_base, name)) not in old and not scratch.is_scratch(name):
            places += behind(path) if is_saved_model(path) else places_linked_from(path)
    return list(
        walk(places, lambda at: (p for each in old if holds(each, at) for p in behind(each)))
    )


def remove_broken_uploads(export_base: str) -> None:
    """In an object store, a killed publisher leaves a hidden folder, or a number with no graph."""
    if is_local(export_base):
        return
    with contextlib.suppress(tf.errors.OpError):
        for name in filter(scratch.is_abandoned_by_name, list_folder(export_base)):
            remove_tree(os.path.join(export_base, name))
        for number, path in list_versions(export_base)[:-1]:
            with contextlib.suppress(InputError, ValueError):
                record = None if is_saved_model(path) else own_record(path, number)
                written = datetime.fromisoformat(record.time or "") if record else None
                if written and scratch.is_long_ago(written.timestamp()):
                    remove_tree(path)


def _remove_unneeded(paths: Iterable[str], needed: list[str]) -> None:
    for path in paths:
        try:
            if not any(holds(path, place) for place in needed):
                _remove(path)
        except (FileNotFoundError, tf.errors.NotFoundError):
            continue  # Someone else removed it.
        except (OSError, tf.errors.OpError) as error:
            cause = getattr(error, "strerror", error)
            log.warning("The new version is published, but %s was not removed: %s", path, cause)


def _remove(version: str) -> None:
    """A server must never find a graph whose variables are gone."""
    if os.path.islink(version):
        os.unlink(version)
    elif is_local(version):
        # Into the base, also for a plain export: the next publisher there ends a killed one's work.
        base = os.path.dirname(version).removesuffix(PLAIN_FOLDER)
        os.rename(version, hidden := os.path.join(base, scratch.new_name()))
        remove_tree(hidden)
    else:
        uploads.remove_from_store(version)
