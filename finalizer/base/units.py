"""Sizes and amounts of arithmetic, as people write them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from finalizer.base.errors import InputError


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def parse_size(text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InputError(f"--max-growth {text} is not a size. Write it like 4096, 500MB or 2GiB.")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))


def flops_text(count: float) -> str:
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {unit}FLOP"
        count /= 1000
    return f"{count:.3g} TFLOP"


def milliseconds_text(count: float) -> str:
    return f"{count:.3g} ms" if count < 999.5 else f"{count:,.0f} ms"


def shapes_text(request: Mapping[str, Any]) -> str:
    """The shapes of a request, such as "ids, mask [1, 128]"."""
    keys_by_shape: dict[tuple[int, ...], list[str]] = {}
    for key, value in sorted(request.items()):
        keys_by_shape.setdefault(value.shape, []).append(key)
    parts = [
        f"{', '.join(keys) if len(keys) <= 3 else f'{len(keys)} inputs'} {list(shape)}"
        for shape, keys in keys_by_shape.items()
    ]
    return "; ".join(parts) or "no inputs"
