"""The `finalizer` command. Nothing here may import TensorFlow: `--help` has to be instant."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import finalizer
from finalizer.cli.commands import (
    bench,
    compare,
    demo,
    finalize,
    graft,
    history,
    inspect,
    predict,
    publish,
    serve,
    verify,
)
from finalizer.cli.group import Commands
from finalizer.cli.sources import KeepsOrder
from finalizer.cli.terminal import TextOnly

app = typer.Typer(
    cls=Commands,
    help="Constant-fold and optimise TensorFlow SavedModels, and check the served answers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"finalizer {finalizer.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(demo.demo)
app.command()(inspect.inspect)
app.command(cls=KeepsOrder)(finalize.finalize)
app.command()(verify.verify)
app.command()(compare.compare)
app.command()(bench.bench)
app.command()(publish.publish)
app.command()(history.versions)
app.command()(history.promote)
app.command()(history.rollback)
app.command(context_settings=serve.CONTEXT_SETTINGS)(serve.serve)
app.command()(predict.predict)
app.command(context_settings=graft.CONTEXT_SETTINGS)(graft.graft)


def main() -> None:
    sys.stderr = TextOnly(sys.stderr)  # A traceback is printed after the command has ended.
    app(prog_name="finalizer")
