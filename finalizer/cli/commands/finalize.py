"""`finalizer finalize`."""

from __future__ import annotations

import finalizer
from finalizer.check.options import ThresholdOptions
from finalizer.cli import sources
from finalizer.cli.check_printing import print_failed_check
from finalizer.cli.common import AllOption, Call, ImportOption, command
from finalizer.cli.rewrite_printing import print_finalize_report
from finalizer.release.options.commands import FinalizeArguments


@command(FinalizeArguments, ThresholdOptions, ImportOption, AllOption)
def finalize(call: Call, checkpoints: sources.From = None, maps: sources.Map = None) -> None:
    """Constant-fold and rewrite a model, and check the result.

    The thresholds limit the accuracy that --tables, --products and --top-k may lose.
    """
    with call.showing_failure(
        finalizer.FinalizeReport, lambda failed: print_failed_check(failed.check, call.everything)
    ):
        report = finalizer.finalize(
            **call.given(FinalizeArguments),
            checkpoints=sources.parse_sources(call.context.meta[sources.WORDS]),
            within=call.given(ThresholdOptions),
            measure_latency=True,
        )
    call.show(report, lambda: print_finalize_report(report, call.everything))
