"""A SavedModel as one flat graph, with a note of where each weight is stored."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.graph import ops, placement
from finalizer.graph.inline import inline_calls
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.runtime.meta_graph import VARIABLE_OPS, assets_of, init_op_of, signatures_of
from finalizer.runtime.session import variables_prefix
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.saved_model import SavedModel


@dataclass(frozen=True)
class Stored:
    """A tensor of the source's checkpoint. `part` is a saver's slice specification, or ""."""

    key: str
    part: str
    dtype: tf.DType
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass
class Model:
    """`variables` maps a variable's node to the value that the restore assigns it.

    `other_restores` are the nodes that load any other state, such as a mutable table. They read
    the placeholders in `restored`.
    """

    source: SavedModel
    graph: Graph
    outputs: dict[str, list[str]]
    init_op: str | None
    inputs: dict[Tensor, str] = field(default_factory=dict)  # With a signature's name for each.
    variables: dict[str, Stored] = field(default_factory=dict)
    restored: dict[str, Stored] = field(default_factory=dict)
    other_restores: list[str] = field(default_factory=list)
    unpinned: list[str] = field(default_factory=list)  # Devices that a CPU server lacks.

    def clone(self) -> Model:
        return replace(self, graph=self.graph.clone())

    @property
    def prefix(self) -> str:
        return variables_prefix(self.source.folder)

    @property
    def versions(self) -> Any:
        return self.source.meta_graph.graph_def.versions

    @property
    def table_initializers(self) -> list[str]:
        """Servers ignore these. Python's loaders run them where the model has no init op."""
        collections = self.source.meta_graph.collection_def
        key = tf.compat.v1.GraphKeys.TABLE_INITIALIZERS
        if self.init_op or key not in collections:
            return []
        return [Tensor.parse(name).node for name in collections[key].node_list.value]

    def served(self) -> set[str]:
        """The nodes that some request may run."""
        return self.graph.ancestors(name for names in self.outputs.values() for name in names)

    def variable_name(self, node: str) -> str:
        """Object-based checkpoints key a variable by its path, which says less than its name."""
        stored = self.variables.get(node)
        return stored.key if stored and "/.ATTRIBUTES/" not in stored.key else node


def load_model(source: SavedModel, checkpoint: CheckpointReader | None) -> Model:
    meta_graph = source.meta_graph
    graph = Graph.parse(meta_graph.graph_def, source.folder)
    model = Model(source, graph, {}, init_op_of(meta_graph))
    restore = Tensor.parse(meta_graph.saver_def.restore_op_name).node if checkpoint else ""
    _anchor_signatures(model, [restore, *model.table_initializers])
    graph.prune()
    model.unpinned = placement.unpin(graph)
    inline_calls(graph)
    _merge_variable_aliases(graph)
    if restore and checkpoint:
        _trace_restore(model, restore, checkpoint)
    return model


def _anchor_signatures(model: Model, other_roots: list[str]) -> None:
    graph, fetched = model.graph, set[Tensor]()
    graph.fed |= {Tensor.parse(name).node for name in assets_of(model.source.meta_graph)}
    for name, signature in signatures_of(model.source.meta_graph).items():
        outputs = [Tensor.parse(port.tensor) for port in signature.outputs.values()]
        model.inputs |= {Tensor.parse(port.tensor): key for key, port in signature.inputs.items()}
        model.outputs[name] = [tensor.node for tensor in outputs]
        fetched.update(outputs)
    graph.fed |= {tensor.node for tensor in model.inputs}
    graph.anchors = graph.fed | {tensor.node for tensor in fetched}
    graph.anchors |= {name for name in (model.init_op, *other_roots) if name}
    graph.require(graph.anchors, model.source.folder)
    _put_outputs_behind_identities(graph, {each for each in fetched if each.node not in graph.fed})


def _put_outputs_behind_identities(graph: Graph, fetched: set[Tensor]) -> None:
    """Signatures then keep their tensor names, whatever becomes of the ops that made them."""
    tensors: dict[Tensor, Tensor] = {}
    controls, fronts = {}, []
    for name in sorted({tensor.node for tensor in fetched}):
        front = graph[name]
        moved = graph.copy(front, front.inputs, f"{name}/value")
        graph.connect(moved, controls=front.controls)
        graph.connect(front, controls=[])
        count = len(graph.dtypes(moved))
        tensors |= {Tensor(name, index): Tensor(moved.name, index) for index in range(count)}
        controls[name] = moved.name
        fronts.append((front, moved, [i for i in range(count) if Tensor(name, i) in fetched]))
    graph.replace_uses(tensors, controls)
    for front, moved, wanted in fronts:
        if not wanted:
            raise InputError(f"A signature names an output that {front.name} does not have.")
        padded = [index if index in wanted else wanted[0] for index in range(wanted[-1] + 1)]
        inputs = [Tensor(moved.name, index) for index in padded]
        dtypes = [graph.dtype(tensor) for tensor in inputs]
        if len(inputs) == 1:
            graph.replace(front, "Identity", inputs, T=dtypes[0])
        else:
            graph.replace(front, "IdentityN", inputs, T=dtypes)


