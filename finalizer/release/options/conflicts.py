"""Options that cannot do without the check, or without real requests."""

from __future__ import annotations

import dataclasses

from finalizer.base.errors import InputError
from finalizer.check.options import CheckOptions
from finalizer.check.thresholds import Thresholds
from finalizer.rewrite.options import RewriteOptions


def refuse_conflicts(options: RewriteOptions, checks: CheckOptions | None) -> None:
    thresholds_for(options, checks)
    require_requests_to_tune(options, checks)


def thresholds_for(options: RewriteOptions, checks: CheckOptions | None) -> Thresholds:
    """Refuses options that give up precision with nothing to measure the loss by."""
    known = [each.name for each in dataclasses.fields(Thresholds)]
    if unknown := [name for name in options.within or () if name not in known]:
        raise InputError(f"within has no key {unknown[0]!r}. Its keys are {', '.join(known)}.")
    thresholds = Thresholds(**(options.within or {}))
    if not options.is_lossy:
        if thresholds:
            raise InputError(
                "A threshold (within=) bounds what --tables and --products may lose. Add one of "
                "them, or drop it."
            )
        return thresholds
    what = "--tables (tables=)" if options.tables else "--products (products=)"
    if checks is None:
        raise InputError(f"{what} has to measure what it loses. Drop --no-verify (verify=False).")
    if checks.inputs is None:
        raise InputError(
            f"{what} measures its loss on real requests. Give them with --inputs FILE (inputs=)."
        )
    if not thresholds:
        raise InputError(
            f"{what} changes the answers, so say how far: --max-drift, --min-cosine, "
            '--min-agreement or --min-overlap, or in Python within={"min_cosine": 0.999}.'
        )
    return thresholds


def require_requests_to_tune(options: RewriteOptions, checks: CheckOptions | None) -> None:
    if options.tune and checks is None:
        raise InputError("--tune (tune=) checks what it keeps. Drop --no-verify (verify=False).")
    if options.tune and checks and checks.inputs is None:
        raise InputError(
            "--tune (tune=) times real requests. Give them with --inputs FILE (inputs=)."
        )
