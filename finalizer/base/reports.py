"""Reports are dataclasses that serialise to versioned, strict JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar


class Report:
    """The base of a top-level report dataclass. Fields made with `repr=False` stay out of JSON."""

    format_version: ClassVar[int] = 1

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)


def plain(value: Any) -> Any:
    """In the types that JSON has."""
    if dataclasses.is_dataclass(value):
        is_report = isinstance(value, Report)
        header = {"format_version": Report.format_version} if is_report else {}
        fields = [field.name for field in dataclasses.fields(value) if field.repr]
        return header | {name: plain(getattr(value, name)) for name in fields}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no number for these.
    return value
