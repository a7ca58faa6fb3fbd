"""NumPy's .npy and .npz files, within the size limit and without pickles."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
import zlib
from typing import Any

import numpy as np

from finalizer.base.errors import InputError
from finalizer.inputs.fitting import FORMATS, MAX_BYTES, MAX_STRINGS, refuse_larger, refuse_more

_DAMAGED = (ValueError, EOFError, OSError, RuntimeError, SyntaxError, tokenize.TokenError)
_MAX_ARRAYS = 10_000


def read_npz(path: str, content: bytes) -> Any:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            refuse_more(path, len(members), _MAX_ARRAYS, "arrays")
            refuse_larger(path, sum(member.file_size for member in members), MAX_BYTES)
            if not members or not all(member.filename.endswith(".npy") for member in members):
                raise InputError(
                    f"{path} is a zip file, but not of NumPy arrays. Save a spreadsheet as CSV. "
                    f"{FORMATS}"
                )
            arrays = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                arrays[name] = read_npy(f"{path}, array {name!r}", archive.read(member))
    except (zipfile.BadZipFile, zlib.error, *_DAMAGED) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Save it again.") from None
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays


def read_npy(where: str, content: bytes) -> Any:
    """Reads the header first: NumPy would allocate whatever size that claims."""
    layout, file = np.lib.format, io.BytesIO(content)
    try:
        is_first_version = layout.read_magic(file) == (1, 0)
        read = layout.read_array_header_1_0 if is_first_version else layout.read_array_header_2_0
        shape, _, dtype = read(file)
        if dtype.hasobject:
            raise InputError(
                f"{where} holds pickled objects, which are never loaded: they can run code. "
                "Save strings with dtype=str or dtype=bytes, and a dict with np.savez(**arrays)."
            )
        count = math.prod(filter(None, shape))  # An empty array still has its rows.
        refuse_larger(where, count * max(dtype.itemsize, 1), MAX_BYTES)
        if dtype.kind in "SU":
            refuse_more(where, count, MAX_STRINGS, "strings")
        file.seek(0)
        array = layout.read_array(file, allow_pickle=False)
    except _DAMAGED as error:
        raise InputError(f"{where} is truncated or damaged ({error}). Save it again.") from None
    return {name: array[name] for name in dtype.names} if dtype.names else array
