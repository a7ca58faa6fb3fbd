"""The report that travels with an exporter's version, without request values or local paths."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from finalizer.storage.files import remove_tree
from finalizer.storage.versioning.version_record import REPORT_FILE, runtime_name, source_name

# In what a run on requests found, only these fields hold text that no request can reach.
_FIXED_TEXT = frozenset(
    {"name", "signature", "dtype", "kind", "status", "verdict", "inputs", "methods", "runtime"}
    | {"runtimes", "onednn", "reduced_precision", "timed_request", "ungated"}
)
_FROM_REQUESTS = ("check", "comparison", "notes")
_ROW_LISTS = ("moved_most", "rows")  # Rows that no request read tell which ids were sent.
_LABELS = ("source", "destination", "model", "reference")
_FOLDERS = re.compile(r"(?<![^\s'\"(=])(?:/|[A-Za-z]:\\)(?:[^\s/\\'\"]+[/\\])+")


def store_report(
    folder: str, report: dict[str, Any], *, saw_real_requests: bool, places: Iterable[str] = ()
) -> None:
    """`places` are folders that its messages may name."""
    known = {os.path.abspath(each) for each in (folder, tempfile.gettempdir(), ".", *places)}
    stored = _without_paths(report, sorted(known - {os.sep}, key=len, reverse=True), "")
    if saw_real_requests:
        stored = _without_values(stored, "", is_exposed=False)
    remove_tree(path := os.path.join(folder, REPORT_FILE))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as file:
        json.dump(stored, file, indent=2)


def clean_copied_report(folder: str) -> None:
    """For a copy of a version, whose report may have been stored whole."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        report = json.loads(Path(folder, REPORT_FILE).read_bytes())
        store_report(folder, report, saw_real_requests='"given"' in json.dumps(report))


def _without_paths(value: Any, places: list[str], key: str) -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, places, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, places, key) for item in value]
    if not isinstance(value, str):
        return value
    if key in _LABELS:
        return source_name(value)
    if key in ("runtime", "runtimes"):
        return runtime_name(value)
    for place in places:  # The pattern would stop at a space in one.
        value = re.sub(rf"(?<![\w.]){re.escape(place)}(?!\w)", "/folder", value)
    return _FOLDERS.sub(".../", value)


def _without_values(value: Any, key: str, is_exposed: bool) -> Any:
    """Free text is emptied: any message may quote a request or an answer."""
    is_exposed = is_exposed or key in _FROM_REQUESTS
    if isinstance(value, dict):
        return {name: _without_values(item, name, is_exposed) for name, item in value.items()}
    if isinstance(value, list):
        items = (_without_values(item, key, is_exposed) for item in value)
        return [] if is_exposed and key in _ROW_LISTS else [item for item in items if item != ""]
    is_number = value in ("inf", "-inf", "nan")
    is_free = isinstance(value, str) and key not in _FIXED_TEXT and not is_number
    return "" if is_exposed and is_free else value
