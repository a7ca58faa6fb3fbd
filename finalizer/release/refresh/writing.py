"""Writes the source with its replacements."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError, RequestError
from finalizer.base.progress import track
from finalizer.mapping.rules import LoadPlan
from finalizer.release.refresh.assets import NewAsset
from finalizer.rewrite.output.saved_model import carry_files
from finalizer.runtime.protos import saved_model_pb2
from finalizer.runtime.session import Array, Arrays, SessionModel, error_text, variables_prefix
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.servable import Servable
from finalizer.serving.protocol.warmup import WARMUP_FILE, read_warmup
from finalizer.storage.checkpoints import CheckpointReader, write_checkpoint
from finalizer.storage.saved_model import SavedModel


def write_graph_and_assets(
    source: SavedModel, meta_graph: Any, assets: Mapping[str, NewAsset], folder: str
) -> SavedModel:
    proto = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    carry_files(source.folder, folder)
    _write_file(os.path.join(folder, "saved_model.pb"), proto.SerializeToString())
    for name, asset in assets.items():
        if asset.content is not None:
            _write_file(os.path.join(folder, "assets", name), asset.content)
    return SavedModel(folder, proto.meta_graphs[0], source.other_tag_sets)


def write_variables(old: CheckpointReader, plan: LoadPlan, given: Arrays, folder: str) -> None:
    readers = {load.checkpoint: CheckpointReader(load.checkpoint) for load in plan.loads.values()}

    def value(key: str) -> Array:
        if load := plan.loads.get(key):
            return readers[load.checkpoint].read(load.source)
        return given.pop(key) if key in given else old.read(key)

    keys = track(sorted(old.dtypes), "Writing the refreshed source")
    write_checkpoint(variables_prefix(folder), ((k, old.dtypes[k], value(k)) for k in keys))


def _write_file(path: str, content: bytes) -> None:
    if os.path.exists(path):
        os.remove(path)  # A copy may be read-only.
    with open(path, "wb") as file:
        file.write(content)


def require_loading(model: SavedModel) -> None:
    try:
        SessionModel(model.folder, model.meta_graph).close()
    except (tf.errors.OpError, ValueError) as error:
        raise InputError(
            f"With the replacements the model does not load: {error_text(error)} "
            "Correct the file or value, or export the model again."
        ) from error


def drop_stale_warmup(model: SavedModel) -> list[str]:
    """A warmup request for an id that is gone would stop a server's load. Returns the notes."""
    path = os.path.join(model.folder, WARMUP_FILE)
    if not os.path.exists(path):
        return []
    flags = Flags(xla_cpu_compilation_enabled=True)
    with contextlib.closing(Servable(model.load(), flags)) as servable:
        try:
            records = list(read_warmup(model.folder))
        except RequestError as error:
            raise InputError(f"{error} Write the source's warmup file again.") from error
        kept = [each for each in records if not _is_refused(servable, each)]
    if len(kept) == len(records):
        return []
    os.remove(path)
    if kept:
        with tf.io.TFRecordWriter(path) as writer:
            for record in kept:
                writer.write(record.SerializeToString(deterministic=True))
    dropped = f"{len(records) - len(kept)} of {len(records)} warmup requests"
    return [f"Left out {dropped}, which the model refuses now that it has fewer ids."]


def _is_refused(servable: Servable, record: Any) -> bool:
    try:
        servable.replay(record)
    except RequestError as error:
        return error.code == "INVALID_ARGUMENT"
    return False
