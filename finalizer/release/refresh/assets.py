"""A model's asset files: which tables they fill, and their replacements."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.graph.ir import Node
from finalizer.release.refresh.id_spaces.catalogue import Catalogue
from finalizer.release.refresh.id_spaces.ids import behind_casts
from finalizer.release.refresh.id_spaces.members import Entries, Member, is_consecutive, sources_of
from finalizer.release.refresh.word_lists import checked_lines, lines_of, refuse_repeats
from finalizer.rewrite.load import Model
from finalizer.runtime.meta_graph import assets_of
from finalizer.runtime.session import Array, error_text
from finalizer.storage.files import PathLike, as_path

_WHOLE_LINE, _LINE_NUMBER = -2, -1  # As a table initialiser's key_index or value_index.


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """An asset with the lines `words`, from which the node `initializer` fills a table."""

    asset: str
    initializer: Node
    words: list[bytes]

    @property
    def lines(self) -> int:
        return len(self.words)

    @property
    def columns(self) -> set[int]:
        return {self.initializer.attr(f"{side}_index") for side in ("key", "value")}

    def entries(self, lines: int) -> int:
        """How many the table would take from a file of that length.

        A size that is smaller than the file was chosen on purpose, and stays.
        """
        size: int = self.initializer.attr("vocab_size")
        return size if 0 <= size < self.lines else lines


@dataclass(frozen=True)
class NewAsset:
    """A file's new `content`, or the new `constants` of a vocabulary inside the graph.

    `lines` are the old and the new length of a vocabulary.
    """

    origin: str
    lines: tuple[int, int] | None
    content: bytes | None = None
    constants: Mapping[Node, Array] = field(default_factory=dict)


class Assets:
    """What `--asset` can replace: the model's files, and the vocabularies inside its graph."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._evaluator, self._inline = catalogue.evaluator, dict[str, list[Member]]()
        for member in (each for space in catalogue.spaces for each in space.members):
            if member.words and member.sources:
                self._inline.setdefault(member.name, []).append(member)
        self._files = sorted(set(assets_of(catalogue.model.source.meta_graph).values()))
        self.vocabularies = _vocabularies_of(catalogue.model, self._files)

    def read(self, paths: Mapping[str, PathLike]) -> dict[str, NewAsset]:
        known, found = [*self._files, *self._inline], {}
        for given, file in paths.items():
            name = str(given).removeprefix("assets/")
            if name not in known:
                others = f"Its assets and vocabularies are: {', '.join(known)}."
                raise InputError(
                    f"The model has no asset {name!r}. {others if known else 'It has none.'}"
                )
            if name in found:
                raise InputError(f"The asset {name} is given twice. Give it once.")
            found[name] = self._from_file(name, as_path(file))
        return found

    def holding(
        self, member: Member, entries: Entries, origin: str, file: str | None
    ) -> dict[str, NewAsset]:
        """What gives the member these entries, if anything can. `file` has them elsewhere."""
        if len(member.sources) != 1:
            return {}
        (name,) = member.sources
        is_list = is_consecutive(entries.ids)
        if name in self._inline and is_list:
            return {name: self._from_words(name, entries.values.reshape(-1), origin)}
        uses = [each for each in self.vocabularies if each.asset == name]
        if uses and is_list and all(use.columns == {_WHOLE_LINE, _LINE_NUMBER} for use in uses):
            words = _as_lines(entries.values)
            return {name: NewAsset(origin, (uses[0].lines, len(words)), _joined(words))}
        if name in self._files and file:
            content = _read(file)
            lines = (uses[0].lines, len(lines_of(content))) if uses else None
            return {name: NewAsset(file, lines, content)}
        return {}

    def _from_file(self, name: str, path: str) -> NewAsset:
        content = _read(path)
        if name in self._inline:
            return self._from_words(name, self._inline_words(name, path, content), path)
        if not (uses := [each for each in self.vocabularies if each.asset == name]):
            return NewAsset(path, None, content)
        lines = checked_lines(path, content, uses[0].words)
        for use in uses:
            if len(lines) < (needed := use.entries(len(lines))):
                raise InputError(
                    f"{path} has {len(lines)} lines, and {use.initializer.label} reads the first "
                    f"{needed}. Give a file of at least that many."
                )
            if use.initializer.attr("key_index") == _WHOLE_LINE:
                refuse_repeats(path, lines[:needed])
        return NewAsset(path, (uses[0].lines, len(lines)), _joined(lines))

    def _inline_words(self, name: str, path: str, content: bytes) -> Array:
        members = self._inline[name]
        old = members[0].entries(self._evaluator).values.reshape(-1)
        lines = checked_lines(path, content, _as_lines(old))
        if any(each.kind == "vocabulary" for each in members):
            refuse_repeats(path, lines)
        try:
            return np.array(lines if old.dtype == object else list(map(int, lines)), old.dtype)
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{name} holds {old.dtype} numbers, and {path} has something else ({error}). "
                "Give one whole number on each line."
            ) from error

    def _from_words(self, name: str, words: Array, origin: str) -> NewAsset:
        evaluator, constants = self._evaluator, {}
        for member in self._inline[name]:
            assert member.words is not None
            old, shape = member.entries(evaluator), evaluator.content(member.words).shape
            constants[member.words] = words.reshape(-1, *shape[1:])
            first, numbers = old.ids[0], member.numbers
            if numbers and numbers.op == "Const":
                constants[numbers] = first + np.arange(len(words))
            elif numbers and numbers.op == "Range":  # As TensorFlow 1 numbers a list.
                limit = behind_casts(evaluator.graph, numbers.inputs[1])
                if limit.op == "Const" and len(words) != len(old.ids):
                    constants[limit] = np.array(first + len(words))
        return NewAsset(origin, (len(old.ids), len(words)), None, constants)


def _vocabularies_of(model: Model, files: list[str]) -> list[Vocabulary]:
    return [
        Vocabulary(name, node, lines_of(_read(os.path.join(model.source.folder, "assets", name))))
        for node in model.graph.order()
        if node.op.startswith("InitializeTableFromTextFile")
        for name in sources_of(model, [node.inputs[1].node])
        if name in files
    ]


def _as_lines(words: Array) -> list[bytes]:
    return [each if isinstance(each, bytes) else b"%d" % each for each in words.reshape(-1)]


def _joined(lines: list[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)


def _read(path: str) -> bytes:
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return bytes(file.read())
    except tf.errors.OpError as error:
        raise InputError(f"Cannot read {path} ({error_text(error)}). Correct the path.") from error
