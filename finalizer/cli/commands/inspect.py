from __future__ import annotations

from typing import Annotated

import typer

import finalizer
from finalizer.base.units import parse_size
from finalizer.cli import common, rewriting
from finalizer.cli.commands.verify import Everything
from finalizer.cli.rewrite_printing import print_finalize_report


def inspect(
    model: Annotated[str, typer.Argument(help="A SavedModel folder.")],
    inputs: common.Inputs = None,
    exact: rewriting.Exact = False,
    force: rewriting.Force = None,
    forbid: rewriting.Forbid = None,
    max_growth: rewriting.MaxGrowth = None,
    tags: common.Tags = None,
    imports: common.Imports = None,
    everything: Everything = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Show what finalize would cache, and what it would not."""
    with common.command(verbose=verbose, as_json=as_json, imports=imports):
        report = finalizer.inspect(
            model,
            inputs=inputs,
            tags=tags,
            exact=exact,
            force=force or (),
            forbid=forbid or (),
            max_growth_bytes=parse_size(max_growth),
        )
        if as_json:
            typer.echo(report.to_json())
        else:
            print_finalize_report(report, everything)
