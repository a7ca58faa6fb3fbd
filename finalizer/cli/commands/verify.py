"""`finalizer verify`."""

from __future__ import annotations

import finalizer
from finalizer.check.report import VerifyReport
from finalizer.cli.check_printing import print_failed_check, print_verify_report
from finalizer.cli.common import AllOption, Call, ImportOption, command
from finalizer.release.options.commands import VerifyArguments


@command(VerifyArguments, ImportOption, AllOption)
def verify(call: Call) -> None:
    """Serve a model and compare its answers with a reference's."""
    with call.showing_failure(VerifyReport, lambda each: print_failed_check(each, call.everything)):
        report = finalizer.verify(**call.given(VerifyArguments))
    call.show(report, lambda: print_verify_report(report, call.everything))
