"""Writes the rewritten graph as a SavedModel: signatures, a saver, the init op and the assets."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import tensorflow as tf

from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.rewrite.load import Model, Stored
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.meta_graph import (
    ASSETS_COLLECTION,
    INIT_COLLECTION,
    PRECISION_COLLECTION,
    VARIABLE_OPS,
    all_nodes,
    assets_of,
    node_name,
    reachable_nodes,
    signatures_of,
)
from finalizer.runtime.protos import saved_model_pb2, variable_pb2
from finalizer.storage.files import copy_folder
from finalizer.storage.model_files import ASSETS, BATCHING_FILE, EXTRA_ASSETS, own_files
from finalizer.storage.versioning.version_record import RECORD_FILE, REPORT_FILE

# The number is the format's version. The value lists the declared checkpoint keys.
DECLARED_COLLECTION = "finalizer/declared/1"
_CARRIED = (ASSETS, EXTRA_ASSETS, BATCHING_FILE)


def declared_in(meta_graph: Any) -> list[str]:
    if DECLARED_COLLECTION not in meta_graph.collection_def:
        return []
    return [key.decode() for key in meta_graph.collection_def[DECLARED_COLLECTION].bytes_list.value]


def write_saved_model(workspace: Workspace, stored: Mapping[str, Stored], folder: str) -> None:
    model = workspace.model
    source = model.source.meta_graph
    proto = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta_graph = proto.meta_graphs.add()
    meta_graph.meta_info_def.CopyFrom(source.meta_info_def)
    for stale in ("stripped_op_list", "function_aliases"):
        meta_graph.meta_info_def.ClearField(stale)
    for name, signature in signatures_of(source).items():
        meta_graph.signature_def[name].CopyFrom(signature.definition)
    meta_graph.asset_file_def.extend(source.asset_file_def)
    collections = meta_graph.collection_def
    if ASSETS_COLLECTION in source.collection_def:
        collections[ASSETS_COLLECTION].CopyFrom(source.collection_def[ASSETS_COLLECTION])
    if model.init_op:
        # Not as a signature: tf.saved_model.load would try to call that one without its assets.
        collections[INIT_COLLECTION].node_list.value.append(model.init_op)
    for name in model.table_initializers:
        collections[tf.compat.v1.GraphKeys.TABLE_INITIALIZERS].node_list.value.append(name)
    for key, texts in {
        DECLARED_COLLECTION: workspace.options.declared,
        PRECISION_COLLECTION: workspace.reduced_precision,
    }.items():
        for text in texts:
            collections[key].bytes_list.value.append(text.encode())
    if stored:
        _add_saver(model, stored, meta_graph)
    meta_graph.graph_def.CopyFrom(model.graph.to_graph_def(model.versions))
    _forget_local_paths(meta_graph)
    carry_files(model.source.folder, folder)
    with open(os.path.join(folder, "saved_model.pb"), "wb") as file:
        file.write(proto.SerializeToString(deterministic=True))


def carry_files(source: str, folder: str) -> None:
    """The source's own files, but for those that describe its graph, weights or check."""
    own = (name for name in own_files(source) if name not in (RECORD_FILE, REPORT_FILE))
    copy_folder(source, folder, (name for name in own if PurePath(name).parts[0] in _CARRIED))


def _forget_local_paths(meta_graph: Any) -> None:
    """TensorFlow leaves a vocabulary's path on the training machine in two places."""
    graph_def = meta_graph.graph_def
    signatures = signatures_of(meta_graph).values()
    # A loader feeds an asset's path only while it loads, so a request uses the stored one.
    served = {node.name for each in signatures for node in reachable_nodes(graph_def, each)}
    assets = {node_name(tensor): name for tensor, name in assets_of(meta_graph).items()}
    for node in graph_def.node:
        if node.op == "Const" and node.name in assets and node.name not in served:
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(assets[node.name]))
    for node in all_nodes(graph_def):
        name = node.attr["shared_name"].s if "shared_name" in node.attr else b""
        if node.op.startswith("HashTable") and (b"/" in name or b"\\" in name):
            node.attr["shared_name"].s = f"table_{hashlib.sha256(name).hexdigest()[:32]}".encode()


