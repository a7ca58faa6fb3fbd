"""Gives each source a SavedModel for the length of one call, and hides that one's path."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from finalizer.base.errors import FinalizerError, InputError
from finalizer.base.progress import log
from finalizer.check.reference.originals import answering_for, original_of
from finalizer.release import mlflow_folders
from finalizer.runtime.session import variables_prefix
from finalizer.storage.files import as_path, copy_folder, temporary_folder
from finalizer.storage.saved_model import is_keras_file
from finalizer.storage.versioning.versions import contains


class Sources(contextlib.ExitStack):
    """`targets` are the folders that the call will write. Other values pass as they are."""

    def __init__(self, targets: Sequence[Any]) -> None:
        super().__init__()
        self._targets = targets
        self._folders: dict[str, str] = {}  # By the user's path.
        self._labels: dict[str, str] = {}  # By temporary folder.

    def saved_model(self, source: Any) -> Any:
        if not isinstance(source, str | bytes | os.PathLike):
            return source
        if (path := as_path(source)) in self._folders:
            return self._folders[path]
        if mlflow_folders.is_mlflow_folder(path):
            self._refuse_targets_in(path)
            model = mlflow_folders.model_in(path)
            self._folders[path] = self._exported(model, path) if is_keras_file(model) else model
            self.enter_context(mlflow_folders.taken_from(self._folders[path], path))
        elif is_keras_file(path):
            self._folders[path] = self._exported(path, path)
        return self._folders.get(path, source)

    def donors(self, checkpoints: Any) -> Any:
        """For a mapping of scopes by checkpoint."""
        if not isinstance(checkpoints, Mapping):
            return checkpoints
        opened = {self.saved_model(path): scopes for path, scopes in checkpoints.items()}
        return checkpoints if opened.keys() == checkpoints.keys() else opened

    def reference_for(self, model: Any, reference: Any) -> Any:
        """A Keras model's export is never its own reference: the Keras model is."""
        original = original_of(model) if isinstance(model, str) else None
        if original is None or reference not in (None, model):
            return reference
        copy_folder(model, folder := self._new_folder(self._labels[model]))
        self.enter_context(answering_for(folder, original))
        return folder

    def _refuse_targets_in(self, path: str) -> None:
        for target in map(as_path, self._targets):
            if contains(path, target):
                raise InputError(
                    f"{target} lies inside the MLflow model {path}, which is never changed. "
                    "Choose a folder outside it."
                )

    def _exported(self, file: str, label: str) -> str:
        # These import Keras, which no other source has to wait for.
        from finalizer.training.sources.keras_files import load_keras_file
        from finalizer.training.sources.keras_models import exported

        log.info("Loading %s", file)
        with tf.device("CPU"):
            model = load_keras_file(file)
        folder = self._new_folder(label)
        self.enter_context(answering_for(folder, exported(model, folder)))
        return folder

    def _new_folder(self, label: str) -> str:
        """Under the source's own name, which a version's record keeps."""
        name = re.sub(r"[\[\]*?\\]", "_", os.path.basename(os.path.abspath(label)))
        folder = os.path.join(self.enter_context(temporary_folder(label)), name)
        if not self._labels:
            log.addFilter(self._relabel_record)
            self.callback(log.removeFilter, self._relabel_record)
        self._labels[folder] = label
        self.push(self._relabel_error)
        return folder

    def relabelled(self, value: Any) -> Any:
        """A text or a report, with the user's paths in place of the temporary ones."""
        if not self._labels:
            return value
        if type(value) is str:
            for folder, label in self._labels.items():
                value = value.replace(variables_prefix(folder), label).replace(folder, label)
        elif type(value) in (list, tuple):
            value = type(value)(map(self.relabelled, value))
        elif type(value) is dict:
            value = dict(map(self.relabelled, value.items()))
        elif dataclasses.is_dataclass(value) or hasattr(value, "report"):
            value = copy.copy(value)
            vars(value).update(self.relabelled(vars(value)))
        return value

    def _relabel_error(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, FinalizerError):
            error.args, error.report = self.relabelled((error.args, error.report))
            error.progress = self.relabelled(error.progress)

    def _relabel_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.relabelled(record.getMessage()), ()
        return True
