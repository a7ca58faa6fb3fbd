"""Flags win over a command's own table, and that over the keys that all commands share."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from finalizer.base.errors import InputError
from finalizer.check.options import ThresholdOptions
from finalizer.cli.options_file.keys import Key, key_name, keys_of
from finalizer.cli.options_file.reading import FileOptions, OptionsFile, named_file, nearest_file
from finalizer.release.options.connection import ClientOptions
from finalizer.release.options.labels import LabelOptions

Keys = Mapping[str, Key]
Words = dict[str, list[str]]  # By key.


def _names(kind: Any) -> set[str]:
    return {key_name(each.flag) for each in kind.OPTIONS.values() if each.flag}


_ONLY_FLAGS = _names(FileOptions) | {"map"}
# Setting one of a group replaces the others of a weaker layer.
_RIVALS = (
    {"no-warmup", "real-warmup"},
    {"label", "version"},
    {"model-base-path", "model-config-file"},
)
# Shared keys that these commands could not use without one of some others.
_NEEDS = (
    (("finalize",), _names(ThresholdOptions), ("tables", "products")),
    (("verify", "bench"), _names(ClientOptions) | {"model-name"}, ("server",)),
    (("publish", "rollback"), _names(LabelOptions) - {"model-config"}, ("model-config",)),
)


@dataclass(frozen=True)
class Merged:
    """The command's `words`, of which `keys` came from the file `path`."""

    words: list[str]
    path: str | None = None
    keys: list[str] = field(default_factory=list)


def merged(name: str, words: Sequence[str], commands: Mapping[str, Any]) -> Merged:
    own = keys_of(name, commands[name])
    typed = _typed(words, own)
    if "no-config" in typed and "config" in typed:
        raise InputError("--config and --no-config contradict each other. Drop one.")
    if "help" in typed or "no-config" in typed:
        return Merged(list(words))
    file = named_file(typed["config"][-1]) if "config" in typed else nearest_file()
    keys = {each: keys_of(each, command) for each, command in commands.items()}
    shared, table = _layers(file, name, keys) if file else ({}, {})
    unset = set(map(key_name, typed.get("unset", ())))
    for key in unset - own.keys():
        raise InputError(f"--unset {key}: {name} has no such option.{_hint(key, own)}")
    taken = _under(shared | table, typed)
    taken = {key: value for key, value in taken.items() if value and key not in unset}
    for key in _unusable(name, taken | typed) & taken.keys() - table.keys():
        del taken[key]
    from_file = [word for each in taken.values() for word in each]
    return Merged([*from_file, *words], file.path if file else None, list(taken))


def _typed(words: Sequence[str], keys: Keys) -> Words:
    """The values of each option on the command line."""
    by_flag = {key_name(flag): each for each in keys.values() for flag in each.flags}
    found: Words = {}
    rest = iter(words)
    for word in rest:
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        if flag.startswith("--"):
            key = by_flag.get(key_name(flag))
            if key and not (equals or key.is_switch or key.is_boolean):
                value = next(rest, "")
            found.setdefault(key.name if key else key_name(flag), []).append(value)
    return found


def _under(weak: Mapping[str, Any], strong: Words) -> dict[str, Any]:
    replaced = set(strong).union(*(group for group in _RIVALS if group & strong.keys()))
    return {key: value for key, value in weak.items() if key not in replaced}


def _unusable(command: str, options: Words) -> set[str]:
    def is_set(key: str) -> bool:
        return key in options and (key != "server" or ":" in options[key][-1])

    for commands, keys, needed in _NEEDS:
        if command in commands and not any(map(is_set, needed)):
            return keys
    return set()


def _layers(file: OptionsFile, command: str, keys: Mapping[str, Keys]) -> tuple[Words, Words]:
    """The command's shared words and its own. It also finds the faults in other commands'."""
    shared: dict[str, Any] = {}
    tables: dict[str, Words] = {name: {} for name in keys}
    every_key = {name for each in keys.values() for name in each}
    for name, value in _items(file.table, file.path):
        if name in keys and isinstance(value, dict):
            where = f"{file.path}, table {name}"
            for key, item in _items(value, where):
                _require_known(key, keys[name].keys() - _ONLY_FLAGS, where, keys)
                tables[name][key] = _words(keys[name][key], item, file.path)
            continue
        known = {*every_key, *(keys if isinstance(value, dict) else ())} - _ONLY_FLAGS
        _require_known(name, known, file.path, keys)
        if name in keys[command]:
            shared[name] = value
        else:  # A flag may be repeatable in one command alone.
            takers = (each[name] for each in keys.values() if name in each)
            _words(max(takers, key=lambda key: key.repeats), value, file.path)
    own = tables[command]
    inherited = _under(shared, own).items()
    return {key: _words(keys[command][key], value, file.path) for key, value in inherited}, own


def _items(table: Mapping[str, Any], where: str) -> Iterator[tuple[str, Any]]:
    names = [key_name(name) for name in table]
    for name, value in zip(names, table.values(), strict=True):
        if names.count(name) > 1:
            raise InputError(f"{where}: {name!r} is given twice, in two spellings. Remove one.")
        yield name, value


def _require_known(key: str, known: Collection[str], where: str, keys: Mapping[str, Keys]) -> None:
    if key in known:
        return
    hint = _hint(key, known)
    if key in _ONLY_FLAGS:
        hint = f" --{key} is only for the command line."
    elif others := [command for command, own in keys.items() if key in own]:
        hint = f" It is an option of {', '.join(others)}."
    raise InputError(f"{where}: unknown key {key!r}.{hint}")


def _hint(key: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else " The keys are the flags in --help."


def _words(key: Key, value: Any, path: str) -> list[str]:
    try:
        return key.words(value, os.path.dirname(path))
    except InputError as error:
        raise InputError(f"{path}: {key.name} takes {error}.") from None
