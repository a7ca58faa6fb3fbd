"""Finds the options file, and reads its table."""

from __future__ import annotations

import difflib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from finalizer.base.errors import InputError
from finalizer.base.options import Options, option
from finalizer.base.units import size_text

_PROJECT_FILE, _TOOL = "pyproject.toml", "finalizer"
_FORMAT_VERSION, _MAX_BYTES = 1, 1 << 20


class FileOptions(Options):
    config: str | None = option(
        f"Take options from this TOML file, in place of [tool.{_TOOL}] in {_PROJECT_FILE}.",
        default=None,
        metavar="FILE",
    )
    unset: list[str] | None = option(
        "Ignore this key of the options file.", default=None, metavar="KEY", repeats=True
    )
    no_config: bool = option("Read no options file.", default=False)


@dataclass(frozen=True)
class OptionsFile:
    path: str
    table: dict[str, Any]


def named_file(path: str) -> OptionsFile:
    """It may hold the options at its top, without the heading."""
    document = _parsed(path, _content(path))
    if not document:
        raise InputError(f"{path} holds no options. To use none, pass --no-config.")
    if "tool" not in document and os.path.basename(path) != _PROJECT_FILE:
        return _checked(path, document.get(_TOOL, document))
    if (found := _in_project(path, document)) is None:
        raise InputError(f"{path} has no [tool.{_TOOL}] table. Add one, or drop --config.")
    return found


def nearest_file() -> OptionsFile | None:
    """From the working folder up to its repository's root. A model's folder is never searched."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        path = os.path.relpath(folder / _PROJECT_FILE)
        # A file that does not speak of us may be in any state.
        content = _content(path) if os.path.isfile(path) and os.access(path, os.R_OK) else b""
        is_about_us = b"finali" in content.replace(b"\0", b"").lower()
        if is_about_us and (found := _in_project(path, _parsed(path, content))):
            if folder != here:
                _require_own(path)
            return found
        if os.path.lexists(folder / ".git"):
            break
    return None


def _require_own(path: str) -> None:
    """Options can import code, and anybody can leave a file in a folder such as /tmp."""
    if hasattr(os, "getuid") and os.stat(path).st_uid not in (0, os.getuid()):
        raise InputError(
            f"{os.path.abspath(path)} belongs to another user, so its options are not used unasked."
            " Pass it with --config if you trust it, or pass --no-config."
        )


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the options file {path}: {cause}.") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} has over {size_text(_MAX_BYTES)}, the limit for an options file.")
    return content


def _parsed(path: str, content: bytes) -> dict[str, Any]:
    try:
        return tomli.loads(content.decode(json.detect_encoding(content)))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Correct it, or pass --no-config."
        ) from None


def _in_project(path: str, document: dict[str, Any]) -> OptionsFile | None:
    """A mistyped heading would turn a gate off in silence."""
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    if _TOOL in tools:
        return _checked(path, tools[_TOOL])
    for prefix, table in (("tool.", tools), ("", document), ("tools.", document.get("tools"))):
        for name in table if isinstance(table, dict) else ():
            if difflib.get_close_matches(name.lower(), [_TOOL], cutoff=0.85):
                raise InputError(f"{path} has [{prefix}{name}]. Did you mean [tool.{_TOOL}]?")
    return None


def _checked(path: str, table: object) -> OptionsFile:
    if not isinstance(table, dict):
        raise InputError(f"In {path}, tool.{_TOOL} must be one table: write [tool.{_TOOL}].")
    version = table.pop("format-version", table.pop("format_version", _FORMAT_VERSION))
    if version != _FORMAT_VERSION:
        raise InputError(
            f"{path} has format-version {version!r}, and this release reads {_FORMAT_VERSION}. "
            "Upgrade tf-finalizer."
        )
    return OptionsFile(path, table)
