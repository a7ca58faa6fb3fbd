"""Moves weights-only work out of TF1 loops and conditionals, which are gates in a flat graph.

    f(gate(A), gate(B))  =  gate(f(A, B))     for a gate that is a Switch or a constant Enter

The cached value goes in through copies of the same gates, and waits for the same control inputs.
So it is in the right frame, and is dead exactly when the original would have been.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.rewrite.analysis.weights_only import is_stored, weight_dependent
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.hoist.functions import RULE
from finalizer.rewrite.tags import HOISTED, RequiredBy


@dataclass(frozen=True)
class _Inside:
    """A tensor behind gates whose value is that of `outside`.

    `controls` has the control inputs met before each gate, and then those after the last.
    """

    outside: Tensor
    gates: tuple[Tensor, ...] = ()
    controls: tuple[frozenset[str], ...] = (frozenset(),)
    reads_weights: bool = False
    is_work: bool = False


def _run(editor: Editor) -> None:
    workspace, graph = editor.workspace, editor.graph
    if not any(node.op in ops.GATES for node in graph.nodes.values()):
        return
    dependent = weight_dependent(graph, workspace.fixed, workspace.model.variables)
    inside: dict[Tensor, _Inside] = {}

    def known(tensor: Tensor) -> _Inside | None:
        if workspace.is_fixed(tensor):
            return _Inside(tensor, reads_weights=tensor.node in dependent)
        return inside.get(tensor)

    hoisted = set()
    for node in workspace.live_nodes(enclosed=True):
        inputs = node.inputs[:1] if node.op in ops.GATES else node.inputs
        operands = [each for each in map(known, inputs) if each]
        if len(operands) < len(inputs):
            continue
        if node.op in ops.GATES:
            inside |= _through_gate(graph, node, operands[0])
            continue
        is_vetoed = workspace.decisions.objection(editor.site(node))
        is_movable = workspace.may_cache(node) and not is_vetoed and ops.only_computes(graph, node)
        if is_movable and (results := _through_op(editor, node, operands)):
            inside |= results
            hoisted.add(node.name)

    border = {
        tensor: inside[tensor]
        for node in list(graph.nodes.values())
        if node.name not in hoisted
        for tensor in node.inputs
        if tensor.node in hoisted and inside[tensor].is_work
    }
    for tensor in border:
        editor.record(graph[tensor], "moved out of TF1 control flow")
    graph.replace_uses({tensor: _bring_in(graph, value) for tensor, value in border.items()})


def _through_gate(graph: Graph, gate: Node, value: _Inside) -> dict[Tensor, _Inside]:
    if gate.op.endswith("Enter") and not gate.attr("is_constant"):
        return {}
    controls = (*value.controls[:-1], value.controls[-1] | set(gate.controls), frozenset[str]())
    return {
        each: replace(value, gates=(*value.gates, each), controls=controls)
        for each in graph.outputs(gate)
    }


def _through_op(editor: Editor, node: Node, operands: list[_Inside]) -> dict[Tensor, _Inside]:
    graph = editor.graph
    gated = [each for each in operands if each.gates]
    if len({tuple(_identity(graph, gate) for gate in each.gates) for each in gated}) > 1:
        return {}
    earlier = [
        frozenset().union(*level)
        for level in zip(*(each.controls[:-1] for each in gated), strict=True)
    ]
    last = frozenset(node.controls).union(*(each.controls[-1] for each in operands))
    reads_weights = any(each.reads_weights for each in operands)
    does_work = node.op not in ops.VIEWS and not is_stored(node)
    is_work = (reads_weights and does_work) or any(each.is_work for each in operands)
    copy = graph.copy(node, [each.outside for each in operands])
    copy.role, copy.tags = HOISTED, copy.tags | {RequiredBy(editor.site(node))}
    editor.workspace.sites[editor.site(node)] = None
    gates = gated[0].gates if gated else ()
    return {
        old: _Inside(new, gates, (*earlier, last), reads_weights, is_work)
        for old, new in zip(graph.outputs(node), graph.outputs(copy), strict=True)
    }


def _identity(graph: Graph, gate: Tensor) -> object:
    node = graph[gate]
    return node.attr("frame_name") if node.op.endswith("Enter") else (node.inputs[1], gate.output)


def _bring_in(graph: Graph, value: _Inside) -> Tensor:
    tensor, dtype = value.outside, graph.dtype(value.outside)
    for gate, controls in zip(value.gates, value.controls, strict=False):
        node = graph[gate]
        copy = graph.copy(node, [tensor, *node.inputs[1:]])
        copy.set_attrs(T=dtype, _output_shapes=None)
        copy.op = copy.proto.op = node.op.removeprefix("Ref")
        graph.connect(copy, controls=sorted(controls))
        tensor = Tensor(copy.name, gate.output)
    arrival = graph.add("Identity", [tensor], "hoisted", T=dtype)
    graph.connect(arrival, controls=sorted(value.controls[-1]))
    return arrival.tensor


PASS = Pass(RULE, Numerics.EXACT, _run, Stage.HOIST + 20)
