"""`finalizer demo`, and how its report is printed."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from finalizer.base.progress import log
from finalizer.check.options import ServerOption
from finalizer.cli.common import Call, command
from finalizer.cli.terminal import bar, console

if TYPE_CHECKING:
    from finalizer.demo.run import DemoReport

_BAR_WIDTH = 40


@command(ServerOption)
def demo(
    call: Call,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the files in this new or empty folder.")
    ] = None,
) -> None:
    """Train, export, check and time a small recommender."""
    from finalizer.demo.run import run_demo

    with _only_the_steps(not call.verbose):
        report = run_demo(out, ServerOption.of(call.given(ServerOption)).server)
    call.show(report, lambda: _print_report(report))


@contextlib.contextmanager
def _only_the_steps(wanted: bool) -> Iterator[None]:
    """The report repeats what the library logs on the way."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not wanted or record.levelno > logging.INFO or hasattr(record, "is_demo_step")

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def _print_report(report: DemoReport) -> None:
    from finalizer.demo import task

    def path(relative: str) -> str:
        return os.path.join(report.out or "", relative)

    _section(
        "1. Training",
        f"A two-tower recommender learns {task.USERS:,} users' ratings of {task.ITEMS:,} items.",
        f"TensorFlow {report.tensorflow}: {report.api}.",
        *(
            f"epoch {number}  loss {loss:.3f}  {_bar(loss, max(report.losses))}"
            for number, loss in enumerate(report.losses, 1)
        ),
    )
    held = "".join(f", and {name} computed from them" for name in report.checkpoint_cached)
    _section("2. Final checkpoint", path(report.checkpoint), f"Holds the trained weights{held}.")
    _section(
        "3. Export",
        path(report.version),
        "A plain export runs the item tower over the whole catalogue for each request.",
        f"This one stores the item vectors, as {', '.join(report.cached)}.",
        f"It drops the {len(report.dropped)} variables that no request reads any more.",
    )
    checked = next(each for each in report.check.signatures if each.name == "serving_default")
    picks = report.recommendation
    _section(
        "4. gRPC check",
        f"{checked.requests} requests to {checked.runtime}, compared with the plain export:",
        *(
            f"{each.name}: {each.status}, max error {each.max_error:.2g}"
            for each in checked.outputs
        ),
        f"Top items for user {picks.user}, whose mean rating is {picks.average_true_rating:.2f}:",
        _row("item", picks.items, "d"),
        _row("predicted", picks.predicted_ratings, ".2f"),
        _row("true rating", picks.true_ratings, ".2f"),
    )
    slowest = max(report.before_ms, report.after_ms)
    _section(
        "5. Latency (median of gRPC requests for one user, to both in turn)",
        f"before {report.before_ms:7.2f} ms  {_bar(report.before_ms, slowest)}",
        f"after  {report.after_ms:7.2f} ms  {_bar(report.after_ms, slowest)}",
        f"Speed-up: {report.before_ms / report.after_ms:.1f}x",
    )
    if report.out is None:
        _section("The files were temporary. To keep them:", "finalizer demo --out DIR")
    else:
        base = shlex.quote(os.path.abspath(os.path.dirname(path(report.version))))
        _section("To serve it:", f"finalizer serve --model_name demo --model_base_path {base}")


def _section(title: str, *lines: str) -> None:
    out = console()
    out.print(f"\n{title}", style="bold", soft_wrap=True)
    for line in lines:
        out.print(f"   {line}", soft_wrap=True)


def _bar(value: float, largest: float) -> str:
    return bar(max(1, round(_BAR_WIDTH * value / largest)))


def _row(heading: str, values: Iterable[float], style: str) -> str:
    return f"  {heading:<11}" + "".join(f"{value:8{style}}" for value in values)
