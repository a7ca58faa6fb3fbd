"""All that a command prints passes through here, so that users' text stays text."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from typer.core import TyperGroup

from finalizer.base.text import printable

if TYPE_CHECKING:
    from rich.console import Console


class TextOnly:
    """A stream that spells out control codes, and what its encoding lacks."""

    buffer = None  # Or the option parser would write there.

    def __init__(self, stream: Any, *, keeps_styles: bool = False) -> None:
        self._stream: Any = stream._stream if isinstance(stream, TextOnly) else stream
        self._keeps_styles = keeps_styles

    def write(self, text: str) -> int:
        shown, encoding = text if self._keeps_styles else printable(text), self.encoding or "utf-8"
        self._stream.write(shown.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class PrintsText(TyperGroup):
    """Covers the option parser's messages too."""

    def main(self, *args: Any, **options: Any) -> Any:
        with (
            contextlib.redirect_stdout(TextOnly(sys.stdout)),
            contextlib.redirect_stderr(TextOnly(sys.stderr)),
        ):
            # Without colour, `echo` would cut some codes out of a name.
            return super().main(*args, **{**options, "color": True})


def console(*, stderr: bool = False) -> Console:
    """Styles only what we ask it to. Brackets are no markup, and a pipe does not cut lines."""
    from rich.console import Console
    from rich.segment import Segment
    from rich.text import Text

    class TextConsole(Console):
        def render_str(self, text: str, **options: Any) -> Text:
            return super().render_str(printable(text), **options)  # Before a table measures it.

        def render(self, *args: Any, **options: Any) -> Iterator[Segment]:
            for each in super().render(*args, **options):
                yield each if each.control else Segment(printable(each.text), each.style)

    stream: Any = TextOnly(sys.stderr if stderr else sys.stdout, keeps_styles=True)
    width = None if stream.isatty() else 200
    return TextConsole(file=stream, markup=False, highlight=False, emoji=False, width=width)


def bar(length: int) -> str:
    return ("\u2588" if console().encoding.startswith("utf") else "#") * length


def progress_bar(items: Sequence[Any], description: str) -> Iterable[Any]:
    if not sys.stderr.isatty():
        yield from items
        return
    from rich import progress

    label = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(
        label,
        *progress.Progress.get_default_columns()[1:],
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,  # It would take the codes in a message for styles.
        redirect_stderr=False,
    ) as shown:
        yield from shown.track(items, description=printable(description))
