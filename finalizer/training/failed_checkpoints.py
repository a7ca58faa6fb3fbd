"""Where the checkpoint of a training that was not accepted goes, and how an error names it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from finalizer.base.errors import FinalizerError

FAILED_FOLDER = "failed"  # It sorts before "final-", so the last name is never this one.


def kept_at(checkpoint: str | None) -> str:
    return f"This training's checkpoint is kept apart, as {checkpoint}"


@contextlib.contextmanager
def adding_to_errors(line: Callable[[], str | None]) -> Iterator[None]:
    try:
        yield
    except FinalizerError as error:
        if added := line():
            error.args = (f"{error}\n{added}",)
        raise
