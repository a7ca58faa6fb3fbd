"""Which files in a SavedModel's folder are the model's own. Only those are copied."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import tensorflow as tf

from finalizer.runtime.effects import FILE_READS
from finalizer.runtime.meta_graph import all_nodes, init_op_of, nodes_behind
from finalizer.runtime.op_libraries import is_custom
from finalizer.storage.files import GRAPH_FILES, list_files
from finalizer.storage.saved_model import SavedModel, read_proto, unregistered_ops

ASSETS, EXTRA_ASSETS, VARIABLES = "assets", "assets.extra", "variables"
BATCHING_FILE = "batching_params.pbtxt"
# What TensorFlow, Keras, TF Hub and TF Serving read beside the graph.
_BESIDE_THE_GRAPH = ("fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb", "model.tflite")
_PATH_MAKERS = ("StringJoin", "RegexReplace", "StringFormat", "Substr", "Dataset")
_CHUNK_BYTES = 16 << 20


def own_files(folder: str) -> list[str]:
    """Relative to `folder`, with the graph last. All of `assets.extra` is the model's own."""
    names = list_files(folder)
    has_assets = any(PurePath(name).parts[0] == ASSETS for name in names)
    is_used = _asset_test(folder) if has_assets else bool

    def is_own(name: str) -> bool:
        top, *rest = PurePath(name).parts
        if not rest:
            return top in (*GRAPH_FILES, *_BESIDE_THE_GRAPH, BATCHING_FILE)
        if top == VARIABLES:
            return rest == ["variables.index"] or rest[0].startswith("variables.data-")
        return top == EXTRA_ASSETS or (top == ASSETS and is_used(rest[0]))

    return list(filter(is_own, names))


def _asset_test(folder: str) -> Callable[[str], bool]:
    """Whether the model may open an entry of `assets`: it names it, or it could find any."""
    proto = read_proto(folder)
    if any(_may_find_files(SavedModel(folder, each)) for each in proto.meta_graphs):
        return bool
    graph = proto.SerializeToString()
    return lambda name: name.encode() in graph


def _may_find_files(model: SavedModel) -> bool:
    graph_def: Any = model.meta_graph.graph_def
    ops = {node.op for node in all_nodes(graph_def)}
    loading = {node.op for node in nodes_behind(graph_def, [init_op_of(model.meta_graph) or ""])}
    makes_paths = any(word in op for op in loading for word in _PATH_MAKERS)
    return bool(ops & FILE_READS or makes_paths or unregistered_ops(model)) or any(
        map(is_custom, ops)
    )


def fingerprint(folder: str) -> str:
    """Changes with the graph, the assets and the weights, whose checksums are in their index."""
    digest = hashlib.sha256()
    index, names = os.path.join(VARIABLES, "variables.index"), own_files(folder)
    deciding = (n for n in names if n in (*GRAPH_FILES, index) or PurePath(n).parts[0] == ASSETS)
    for name in sorted(deciding, key=lambda name: PurePath(name).parts):
        digest.update(PurePath(name).as_posix().encode() + b"\0")
        with tf.io.gfile.GFile(os.path.join(folder, name), "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()
