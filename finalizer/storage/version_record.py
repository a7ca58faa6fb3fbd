"""Where a version came from and how it was checked, in a small file that travels with it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.runtime.session import variables_prefix
from finalizer.storage.checkpoints import stored_step
from finalizer.storage.files import GRAPH_FILES

RECORD_FILE = os.path.join("assets.extra", "finalizer_version.json")
REPORT_FILE = os.path.join("assets.extra", "finalizer_report.json")
NOT_CHECKED = "not checked"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class VersionRecord:
    """None stands for what is not known, or does not apply.

    A rollback is a copy of the version `restores`, made while `replaces` was the newest.
    `rejected` lists the versions that it and the rollbacks before it have left behind.
    `plain_export` names the kept export that the model was made from.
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


def write_record(staged: str, record: VersionRecord, number: int) -> None:
    """Into a local folder that is about to become version `number`."""
    stamped = dataclasses.replace(record, number=number, time=_time(datetime.now().timestamp()))
    path = os.path.join(staged, RECORD_FILE)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)  # A copy of another version's may be read-only.
    with open(path, "w", encoding="utf-8") as file:
        content = {"format_version": _FORMAT_VERSION, **dataclasses.asdict(stamped)}
        json.dump(content, file, indent=2)


def own_record(version: str, number: int) -> VersionRecord | None:
    """None if there is none, or if it came along in a copy of another version."""
    stored = _stored_record(version)
    return stored if stored and stored.number == number else None


def read_record(version: str, number: int) -> VersionRecord:
    """Without a record of its own, what the version's other files tell."""
    if stored := own_record(version, number):
        return stored
    check, runtimes = None, []
    with contextlib.suppress(InputError, KeyError, TypeError):
        checked = _read_json(os.path.join(version, REPORT_FILE))["check"]
        check, runtimes = (
            (checked["verdict"], checked["runtimes"]) if checked else (NOT_CHECKED, [])
        )
    graphs = filter(tf.io.gfile.exists, (os.path.join(version, name) for name in GRAPH_FILES))
    written = max((tf.io.gfile.stat(path).mtime_nsec for path in graphs), default=0)
    time = _time(written / 1e9) if written else None
    return VersionRecord(number, time, None, step_of(version), check, runtimes)


def step_of(model: str) -> int | None:
    """The training step of a SavedModel, from its variables or from the version that it was."""
    with contextlib.suppress(InputError):
        if (step := stored_step(variables_prefix(model))) is not None:
            return step
    with contextlib.suppress(InputError):
        return (_stored_record(model) or VersionRecord()).step
    return None


def _stored_record(version: str) -> VersionRecord | None:
    if not tf.io.gfile.exists(path := os.path.join(version, RECORD_FILE)):
        return None
    content = _read_json(path)
    known = [each.name for each in dataclasses.fields(VersionRecord) if each.name in content]
    return VersionRecord(**{name: content[name] for name in known})


def _read_json(path: str) -> dict[str, Any]:
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            content = json.loads(file.read())
        if content["format_version"] != _FORMAT_VERSION:
            raise ValueError(f"format {content['format_version']} is from a newer release")
    except (ValueError, KeyError, TypeError, tf.errors.OpError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Upgrade tf-finalizer, or delete that file."
        ) from error
    return content


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")
