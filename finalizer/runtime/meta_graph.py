"""What a MetaGraphDef says: its signatures, init op, assets and nodes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from finalizer.base.walk import walk
from finalizer.runtime.protos import meta_graph_pb2

VARIABLE_OPS = frozenset({"VarHandleOp", "VariableV2", "Variable"})
CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})

INIT_SIGNATURE = "__saved_model_init_op"
_TRAIN_SIGNATURE = "__saved_model_train_op"
INIT_COLLECTION = "saved_model_main_op"
ASSETS_COLLECTION = "saved_model_assets"
INPUT_CHECK = "shape_of_input"  # How the names begin of the nodes that refuse an input's shape.
# The number is the format's version. The value lists phrases such as "int8 tables".
PRECISION_COLLECTION = "finalizer/reduced_precision/1"
_ONLY_CPU = tf.DeviceSpec(job="localhost", replica=0, task=0, device_type="CPU", device_index=0)


@dataclass(frozen=True)
class Port:
    """One dense tensor that a signature takes or gives."""

    tensor: str
    dtype: tf.DType
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Signature:
    """A signature in dense parts.

    A sparse input `x` becomes `x/indices`, `x/values` and `x/dense_shape`. Any other composite,
    such as a ragged tensor, becomes `x/0`, `x/1` and so on. `definition` is the SignatureDef.
    """

    name: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    definition: Any

    @property
    def is_dense(self) -> bool:
        """Whether Predict can carry it: the protocol has no sparse or ragged tensors."""
        infos = [*self.definition.inputs.values(), *self.definition.outputs.values()]
        return all(info.WhichOneof("encoding") == "name" for info in infos)


def signatures_of(meta_graph: Any) -> dict[str, Signature]:
    """The signatures that a caller can run, sorted by name."""
    return {
        name: Signature(name, _ports(definition.inputs), _ports(definition.outputs), definition)
        for name, definition in sorted(meta_graph.signature_def.items())
        if name not in (INIT_SIGNATURE, _TRAIN_SIGNATURE)
    }


def _ports(infos: Mapping[str, Any]) -> dict[str, Port]:
    ports: dict[str, Port] = {}
    for key, info in sorted(infos.items()):
        encoding = info.WhichOneof("encoding")
        if encoding == "composite_tensor":
            parts = info.composite_tensor.components
            ports |= _ports({f"{key}/{index}": part for index, part in enumerate(parts)})
            continue
        dtype = tf.as_dtype(info.dtype).base_dtype
        shape = _shape(info.tensor_shape)
        if encoding == "coo_sparse":
            sparse, rank = info.coo_sparse, None if shape is None else len(shape)
            ports[f"{key}/indices"] = Port(sparse.indices_tensor_name, tf.int64, (None, rank))
            ports[f"{key}/values"] = Port(sparse.values_tensor_name, dtype, (None,))
            ports[f"{key}/dense_shape"] = Port(sparse.dense_shape_tensor_name, tf.int64, (rank,))
        else:
            ports[key] = Port(info.name if ":" in info.name else f"{info.name}:0", dtype, shape)
    return ports


def _shape(proto: Any) -> tuple[int | None, ...] | None:
    if proto.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def init_op_of(meta_graph: Any) -> str | None:
    """The name of the node that a loader runs after the restore, if any."""
    if INIT_SIGNATURE in meta_graph.signature_def:
        return node_name(meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name)
    for key in (INIT_COLLECTION, "legacy_init_op"):
        if key in meta_graph.collection_def and meta_graph.collection_def[key].node_list.value:
            return node_name(meta_graph.collection_def[key].node_list.value[0])
    return None


def assets_of(meta_graph: Any) -> dict[str, str]:
    """The file under `assets/` whose path a loader feeds, by tensor name."""
    assets = list(meta_graph.asset_file_def)
    if not assets and ASSETS_COLLECTION in meta_graph.collection_def:
        packed = meta_graph.collection_def[ASSETS_COLLECTION].any_list.value
        assets = [meta_graph_pb2.AssetFileDef.FromString(item.value) for item in packed]
    return {asset.tensor_info.name: asset.filename for asset in assets}


def is_finalized(meta_graph: Any) -> bool:
    """Whether some release of finalizer wrote the graph.

    TensorFlow's own exports list their ops beside its version, and ours keep only the version.
    """
    info, names = meta_graph.meta_info_def, (node.name for node in meta_graph.graph_def.node)
    has_cache = any(name.startswith("cached/") for name in names)
    return not info.HasField("stripped_op_list") and bool(info.tensorflow_version or has_cache)


def reduced_precision_of(meta_graph: Any) -> list[str]:
    """The precision that the model gave up when it was finalized."""
    if PRECISION_COLLECTION not in meta_graph.collection_def:
        return []
    return [
        each.decode() for each in meta_graph.collection_def[PRECISION_COLLECTION].bytes_list.value
    ]


def node_name(tensor: str) -> str:
    """The node behind "node", "node:1" or "^node"."""
    return tensor.lstrip("^").partition(":")[0]


def functions_of(graph_def: Any) -> dict[str, Any]:
    """The FunctionDefs of a graph's library, by name."""
    return {function.signature.name: function for function in graph_def.library.function}