def _add_saver(model: Model, stored: Mapping[str, Stored], meta_graph: Any) -> None:
    graph = model.graph
    default = graph.constant("model", tf.string, "save/default_prefix")
    prefix = graph.add(
        "PlaceholderWithDefault", [default], "save/prefix", dtype=tf.string, shape=()
    )
    keys = graph.constant([each.key for each in stored.values()], tf.string, "save/keys")
    parts = graph.constant([each.part for each in stored.values()], tf.string, "save/parts")
    where, dtypes = [prefix.tensor, keys, parts], [each.dtype for each in stored.values()]
    reader = graph.add("RestoreV2", where, "save/restore", dtypes=dtypes)

    assigns, values, others = [], [], []
    for index, (name, each) in enumerate(stored.items()):
        node, restored = graph[name], Tensor(reader.name, index)
        if node.op in VARIABLE_OPS:
            assign, value = _assign_and_read(graph, node, restored, each.dtype)
            assigns.append(assign.name)
            values.append(value)
            _list_variable(meta_graph, node, assign, value)
        else:
            graph.replace(node, "Identity", [restored], T=each.dtype)
            values.append(_current_value(model, node) or node.tensor)
            others.append(node)
    for node in others:
        graph.connect(node, controls=assigns)
    restore = graph.add("NoOp", [], "save/restore_all")
    graph.connect(restore, controls=assigns + model.other_restores)

    writer = graph.add("SaveV2", [*where, *values], "save/save", dtypes=dtypes)
    saved = graph.add("Identity", [prefix.tensor], "save/saved_prefix", T=tf.string)
    graph.connect(saved, controls=[writer.name])
    saver = meta_graph.saver_def
    saver.filename_tensor_name, saver.save_tensor_name = str(prefix.tensor), str(saved.tensor)
    saver.restore_op_name, saver.version = restore.name, saver.V2


def _assign_and_read(
    graph: Graph, variable: Node, restored: Tensor, dtype: tf.DType
) -> tuple[Node, Tensor]:
    inputs, name = [variable.tensor, restored], variable.name
    if variable.op == "VarHandleOp":
        assign = graph.add("AssignVariableOp", inputs, f"{name}/restore", dtype=dtype)
        return assign, graph.add("ReadVariableOp", inputs[:1], f"{name}/value", dtype=dtype).tensor
    assign = graph.add("Assign", inputs, f"{name}/restore", T=dtype, validate_shape=False)
    return assign, graph.add("Identity", inputs[:1], f"{name}/value", T=dtype).tensor


def _current_value(model: Model, restored: Node) -> Tensor | None:
    """The keys or values that a mutable table holds now, for the save op."""
    graph = model.graph
    for step in map(graph.__getitem__, model.other_restores):
        if step.op == "LookupTableImportV2" and restored.tensor in step.inputs:
            types = {"Tkeys": step.attr("Tin"), "Tvalues": step.attr("Tout")}
            export = graph.add("LookupTableExportV2", step.inputs[:1], "save/table", **types)
            return Tensor(export.name, step.inputs.index(restored.tensor) - 1)
    return None


def _list_variable(meta_graph: Any, variable: Node, assign: Node, value: Tensor) -> None:
    """Python's loaders give each loaded model its own copy of the variables listed here."""
    definition = variable_pb2.VariableDef(
        variable_name=str(variable.tensor),
        initializer_name=assign.name,
        snapshot_name=str(value),
        is_resource=variable.op == "VarHandleOp",
    )
    collection = meta_graph.collection_def[tf.compat.v1.GraphKeys.GLOBAL_VARIABLES]
    collection.bytes_list.value.append(definition.SerializeToString())
