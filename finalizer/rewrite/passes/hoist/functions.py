"""Opens each branch, loop and batched function, so that the other rules work inside it.

    while(x -> g(x, f(W)))  =  while(x -> g(x, C))   with C = f(W) passed in

This also moves loop-invariant work on weights out, where the plan caches it. What is not cached
goes back in, so a branch that is never taken does not start to fail or to cost anything.
"""

from __future__ import annotations

from finalizer.base.errors import InputError
from finalizer.graph.ir import Graph, Node
from finalizer.rewrite.control_flow.holder import HOLDERS, MAX_NESTING, is_editable
from finalizer.rewrite.control_flow.opening import open_region
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.module_plumbing import drop_gradient_hooks
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.workspace import Vetoed

RULE = "hoist"
_NO_WORK = frozenset({"Assert", "Const", "Identity", "NoOp"})


def _run(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    try:
        for node in workspace.live_nodes(HOLDERS):
            is_shallow = len(workspace.regions.sides_around(node)) < MAX_NESTING
            if is_shallow and _is_worth_opening(graph, node) and editor.accepts(node):
                editor.record(node, None)
                open_region(workspace, node)
        if editor.changed:
            drop_gradient_hooks(graph)
            workspace.take_as_source()
    except InputError as error:
        # A side that is never taken need not fit the shapes that it would get.
        opened = [region.entry for region in workspace.regions.opened]
        blamed = [
            side.region.entry
            for node in graph.nodes.values()
            if f"node {node.name}}}" in str(error)
            for side in workspace.regions.sides_around(node)[:1]
        ]
        if not opened:
            raise
        reason = "the shapes inside it do not fit its inputs, so no rule works there"
        raise Vetoed(dict.fromkeys(map(editor.site, blamed or opened), reason)) from error


def _is_worth_opening(graph: Graph, holder: Node) -> bool:
    inside = graph.nodes_inside(holder)
    keeps_names = any(node.attr("use_node_name_sharing") for node in inside)
    has_work = any(node.op not in _NO_WORK for node in inside)
    return has_work and not keeps_names and is_editable(graph, holder)


PASS = Pass(RULE, Numerics.EXACT, _run, Stage.HOIST + 10, repeats=True)
