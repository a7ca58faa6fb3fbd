"""`finalizer serve`: the embedded server, with tensorflow_model_server's flags."""

from __future__ import annotations

import time

import typer

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.cli.common import Call, ImportOption, VerboseOption, running
from finalizer.cli.flags import with_flags
from finalizer.serving.embedded.flags import flags_help, parse_flags

# Typer cannot read `--flag=false`, so the server's own parser gets those flags.
CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}

_SUMMARY = """Serve models in place of TF Serving, in development.

It speaks gRPC and REST, and takes these flags of tensorflow_model_server, with these defaults:
"""


@with_flags(ImportOption, VerboseOption)
def serve(context: typer.Context) -> None:
    try:
        flags = parse_flags(context.args)
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(error.exit_status) from None
    with running(Call(context)):
        from finalizer.serving.embedded.manager import serving

        with serving(flags) as address:
            log.info("finalizer's embedded server is listening on %s", address)
            while True:
                time.sleep(0.2)  # Short, since another thread may be the one to get a signal.


serve.__doc__ = f"{_SUMMARY}\n\b\n" + "\n".join(f"{flag}\n    {use}" for flag, use in flags_help())
