"""Makes functions of the bodies again, once the rules are done with them."""

from __future__ import annotations

from finalizer.base.errors import FinalizerError
from finalizer.base.walk import walk
from finalizer.graph.functions import Body
from finalizer.graph.inline import copy_into
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES, constant_bytes, is_stored
from finalizer.rewrite.control_flow.regions import PASSED_IN, Region, Regions, Side


def close_regions(regions: Regions) -> None:
    """Inner ones first, each of which is then a plain node of the side around it."""
    for region in reversed(regions.opened):
        _close(regions, region)
    regions.opened.clear()


def _close(regions: Regions, region: Region) -> None:
    graph, entry = regions.graph, region.entry
    computed_before = graph.ancestors([entry.name], stop=graph.fed)
    entry.op, entry.proto, entry.role = region.proto.op, region.proto, ""
    for side, body in zip(region.sides, region.holder.bodies, strict=True):
        _fill(regions, side, body, computed_before)
    region.holder.save()
    outputs = {join.tensor: Tensor(entry.name, index) for index, join in region.joins.items()}
    waits = dict.fromkeys([region.exit, *(each.node for each in outputs)], entry.name)
    graph.replace_uses(outputs, waits)
    ports = (node.name for s in region.sides for node in (*s.arguments, *s.results, s.done))
    marked = {entry.name, *waits, *ports}
    graph.anchors -= marked
    graph.fed -= marked
    graph.prune()


def _fill(regions: Regions, side: Side, body: Body, computed_before: set[str]) -> None:
    """The body takes all that it needs, except what the model stores or has computed anyway."""
    graph, inner = regions.graph, body.graph

    def is_outside(node: Node) -> bool:
        if node.op == "Const":
            return PASSED_IN in node.tags or _is_large_and_shared(regions, side, node)
        return node.name in computed_before or _is_weight(regions, node)

    def needs(node: Node) -> list[Node]:
        sources = () if node in side.arguments else map(graph.__getitem__, node.sources())
        return [each for each in sources if not is_outside(each)]

    nodes = list(walk([*side.results, side.done], needs))
    if any(each.name in graph.anchors and regions.side_of(each) is not side for each in nodes):
        raise FinalizerError(
            f"A rewrite made one side of {side.region.entry.label} read another, which is a bug "
            "in finalizer. Forbid that node (--forbid), so that no rule works inside it."
        )

    def given(node: Node, tensor: Tensor) -> Tensor:
        return tensor if node in side.arguments else side.region.holder.pass_in(tensor, body)

    copies = copy_into(inner, nodes, given)
    for node, argument in zip(side.arguments, body.arguments, strict=False):
        if copy := copies.get(node.name):
            inner.replace(copy, "Identity", [argument.tensor], T=argument.attr("dtype"))
    for end, result in zip(side.results, body.results, strict=False):
        inner.connect(result, [copies[end.name].tensor])
    inner.connect(body.done, controls=copies[side.done.name].controls)


def _is_weight(regions: Regions, node: Node) -> bool:
    """A variable or table of the model, or a read of one. A body's own handles came in with it."""
    handle = regions.graph[node.inputs[0]] if node.op == "ReadVariableOp" else node
    is_handle = is_stored(handle) and not handle.inputs and regions.side_of(handle) is None
    return is_handle and not node.controls


def _is_large_and_shared(regions: Regions, side: Side, node: Node) -> bool:
    """A copy for each side would be stored again."""
    users = regions.graph.users(node.name) if constant_bytes(node) > SMALL_BYTES else []
    return any(regions.side_of(user) is not side for user in users)
