"""Numbers with decimal commas and grouped digits. One convention holds for a whole file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from finalizer.base.casting import Misfit

_SPACES = (
    " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
)


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+"
    return re.compile(
        rf"[+\-\N{{MINUS SIGN}}]?(?:{grouped}|\d*)(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?"
    )


_SPELLINGS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_REWRITES = {
    ".": str.maketrans("", "", f",{_SPACES}"),
    ",": str.maketrans(",", ".", f".{_SPACES}"),
}
# Digits other than 0 are all alike to the spellings, so a block of cells has few patterns.
_ALIKE = str.maketrans("23456789", "11111111")


class DecimalMark:
    """Sees every numeric cell of a file, decides on the convention, and then rewrites them."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._proofs: dict[str, tuple[int, str]] = {}
        self._doubt: tuple[int, str] | None = None
        self._mark = "."

    def observe(self, cells: NDArray[np.object_], names: Sequence[str], first_row: int) -> None:
        patterns = "\0".join(cells.ravel().tolist()).translate(_ALIKE).split("\0")

        def place(pattern: str) -> tuple[int, str]:
            row, column = divmod(patterns.index(pattern), len(names))
            return first_row + row, cells[row, column].strip()

        for pattern in dict.fromkeys(patterns):
            if not (text := pattern.strip()):
                name = names[patterns.index(pattern) % len(names)]
                raise Misfit(f"the cell of {name!r} is empty", row=place(pattern)[0])
            marks = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]
            if len(marks) == 1:
                if marks[0] not in self._proofs:
                    self._proofs[marks[0]] = place(pattern)
            elif marks and ("," in text or ("." in text and self._delimiter == ";")):
                self._doubt = self._doubt or place(pattern)

    def decide(self) -> None:
        if len(self._proofs) == 2:
            (_, first), (row, second) = sorted(self._proofs.values())
            raise Misfit(f"{second!r} and {first!r} use different decimal marks", row=row)
        if self._doubt and not self._proofs:
            row, cell = self._doubt
            message = f"{cell!r} may have a decimal or a thousands separator. Write 1234 or 1.2340"
            raise Misfit(message, row=row)
        self._mark = next(iter(self._proofs), ".")

    def plain(self, cells: NDArray[np.object_]) -> NDArray[np.object_]:
        """In plain notation. What is no number in the file's convention is left for the cast."""
        spelling, rewrite = _SPELLINGS[self._mark], _REWRITES[self._mark]
        joined = "\0".join(texts := cells.ravel().tolist())
        if (rewritten := joined.translate(rewrite)) == joined:
            return cells
        if all(map(spelling.fullmatch, set(joined.translate(_ALIKE).split("\0")))):
            texts = rewritten.split("\0")
        else:
            stripped = map(str.strip, texts)
            texts = [t.translate(rewrite) if spelling.fullmatch(t) else t for t in stripped]
        return np.array(texts, object).reshape(cells.shape)
