"""The plain exports that an exporter's versions were made from, kept so that they can be refreshed.

They lie beside the versions, so that a version stays small. A version's record names its own.
"""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Collection, Iterator

import tensorflow as tf

from finalizer.storage.files import list_folder

# Hidden, since scripts often take the last name in a base for its newest version.
FOLDER = ".plain-exports"
_NAME = re.compile(r"([0-9]+)-[0-9a-f]{8}")


def new_name(number: int) -> str:
    """Unlike the number alone, this fits no version that was copied in from another base."""
    return f"{number}-{uuid.uuid4().hex[:8]}"


def path_of(export_base: str, name: str | None) -> str | None:
    """None unless the name is one of ours: it comes from a file."""
    return os.path.join(export_base, FOLDER, name) if name and _NAME.fullmatch(name) else None


def unused(export_base: str, numbers: Collection[int], names: Collection[object]) -> Iterator[str]:
    """Those that belong to no version of `numbers`, and that no rollback lists in `names`."""
    folder = os.path.join(export_base, FOLDER)
    for name in list_folder(folder) if tf.io.gfile.isdir(folder) else ():
        if (found := _NAME.fullmatch(name)) and int(found[1]) not in numbers and name not in names:
            yield os.path.join(folder, name)
