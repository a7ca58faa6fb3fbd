"""What fills a static look-up table, and which tables hold the same entries."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.forms.layers import settings
from finalizer.rewrite.passes.base import Editor
from finalizer.rewrite.passes.rule import Attempt, Replacement, region_rule, require
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.meta_graph import assets_of

FROM_FILE = "InitializeTableFromTextFileV2"
_FILLERS = frozenset({FROM_FILE, "LookupTableImportV2", "InitializeTableV2"})
_DEEPEST = 8


def filler_of(workspace: Workspace, table: Node) -> Node | None:
    """The one op that gives the table its entries, if they never change."""
    fillers = [user for user in workspace.graph.users(table.name) if user.op not in ops.READS]
    is_plain = table.name in workspace.resources.fixed and len(fillers) == 1
    return fillers[0] if is_plain and fillers[0].op in _FILLERS else None


def _twins(editor: Editor) -> Iterator[tuple[Node, Node]]:
    """Each table that is filled like an earlier one, with that one."""
    workspace, graph = editor.workspace, editor.graph
    assets = assets_of(workspace.model.source.meta_graph)
    files = {Tensor.parse(tensor).node: name for tensor, name in assets.items()}

    def recipe(node: Node, inputs: tuple[Tensor, ...], depth: int = 0) -> Hashable:
        return settings(node), tuple(source(each, depth + 1) for each in inputs)

    def source(tensor: Tensor, depth: int) -> Hashable:
        node = graph[tensor]
        if node.name in graph.fed or depth > _DEEPEST or not ops.is_pure(node.op):
            return files.get(node.name, tensor)
        return tensor.output, recipe(node, node.inputs, depth)

    first: dict[Hashable, Node] = {}
    for table in [node for node in graph.order() if node.op == "HashTableV2"]:
        if not workspace.is_fixed(table.tensor) or not (filler := filler_of(workspace, table)):
            continue
        dtypes = table.attr("key_dtype"), table.attr("value_dtype")
        twin = first.setdefault((dtypes, recipe(filler, filler.inputs[1:])), table)
        if twin is not table:
            yield table, twin


@region_rule(_twins)
def share_equal_tables(at: Attempt, twin: Node) -> Replacement:
    """An Estimator builds a feature's vocabulary once for each side of the model."""
    loading = at.graph.ancestors(filter(None, [at.workspace.model.init_op]))
    readers = require([user for user in at.graph.users(at.node.name) if user.name not in loading])
    detail = f"it has the entries of {twin.label}, so requests read that one"
    return Replacement(twin.tensor, detail, readers=readers)
