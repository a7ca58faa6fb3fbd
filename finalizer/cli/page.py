"""Text for one screen of 100 columns."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import typer

from finalizer.base.text import printable

Item = TypeVar("Item")
WIDTH = 100
_MAX_REMARKS, _MAX_NAMES = 4, 3
_LONG_WORD = re.compile(r"\S{80,}")


class Page:
    """With `everything`, nothing is grouped into a count or left out."""

    def __init__(self, everything: bool) -> None:
        self.shows_everything, self.is_cut = everything, False

    def write(self, text: str, max_lines: int | None = None, indent: str = "") -> None:
        """Breaks no word over two lines, so that a path or a name can be copied."""
        wrapper = textwrap.TextWrapper(
            WIDTH,
            initial_indent=indent,
            subsequent_indent=f"{indent}  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines = wrapper.wrap(text := printable(text))
        if max_lines and len(lines) > max_lines and not self.shows_everything:
            wrapper.max_lines, self.is_cut = max_lines, True
            # A word that fits no line would be cut whole, with all that follows it.
            lines = wrapper.wrap(_LONG_WORD.sub(lambda word: f"...{word[0][-60:]}", text))
        typer.echo("\n".join(lines))

    def item(self, text: str) -> None:
        self.write(text, max_lines=2, indent="  ")

    def end(self) -> None:
        if self.is_cut:
            self.write("--all shows everything.")

    def listed(self, names: Sequence[str]) -> str:
        shown = self.first(list(dict.fromkeys(names)), _MAX_NAMES)
        more = len(set(names)) - len(shown)
        return ", ".join(shown) + (f" and {more} more" if more else "")

    def remarks(self, remarks: Iterable[tuple[str, str]], prefix: str = "") -> None:
        """Takes (subject, text). Equal texts share a line."""
        subjects = defaultdict(list)
        for subject, text in remarks:
            subjects[text].append(subject)
        for text in self.first(list(subjects), _MAX_REMARKS):
            self.write(f"{prefix}{self.listed(subjects[text])}: {text}", max_lines=3)

    def first(self, items: list[Item], limit: int) -> list[Item]:
        self.is_cut |= len(items) > limit and not self.shows_everything
        return items if self.shows_everything else items[:limit]
