"""Remembers the highest version number that a base has had, outside the base's listing.

The record is an extended attribute of the base, which needs no writable parent and moves with the
folder. Where there are no such attributes, it is a hidden file beside the base.
"""

from __future__ import annotations

import contextlib
import json
import os

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.storage import gfile
from finalizer.storage.files import is_local
from finalizer.storage.small_files import write_atomically

ATTRIBUTE = "user.finalizer.versions"
_FORMAT_VERSION = 1


def highest_number(base: str) -> int:
    """0 if there is no record."""
    numbers = [0]
    if _may_have_attributes(base):
        with contextlib.suppress(OSError):
            numbers.append(_parse(os.getxattr(base, ATTRIBUTE), f"{ATTRIBUTE} of {base}"))
    path = _file_beside(base)
    with contextlib.suppress(*gfile.failures()):
        numbers.append(_parse(gfile.read(path), path))
    return max(numbers)


def record_number(base: str, number: int) -> None:
    record = json.dumps({"format_version": _FORMAT_VERSION, "highest": number})
    if _may_have_attributes(base):
        with contextlib.suppress(OSError):
            os.setxattr(base, ATTRIBUTE, record.encode())
            if not os.path.exists(_file_beside(base)):
                return
    try:
        write_atomically(_file_beside(base), record)
    except gfile.failures() as error:
        log.warning(
            "Cannot record the version number beside %s (%s). Do not delete the newest version: "
            "its number would be used again. Use `finalizer rollback`.",
            base,
            gfile.cause_of(error),
        )


def _may_have_attributes(base: str) -> bool:
    return is_local(base) and hasattr(os, "setxattr")


def _file_beside(base: str) -> str:
    parent, name = os.path.split(os.path.realpath(base) if is_local(base) else base)
    if not is_local(base) and is_local(parent):  # The root of a bucket has nothing beside it.
        return os.path.join(base, ".finalizer-versions.json")
    return os.path.join(parent, f".{name}.finalizer-versions.json")


def _parse(content: bytes, where: str) -> int:
    try:
        record = json.loads(content)
        if record["format_version"] != _FORMAT_VERSION:
            raise InputError(
                f"Cannot read the highest version number from {where}: its format is from a newer "
                "release. Upgrade tf-finalizer, or delete that record to continue from the "
                "highest existing version."
            )
        return int(record["highest"])
    except (ValueError, KeyError, TypeError):
        # Refusing would block a rollback, and bring no number back.
        log.warning(
            "%s is damaged, so numbering continues from the highest existing version.", where
        )
        return 0
