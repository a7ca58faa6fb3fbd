"""Copies the bodies of a branch, a loop or a batched function into the main graph."""

from __future__ import annotations

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.functions import Body
from finalizer.graph.inline import copy_into
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.static_shapes import JOIN
from finalizer.rewrite.control_flow.holder import Holder
from finalizer.rewrite.control_flow.regions import ENTRY, PASSED_IN, Region, Side
from finalizer.rewrite.workspace import Workspace


def open_region(workspace: Workspace, node: Node) -> None:
    graph, regions, holder = workspace.graph, workspace.regions, Holder(workspace.graph, node)
    given = list(node.inputs[ops.first_argument(node) :])
    is_loop, invariant = node.op in ops.LOOPS, holder.invariants()
    weights = {
        position: tensor
        for position, tensor in invariant.items()
        if workspace.is_fixed(tensor) and not (is_loop and graph.uses(Tensor(node.name, position)))
    }
    for tensor in weights.values():
        graph[tensor].tags |= {PASSED_IN} if graph[tensor].op == "Const" else set()
    live = [position for position in range(len(given)) if position not in weights]
    carried = [new for new, old in enumerate(live) if old not in invariant]
    region = Region(holder, node, node.proto, regions.side_of(node), carried)
    for body in holder.bodies:
        copies = _copy_in(graph, body, given)
        arguments, results = (
            [copies[n.name] for n in each] for each in (body.arguments, body.results)
        )
        side = Side(region, [arguments[each] for each in live], results, copies[body.done.name])
        if is_loop and region.sides:  # The body, which hands its weights on.
            side.results = [results[each] for each in live]
            graph.connect(
                side.done, controls=[*side.done.controls, *(results[p].name for p in weights)]
            )
        region.sides.append(side)
        regions.placed |= dict.fromkeys((each.name for each in copies.values()), side)
        regions.kind_by_origin |= {each.origin: region.kind for each in copies.values()}
        graph.anchors.update(each.name for each in (*side.arguments, *side.results, side.done))
    holder.drop(list(weights))
    holder.empty_bodies()
    region.proto = node.proto
    regions.opened.append(region)
    for side in region.sides:
        _mark_arguments(workspace, side)
    _join(workspace, region)


def _copy_in(graph: Graph, body: Body, given: list[Tensor]) -> dict[str, Node]:
    copies = copy_into(graph, body.graph.nodes.values(), lambda _, tensor: tensor)
    for argument, tensor in zip(body.arguments, given, strict=True):
        graph.replace(copies[argument.name], "Identity", [tensor], T=argument.attr("dtype"))
    return copies


def _mark_arguments(workspace: Workspace, side: Side) -> None:
    graph, region, model = workspace.graph, side.region, workspace.model
    runs_once = all(each.kind == "branch" for each in (region, *(s.region for s in region.around)))
    for position, argument in enumerate(side.arguments):
        (given,), dtype = argument.inputs, argument.attr("T")
        source = ops.behind_copies(graph, graph[given])
        if position in region.carried:
            shape = _declared_shape(workspace, region, position)
            graph.replace(argument, "PlaceholderWithDefault", [given], dtype=dtype, shape=shape)
            graph.connect(argument, controls=[region.entry.name])
            graph.fed.add(argument.name)
        elif runs_once and source.op == "Placeholder" and source.tensor in model.inputs:
            # An input of its own, so that what this side assumes of it is checked only here.
            argument.op, argument.proto = source.op, source.proto
            graph.connect(argument, [])
            graph.fed.add(argument.name)
            model.inputs = model.inputs | {argument.tensor: model.inputs[source.tensor]}
            copied = workspace.regions.inputs
            copied[argument.tensor] = copied.get(source.tensor, source.tensor)


def _declared_shape(workspace: Workspace, region: Region, position: int) -> tf.TensorShape:
    if region.kind == "loop":
        shapes = region.entry.attr("output_shapes")
        return tf.TensorShape(shapes[position] if shapes else None)
    shape = workspace.declared_shapes.partial(region.entry.inputs[position])
    return tf.TensorShape([None, *shape[1:]] if shape else None)


def _join(workspace: Workspace, region: Region) -> None:
    graph, entry = workspace.graph, region.entry
    build, ends = Builder(graph, entry), [n for s in region.sides for n in (*s.results, s.done)]
    region.exit = build.op("NoOp", [], "exit").node
    for output in filter(graph.uses, graph.outputs(entry)):
        values = [side.results[output.output] for side in region.sides[region.kind == "loop" :]]
        if region.kind == "loop":  # It may run no time at all.
            values.append(region.sides[-1].arguments[output.output])
        join = graph[build.op("IdentityN", [each.tensor for each in values], "join")]
        join.role, region.joins[output.output] = JOIN, join
        graph.connect(join, controls=[region.exit])
    joins = {Tensor(entry.name, index): join.tensor for index, join in region.joins.items()}
    users = [user for user in graph.users(entry.name) if user.name not in graph.fed]
    for user in users:
        controls = [region.exit if each == entry.name else each for each in user.controls]
        graph.connect(user, controls=controls)
    graph.replace_uses(joins)
    graph.connect(graph[region.exit], controls=[entry.name, *(each.name for each in ends)])
    graph.replace(entry, "IdentityN", entry.inputs, T=[graph.dtype(each) for each in entry.inputs])
    entry.role, outside = ENTRY, {region.exit, *(each.node for each in joins.values())}
    graph.fed |= outside - {region.exit}
    graph.anchors |= outside | {entry.name}
    workspace.regions.placed |= dict.fromkeys(outside, region.parent)
