"""Turns a failed write into one message, which names the user's folder and none of our own."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from finalizer.base.errors import FinalizerError, InputError
from finalizer.storage import gfile

# TensorFlow and h5py pass on the system's words, but not its error number.
_NO_SPACE = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_REFUSED = tuple(map(os.strerror, (errno.EROFS, errno.ENAMETOOLONG, errno.EIO)))
_CHECKPOINT_PARTS = re.compile(r"_temp_\w{32}[^\s;]*")  # Where `write_checkpoint` stages.
_FILE_ERRORS = (
    "NotFoundError",
    "PermissionDeniedError",
    "UnauthenticatedError",
    "UnavailableError",
)


class NoSpaceError(InputError):
    """A disk or a quota is full."""


@contextlib.contextmanager
def naming_a_full_disk(folder: str) -> Iterator[None]:
    """A full disk is the true cause of an error, whatever a caller in between made of it."""
    try:
        yield
    except NoSpaceError:
        raise
    except Exception as error:
        for text in map(str, _causes(error)):
            if cause := next((each for each in _NO_SPACE if each in text), None):
                raise NoSpaceError(_no_space(folder, text, cause)) from error
        raise


@contextlib.contextmanager
def writing_in(folder: str) -> Iterator[None]:
    """Raises InputError for any fault of the file system. Other errors pass as they are."""
    try:
        with naming_a_full_disk(folder):
            yield
    except gfile.failures() as error:
        text = _CHECKPOINT_PARTS.sub("", _text_of(error)).rstrip(".")
        is_of_a_file = isinstance(error, (OSError, *gfile.errors(*_FILE_ERRORS)))
        if not is_of_a_file and not any(each in text for each in _REFUSED):
            raise
        raise InputError(
            f"Nothing was written in {folder}: {text}. Check the path and the permissions."
        ) from error


@contextlib.contextmanager
def shown_as(scratch: str, label: str) -> Iterator[None]:
    """In an error and its report, `label` stands for the folders in `scratch`, soon to be gone."""
    pattern = re.compile(rf"{re.escape(scratch)}(/\w+)?")

    def rename(text: str) -> str:
        return pattern.sub(lambda _: label, text)

    try:
        yield
    except FinalizerError as error:
        error.args, error.report = (rename(str(error)),), _renamed(error.report, rename)
        error.progress = _renamed(error.progress, rename)
        raise


def _text_of(error: Exception) -> str:
    if isinstance(error, OSError):
        return str(error)
    from finalizer.runtime.session import error_text

    return error_text(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _no_space(folder: str, text: str, cause: str) -> str:
    temporary = tempfile.gettempdir()
    names_folder = folder in text or os.path.abspath(folder) in text
    if folder == temporary or (temporary in text and not names_folder):
        return f"Cannot write in {temporary}: {cause}. Free some space, or set TMPDIR."
    return f"Cannot write in {folder}: {cause}. Free some space, or choose another folder."


def _renamed(value: Any, rename: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return rename(value)
    if isinstance(value, list):
        return [_renamed(item, rename) for item in value]
    if isinstance(value, dict):
        return {key: _renamed(item, rename) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init and field.repr]
        return dataclasses.replace(value, **{n: _renamed(getattr(value, n), rename) for n in names})
    return value
