"""Follows a tensor forwards or backwards, into and out of calls, branches and loops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from finalizer.base.walk import walk
from finalizer.graph import ops
from finalizer.graph.functions import Body
from finalizer.graph.inline import inline_calls
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.records import Kind, named
from finalizer.runtime.meta_graph import (
    CALL_OPS,
    VARIABLE_OPS,
    assets_of,
    callees,
    init_op_of,
    node_name,
    signatures_of,
)
from finalizer.runtime.session import Array, as_array

_COPIES = ("Identity", "IdentityN", "Enter", "RefEnter")
# Ops whose output has as many rows as their first input.
_KEEP_ROWS = named(Kind.IN_PLACE | Kind.RELAY) | {"BiasAdd", "MatMul"}

Stack = tuple[tuple[str, str], ...]
"""The calls that lead to a function body: (calling node, function name), outermost first."""


class Value(NamedTuple):
    """A tensor of the main graph, or of a function where one particular chain of calls runs it."""

    stack: Stack
    tensor: Tensor


class Use(NamedTuple):
    """A node that takes a value as its input number `position`."""

    stack: Stack
    node: Node
    position: int

    def input(self, position: int) -> Value:
        return Value(self.stack, self.node.inputs[position])

    def output(self, port: int) -> Value:
        return Value(self.stack, Tensor(self.node.name, port))


class Flow:
    """The steps for `walk` over the values of a graph and its functions, which it parses lazily.

    A generic or recursive function is not entered, so its call looks like any other op.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._bodies: dict[str, Body] = {}

    def value(self, tensor: str) -> Value:
        """A tensor of the main graph."""
        return Value((), Tensor.parse(tensor))

    def node(self, value: Value) -> Node:
        return self.graph_at(value.stack)[value.tensor]

    def graph_at(self, stack: Stack) -> Graph:
        return self._body(stack).graph if stack else self.graph

    def caller(self, stack: Stack) -> Node:
        return self.graph_at(stack[:-1])[stack[-1][0]]

    def entered(self, stack: Stack, node: Node) -> list[Stack]:
        """Every function that the node runs, a loop's condition included."""
        functions = self.graph.functions
        names, running = callees([node.proto], functions), [name for _, name in stack]
        if any(name in running or functions[name].signature.attr for name in names):
            return []
        return [(*stack, (node.name, name)) for name in names]

    def arguments(self, stack: Stack) -> list[Value]:
        return [Value(stack, each.tensor) for each in self._body(stack).arguments]

    # Forwards

    def direct_uses(self, value: Value) -> list[Use]:
        return [Use(value.stack, *each) for each in self.graph_at(value.stack).uses(value.tensor)]

    def handed_to(self, use: Use) -> list[Value] | None:
        """Where a copy, a call or a return takes the value, or None if the use is none of those."""
        stack, node, position = use
        if stack and node.op == "Identity" and node in (results := self._body(stack).results):
            call = Use(stack[:-1], self.caller(stack), results.index(node))
            if stack not in self._result_givers(call.stack, call.node):
                return None
            # A loop treats the result of an iteration as it treats the initial value.
            return (
                self.handed_to(call) if call.node.op in ops.LOOPS else [call.output(call.position)]
            )
        if node.op in _COPIES:
            return [use.output(position)]
        if not self._result_givers(stack, node):
            return None
        if (argument := position - ops.first_argument(node)) < 0:
            return []
        inside = [
            Value(s, self._body(s).arguments[argument].tensor) for s in self.entered(stack, node)
        ]
        # A loop that does not run returns its inputs.
        return [*inside, use.output(position)] if node.op in ops.LOOPS else inside

    def uses(self, start: Value) -> list[Use]:
        """The ops that consume a value, wherever calls and copies take it."""
        consumers = []

        def onward(value: Value) -> Iterator[Value]:
            for use in self.direct_uses(value):
                if (values := self.handed_to(use)) is None:
                    consumers.append(use)
                yield from values or ()

        list(walk([start], onward))
        return consumers

    # Backwards

    def copied_from(self, value: Value) -> list[Value]:
        """The values that this one only hands on, or none if an op computes it.

        A branch's output has one for each side. A loop's argument has two: the initial value,
        and the result of the previous iteration.
        """
        stack, node, port = value.stack, self.node(value), value.tensor.output
        if node.op in _COPIES:
            return [Value(stack, node.inputs[port])]
        if stack and node.op == "Placeholder" and node in (body := self._body(stack)).arguments:
            call = Use(stack[:-1], self.caller(stack), body.arguments.index(node))
            given = call.input(call.position + ops.first_argument(call.node))
            is_carried = call.node.op in ops.LOOPS
            return [given, *(self.copied_from(call.output(call.position)) if is_carried else ())]
        givers = ((each, self._body(each).results) for each in self._result_givers(stack, node))
        return [Value(each, results[port].tensor) for each, results in givers if results]

    def computed_from(self, value: Value) -> list[Value]:
        """What the value directly depends on, with a branch's selector or a loop's condition."""
        use = Use(value.stack, node := self.node(value), value.tensor.output)
        if not (copied := self.copied_from(value)):
            return [Value(value.stack, each) for each in node.inputs]
        if node.op in ops.LOOPS:
            test = (*value.stack, (node.name, node.attr("cond")))
            copied += [use.input(use.position), Value(test, self._body(test).results[0].tensor)]
        return [*copied, use.input(0)] if node.op in ops.BRANCHES else copied

    def origin(self, value: Value) -> Value:
        """The output of the op that really produces a value, behind calls and copies."""
        while sources := self.copied_from(value):
            if len(sources) > 1 and not self._is_loop_invariant(value):
                break
            value = sources[0]
        return value

    def _is_loop_invariant(self, value: Value) -> bool:
        if not value.stack or (node := self.node(value)).op != "Placeholder":
            return False
        (loop,) = self._result_givers(value.stack[:-1], self.caller(value.stack))
        return self._body(loop).passes_through(self._body(value.stack).arguments.index(node))

    def _body(self, stack: Stack) -> Body:
        name, functions = stack[-1][1], self.graph.functions
        if name not in self._bodies:
            self._bodies[name] = Body.parse(functions[name], functions)
        return self._bodies[name]

    def _result_givers(self, stack: Stack, node: Node) -> list[Stack]:
        """The bodies that take the node's inputs as arguments, and give its outputs."""
        slots = function_slots(node, self.graph)
        if not slots or not self.entered(stack, node):
            return []
        return [(*stack, (node.name, name)) for _, name in slots]


