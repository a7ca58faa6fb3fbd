"""`finalizer graft`."""

from __future__ import annotations

from typing import Annotated

import typer

from finalizer.base.errors import InputError
from finalizer.cli.common import Call, ImportOption, command
from finalizer.cli.sources import options_in, parse_sources
from finalizer.release.options.replacing import GraftArguments

# A --map belongs to the --from before it, and the option parser does not keep that order.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}

_USAGE = "MODEL_DIR [--from CHECKPOINT --map SOURCE=TARGET ...]..."


@command(GraftArguments, ImportOption)
def graft(
    call: Call,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL_DIR", help="The model folder, then each --from with its --map options."
        ),
    ],
) -> None:
    """Replace a trained model's weights with other checkpoints'.

    Writes a new latest checkpoint in MODEL_DIR, and keeps a copy of the old one.

    \b
    --from CHECKPOINT    Take variables from a checkpoint prefix, a model folder,
                         a SavedModel or a Keras file. Repeatable.
    --map SOURCE=TARGET  Load this scope or variable of the preceding --from into
                         TARGET. An empty side means the whole model. Repeatable.
    """
    from finalizer.training.sources.functions import graft_checkpoint

    folder, sources = _model_dir(arguments), parse_sources(arguments)
    report = graft_checkpoint(GraftArguments(folder, sources, **call.given(GraftArguments)))
    call.show(report, lambda: typer.echo(str(report)))


def _model_dir(arguments: list[str]) -> str:
    folders = [word for option, word in options_in(arguments) if option is None]
    if unknown := [word.partition("=")[0] for word in folders if word.startswith("-")]:
        raise InputError(f"There is no option {unknown[0]}. See finalizer graft --help.")
    if len(folders) != 1:
        raise InputError(f"Expected one model folder, got {folders}. Usage: graft {_USAGE}")
    return folders[0]