def _merge_variable_aliases(graph: Graph) -> None:
    first: dict[tuple[str, str, str], Node] = {}
    variables = [node for node in graph.nodes.values() if node.op in VARIABLE_OPS]
    aliases = {}
    for node in sorted(variables, key=lambda node: node.name not in graph.fed):
        survivor = first.setdefault(ops.resource_key(node), node)
        if survivor is not node and node.name not in graph.fed:
            aliases[node.tensor] = survivor.tensor
    graph.replace_uses(aliases)


def resources_made_in_functions(graph: Graph) -> set[tuple[str, str, str]]:
    """Functions that stay calls can reach these without being handed them."""
    inside = graph.nodes_inside(*graph.nodes.values())
    return {
        ops.resource_key(n) for n in inside if n.op in VARIABLE_OPS or "shared_name" in n.proto.attr
    }


def _trace_restore(model: Model, restore: str, checkpoint: CheckpointReader) -> None:
    """Takes the restore op apart, and keeps only the parts that load something still in use."""
    graph = model.graph
    graph.anchors.remove(restore)
    in_use = graph.ancestors(graph.anchors)
    steps = [graph[name] for name in sorted(graph.ancestors([restore]) - in_use)]
    superseded = [node for node in steps if node.op == "RestoreV2"]
    for reader in superseded:
        placeholders = _placeholders_for(model, reader, checkpoint)
        graph.replace_uses(dict(zip(graph.outputs(reader), placeholders, strict=True)))
    others = []
    for node in steps:
        is_source = node.op == "RestoreV2" or node.op in ops.PLACEHOLDERS or not node.inputs
        if is_source or ops.only_computes(graph, node):
            continue
        is_assign = node.op in ("Assign", "AssignVariableOp")
        target, value = (graph[ops.source(graph, node.inputs[each])] for each in (0, -1))
        if is_assign and target.op in VARIABLE_OPS and value.name in model.restored:
            model.variables[target.name] = model.restored[value.name]
            superseded.append(node)
        else:
            others.append(node)
    for node in superseded:
        graph.replace(node, "NoOp", [])  # The remaining steps keep their order through it.
    if _filename(model).node in graph.ancestors(node.name for node in others):
        raise _custom_saver(model)

    hidden = resources_made_in_functions(graph)
    graph.anchors |= {name for name in model.variables if ops.resource_key(graph[name]) in hidden}
    used = hidden | {ops.resource_key(graph[name]) for name in in_use if not graph[name].inputs}
    for node in others:
        touched = [graph[name] for name in graph.ancestors([node.name])]
        resources = [each for each in touched if not each.inputs and _is_resource(graph, each)]
        if not resources or any(ops.resource_key(each) in used for each in resources):
            model.other_restores.append(node.name)
            graph.anchors.add(node.name)


def _filename(model: Model) -> Tensor:
    return Tensor.parse(model.source.meta_graph.saver_def.filename_tensor_name)


def _custom_saver(model: Model) -> InputError:
    return InputError(
        f"{model.source.folder} restores its state with a custom saver, which cannot be "
        "rewritten. Export it with TensorFlow's own saver, or publish it as it is."
    )


def _is_resource(graph: Graph, node: Node) -> bool:
    return any(dtype == tf.resource or dtype != dtype.base_dtype for dtype in graph.dtypes(node))


def _placeholders_for(model: Model, reader: Node, checkpoint: CheckpointReader) -> list[Tensor]:
    graph, folder = model.graph, model.source.folder
    prefix, *lists = (graph[ops.source(graph, tensor)] for tensor in reader.inputs)
    keys, parts = (graph.constant_value(node.tensor) for node in lists)
    if keys is None or parts is None or prefix is not graph[ops.source(graph, _filename(model))]:
        raise _custom_saver(model)
    placeholders = []
    for key, part, dtype in zip(keys, parts, reader.attr("dtypes"), strict=True):
        key, part = key.decode(), part.decode()
        if key not in checkpoint.shapes or checkpoint.dtypes[key] != dtype:
            raise InputError(
                f"The variables of {folder} lack {key} ({dtype.name}): they belong to another "
                "model. Copy the whole model folder, or export it again."
            )
        node = graph.add("Placeholder", [], "restored", dtype=dtype)
        shape = _shape_of_part(checkpoint.shapes[key], part)
        model.restored[node.name] = Stored(key, part, dtype, shape)
        placeholders.append(node.tensor)
    return placeholders


def _shape_of_part(shape: tuple[int, ...], part: str) -> tuple[int, ...]:
    """A specification reads "6 3 0,2:-": the whole shape, then start,length or "-" per axis."""
    if not part:
        return shape
    extents = part.split()[-1].split(":")
    return tuple(
        size if extent == "-" else int(extent.split(",")[1])
        for size, extent in zip(shape, extents, strict=True)
    )
