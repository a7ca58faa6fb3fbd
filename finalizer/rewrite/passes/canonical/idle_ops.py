"""Drops the ops that change no value, yet keep the runtime from fusing their neighbours.

    x * 1  =  x          identity_n(y, x)[0]  =  y      where y needs x anyway

Both stand in every `tf.nn.silu`: the second is how a custom gradient is saved. Without them oneDNN
runs a convolution, its bias and its swish as one op.
"""

from __future__ import annotations

from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.patterns import constant, match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage, at_each
from finalizer.rewrite.tags import HAD_A_GRADIENT

_TIMES_ONE = op("Mul", "x", constant(1, tolerance=0))
_DEEPEST_SEARCH = 8


def _rewrite(editor: Editor, node: Node) -> None:
    graph = editor.graph
    if found := match(graph, _TIMES_ONE, node.tensor):
        result = found["x"]
    elif node.op == "IdentityN" and _only_hands_on_the_first(editor, node):
        result = node.inputs[0]
        graph[result].tags |= {HAD_A_GRADIENT}
    else:
        return
    # A copy of a reference variable fixes the moment of the read.
    is_value = graph.dtypes(graph[result])[result.output] == graph.dtype(result)
    if is_value and not editor.workspace.decisions.objection(editor.site(node)):
        editor.replace(node, result, None)


def _only_hands_on_the_first(editor: Editor, node: Node) -> bool:
    graph = editor.graph
    if any(map(graph.uses, graph.outputs(node)[1:])):
        return False
    needed = _near_ancestors(graph, node.inputs[0])
    return all(each in needed or editor.workspace.is_fixed(each) for each in node.inputs[1:])


def _near_ancestors(graph: Graph, tensor: Tensor) -> set[Tensor]:
    found = {tensor}
    for _ in range(_DEEPEST_SEARCH):
        found |= {each for t in found if t.node not in graph.fed for each in graph[t].inputs}
    return found


PASS = Pass(
    "idle op", Numerics.EXACT, at_each({"Mul", "IdentityN"}, _rewrite), Stage.CANONICAL + 40
)
