"""Finds a base's entry in a model config file, and edits it together with the base's record."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Iterator

from finalizer.base.errors import InputError
from finalizer.storage import gfile
from finalizer.storage.files import PathLike, as_path, is_local, refuse_dangling_link
from finalizer.storage.locks import locked
from finalizer.storage.versioning.deployments import (
    Deployment,
    deployments_of,
    is_same,
    record_deployment,
)
from finalizer.storage.versioning.model_config import ModelConfig, ServedModel
from finalizer.storage.versioning.versions import list_versions


class ConfigEntry:
    """Making one refuses what cannot be used, and writes nothing. `may_add` allows a new model."""

    def __init__(self, base: str, path: PathLike, name: str | None, *, may_add: bool) -> None:
        self.base, self.path = base, as_path(path)
        self._folder = os.path.dirname(os.path.realpath(self.path)) if is_local(self.path) else None
        refuse_dangling_link(self.path)
        config, known = ModelConfig(self.path), deployments_of(base)
        self.is_new_file = not config.exists
        others = [each.config for each in known if gfile.exists(each.config)]
        if self.is_new_file and (others or not may_add):
            fix = f"{base} is served by {others[-1]}." if others else "`publish --label` makes one."
            raise InputError(f"The model config file {self.path} does not exist. {fix}")
        if self._folder and not os.access(self._folder, os.W_OK):
            raise InputError(
                f"Cannot write {self.path}: its folder is missing or read-only. Choose another."
            )
        remembered = [each.model for each in known if is_same(each.config, self.path)]
        self.name = name or self._name_in(config, remembered)
        model = config.models.get(self.name)
        self.is_new_model = model is None
        if self.is_new_model and not may_add:
            raise InputError(f"{self.path} has no model {self.name!r}. {_choices(config)}")
        if model and model.needed and model.needed.isdisjoint(dict(list_versions(base))):
            raise InputError(
                f"{self.path} serves versions {sorted(model.needed)} of {self.name!r}, and {base} "
                "has none of them. Check the base, or remove that policy and its labels."
            )

    def read(self) -> tuple[ServedModel, Deployment]:
        return self._read(ModelConfig(self.path))

    @contextlib.contextmanager
    def editing(self) -> Iterator[Deployment]:
        """Retention holds the base's lock too, and other models' publishers the folder's."""
        is_apart = self._folder and not is_same(self._folder, self.base)
        with (
            locked(self.base),
            locked(self._folder or "") if is_apart else contextlib.nullcontext(),
        ):
            model, deployment = self._read(config := ModelConfig(self.path))
            yield deployment
            if deployment.pinned:
                pinned, labels = frozenset(deployment.pinned), deployment.labels
                config.write(dataclasses.replace(model, pinned=pinned, labels=labels, latest=1))
            record_deployment(self.base, deployment)

    def _read(self, config: ModelConfig) -> tuple[ServedModel, Deployment]:
        base_path = os.path.abspath(self.base) if is_local(self.base) else self.base
        model = config.models.get(self.name) or ServedModel(self.name, base_path)
        # A file that has gone has moved here, as it does when each job has its own checkout.
        known = [each for each in deployments_of(self.base) if each.model == self.name]
        past = [each for each in known if not gfile.exists(each.config)]
        past += (each for each in known if is_same(each.config, self.path))
        return model, dataclasses.replace(
            past[-1] if past else Deployment(self.path, self.name),
            config=self.path,
            pinned=set(model.pinned),
            labels=dict(model.labels),
        )

    def _name_in(self, config: ModelConfig, remembered: list[str]) -> str:
        """A server in a container knows the base by another path, which ends alike."""
        folder = os.path.basename(os.path.abspath(self.base))
        if not config.models:
            return folder
        models = config.models.values()
        here = [each.name for each in models if is_same(each.base_path, self.base)]
        alike = [
            each.name
            for each in models
            if posixpath.basename(each.base_path.rstrip("/")) == folder
            and not os.path.isdir(each.base_path)
        ]
        found = [name for name in remembered if name in config.models] or here or alike
        if len(found) != 1:
            raise InputError(
                f"Cannot tell which model in {self.path} is served from {self.base}. "
                f"{_choices(config)} `publish --label` adds a new one."
            )
        return found[0]


def _choices(config: ModelConfig) -> str:
    names = ", ".join(list(config.models)[:20]) or "none yet"
    return f"Name it with --model-name (model_name=). The file has {names}."
