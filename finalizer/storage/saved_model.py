"""Opens a SavedModel, or says what is wrong with it and what to do."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from finalizer.base.errors import InputError
from finalizer.runtime.meta_graph import VARIABLE_OPS, all_nodes, needed_ops
from finalizer.runtime.private import op_definition
from finalizer.runtime.protos import saved_model_pb2
from finalizer.runtime.session import SessionModel, asset_paths, error_text, variables_prefix
from finalizer.storage.checkpoint_state import checkpoint_files
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.files import (
    GRAPH_FILES,
    PathLike,
    as_path,
    has_graph,
    list_folder,
    refuse_dangling_link,
)
from finalizer.storage.graph_limits import check_file_size, check_graph

Tags = str | Iterable[str] | None


@dataclass(frozen=True)
class SavedModel:
    folder: str
    meta_graph: Any
    other_tag_sets: tuple[str, ...] = ()

    def load(self, config: Any = None) -> SessionModel:
        try:
            return SessionModel(self.folder, self.meta_graph, config)
        except (tf.errors.OpError, ValueError) as error:
            raise InputError(
                f"{self.folder} does not load in a session, so no server could load it: "
                f"{error_text(error)} Export or copy the model again."
            ) from error


def parse_tags(tags: Tags) -> frozenset[str]:
    """None means the serving tag. A string is comma-separated, and "" is the empty set."""
    if tags is None:
        return frozenset({"serve"})
    names = tags.split(",") if isinstance(tags, str) else tags
    return frozenset(name.strip() for name in names) - {""}


def open_saved_model(path: PathLike, tags: Tags = None, *, check: bool = True) -> SavedModel:
    """Reads the graph. With `check`, also makes sure that its ops and files are all there."""
    folder = as_path(path)
    proto = read_proto(folder)
    meta_graph = _select_meta_graph(folder, proto, parse_tags(tags))
    check_graph(folder, meta_graph.graph_def)
    others = tuple(
        text for text in map(_tags_text, proto.meta_graphs) if text != _tags_text(meta_graph)
    )
    model = SavedModel(folder, meta_graph, others)
    if check:
        _check_ops(model)
        check_files(model)
    return model


def check_files(model: SavedModel) -> None:
    """Makes sure that the weights are there in their full size, and the assets too."""
    _check_variables(model)
    _check_assets(model)


is_saved_model = has_graph


def is_keras_file(path: str) -> bool:
    is_named = path.lower().endswith((".keras", ".h5", ".hdf5"))
    return is_named and tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path)


def read_proto(folder: str) -> Any:
    if not tf.io.gfile.isdir(folder) or not is_saved_model(folder):
        refuse_dangling_link(os.path.join(folder, GRAPH_FILES[0]))
        raise InputError(_what_it_is_instead(folder))
    binary, text = (os.path.join(folder, name) for name in GRAPH_FILES)
    path = binary if tf.io.gfile.exists(binary) else text
    proto = saved_model_pb2.SavedModel()
    try:
        check_file_size(path)
        with tf.io.gfile.GFile(path, "rb") as file:
            content = file.read()
        if path == binary:
            proto.ParseFromString(content)
        else:
            text_format.Parse(content.decode("utf-8-sig"), proto)
    except RecursionError:
        raise InputError(
            f"{path} nests its protobuf messages too deeply to be read. Export the model again."
        ) from None
    except (message.DecodeError, text_format.ParseError, UnicodeError, tf.errors.OpError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a SavedModel graph ({error_text(error)[:200]}). "
            "Export or copy the model again."
        ) from error
    if not proto.meta_graphs:
        raise InputError(f"{path} holds no graph. Export or copy the model again.")
    return proto


def _what_it_is_instead(path: str) -> str:
    gfile = tf.io.gfile
    export_checkpoint = (
        "which holds weights but no serving graph. Build the model, restore it and export it, "
        "with finalizer.export_estimator or finalizer.export_model."
    )
    if gfile.exists(f"{path}.index") or path.endswith(".index") or ".data-0" in path[-20:]:
        return f"{path} is a checkpoint, {export_checkpoint}"
    if not gfile.exists(path):
        return f"{path} does not exist. Pass the folder that holds saved_model.pb, or a Keras file."
    if is_keras_file(path):
        return f"{path} is a Keras file, not a SavedModel. `finalizer finalize` makes one of it."
    if not gfile.isdir(path):
        if os.path.basename(path) in GRAPH_FILES:
            return f"{path} is a file. Pass its folder: {os.path.dirname(path) or '.'}"
        return f"{path} is a file, not a SavedModel. Pass the folder that holds saved_model.pb."
    children = list_folder(path)
    versions = [
        name for name in children if name.isdecimal() and is_saved_model(os.path.join(path, name))
    ]
    if versions:
        newest = os.path.join(path, max(versions, key=int))
        return f"{path} is a folder of versions. Pass one of them; the newest is {newest}"
    if "config.json" in children and "model.weights.h5" in children:
        return f"{path} is an unzipped Keras model. Load it, and save it as a .keras file."
    if any(name == "checkpoint" or name.endswith(".index") for name in children):
        return f"{path} is a checkpoint folder, {export_checkpoint}"
    return f"{path} is not a SavedModel: it has no saved_model.pb. Pass the folder that holds one."


def _select_meta_graph(folder: str, proto: Any, tags: frozenset[str]) -> Any:
    for meta_graph in proto.meta_graphs:
        if frozenset(meta_graph.meta_info_def.tags) == tags:
            return meta_graph
    present = list(map(_tags_text, proto.meta_graphs))
    raise InputError(
        f"{folder} has no graph tagged {','.join(sorted(tags))!r}. Its tag sets are: "
        f"{', '.join(map(repr, present))}. Choose one with --tags {present[0]!r} (or tags=)."
    )


def _tags_text(meta_graph: Any) -> str:
    return ",".join(sorted(meta_graph.meta_info_def.tags))


def unregistered_ops(model: SavedModel) -> list[str]:
    return sorted(op for op in needed_ops(model.meta_graph) if op_definition(op) is None)


def _check_ops(model: SavedModel) -> None:
    if unknown := unregistered_ops(model):
        raise InputError(
            f"{model.folder} uses ops that this TensorFlow has not registered: "
            f"{', '.join(unknown)}. Import the package that defines them first: "
            "--import PACKAGE on the command line, or `import PACKAGE` in Python."
        )


def _check_variables(model: SavedModel) -> None:
    prefix = variables_prefix(model.folder)
    if not tf.io.gfile.exists(f"{prefix}.index"):
        has_variables = any(node.op in VARIABLE_OPS for node in model.meta_graph.graph_def.node)
        if has_variables and model.meta_graph.saver_def.restore_op_name:
            refuse_dangling_link(f"{prefix}.index")
            raise InputError(
                f"{model.folder} has variables, but {prefix}.index is missing. "
                "Copy the whole model folder, or export it again."
            )
        return
    reader = CheckpointReader(prefix)
    paths = checkpoint_files(prefix)[:-1]
    for path in paths:
        refuse_dangling_link(path)
    present = sum(tf.io.gfile.stat(path).length for path in paths)
    if present < (needed := sum(_stored_bytes(reader, key) for key in reader.dtypes)):
        raise InputError(
            f"The variables of {model.folder} are missing or truncated: its data files hold "
            f"{present} of {needed} bytes. Copy the whole model folder, or export it again."
        )


def _stored_bytes(reader: CheckpointReader, key: str) -> int:
    """At least how many bytes a tensor takes in a data file."""
    dtype = reader.dtypes[key]
    if dtype == tf.string:
        return 4 + sum(len(item) + 1 for item in reader.read(key).flat)
    return 0 if dtype == tf.variant else math.prod(reader.shapes[key]) * dtype.size


def _check_assets(model: SavedModel) -> None:
    nodes = all_nodes(model.meta_graph.graph_def)
    if not any("File" in node.op and node.op != "ShardedFilename" for node in nodes):
        return  # It lists assets but opens none, and servers load it without them.
    for path in asset_paths(model.folder, model.meta_graph).values():
        if not tf.io.gfile.exists(path):
            refuse_dangling_link(path)
            raise InputError(
                f"The asset {path} is missing. Copy the whole model folder, or export it again."
            )
