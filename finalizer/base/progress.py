"""How long work reports itself: a logger, and progress bars when the command line asks."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from finalizer.base.text import printable

Item = TypeVar("Item")
Tracker = Callable[[Sequence[Any], str], Iterable[Any]]

log = logging.getLogger("finalizer")
IN_REPORT = "in_report"  # Marks a log record that a command leaves out, since it prints the report.

# The environment in which TensorFlow's and gRPC's native code logs nothing.
QUIET_LOGS = {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE"}

_tracker: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def _as_text(record: logging.LogRecord) -> bool:
    """A training program's log reaches a terminal too."""
    if (shown := printable(message := record.getMessage())) != message:
        record.msg, record.args = shown, ()
    return True


log.addFilter(_as_text)


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    """Yields `items`, behind a progress bar if one is installed."""
    tracker = _tracker.get()
    return tracker(items, description) if tracker else items


@contextlib.contextmanager
def tracking_with(tracker: Tracker) -> Iterator[None]:
    token = _tracker.set(tracker)
    try:
        yield
    finally:
        _tracker.reset(token)
