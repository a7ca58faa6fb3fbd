"""What every command shares: options, quiet start-up, progress, and errors as exit statuses."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from finalizer.base.errors import FinalizerError, InputError
from finalizer.base.progress import IN_REPORT, QUIET_LOGS, log, tracking_with
from finalizer.cli.terminal import console as console
from finalizer.cli.terminal import progress_bar

SERVER_HELP = (
    "What serves the model: container (TF Serving's image), binary "
    "(tensorflow_model_server), embedded (finalizer's own), or auto (the first that is present)."
)

Json = Annotated[bool, typer.Option("--json", help="Print only the full report, as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show TensorFlow's own messages.")]
Tags = Annotated[
    str | None,
    typer.Option(
        "--tags",
        metavar="A,B",
        help="The comma-separated tags of the graph to use. [default: serve]",
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="PACKAGE", help="Import a package that adds ops or a file system."
    ),
]
Inputs = Annotated[
    str | None,
    typer.Option(
        "--inputs", metavar="FILE", help="A file of requests: .npz, .npy, JSON, CSV or TFRecord."
    ),
]
Server = Annotated[str, typer.Option("--server", metavar="KIND", help=SERVER_HELP)]
Images = Annotated[
    list[str] | None,
    typer.Option("--image", metavar="NAME", help="A container image to check on. Repeatable."),
]
NoVerify = Annotated[
    bool, typer.Option("--no-verify", help="Skip serving the result and checking its answers.")
]


@contextlib.contextmanager
def command(
    *, verbose: bool, as_json: bool = False, imports: Iterable[str] | None = None
) -> Iterator[None]:
    """Wraps the body of a command, which imports the library only once inside."""
    try:
        with _logging_to_stderr(), _exit_on_sigterm(), tracking_with(progress_bar):
            _import_tensorflow(verbose)
            for package in imports or ():
                _import_package(package)
            yield
    except FinalizerError as error:
        if as_json:
            report = error.report.to_dict() if error.report else {"format_version": 1}
            typer.echo(json.dumps({**report, "error": str(error)}, indent=2))
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(error.exit_status) from None


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler, level, propagate = logging.StreamHandler(sys.stderr), log.level, log.propagate
    handler.addFilter(lambda record: not hasattr(record, IN_REPORT))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into an exception, so that staged files and servers are cleaned up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _import_tensorflow(verbose: bool) -> None:
    if verbose or "tensorflow" in sys.modules:
        return
    os.environ.update(QUIET_LOGS)
    warnings.simplefilter("ignore")
    # Some start-up lines are written straight to the descriptor, whatever the log level.
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
            import tensorflow as tf

            tf.config.list_physical_devices()
    finally:
        os.dup2(saved, 2)
        os.close(saved)
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)


def _import_package(package: str) -> None:
    try:
        importlib.import_module(package)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import {package!r}: {error}. Install it beside finalizer, or check the name."
        ) from error
