"""The size and CRC-32C of each file of a version, taken when it was found to load.

While they hold, it still loads, and nobody needs TensorFlow to tell.
"""

from __future__ import annotations

import os
from pathlib import PurePath

import google_crc32c

from finalizer.base.errors import InputError
from finalizer.storage import gfile
from finalizer.storage.files import PATTERN_CHARACTERS, list_files
from finalizer.storage.versioning.version_record import RECORD_FILE, REPORT_FILE, stored_record

_OURS = (PurePath(RECORD_FILE), PurePath(REPORT_FILE))


def checksums_of(model: str) -> dict[str, str]:
    return {name: _checksum(path) for name, path in _served_files(model).items()}


def is_unchanged(version: str, *, read_weights: bool = True) -> bool:
    """False also if it has no checksums, or cannot be read."""

    def matches(name: str, path: str, stored: str) -> bool:
        if not read_weights and name.startswith("variables/variables.data-"):
            return stored.startswith(f"{gfile.size(path)} ")
        return stored == _checksum(path)

    if PATTERN_CHARACTERS.intersection(version):  # No weights load from such a path.
        return False
    try:
        record, paths = stored_record(version), _served_files(version)
        stored = record.checksums if record else None
        if not stored or stored.keys() != paths.keys():
            return False
        return all(matches(name, path, str(stored[name])) for name, path in paths.items())
    except gfile.failures(InputError):
        return False


def _served_files(model: str) -> dict[str, str]:
    names = (name for name in list_files(model) if PurePath(name) not in _OURS)
    return {PurePath(name).as_posix(): os.path.join(model, name) for name in names}


def _checksum(path: str) -> str:
    size = crc = 0
    for chunk in gfile.chunks(path):
        size, crc = size + len(chunk), google_crc32c.extend(crc, chunk)
    return f"{size} {crc:08x}"
