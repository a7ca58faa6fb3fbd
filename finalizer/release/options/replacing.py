"""The options with which `graft` and `finalize` take new weights and files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from finalizer.base.errors import InputError
from finalizer.base.options import Options, option

if TYPE_CHECKING:
    from finalizer.mapping.rules import Sources
    from finalizer.storage.files import PathLike

_SOURCES = (
    "Checkpoints or SavedModels to take variables from, as {checkpoint: {source_scope: "
    "target_scope}}."
)


def split_pair(text: str, form: str) -> tuple[str, str]:
    left, equals, right = text.partition("=")
    if not equals:
        raise InputError(f"Expected {form}, got {text!r}.")
    return left, right


def _by_name(texts: list[str], flag: str, what: str = "FILE") -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in (split_pair(text, f"{flag} NAME={what}") for text in texts):
        if name in found:
            raise InputError(f"{flag} names {name} twice. Give it once.")
        found[name] = value
    return found


def _parse_values(texts: list[str], flag: str) -> dict[str, Any]:
    import numpy as np
    import tensorflow as tf

    from finalizer.storage.files import as_path

    values = {}
    for name, text in _by_name(texts, flag, "VALUE").items():
        try:
            if text.lower().endswith(".npy"):
                with tf.io.gfile.GFile(as_path(text), "rb") as file:
                    values[name] = np.lib.format.read_array(file, allow_pickle=False)
            else:
                values[name] = json.loads(text)
        except (ValueError, RecursionError, tf.errors.OpError) as error:
            raise InputError(
                f"Cannot read the value for {name} ({error}). Give JSON, such as 0.5, [1, 2] or "
                '"text", or a .npy file of numbers.'
            ) from error
    return values


class _VariableOptions(Options):
    values: Mapping[str, Any] | None = option(
        "Set variables to new values.",
        default=None,
        in_python="A dict of arrays by variable name.",
        in_command="VALUE is JSON or a .npy file.",
        flag="--set",
        metavar="NAME=VALUE",
        repeats=True,
        parse=_parse_values,
    )
    allow_missing: bool = option(
        "If a mapped variable is missing from its checkpoint, keep its value and do not fail.",
        default=False,
    )


class RefreshOptions(_VariableOptions):
    assets: Mapping[str, PathLike] | None = option(
        "Replace vocabularies or other assets, also those inside the graph.",
        default=None,
        in_python="A dict of files by asset name.",
        flag="--asset",
        metavar="NAME=FILE",
        repeats=True,
        parse=_by_name,
    )
    checkpoints: Sources | None = option(
        f"{_SOURCES} A SavedModel's vocabularies come with its variables.", default=None, flag=None
    )


class GraftArguments(_VariableOptions):
    model_dir: PathLike = option(
        "A folder with a checkpoint, in which no training is running.", kw_only=False, flag=None
    )
    sources: Sources | None = option(_SOURCES, default=None, kw_only=False, flag=None)
    dry_run: bool = option(
        "Print the mapping and write nothing.",
        default=False,
        in_python="The present latest checkpoint is returned.",
    )
    include_optimizer: bool = option(
        "Also load the optimizer's slot variables in each scope.", default=False
    )
