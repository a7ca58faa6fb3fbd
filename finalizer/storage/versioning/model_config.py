"""Reads TF Serving's model config file, and changes one model's versions and labels in it.

A change replaces those fields in the text, so that comments and other entries stay byte for byte.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from finalizer.base.errors import InputError
from finalizer.base.units import size_text
from finalizer.storage import gfile
from finalizer.storage.small_files import write_atomically

_MAX_BYTES = 4 << 20
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S""")
_POLICY, _LABELS = "model_version_policy", "version_labels"


@dataclass(frozen=True)
class ServedModel:
    """Unless `pinned` lists versions, the `latest` are served, or all of them if that is None."""

    name: str
    base_path: str
    pinned: frozenset[int] = frozenset()
    labels: Mapping[str, int] = field(default_factory=dict)
    latest: int | None = 1

    @property
    def needed(self) -> frozenset[int]:
        return self.pinned.union(self.labels.values())


class ModelConfig:
    """The file as it was when this was made. A missing one has no models."""

    def __init__(self, path: str) -> None:
        self.path, self.exists = path, gfile.exists(path)
        self._text = _read(path) if self.exists else ""
        self.models = _models_in(self._text, path)

    def write(self, model: ServedModel) -> None:
        """Sets the pinned versions and the labels of that entry, or adds it."""
        if self.models.get(model.name) == model:
            return
        if model.name in self.models:
            text = _changed(self._text, list(self.models).index(model.name), model)
        else:
            text = _added(self._text, model)
        if _models_in(text, self.path) != {**self.models, model.name: model}:
            raise InputError(f"Cannot edit {model.name!r} in {self.path}. Give each field once.")
        try:
            write_atomically(self.path, text, keeps_access=True)
        except gfile.failures() as error:
            raise InputError(
                f"Cannot replace {self.path}: {gfile.cause_of(error)}. Its folder must be writable."
            ) from error


def _read(path: str) -> str:
    try:
        with gfile.opened(path) as file:
            content: bytes = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise InputError(f"{path} has over {size_text(_MAX_BYTES)}. Is it a model config file?")
        return content.decode("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8, as TF Serving needs. Save it so.") from None
    except gfile.failures() as error:
        raise InputError(f"Cannot read {path}: {gfile.cause_of(error)}.") from error


def _parsed(text: str, message: str) -> Any:
    from google.protobuf import text_format
    from tensorflow_serving.config import model_server_config_pb2

    return text_format.Parse(text, getattr(model_server_config_pb2, message)())


def _models_in(text: str, path: str) -> dict[str, ServedModel]:
    from google.protobuf.text_format import ParseError

    try:
        config = _parsed(text, "ModelServerConfig")
    except (ParseError, RecursionError) as error:
        raise InputError(
            f"{path} is not a valid model config file ({str(error)[:200]}). Correct it."
        ) from None
    if config.HasField("custom_model_config"):
        raise InputError(f"{path} has a custom_model_config. Labels need a model_config_list.")
    models: dict[str, ServedModel] = {}
    for each in config.model_config_list.config:
        if each.name in models:
            raise InputError(f"{path} lists the model {each.name!r} twice. Remove one.")
        policy = each.model_version_policy
        pinned = frozenset(policy.specific.versions)
        latest = None if policy.HasField("all") else max(1, policy.latest.num_versions)
        models[each.name] = ServedModel(
            each.name, each.base_path, pinned, dict(each.version_labels), latest
        )
    return models


def _policy_text(model: ServedModel) -> str:
    versions = " ".join(f"versions: {number}" for number in sorted(model.pinned))
    return f"{_POLICY} {{ specific {{ {versions} }} }}"


def _label_text(model: ServedModel, label: str) -> str:
    return f"{_LABELS} {{ key: {_quoted(label)} value: {model.labels[label]} }}"


def _quoted(text: str) -> str:
    from google.protobuf.text_encoding import CEscape

    return f'"{CEscape(text.encode(), False)}"'


def _changed(text: str, index: int, model: ServedModel) -> str:
    start, end = list(_blocks(text, depth=2))[index]
    body, has_policy, new_labels = text[start:end], False, sorted(model.labels, reverse=True)
    for first, last in reversed(list(_fields(body))):
        old = _parsed(body[first:last], "ModelConfig")
        if old.HasField(_POLICY):
            has_policy, new = True, _policy_text(model)
            is_same = set(old.model_version_policy.specific.versions) == model.pinned
        else:
            new = " ".join(_label_text(model, label) for label in sorted(old.version_labels))
            is_same = dict(old.version_labels).items() <= model.labels.items()
            new_labels = [label for label in new_labels if label not in old.version_labels]
        body = body if is_same else body[:first] + new + body[last:]
    lines = [] if has_policy else [_policy_text(model)]
    lines += (_label_text(model, label) for label in new_labels)
    return _inserted(text[:start] + body + text[end:], start + len(body), lines)


def _added(text: str, model: ServedModel) -> str:
    fields = [
        f"name: {_quoted(model.name)}",
        f"base_path: {_quoted(model.base_path)}",
        'model_platform: "tensorflow"',
        _policy_text(model),
        *(_label_text(model, label) for label in sorted(model.labels, reverse=True)),
    ]
    if not any(_blocks(text, depth=1)):
        text += "\n" * bool(text) + "model_config_list {\n}\n"
    _, end = next(_blocks(text, depth=1))
    return _inserted(text, end, ["config {", *(f"  {each}" for each in fields), "}"])


def _inserted(text: str, closing: int, lines: list[str]) -> str:
    """With more fields before the bracket at `closing`, laid out as their neighbours are."""
    line_start = text.rfind("\n", 0, closing) + 1
    if (indent := text[line_start:closing]).strip():
        return text[:closing] + "".join(f" {each.strip()} " for each in lines) + text[closing:]
    ending = "\r\n" if "\r\n" in text else "\n"
    added = "".join(f"{indent}  {each}{ending}" for each in lines)
    return text[:line_start] + added + text[line_start:]


def _blocks(text: str, depth: int) -> Iterator[tuple[int, int]]:
    """What lies between the brackets of each message that is nested so deep."""
    starts = []
    for token in _TOKEN.finditer(text):
        if token[0] in ("{", "<"):
            starts.append(token.end())
        elif token[0] in ("}", ">"):
            start = starts.pop()
            if len(starts) == depth - 1:
                yield start, token.start()


def _fields(entry: str) -> Iterator[tuple[int, int]]:
    """Where an entry gives its policy or labels, from the field's name to its last bracket."""
    depth, start = 0, None
    for token in _TOKEN.finditer(entry):
        if depth == 0 and token[0] in (_POLICY, _LABELS):
            start = token.start()
        elif token[0] in ("{", "<", "["):
            depth += 1
        elif token[0] in ("}", ">", "]"):
            depth -= 1
            if depth == 0 and start is not None:
                yield start, token.end()
                start = None
