"""The line that says how `finalize` changed the latency."""

from __future__ import annotations

from finalizer.base.units import milliseconds_text
from finalizer.check.report import VerifyReport


def latency_lines(report: VerifyReport) -> list[str]:
    """One for each timed signature. Signatures that share a timing share a line."""
    names: dict[str, dict[str, None]] = {}
    for each in report.signatures:
        if each.speedup and each.reference_ms and each.model_ms:
            text = (
                f"{each.speedup.as_speedup()}. {milliseconds_text(each.reference_ms)} -> "
                f"{milliseconds_text(each.model_ms)} in a session, for {each.timed_request}"
            )
            names.setdefault(text, {})[each.name] = None
    return [f"Latency of {', '.join(each)}: {text}" for text, each in names.items()]
