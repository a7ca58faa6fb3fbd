"""A base's record of the model config files that serve it.

So retention and the gate heed a file that their command was not given, or cannot reach.
"""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.storage import gfile
from finalizer.storage.gfile import is_local
from finalizer.storage.small_files import write_atomically
from finalizer.storage.versioning.model_config import ModelConfig

RECORD_NAME = ".model-configs.json"
_FORMAT_VERSION = 1


class DamagedRecordError(InputError):
    """The record is of this release's format, and cannot be read."""


@dataclass
class Deployment:
    """One model's entry in the file `config`, and its past.

    `stables` have been stable, and a rollback has left the `rejected`. `held` are the pinned
    versions that no user asked for: one that is loading, or the one that a rollback would restore.
    """

    config: str
    model: str
    pinned: set[int] = field(default_factory=set)
    labels: dict[str, int] = field(default_factory=dict)
    stables: set[int] = field(default_factory=set)
    rejected: set[int] = field(default_factory=set)
    held: set[int] = field(default_factory=set)


def deployments_of(base: str) -> list[Deployment]:
    """The last one used comes last. A damaged record or file must not block a rollback."""
    try:
        found = _recorded(base)
    except DamagedRecordError as error:
        log.warning("%s", error)
        return []
    for each in found:
        try:
            if (config := ModelConfig(each.config)).exists:
                model = config.models.get(each.model)
                each.pinned = set(model.pinned if model else ())
                each.labels = dict(model.labels if model else {})
        except InputError as error:
            log.warning("%s", error)
    return found


def versions_in_use(base: str) -> set[int]:
    """All that a config pins or labels. Raises InputError if that cannot be told."""
    numbers: set[int] = set()
    for each in _recorded(base):
        if not (config := ModelConfig(each.config)).exists:
            numbers |= each.pinned.union(each.labels.values())
        ours = config.models.get(each.model)
        for model in config.models.values():
            if (ours and model.base_path == ours.base_path) or is_same(model.base_path, base):
                numbers |= model.needed
    return numbers


def record_deployment(base: str, deployment: Deployment) -> None:
    """The caller holds the base's lock. This replaces the model's files that have gone."""
    others = [
        each
        for each in deployments_of(base)
        if each.model != deployment.model
        or (gfile.exists(each.config) and not is_same(each.config, deployment.config))
    ]
    listed = [
        dataclasses.asdict(each) | {"config": _seen_from(base, each.config)}
        for each in (*others, deployment)
    ]
    content = {"format_version": _FORMAT_VERSION, "deployments": listed}
    path = os.path.join(base, RECORD_NAME)
    try:
        write_atomically(path, json.dumps(content, default=sorted), keeps_access=True)
    except gfile.failures() as error:
        raise InputError(
            f"Cannot write {path}: {gfile.cause_of(error)}. Check its permissions."
        ) from error


def is_same(path: str, other: str) -> bool:
    first, second = (os.path.realpath(p) if is_local(p) else p.rstrip("/") for p in (path, other))
    return first == second


def _seen_from(base: str, config: str) -> str:
    """Relative where it can be, so that both may move together."""
    if not is_local(config):
        return config
    whole = os.path.abspath(config)
    is_near = is_local(base) and os.path.splitdrive(whole)[0] == os.path.splitdrive(base)[0]
    return os.path.relpath(whole, os.path.realpath(base)) if is_near else whole


def _recorded(base: str) -> list[Deployment]:
    if not gfile.exists(path := os.path.join(base, RECORD_NAME)):
        return []
    try:
        content = json.loads(gfile.read(path))
        if content["format_version"] != _FORMAT_VERSION:
            raise InputError(f"{path} is from a newer release. Upgrade tf-finalizer.")
        return [_deployment(base, **each) for each in content["deployments"]]
    except gfile.failures(ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedRecordError(
            f"Cannot read {path} ({error}). The next command with --model-config writes it again."
        ) from error


def _deployment(
    base: str, config: str, model: str, labels: dict[str, int], **sets: list[int]
) -> Deployment:
    if is_local(config) and is_local(base):
        config = os.path.normpath(os.path.join(os.path.realpath(base), config))
    names = ("pinned", "stables", "rejected", "held")
    return Deployment(
        config,
        str(model),
        labels={label: int(number) for label, number in dict(labels).items()},
        **{name: set(map(int, sets[name])) for name in names},
    )
