"""The `finalizer` command. Nothing here may import TensorFlow: `--help` has to be instant."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Annotated

import typer

import finalizer

app = typer.Typer(
    help="Compute a model's weights-only tensors once, and prove the served answers right.",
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


for _name in ("demo", "inspect", "finalize", "verify", "publish", "serve", "predict", "graft"):
    if importlib.util.find_spec(f"finalizer.cli.{_name}"):
        _module = importlib.import_module(f"finalizer.cli.{_name}")
        _settings = getattr(_module, "CONTEXT_SETTINGS", None)
        app.command(_name, context_settings=_settings)(getattr(_module, _name))


def main() -> None:
    app(prog_name="finalizer")
