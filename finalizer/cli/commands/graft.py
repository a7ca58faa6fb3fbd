"""`finalizer graft`."""

from __future__ import annotations

from typing import Annotated

import typer

from finalizer.base.errors import InputError
from finalizer.cli import replacements
from finalizer.cli.common import Json, Verbose, command

# A --map belongs to the --from before it, and the option parser does not keep that order.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}

_USAGE = "MODEL_DIR [--from CHECKPOINT --map SOURCE=TARGET ...]..."


def graft(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL_DIR", help="The model folder, then each --from with its --map options."
        ),
    ],
    settings: replacements.Settings = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the mapping and write nothing.")
    ] = False,
    include_optimizer: Annotated[
        bool, typer.Option("--include-optimizer", help="Load the optimizer's slots too.")
    ] = False,
    allow_missing: replacements.AllowMissing = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Replace a trained model's weights with other checkpoints'.

    Writes a new latest checkpoint in MODEL_DIR, and keeps a copy of the old one.

    \b
    --from CHECKPOINT    A prefix, a model folder or a SavedModel. Repeatable.
    --map SOURCE=TARGET  A scope or variable of the --from before it, and where it
                         goes. Repeatable. An empty side means the whole model.
    """
    with command(verbose=verbose, as_json=as_json):
        from finalizer.release.grafting import graft_checkpoint

        report = graft_checkpoint(
            _model_dir(arguments),
            replacements.parse_sources(arguments),
            replacements.parse_values(settings),
            dry_run=dry_run,
            include_optimizer=include_optimizer,
            allow_missing=allow_missing,
        )
        typer.echo(report.to_json() if as_json else str(report))


def _model_dir(arguments: list[str]) -> str:
    folders = [word for option, word in replacements.options_in(arguments) if option is None]
    if unknown := [word.partition("=")[0] for word in folders if word.startswith("-")]:
        raise InputError(f"There is no option {unknown[0]}. See finalizer graft --help.")
    if len(folders) != 1:
        raise InputError(f"Expected one model folder, got {folders}. Usage: graft {_USAGE}")
    return folders[0]
