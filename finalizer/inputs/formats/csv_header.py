"""Finds the delimiter and the header of a CSV file, and the input that each column belongs to."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from finalizer.base.casting import Misfit
from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.inputs.fitting import (
    MAX_COLUMNS,
    Slot,
    Target,
    matching_name,
    refuse_more,
    warn_of_unused,
)

_DELIMITERS = ",;\t|"
_SEARCH_ROWS = 50
_NUMBERED = re.compile(r"(.+?)(?:[\s_.-]?(\d{1,9})|\[(\d{1,9})\])")
_NUMERIC = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.I)

Row = tuple[int, list[str]]  # Its line number, and its cells.


@dataclass(frozen=True)
class Header:
    """A row, and what it would mean as the header."""

    delimiter: str
    line: int
    names: list[str]  # Without empty ones at the end.
    score: tuple[int, int]  # How many cells name an input, and how many are filled.
    is_complete: bool  # It names every input that some signature needs.
    is_text: bool  # Some signature takes only text from it.


def read_lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


def read_rows(
    path: str, content: bytes, delimiter: str, *, first: int = 1, strict: bool = True
) -> Iterator[Row]:
    """The rows of UTF-8 text from line `first` on. A blank line has no cells."""
    lines = itertools.islice(read_lines(content), first - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first
    try:
        for cells in reader:
            refuse_more(path, len(cells), MAX_COLUMNS, "columns")
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if strict:
            message = f"{path}, line {line}: {error}. Check its quotes; long values belong in JSON."
            raise InputError(message) from None


def find_header(
    path: str, content: bytes, declared: str | None, targets: Collection[Target]
) -> Header:
    """`declared` is the delimiter, if the file states it."""
    samples = {each: _first_rows(path, content, each) for each in declared or _DELIMITERS}
    guesses = [_best_header(rows, each, targets) for each, rows in samples.items() if rows]
    if not guesses:
        raise InputError(f"{path} needs a header that names the inputs, and a row of values.")
    header, usual = max(guesses, key=lambda guess: guess.score), guesses[0]
    if all(map(_NUMERIC.fullmatch, _filled(header.names))):
        raise InputError(
            f"{path}, line {header.line}: there is no header. "
            "Add a first row that names the inputs."
        )
    above = [row for row in samples[header.delimiter] if row[0] < header.line]
    for line, cells in above:
        rival = _as_header((line, cells), header.delimiter, targets)
        if rival.is_complete and rival.is_text and header.delimiter != usual.delimiter:
            raise InputError(
                f"{path}: line {line} may be the header, or a title above the header in line "
                f"{header.line}. Remove the title, or put the values in quotes."
            )
        if rival.is_complete or (_has_number(cells) and len(rival.names) == len(header.names)):
            log.warning("%s: line %d is left out, as a title above the header.", path, line)
    return header


def is_above_numbers(path: str, content: bytes, header: Header) -> bool:
    """Whether some column holds only numbers, as far as the first rows show."""
    rows = _first_rows(path, content, header.delimiter, header.line)
    body = [cells for _, cells in rows if _filled(cells) != _filled(header.names)]
    return any(
        all(_NUMERIC.fullmatch(cell.strip()) for cell in column)
        for column in zip(*body, strict=False)
    )


def _first_rows(path: str, content: bytes, delimiter: str, first: int = 1) -> list[Row]:
    rows = read_rows(path, content, delimiter, first=first, strict=False)
    return list(itertools.islice((row for row in rows if _filled(row[1])), _SEARCH_ROWS))


def _best_header(rows: list[Row], delimiter: str, targets: Collection[Target]) -> Header:
    """The line that names the most inputs; failing that, the widest of words above the values.

    Once a line names every input, the search ends at the first row that could be its data.
    """
    best = _as_header(rows[0], delimiter, targets)
    is_above_values = not _has_number(rows[0][1])
    for row in rows[1:]:
        has_number = _has_number(row[1])
        is_above_values &= not has_number
        if best.is_complete and has_number:
            break
        if not is_above_values and all(map(_NUMERIC.fullmatch, _filled(row[1]))):
            continue
        other = _as_header(row, delimiter, targets)
        if best.is_complete and best.is_text and len(other.names) <= len(best.names):
            break
        if (other.score[0] or is_above_values) and other.score > best.score:
            best = other
    return best


def _as_header(row: Row, delimiter: str, targets: Collection[Target]) -> Header:
    line, cells = row
    width = max(index for index, cell in enumerate(cells) if cell.strip()) + 1
    names, filled = [cell.strip(" ") for cell in cells[:width]], _filled(cells)
    known, is_complete, is_text = 0, False, False
    for target in targets:
        keys = [column[0] for name in filled if (column := column_of(name, target))]
        known = max(known, len(keys))
        required = {key for key, slot in target.items() if not slot.has_default}
        is_complete |= bool(keys) and required.issubset(keys)
        used = keys or _unnamed_columns(names, target)
        is_text |= required.issubset(used) and {target[key].dtype.kind for key in used} == {"O"}
    return Header(delimiter, line, names, (known, len(filled)), is_complete, is_text)


def _filled(cells: list[str]) -> list[str]:
    return list(filter(None, map(str.strip, cells)))


def _has_number(cells: list[str]) -> bool:
    return any(map(_NUMERIC.fullmatch, _filled(cells)))


def column_of(name: str, target: Target) -> tuple[str, int | None] | None:
    """The input that a column belongs to, and its number in `x_0`, `x1` or `x[2]`."""
    if (key := matching_name(name, target)) is not None:
        return key, None
    numbered = _NUMBERED.fullmatch(name.strip())
    if numbered and (key := matching_name(numbered[1], target)) is not None:
        return key, int(numbered[2] or numbered[3])
    return None


def columns_of(names: list[str], target: Target) -> dict[str, list[int]]:
    """The indexes of each input's columns, in the order of its elements."""
    found: dict[str, dict[int | None, int]] = {}
    for index, name in enumerate(names):
        if column := column_of(name, target):
            key, number = column
            numbers = found.setdefault(key, {})
            if numbers and (number is None or number in numbers or None in numbers):
                raise Misfit(f"the column {name.strip()!r} names input {key!r} a second time")
            numbers[number] = index
    columns = {}
    for key, numbers in found.items():
        order = sorted(numbers, key=lambda number: number or 0)
        if order not in ([None], [*range(len(order))], [*range(1, len(order) + 1)]):
            raise Misfit(f"the columns of input {key!r} are numbered {order}, with a gap")
        columns[key] = [numbers[number] for number in order]
    if columns := columns or _unnamed_columns(names, target):
        return columns
    raise Misfit(f"the columns are {names}, but the inputs are {list(target)}", names_fit=False)


def _unnamed_columns(names: list[str], target: Target) -> dict[str, list[int]]:
    """Features under names of their own, for a model that takes them as one vector."""
    named = [index for index, name in enumerate(names) if name.strip()]
    fits = [key for key, slot in target.items() if slot.shape and row_size(slot) == len(named)]
    return dict.fromkeys(fits, named) if len(target) == 1 else {}


def row_size(slot: Slot) -> int | None:
    sizes = (slot.shape or (None,))[1:]
    return None if None in sizes else math.prod(size or 0 for size in sizes)


def warn_of_names(path: str, header: Header, targets: Collection[Target]) -> None:
    names = _filled(header.names)
    unused = [name for name in names if not any(column_of(name, target) for target in targets)]
    if 0 < len(unused) < len(names):
        warn_of_unused(path, unused)
    elif unused and header.is_text:
        log.warning("%s: line %d names no input, but is read as the header.", path, header.line)
