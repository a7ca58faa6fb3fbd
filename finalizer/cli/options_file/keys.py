"""A key is a flag without its dashes. Its value in a file becomes that flag's words."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from finalizer.base.errors import InputError
from finalizer.serving.embedded.flags import Flags

_PATH_METAVARS = ("FILE", "FOLDER", "DIR", "PEM", "SOURCE", "OTHER", "NAME=FILE")


@dataclass(frozen=True)
class Key:
    flags: tuple[str, ...]
    metavar: str = ""
    is_switch: bool = False
    repeats: bool = False
    is_boolean: bool = False  # As the server's are: `--flag=false`.

    @property
    def name(self) -> str:
        return key_name(self.flags[0])

    def words(self, value: Any, folder: str) -> list[str]:
        """Paths are relative to `folder`. Raises InputError with what the key takes."""
        if self.is_switch or self.is_boolean:
            if not isinstance(value, bool):
                raise InputError("true or false, without quotes")
            return [self.flags[0]] * value if self.is_switch else [f"{self.flags[0]}={value}"]
        if self.name == "from":
            return list(_checkpoint_words(value, folder))
        return [f"{self.flags[0]}={text}" for text in self._texts(value, folder)]

    def _texts(self, value: Any, folder: str) -> list[str]:
        has_names = "=" in self.metavar
        if isinstance(value, dict) and has_names:
            return [f"{name}={self._text(item, folder)}" for name, item in value.items()]
        if isinstance(value, list) and self.metavar == "A,B":
            return [",".join(self._text(item, folder) for item in value)]
        items = value if isinstance(value, list) and self.repeats else [value]
        if has_names and self.metavar.startswith("NAME="):
            raise InputError("a table by name, such as { name = value }")
        return [self._text(item, folder) for item in items]

    def _text(self, value: Any, folder: str) -> str:
        is_file = self.name == "set" and isinstance(value, str) and value.lower().endswith(".npy")
        if self.name == "set" and not is_file:
            return json.dumps(value, default=str)
        if is_file or self.metavar in _PATH_METAVARS:
            return _path(value, folder)
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            wanted = "text or a number" + ", or a list of them" * self.repeats
            raise InputError(wanted + ', or a table of them by "name"' * ("=" in self.metavar))
        return str(value)


def key_name(flag: str) -> str:
    return flag.removeprefix("--").replace("_", "-")


def keys_of(name: str, command: Any) -> dict[str, Key]:
    """Two commands parse some flags themselves."""
    keys = [
        Key(tuple(each.opts), each.metavar or "", each.is_flag, each.multiple)
        for each in command.params
        if each.param_type_name == "option"
    ]
    if name == "graft":
        keys += (Key(("--from",), repeats=True), Key(("--map",), repeats=True))
    if name == "serve":
        keys += map(_server_key, dataclasses.fields(Flags))
    return {each.name: each for each in keys}


def _server_key(field: dataclasses.Field[Any]) -> Key:
    metavar = "FILE" if field.name.endswith(("_file", "_path")) else ""
    return Key((f"--{field.name}",), metavar, is_boolean=isinstance(field.default, bool))


def _path(value: Any, folder: str) -> str:
    if not isinstance(value, str) or not value:
        raise InputError("a path, in quotes")
    is_no_file = "://" in value or "-----BEGIN" in value
    return value if is_no_file else os.path.join(folder, os.path.expanduser(value))


def _checkpoint_words(value: Any, folder: str) -> Iterator[str]:
    wanted = 'a table of scopes by checkpoint, such as { "run/ckpt-9" = { tower = "tower" } }'
    if not isinstance(value, dict) or not all(isinstance(each, dict) for each in value.values()):
        raise InputError(wanted)
    for checkpoint, scopes in value.items():
        yield f"--from={_path(checkpoint, folder)}"
        for source, targets in scopes.items():
            for target in targets if isinstance(targets, list) else [targets]:
                if not isinstance(target, str):
                    raise InputError(wanted)
                yield f"--map={source}={target}"
