"""Where a version came from and how it was checked, in a small file that travels with it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import PureWindowsPath
from typing import Any

from finalizer.base.errors import InputError
from finalizer.base.imports import import_tensorflow
from finalizer.storage import gfile
from finalizer.storage.files import GRAPH_FILES

RECORD_FILE = os.path.join("assets.extra", "finalizer_version.json")
REPORT_FILE = os.path.join("assets.extra", "finalizer_report.json")
NOT_CHECKED = "not checked"
_FORMAT_VERSION = 1
_TYPE_OF = {
    **dict.fromkeys(("number", "step", "restores", "replaces"), int),
    **dict.fromkeys(("time", "source", "check", "plain_export", "fingerprint"), str),
    **dict.fromkeys(("runtimes", "rejected", "reduced_precision"), list),
    **dict.fromkeys(("gate", "checksums"), dict),
}


@dataclass(frozen=True)
class VersionRecord:
    """None stands for what is not known, or does not apply.

    A rollback is a copy of the version `restores`, made while `replaces` was the newest.
    `rejected` lists the versions that it and the rollbacks before it have left behind.
    `plain_export` names the kept export that the model was made from. `fingerprint` is that of
    the files that `check` is about. `checksums` are those of files that were found to load.
    """

    number: int | None = None
    time: str | None = None
    source: str | None = None
    step: int | None = None
    check: str | None = None
    runtimes: list[str] = field(default_factory=list)
    restores: int | None = None
    replaces: int | None = None
    rejected: list[int] = field(default_factory=list)
    reduced_precision: list[str] = field(default_factory=list)
    plain_export: str | None = None
    fingerprint: str | None = None
    gate: dict[str, Any] | None = None
    checksums: dict[str, str] | None = None


def write_record(staged: str, record: VersionRecord, number: int) -> None:
    """Into a folder that is about to become version `number`."""
    now = _time(datetime.now().timestamp())
    _write(staged, dataclasses.replace(record, number=number, time=now))


def record_check(staged: str, verdict: str, runtimes: list[str]) -> None:
    """Leaves a passed check in a model that is no version yet, for `publish` to find."""
    _write(
        staged, VersionRecord(check=verdict, runtimes=runtimes, fingerprint=fingerprint_of(staged))
    )


def earlier_check(model: str, files: str) -> VersionRecord | None:
    """The record of a comparison with a reference, if it was of files with this fingerprint."""
    with contextlib.suppress(InputError):
        stored = stored_record(model)
        if stored and stored.fingerprint == files and stored.check not in (NOT_CHECKED, "serves"):
            return stored
    return None


def source_name(path: str) -> str:
    """Whoever can read the model can read its record, so that holds no folder."""
    return PureWindowsPath(path).name  # It knows both separators.


def runtime_name(runtime: str) -> str:
    """Without the folder of a server's binary."""
    return re.sub(r"(?<= )(?:/|[A-Za-z]:\\)(?:.*[/\\])?", "", runtime)


def own_record(version: str, number: int) -> VersionRecord | None:
    """None if there is none, or if it came along in a copy of another version."""
    stored = stored_record(version)
    return stored if stored and stored.number == number else None


def inferred_record(version: str, number: int) -> VersionRecord:
    """For a version without a record of its own: what its other files tell."""
    check, runtimes = None, []
    with contextlib.suppress(InputError, KeyError, TypeError):
        checked = _read_json(os.path.join(version, REPORT_FILE))["check"]
        check, runtimes = (
            (checked["verdict"], checked["runtimes"]) if checked else (NOT_CHECKED, [])
        )
    with contextlib.suppress(InputError):
        files = stored_record(version) and fingerprint_of(version)
        if files and (earlier := earlier_check(version, files)):
            check, runtimes = earlier.check, earlier.runtimes
    graphs = filter(gfile.exists, (os.path.join(version, name) for name in GRAPH_FILES))
    written = max(map(gfile.modified, graphs), default=0)
    time = _time(written) if written else None
    return VersionRecord(number, time, None, step_of(version), check, runtimes)


def fingerprint_of(model: str) -> str | None:
    """None if its files cannot be read."""
    import_tensorflow()
    from finalizer.storage.model_files import fingerprint

    with contextlib.suppress(InputError, *gfile.failures()):
        return fingerprint(model)
    return None


def step_of(model: str) -> int | None:
    """The training step of a SavedModel, from its variables or from the version that it was."""
    import_tensorflow()
    from finalizer.runtime.session import variables_prefix
    from finalizer.storage.checkpoints import stored_step

    with contextlib.suppress(InputError):
        if (step := stored_step(variables_prefix(model))) is not None:
            return step
    with contextlib.suppress(InputError):
        return (stored_record(model) or VersionRecord()).step
    return None


def _write(folder: str, record: VersionRecord) -> None:
    source, runtimes = record.source and source_name(record.source), record.runtimes
    record = dataclasses.replace(record, source=source, runtimes=list(map(runtime_name, runtimes)))
    path = os.path.join(folder, RECORD_FILE)
    gfile.makedirs(os.path.dirname(path))
    gfile.remove(path)
    with gfile.opened(path, "wb") as file:
        content = {"format_version": _FORMAT_VERSION, **dataclasses.asdict(record)}
        file.write(json.dumps(content, indent=2).encode())


def stored_record(version: str) -> VersionRecord | None:
    if not gfile.exists(path := os.path.join(version, RECORD_FILE)):
        return None
    content = _read_json(path)
    known = {name: content[name] for name in _TYPE_OF if content.get(name) is not None}
    for name, value in known.items():
        items = value if isinstance(value, list) else []
        item_type = int if name == "rejected" else str
        if type(value) is not _TYPE_OF[name] or any(type(item) is not item_type for item in items):
            raise InputError(f"Cannot read {path} ({name} is {value!r}). Delete that file.")
    return VersionRecord(**known)


def _read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(gfile.read(path))
        if content["format_version"] != _FORMAT_VERSION:
            raise InputError(
                f"Cannot read {path}: format {content['format_version']} is from a newer release. "
                "Upgrade tf-finalizer."
            )
    except gfile.failures(ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {path}, which is damaged ({error}). Delete it.") from error
    return content


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")
