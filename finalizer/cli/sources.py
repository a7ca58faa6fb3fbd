"""--from and --map, with which `graft` and `finalize` take variables from checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from finalizer.base.errors import InputError
from finalizer.release.options.replacing import split_pair

Sources = dict[str, dict[str, list[str]]]
WORDS = "finalizer.words"  # Where in its context a `KeepsOrder` command finds them.

From = Annotated[
    list[str] | None,
    typer.Option(
        "--from",
        metavar="CHECKPOINT",
        help="Take variables from a checkpoint prefix, a model folder, a SavedModel or a Keras "
        "file. Repeatable.",
    ),
]
Map = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="SOURCE=TARGET",
        help="Load this scope or variable of the preceding --from into TARGET. An empty side "
        "means the whole model. Repeatable.",
    ),
]


class KeepsOrder(TyperCommand):
    """A --map belongs to the --from before it, and the option parser does not keep that order."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[WORDS] = list(args)
        return super().parse_args(ctx, args)


def parse_sources(words: Iterable[str]) -> Sources:
    """The --from and --map options among a command's words."""
    sources: Sources = {}
    scopes = None
    for option, value in options_in(words):
        if option is None:
            continue
        if option == "--from":
            scopes = sources.setdefault(value, {})
        elif scopes is None:
            raise InputError(f"--map {value} has no source. Put --from CHECKPOINT before it.")
        else:
            source, target = split_pair(value, "--map SOURCE=TARGET")
            scopes.setdefault(source, []).append(target)
    for checkpoint, mapped in sources.items():
        if not mapped:
            raise InputError(
                f"--from {checkpoint} needs a --map SOURCE=TARGET after it. "
                "To load everything under the same names, pass --map =."
            )
    return sources


def options_in(arguments: Iterable[str]) -> Iterator[tuple[str | None, str]]:
    """Each --from and --map with its value, in order, and None with each other word."""
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--from", "--map"):
            value = value if equals else next(words, "")
            if not value or value.startswith("--"):
                raise InputError(f"{option} needs a value. See --help.")
            yield option, value
        else:
            yield None, word
