"""`finalizer inspect`."""

from __future__ import annotations

import finalizer
from finalizer.cli.common import AllOption, Call, ImportOption, command
from finalizer.cli.rewrite_printing import print_finalize_report
from finalizer.release.options.commands import InspectArguments


@command(InspectArguments, ImportOption, AllOption)
def inspect(call: Call) -> None:
    """Show what finalize would fold and rewrite. Write nothing."""
    report = finalizer.inspect(**call.given(InspectArguments))
    call.show(report, lambda: print_finalize_report(report, call.everything))
