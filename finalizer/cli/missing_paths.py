"""Finds a mistyped local path before TensorFlow is imported, which takes seconds."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import typer

from finalizer.base.errors import InputError
from finalizer.cli.sources import options_in
from finalizer.serving.embedded.flags import parse_flags
from finalizer.storage.files import as_path, refuse_dangling_link

_MODEL = "the folder that holds saved_model.pb, or a Keras file"
_CHECKPOINT = "a model folder, or a checkpoint prefix such as model_dir/model.ckpt-100"
_WANTED = {
    **dict.fromkeys(("source", "model", "reference"), _MODEL),
    **dict.fromkeys(("root_certificates", "private_key", "certificate_chain"), "a PEM file"),
    "inputs": "a file of requests",
}
_NO_LOCAL_PATH = re.compile(r"^[\w+.-]{2,}:/|-----BEGIN")


def refuse_missing_paths(context: typer.Context) -> None:
    """Whatever is there, such as a checkpoint with that prefix, is for the library to judge."""
    for given, wanted in _paths_to_read(context):
        if given and not _NO_LOCAL_PATH.search(given):
            refuse_dangling_link(path := as_path(given))
            if _is_missing(path) and _is_missing(f"{path}.index"):
                raise InputError(f"{path} does not exist. Pass {wanted}.")


def _paths_to_read(context: typer.Context) -> Iterator[tuple[str | None, str]]:
    given = context.params
    yield from ((given.get(name), wanted) for name, wanted in _WANTED.items())
    yield from ((each.partition("=")[2], "the asset's file") for each in given.get("assets") or ())
    yield from ((each, _CHECKPOINT) for each in given.get("checkpoints") or ())
    for flag, value in options_in(given.get("arguments") or ()):
        if flag != "--map" and not value.startswith("-"):
            yield value, _CHECKPOINT if flag else "the model folder"
    if context.command.name == "serve":
        flags = parse_flags(context.args)
        yield flags.model_config_file or flags.model_base_path, "an existing path"


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