class Dataflow(Flow):
    """A model's flow. `graph` has all that serving and loading run, with plain calls inlined."""

    def __init__(self, meta_graph: Any) -> None:
        graph, saver = Graph.parse(meta_graph.graph_def), meta_graph.saver_def
        fed = [saver.filename_tensor_name, *assets_of(meta_graph)]
        fetched = [saver.restore_op_name, init_op_of(meta_graph) or ""]
        for signature in signatures_of(meta_graph).values():
            fed += [port.tensor for port in signature.inputs.values()]
            fetched += [port.tensor for port in signature.outputs.values()]
        graph.fed = set(map(node_name, fed)) & graph.nodes.keys()
        graph.anchors = graph.fed | (set(map(node_name, fetched)) & graph.nodes.keys())
        graph.prune()
        inline_calls(graph)
        super().__init__(graph)

    def constant(self, value: Value) -> Array | None:
        stack, tensor = self.origin(value)
        constant = self.graph_at(stack).constant_value(tensor)
        return None if constant is None else as_array(constant)

    def shape(self, value: Value) -> list[int]:
        """The sizes that the export recorded, with -1 for an unknown one. Empty if it has none."""
        origin = self.origin(value)
        while (node := self.node(origin)).op == "ReadVariableOp":
            origin = self.origin(Value(origin.stack, node.inputs[0]))
        return stored_shape(node.proto, origin.tensor.output)

    def dimension(self, value: Value, axis: int) -> int | None:
        """The size along `axis`, if the graph tells it."""
        # Some exports record no shapes, but a table computed from a variable keeps its rows.
        alike = walk([value], self._rows_from) if axis == 0 else [value]
        sizes = next(filter(None, map(self.shape, alike)), list[int]())
        return sizes[axis] if -len(sizes) <= axis < len(sizes) and sizes[axis] > 0 else None

    def _rows_from(self, value: Value) -> list[Value]:
        node = self.node(origin := self.origin(value))
        keeps_rows = node.op in _KEEP_ROWS and not node.attr("transpose_a")
        return [Value(origin.stack, node.inputs[0])] if keeps_rows else []


def function_slots(node: Node, graph: Graph) -> list[tuple[str, str]]:
    """The (attribute, function) pairs of a call, of a loop's body or of a branch's sides."""
    op = node.op.removeprefix("Stateless")
    if node.op in graph.functions:
        return [("", node.op)]
    if op == "Case":
        return [("branches", name) for name in node.attr("branches")]
    if op in CALL_OPS or op == "BatchFunction":
        return [("f", node.attr("f"))]
    keys = {"While": ("body",), "If": ("then_branch", "else_branch")}.get(op, ())
    return [(key, node.attr(key)) for key in keys]


def stored_shape(proto: Any, port: int = 0) -> list[int]:
    """The shape that a NodeDef records for an output, or for the variable that it names."""
    if proto.op in VARIABLE_OPS:
        shape = proto.attr["shape"].shape
    elif proto.op == "Const":
        shape = proto.attr["value"].tensor.tensor_shape
    elif "_output_shapes" in proto.attr and port < len(proto.attr["_output_shapes"].list.shape):
        shape = proto.attr["_output_shapes"].list.shape[port]
    else:
        return []
    return [dim.size for dim in shape.dim]
