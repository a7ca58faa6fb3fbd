"""CSV with a header, as people and spreadsheets save it. The rows make one batch."""

from __future__ import annotations

import array
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finalizer.base.casting import TOO_DEEP, Misfit, cast
from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.inputs.fitting import MAX_ROWS, RawRequest, Slot, Target, refuse_more
from finalizer.inputs.formats.csv_header import (
    Header,
    Row,
    columns_of,
    find_header,
    is_above_numbers,
    read_lines,
    read_rows,
    row_size,
    warn_of_names,
)
from finalizer.inputs.formats.decimal_marks import DecimalMark

_BLOCK_CELLS = 1 << 16
_BLOCK_LISTS = 256

Cells = NDArray[np.object_]


def table_request(path: str, text: str, targets: Mapping[str, Target]) -> RawRequest:
    declared = re.match(r'"?sep=(.)"?[ \t]*(?=[\r\n])', text, re.I)
    content = text[declared.end() if declared else 0 :].encode()
    lines = max(content.count(b"\n"), content.count(b"\r"))
    refuse_more(path, lines - 1, MAX_ROWS, "rows")
    header = find_header(path, content, declared[1] if declared else None, targets.values())
    table = _Table(header, _data_rows(path, content, header))
    if not table.lines:
        raise InputError(f"{path} needs a header that names the inputs, and a row of values.")
    warn_of_names(path, header, targets.values())
    return RawRequest(path, table, None, lambda row: f"line {table.lines[row]}")


def _data_rows(path: str, content: bytes, header: Header) -> Iterator[Row]:
    """Every row that could be data, as wide as the header."""
    names, width = header.names, len(header.names)
    # Above numbers, an empty row or a repeated header cannot be data. Among text, it can.
    has_numbers = not header.is_text or is_above_numbers(path, content, header)
    takes_empty = header.is_text and (width == 1 or not has_numbers)
    lines = read_lines(content) if takes_empty and width == 1 else ()
    # A line of spaces parses as "" does.
    spaces = {line for line, text in enumerate(lines, 1) if text.isspace()}
    rows = read_rows(path, content, header.delimiter, first=header.line)
    blank, doubtful, last = [], [], 0
    for line, cells in itertools.islice(rows, 1, None):
        if len(cells) != width or cells[0].strip() in ("", names[0]):
            filled = [index for index, cell in enumerate(cells) if cell.strip()]
            if not filled and (not takes_empty or len(cells) < width or line in spaces):
                blank.append(line)
                continue
            if len(cells) < width or (filled and filled[-1] >= width):
                raise _wrong_width(path, line, len(cells), header)
            cells = [cell.strip(" ") for cell in cells[:width]]
            if cells == names and has_numbers:  # Joined files repeat their header.
                continue
            if cells == names or (not filled and width > 1):
                doubtful.append(line)
        last = line
        yield line, cells
    if doubtful:
        message = "%s: line %d is empty or repeats the header, and is read as text (%d in all)."
        log.warning(message, path, doubtful[0], len(doubtful))
    if takes_empty and width == 1 and blank and blank[0] < last:
        log.warning(
            '%s: line %d is blank, so it is skipped. Write "" for empty text.', path, blank[0]
        )


def _wrong_width(path: str, line: int, count: int, header: Header) -> InputError:
    width, hint = len(header.names), " Complete the row or remove it."
    if count > width:
        quoted = "text with a comma" if header.is_text else "a number with a decimal comma"
        hint = f" Put {quoted} in quotes." if header.delimiter == "," else ""
    return InputError(
        f"{path}, line {line}: the row has {count} cells, "
        f"but the header in line {header.line} has {width}.{hint}"
    )


class _Table:
    """The cells, joined by NUL in blocks of rows: a string for each would take 50 bytes more."""

    def __init__(self, header: Header, rows: Iterator[Row]) -> None:
        self._header = header
        self._blocks: list[str] = []
        self.lines = array.array("I")
        while True:
            cells: list[str] = []
            for line, row in itertools.islice(rows, 1 + _BLOCK_CELLS // len(header.names)):
                self.lines.append(line)
                cells += row
            if not cells:
                break
            self._blocks.append("\0".join(map(str.strip, cells, itertools.repeat(" "))))

    def __call__(self, target: Target) -> dict[str, Any]:
        columns = columns_of(self._header.names, target)
        first_row = next(self._cells())[1][0]
        listed = {key for key in columns if _is_listed(target[key], first_row[columns[key]])}
        numeric = {key for key in columns if target[key].dtype != object} - listed
        mark = DecimalMark(self._header.delimiter)
        if indexes := sorted(index for key in numeric for index in columns[key]):
            names = [self._header.names[index].strip() for index in indexes]
            for start, cells in self._cells():
                mark.observe(cells[:, indexes], names, start)
            mark.decide()
        parts: dict[str, list[NDArray[Any]]] = {key: [] for key in columns}
        for start, cells in self._cells():
            for key, indexes in columns.items():
                own, dtype = cells[:, indexes], target[key].dtype
                if key in listed:
                    _add_lists(key, own[:, 0], dtype, start, parts[key])
                    continue
                with _rows_from(start):
                    parts[key].append(cast(key, mark.plain(own) if key in numeric else own, dtype))
        values = {key: np.concatenate(parts.pop(key)) for key in columns}
        return {k: v if k in listed else shaped(k, target[k], v) for k, v in values.items()}

    def _cells(self) -> Iterator[tuple[int, Cells]]:
        """Each block, after the index of its first row."""
        start = 0
        for block in self._blocks:
            cells = np.array(block.split("\0"), object).reshape(-1, len(self._header.names))
            yield start, cells
            start += len(cells)


@contextlib.contextmanager
def _rows_from(start: int) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        misfit.row = None if misfit.row is None else start + misfit.row
        raise


def _is_listed(slot: Slot, cells: Cells) -> bool:
    """A cell is one element, or the whole row of an input as a JSON list."""
    is_list = len(cells) == 1 and cells[0].lstrip().startswith("[")
    return is_list and (slot.dtype != object or row_size(slot) != 1)


def _add_lists(
    key: str, cells: Cells, dtype: np.dtype[Any], start: int, parts: list[NDArray[Any]]
) -> None:
    for offset in range(0, len(cells), _BLOCK_LISTS):
        with _rows_from(start + offset):
            some = enumerate(cells[offset : offset + _BLOCK_LISTS])
            parts.append(cast(key, [_json_cell(key, cell, row) for row, cell in some], dtype))
            if parts[-1].shape[1:] != parts[0].shape[1:]:
                raise Misfit(f"the rows of input {key!r} differ in length", row=0)


def _json_cell(key: str, cell: str, row: int) -> Any:
    try:
        return json.loads(cell)
    except RecursionError:
        raise Misfit(f"input {key!r} {TOO_DEEP}", row=row) from None
    except ValueError:
        raise Misfit(f"input {key!r} has {cell[:60]!r}, not a JSON list", row=row) from None


def shaped(key: str, slot: Slot, table: NDArray[Any]) -> Any:
    width = table.shape[1]
    if slot.shape is None:
        return table[:, 0] if width == 1 else table
    if not slot.shape and width == 1 and len(np.unique(table)) == 1:
        return table[0].reshape(())
    try:
        return table.reshape(len(table), *(size or -1 for size in slot.shape[1:]))
    except ValueError:
        raise Misfit(
            f"input {key!r} has {width} columns, but its shape is {list(slot.shape)}. "
            f"Name a column for each element of a row: {key}_0, {key}_1 and so on"
        ) from None
