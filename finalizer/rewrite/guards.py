"""Two ways to one value, and a test that picks one for each request.

Until the model is written, a choice is an IdentityN of the general way, the quick way and the
test, so that passes work on both ways as on any other nodes. It then becomes Switch and Merge,
around which the two ways share their weights and the runtime still fuses ops.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.static_shapes import Partial
from finalizer.rewrite.decisions import Site

ROLE, OPAQUE = "choice", "opaque"
_GENERAL, _QUICK, _TEST = range(3)  # Among a choice's inputs, and among a Switch's outputs.


@dataclass(frozen=True)
class Guard:
    """`quick` where the boolean scalar `test` holds, which it usually does. Else `general`."""

    test: Tensor
    quick: Tensor
    general: Tensor


def add(graph: Graph, build: Builder, site: Site, guard: Guard) -> Tensor:
    return choose(graph, build, guard.test, guard.quick, guard.general)


def choose(graph: Graph, build: Builder, test: Tensor, quick: Tensor, general: Tensor) -> Tensor:
    """`quick` where the boolean scalar `test` holds, which it usually does. Else `general`."""
    result = build.op("IdentityN", [general, quick, test], "choice")
    graph[result].role = ROLE
    return result


def opaque(graph: Graph, tensor: Tensor, shape: Partial = None) -> Tensor:
    """The same value, as a live one. Neither a pass nor the runtime fuses or folds across it."""
    build = Builder(graph, graph[tensor])
    result = build.op("PlaceholderWithDefault", [tensor], "opaque", shape=tf.TensorShape(shape))
    graph[result].role = OPAQUE
    return result


def copies(
    graph: Graph,
    nodes: Iterable[Node],
    changed: Mapping[Tensor, Tensor] | None = None,
    apart: Node | None = None,
) -> dict[Tensor, Tensor]:
    """The nodes once more, in order, for one way of a choice. Nothing fuses with `apart`."""
    made = dict(changed or {})
    for node in nodes:
        copy = graph.copy(node, [made.get(each, each) for each in node.inputs], node.name)
        graph.connect(copy, controls=node.controls)
        made[node.tensor] = opaque(graph, copy.tensor) if node is apart else copy.tensor
    return made


def unpriced_ends(graph: Graph, node: Node) -> list[Node]:
    """If the node is a choice, the last nodes of its general way and of its test, which is tiny."""
    return [graph[node.inputs[each]] for each in (_GENERAL, _TEST)] if node.role == ROLE else []


def usually_run(graph: Graph, roots: Iterable[str], stop: Collection[str] = ()) -> list[Node]:
    """`roots` and what they need if every test holds, less the nodes in `stop` and behind them."""
    rare = {node.name for each in _choices(graph) for node in _only_for(graph, each, _GENERAL)}
    return [graph[name] for name in graph.ancestors(roots, stop) - rare if name not in stop]


def _choices(graph: Graph) -> list[Node]:
    return [node for node in graph.order() if node.role == ROLE]


def _only_for(graph: Graph, choice: Node, way: int) -> list[Node]:
    last = graph[choice.inputs[way]]
    is_private = graph.users(last.name) == [choice] and last.name not in graph.anchors
    return graph.freed_by([last]) if is_private else []


def lower(graph: Graph) -> None:
    """Outer choices go first, so that an inner one lies wholly behind their switches."""
    opaques = [node.name for node in graph.nodes.values() if node.role == OPAQUE]
    live = graph.descendants([*graph.fed, *opaques])
    for choice in reversed(_choices(graph)):
        build, test = Builder(graph, choice), choice.inputs[_TEST]
        ways = [{n.name: n for n in _only_for(graph, choice, way)} for way in (_GENERAL, _QUICK)]
        switches: dict[Tensor, str] = {}
        results = []
        for way, nodes in enumerate(ways):
            inside = nodes.keys() & live
            # An op is skipped if any of its inputs is, so one switch for each entrance will do.
            for node in (each for each in nodes.values() if each.name in inside):
                if not inside.isdisjoint(each.node for each in node.inputs):
                    continue
                inputs = list(node.inputs)
                entrance = next((i for i, each in enumerate(inputs) if each.node in live), 0)
                inputs[entrance] = Tensor(_switch(build, switches, inputs[entrance], test), way)
                graph.connect(node, inputs)
            result = choice.inputs[way]
            is_switched = result.node in inside
            results.append(
                result if is_switched else Tensor(_switch(build, switches, result, test), way)
            )
        live.update(switches.values())
        merged = build.op("Merge", results, "either")
        graph.replace(choice, "Identity", [merged], T=graph.dtype(merged))
        choice.role = ""


def _switch(build: Builder, known: dict[Tensor, str], tensor: Tensor, test: Tensor) -> str:
    if tensor not in known:
        known[tensor] = build.op("Switch", [tensor, test], "switch").node
    return known[tensor]
