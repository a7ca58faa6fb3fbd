"""`finalizer publish`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import typer

from finalizer.check.report import VerifyReport
from finalizer.cli.check_printing import print_failed_check, print_verify_report
from finalizer.cli.commands.compare import print_compare_report
from finalizer.cli.commands.history import labels_text
from finalizer.cli.common import AllOption, Call, ImportOption, command
from finalizer.measure.drift.report import CompareReport
from finalizer.release.options.commands import PublishArguments

if TYPE_CHECKING:
    from finalizer.release.publishing.reports import PublishReport


@command(PublishArguments, ImportOption, AllOption)
def publish(call: Call) -> None:
    """Check a model, and make it the next version that servers load.

    With a threshold, the model is also compared with the version in service, as by
    `compare`, and is not published if it misses the threshold.
    """
    from finalizer.training.sources.functions import publish_and_report

    given = PublishArguments.of(call.given(PublishArguments))
    with (
        call.showing_failure(VerifyReport, lambda each: print_failed_check(each, call.everything)),
        call.showing_failure(CompareReport, print_compare_report),
    ):
        report = publish_and_report(given)
    call.show(report, lambda: _print_report(report, given, call.everything))


def _print_report(report: PublishReport, given: PublishArguments, everything: bool) -> None:
    if report.check:
        print_verify_report(report.check, everything)
    if report.gate:
        print_compare_report(report.gate)
    if report.warmup == "written" and given.warmup == "real":
        typer.echo(f"The warmup file holds requests from {given.inputs}.")
    typer.echo(f"Published {report.version}{'' if report.check else ' without a check'}")
    if report.labels:
        typer.echo(labels_text(report.labels))
