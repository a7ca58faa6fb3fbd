"""What every command shares: options, quiet start-up, progress, and errors as exit statuses."""

from __future__ import annotations

import contextlib
import functools
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import typer

from finalizer.base.errors import CheckError, FinalizerError
from finalizer.base.imports import import_tensorflow, importing_tensorflow_with
from finalizer.base.options import Options, option
from finalizer.base.progress import IN_REPORT, log, tracking_with
from finalizer.base.reports import Report
from finalizer.cli import flags, json_output
from finalizer.cli.missing_paths import refuse_missing_paths
from finalizer.cli.start_up import import_package, import_quietly
from finalizer.cli.terminal import progress_bar

Shown = TypeVar("Shown", bound=Report)

_WITHOUT_TENSORFLOW = ("versions", "promote", "rollback")  # Unless a version or a path needs it.


class ImportOption(Options):
    imports: list[str] | None = option(
        "Import a Python package that registers custom ops, Keras layers or a file system.",
        default=None,
        flag="--import",
        metavar="PACKAGE",
        repeats=True,
    )


class AllOption(Options):
    everything: bool = option(
        "Print the whole report, not a summary of one screen.", default=False, flag="--all"
    )


class JsonOption(Options):
    as_json: bool = option("Print only the full report, as JSON.", default=False, flag="--json")


class VerboseOption(Options):
    verbose: bool = option("Show TensorFlow's own log messages.", default=False)


class Call:
    """One run of a command."""

    def __init__(self, context: typer.Context) -> None:
        self.context, self.imports = context, context.params.get("imports") or ()
        self.as_json, self.everything, self.verbose = (
            bool(context.params.get(name)) for name in ("as_json", "everything", "verbose")
        )

    def given(self, kind: type[Options]) -> dict[str, Any]:
        return flags.given(self.context, kind)

    def show(self, report: Report, as_text: Callable[[], None]) -> None:
        if self.as_json:
            json_output.print_report(self.context, report)
        else:
            as_text()

    @contextlib.contextmanager
    def showing_failure(self, kind: type[Shown], show: Callable[[Shown], None]) -> Iterator[None]:
        """Shows how far a failed check got, above its error."""
        try:
            yield
        except CheckError as error:
            if isinstance(error.report, kind) and not self.as_json:
                show(error.report)
            raise


def command(*kinds: type[Options]) -> Callable[[flags.Command], flags.Command]:
    """For a function of a `Call`. It gets the flags of `kinds`, --json and --verbose."""

    def decorate(function: flags.Command) -> flags.Command:
        @functools.wraps(function)
        def run(context: typer.Context, **own: Any) -> None:
            with running(call := Call(context)):
                function(call, **own)

        return flags.with_flags(*kinds, JsonOption, VerboseOption)(run)

    return decorate


@contextlib.contextmanager
def running(call: Call) -> Iterator[None]:
    """Wraps the body of a command, which imports the library only once inside."""
    name = call.context.command.name or ""
    importer = functools.partial(
        import_quietly, may_need_keras=bool(call.imports) or name == "demo"
    )
    with contextlib.nullcontext() if call.verbose else importing_tensorflow_with(importer):
        try:
            with _logging_to_stderr(), _exit_on_sigterm(), tracking_with(progress_bar):
                if "tensorflow" not in sys.modules:
                    refuse_missing_paths(call.context)
                if call.imports or name not in _WITHOUT_TENSORFLOW:
                    import_tensorflow()
                for package in call.imports:
                    import_package(package)
                yield
        except FinalizerError as error:
            if call.as_json:
                json_output.print_failure(call.context, name, error)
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
