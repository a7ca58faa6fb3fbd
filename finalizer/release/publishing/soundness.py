"""Whether a version can load. Only one that is not as it was published needs TensorFlow."""

from __future__ import annotations

from finalizer.base.errors import InputError
from finalizer.base.imports import import_tensorflow
from finalizer.storage.versioning.checksums import is_unchanged


def problem_of(version: str, *, read_weights: bool = True) -> str | None:
    """None if it can load. Raises InputError if this process cannot find out."""
    if is_unchanged(version, read_weights=read_weights):
        return None
    import_tensorflow()
    from finalizer.release.loading import why_unloadable

    return why_unloadable(version, read_weights=read_weights)


def known_problem(version: str) -> str | None:
    """A bad version that this process cannot judge must not block the rollback from it."""
    try:
        return problem_of(version)
    except InputError:
        return None
