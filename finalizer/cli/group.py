"""What happens before a command's own parser: the options file, and usage errors as JSON."""

from __future__ import annotations

import functools
from typing import Any

import typer

from finalizer.base.errors import InputError
from finalizer.base.imports import importing_tensorflow_with
from finalizer.cli import json_output
from finalizer.cli.options_file.merging import merged
from finalizer.cli.start_up import import_quietly
from finalizer.cli.terminal import PrintsText

_WORDS = "finalizer.command"
_UsageError: Any = typer.BadParameter.__base__  # Typer has no public name for it.


class Commands(PrintsText):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, words = super().resolve_command(ctx, args)
        ctx.meta[_WORDS] = name, words
        found = merged(name or "", words, self.commands)
        ctx.meta[_WORDS], ctx.meta[json_output.OPTIONS_FILE] = (name, found.words), found.path
        if found.keys:
            typer.echo(f"Options from {found.path}: {', '.join(found.keys)}", err=True)
        return name, command, list(found.words)  # The parser empties it.

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            _print_as_json(ctx, error)
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(error.exit_status) from None
        except _UsageError as error:
            _print_as_json(ctx, InputError(error.format_message()))
            raise


def _print_as_json(context: typer.Context, error: InputError) -> None:
    name, words = context.meta.get(_WORDS, ("", ()))
    if "--json" in words and name != "serve":
        with importing_tensorflow_with(functools.partial(import_quietly, may_need_keras=True)):
            json_output.print_failure(context, name, error)