def nodes_of(function: Any) -> Any:
    """A FunctionDef's own list of NodeDefs. `graph.functions.Body` also gives their edges."""
    return function.node_def


def all_nodes(graph_def: Any) -> Iterator[Any]:
    """The nodes of a graph and of every function in its library."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from nodes_of(function)


def called_functions(node: Any) -> list[str]:
    """The functions that a node names in its attributes."""
    names = []
    for value in node.attr.values():
        kind = value.WhichOneof("value")
        if kind == "func":
            names.append(value.func.name)
        elif kind == "list":
            names += [function.name for function in value.list.func]
    return names


def callees(nodes: Iterable[Any], functions: Container[str]) -> list[str]:
    """The functions that these NodeDefs run directly: as their op, or through an attribute."""
    names = (name for node in nodes for name in (node.op, *called_functions(node)))
    return [name for name in names if name in functions]


def nodes_called(nodes: Iterable[Any], functions: Mapping[str, Any]) -> list[Any]:
    """The NodeDefs of the functions that `nodes` run, at any depth."""
    names = walk(callees(nodes, functions), lambda n: callees(nodes_of(functions[n]), functions))
    return [node for name in names for node in nodes_of(functions[name])]


def reachable_nodes(graph_def: Any, signature: Signature) -> list[Any]:
    """Every node that a request may run, those in called functions included."""
    fetched, fed = (
        [port.tensor for port in side.values()] for side in (signature.outputs, signature.inputs)
    )
    return nodes_behind(graph_def, fetched, fed)


def nodes_behind(graph_def: Any, fetched: Iterable[str], fed: Iterable[str] = ()) -> list[Any]:
    """Every node that may run to give `fetched`, those in called functions included."""
    nodes = {node.name: node for node in graph_def.node}
    fed = set(fed)

    def producers(tensors: Iterable[str]) -> Iterator[str]:
        names = (node_name(each) for each in tensors if fed.isdisjoint((each, f"{each}:0")))
        return (name for name in names if name in nodes)

    found = [nodes[name] for name in walk(producers(fetched), lambda n: producers(nodes[n].input))]
    return found + nodes_called(found, functions_of(graph_def))


def needed_ops(meta_graph: Any) -> set[str]:
    """The ops that a server must know: the graph's, and those of the functions that it may run."""
    graph_def = meta_graph.graph_def
    ports = [port for each in signatures_of(meta_graph).values() for port in each.outputs.values()]
    loading = [init_op_of(meta_graph) or "", meta_graph.saver_def.restore_op_name]
    run = nodes_behind(graph_def, [*loading, *(port.tensor for port in ports)])
    return {node.op for node in (*graph_def.node, *run)} - functions_of(graph_def).keys()


def is_pinned_elsewhere(node: Any) -> bool:
    """Whether the node asks for a device that a CPU server lacks."""
    if not node.device:
        return False
    wanted = tf.DeviceSpec.from_string(node.device)
    return wanted.make_merged_spec(_ONLY_CPU) != _ONLY_CPU.make_merged_spec(wanted)
