"""A vocabulary file as people save it, read against the one that it replaces."""

from __future__ import annotations

import codecs
import re
import unicodedata

from finalizer.base.errors import InputError

_FIELD = re.compile(r"[,;|\t]")


def lines_of(content: bytes) -> list[bytes]:
    return content.rstrip(b"\r\n").splitlines()


def checked_lines(path: str, content: bytes, old: list[bytes]) -> list[bytes]:
    """TensorFlow would take a byte-order mark for a part of the first entry."""
    is_wide = b"\0" in content and not any(b"\0" in line for line in old)
    if is_wide or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is in UTF-16, so no request would match it. Save it as UTF-8.")
    lines = lines_of(content.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a"))
    while lines and not lines[-1].strip() and lines[-1] not in old:
        lines.pop()
    if not lines:
        raise InputError(f"{path} is empty. Give a vocabulary with one entry on each line.")
    if b"" in lines and b"" not in old:
        raise InputError(f"Line {lines.index(b'') + 1} of {path} is empty. Remove it.")
    if (padded := _first_padded(lines)) and not _first_padded(old):
        raise InputError(
            f"Line {padded} of {path} begins or ends with white space, which would be part of "
            "the entry, and no line of the old file does. Remove it."
        )
    if (foreign := _first_not_utf8(lines)) and not _first_not_utf8(old):
        raise InputError(
            f"Line {foreign} of {path} is not UTF-8, so no request would match it. Save the file "
            "as UTF-8."
        )
    _refuse_respelling(path, lines, old)
    return lines


def refuse_repeats(path: str, lines: list[bytes]) -> None:
    first: dict[bytes, int] = {}
    for number, line in enumerate(lines, 1):
        if first.setdefault(line, number) != number:
            raise InputError(
                f"Lines {first[line]} and {number} of {path} are both {_text(line)!r}. "
                "Give each entry once."
            )


def _first_padded(lines: list[bytes]) -> int | None:
    texts = enumerate(map(_text, lines), 1)
    return next((number for number, text in texts if text != text.strip()), None)


def _first_not_utf8(lines: list[bytes]) -> int | None:
    try:
        b"\n".join(lines).decode()
    except UnicodeDecodeError as error:
        return error.object.count(b"\n", 0, error.start) + 1
    return None


def _refuse_respelling(path: str, lines: list[bytes], old: list[bytes]) -> None:
    """Known entries that are written another way would all become unknown words."""
    known = set(old)
    gone = [_text(line) for line in known.difference(lines)]
    composed = {unicodedata.normalize("NFC", word): word for word in gone}
    plain = {_plain(word): word for word in gone}
    found: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(lines if gone else (), 1):
        if line in known:
            continue
        if word := composed.get(unicodedata.normalize("NFC", text := _text(line))):
            raise InputError(
                f"Line {number} of {path} has {text!a}, which looks like the known {word!a} but "
                "would not match it. Save the file in the old one's Unicode normal form."
            )
        for field in (text, *_FIELD.split(text), *text.split()):
            if word := plain.get(_plain(field)):
                found.setdefault(word, (number, text))
    if 2 * len(found) > len(known):
        word, (number, text) = next(iter(found.items()))
        raise InputError(
            f"Line {number} of {path} is {text[:60]!r}, where the old vocabulary has "
            f"{word[:60]!r}, and most known entries differ like this. Write each entry as it was, "
            "with no further column, quotes or change of case."
        )


def _plain(word: str) -> str:
    """Without what a spreadsheet adds or takes away."""
    return word.strip("\"' ").casefold().removesuffix(".0").lstrip("0") or word


def _text(line: bytes) -> str:
    return line.decode(errors="replace")
