"""`finalizer inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

import finalizer
from finalizer.cli.common import AllOption, Call, ImportOption, command
from finalizer.cli.rewrite_printing import print_finalize_report
from finalizer.release.options.commands import InspectArguments


@command(InspectArguments, ImportOption, AllOption)
def inspect(
    call: Call,
    curl: Annotated[
        bool, typer.Option("--curl", help="Print only a curl request that the model answers.")
    ] = False,
    url: Annotated[
        str, typer.Option(help="For --curl: the server's REST address.")
    ] = "http://localhost:8501",
    model_name: Annotated[
        str, typer.Option(help="For --curl: the model's name on that server.")
    ] = "default",
    signature: Annotated[
        str | None,
        typer.Option(
            help="For --curl: the signature. By default serving_default, or the only one."
        ),
    ] = None,
) -> None:
    """Show what finalize would fold and rewrite. Write nothing."""
    given = call.given(InspectArguments)
    if curl:
        from finalizer.release.curl import curl_request
        from finalizer.training.sources.opening import Sources

        with Sources(targets=()) as sources:
            model, tags = sources.saved_model(given["model"]), given.get("tags")
            request = curl_request(model, tags, given.get("inputs"), signature, url, model_name)
        call.show(request, lambda: typer.echo(request.command))
        return
    report = finalizer.inspect(**given)
    call.show(report, lambda: print_finalize_report(report, call.everything))
