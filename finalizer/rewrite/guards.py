"""Guards: a quick subgraph where a test holds at run time, and otherwise the general one.

Until the model is written, a guard is an IdentityN of the general side, the quick side and the
test, so that passes work on both sides as on any other nodes. It then becomes Switch and Merge,
around which the two sides share their weights and the runtime still fuses ops.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.static_shapes import Partial
from finalizer.inputs.guard_requests import (
    GENERAL,
    QUICK,
    LoweredGuard,
    RequestChanges,
)
from finalizer.rewrite.decisions import Site

ROLE, OPAQUE = "guard", "opaque"
OWN_CHECK = "own check"  # The tag of a node that one side waits for, and that runs only with it.
NEEDED_SHARE = "needed share"  # The role of the share of the work that a test finds needed.
_SPECULATIVE = "speculative"
_TEST = 2  # Among a guard's inputs, after the two sides. The sides of further results follow.


@dataclass(frozen=True)
class Predicate:
    """A boolean scalar, and a request on which it is true, and false: see `side_requests`."""

    tensor: Tensor
    true_on: RequestChanges
    false_on: RequestChanges


@dataclass(frozen=True)
class Guard:
    """`quick` where `test` holds, which it usually does. Else `general`.

    `general` must be right for every request, since the check also runs it by forcing the test
    false. With `shape_only` only its shape must be: it stands for a result with no elements.
    """

    test: Predicate
    quick: Tensor
    general: Tensor
    shape_only: bool = False


def add(graph: Graph, build: Builder, site: Site, guard: Guard) -> Tensor:
    """Rules call this through `Editor.guard`."""
    test = guard.test
    node = graph[build.op("IdentityN", [guard.general, guard.quick, test.tensor], "guard")]
    node.role = ROLE
    node.tags |= {LoweredGuard(*site, (test.false_on, test.true_on), guard.shape_only)}
    return node.tensor


def add_speculative(
    graph: Graph, build: Builder, site: Site, test: Predicate, general: Node, quick: Node
) -> list[Tensor]:
    """For a test that may seldom hold, so that the general side is the one that is priced.

    Each side ends in an IdentityN of its results, which this gives in the same order.
    """
    first, *others = zip(graph.outputs(general), graph.outputs(quick), strict=True)
    inputs = [*first, test.tensor, *(each for pair in others for each in pair)]
    node = graph[build.op("IdentityN", inputs, "guard")]
    node.role = ROLE
    node.tags |= {LoweredGuard(*site, (test.false_on, test.true_on), False), _SPECULATIVE}
    return [Tensor(node.name, position) for position in _positions(node)]


def _positions(guard: Node) -> list[int]:
    """Of the general side of each result."""
    return [0, *range(_TEST + 1, len(guard.inputs), 2)]


def _rare_side(guard: Node) -> int:
    return QUICK if _SPECULATIVE in guard.tags else GENERAL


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
    """The nodes once more, in order, for one side of a guard. Nothing fuses with `apart`."""
    made = dict(changed or {})
    for node in nodes:
        copy = graph.copy(node, [made.get(each, each) for each in node.inputs], node.name)
        graph.connect(copy, controls=node.controls)
        made[node.tensor] = opaque(graph, copy.tensor) if node is apart else copy.tensor
    return made


def unpriced_ends(graph: Graph, node: Node) -> list[Node]:
    """If the node is a guard, the last nodes of its rare side and of its test, which is tiny."""
    ends = (_rare_side(node), _TEST) if node.role == ROLE else ()
    return [graph[node.inputs[each]] for each in ends]


def usually_run(graph: Graph, roots: Iterable[str], stop: Collection[str] = ()) -> list[Node]:
    """`roots` and what a usual request needs, less the nodes in `stop` and behind them."""
    rare = {n.name for each in _guards(graph) for n in _only_for(graph, each, _rare_side(each))}
    return [graph[name] for name in graph.ancestors(roots, stop) - rare if name not in stop]


def _guards(graph: Graph) -> list[Node]:
    return [node for node in graph.order() if node.role == ROLE]


def _only_for(graph: Graph, guard: Node, side: int) -> list[Node]:
    last = graph[guard.inputs[side]]
    is_private = set(graph.users(last.name)) == {guard} and last.name not in graph.anchors
    is_private &= guard.inputs[GENERAL].node != guard.inputs[QUICK].node
    return graph.freed_by([last], awaited=lambda n: OWN_CHECK in n.tags) if is_private else []


def lower(graph: Graph) -> list[LoweredGuard]:
    """Outer guards go first, so that an inner one lies wholly behind their switches."""
    opaques = [node.name for node in graph.nodes.values() if node.role == OPAQUE]
    live = graph.descendants([*graph.fed, *opaques])
    return [_lower(graph, guard, live) for guard in reversed(_guards(graph))][::-1]


def _lower(graph: Graph, guard: Node, live: set[str]) -> LoweredGuard:
    build, switches = Builder(graph, guard), dict[Tensor, str]()

    def switched(tensor: Tensor, side: int) -> Tensor:
        if tensor not in switches:
            switches[tensor] = build.op("Switch", [tensor, guard.inputs[_TEST]], "switch").node
        return Tensor(switches[tensor], side)

    tested = graph.freed_by([graph[guard.inputs[_TEST]]])
    share = next((node.name for node in tested if node.role == NEEDED_SHARE), "")
    results: dict[int, list[Tensor]] = {position: [] for position in _positions(guard)}
    for side, nodes in [(each, _only_for(graph, guard, each)) for each in (GENERAL, QUICK)]:
        inside = {node.name for node in nodes} & live
        # An op is skipped if any of its inputs is, so one switch for each entrance will do.
        for node in nodes:
            if node.name in inside and inside.isdisjoint(each.node for each in node.inputs):
                inputs = list(node.inputs)
                entrance = next((i for i, each in enumerate(inputs) if each.node in live), 0)
                inputs[entrance] = switched(inputs[entrance], side)
                graph.connect(node, inputs)
        for position, sides in results.items():
            result = guard.inputs[position + side]
            sides.append(result if result.node in inside else switched(result, side))
    live.update(switches.values())
    merged = {Tensor(guard.name, i): build.op("Merge", results[i], "either") for i in results}
    first = merged.pop(guard.tensor)
    graph.replace_uses(merged)
    graph.replace(guard, "Identity", [first], T=graph.dtype(first))
    guard.role = ""
    (lowered,) = guard.tagged(LoweredGuard)
    return lowered._replace(merge=first.node, switches=(*switches.values(),), needed_share=share)
