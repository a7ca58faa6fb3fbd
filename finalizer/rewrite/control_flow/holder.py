"""A node that runs functions, with an editable copy of each, to which values can be passed in."""

from __future__ import annotations

from collections.abc import Iterable

from finalizer.graph import ops
from finalizer.graph.functions import Body, is_plain
from finalizer.graph.inline import inline_calls
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.runtime.meta_graph import CALL_OPS

HOLDERS = ops.LOOPS | ops.BRANCHES | {"BatchFunction"}
MAX_NESTING = 32


def is_editable(graph: Graph, holder: Node) -> bool:
    return all(is_plain(graph.functions[name]) for name in _function_names(holder))


def _function_names(holder: Node) -> list[str]:
    if holder.op in ops.LOOPS:
        return [holder.attr("cond"), holder.attr("body")]
    if holder.op == "BatchFunction" or holder.op in CALL_OPS:
        return [holder.attr("f")]
    return holder.attr("branches") or [holder.attr("then_branch"), holder.attr("else_branch")]


class Holder:
    """A loop, a branch, a batched function or a call. `is_compiled` if XLA compiles its place."""

    def __init__(self, graph: Graph, node: Node, *, is_compiled: bool = False) -> None:
        self._graph, self._node, functions = graph, node, graph.functions
        self._is_loop, self._first = node.op in ops.LOOPS, ops.first_argument(node)
        self.is_compiled = is_compiled or ops.is_compiled(node.proto, functions)
        self.bodies = [Body.parse(functions[name], functions) for name in _function_names(node)]
        for body in self.bodies:
            inline_calls(body.graph, is_compiled=self.is_compiled)
        self._shapes = node.attr("output_shapes")
        self._passed_in: dict[Tensor, int] = {}

    def invariants(self) -> dict[int, Tensor]:
        """By an argument's position, the input whose value it always has."""
        inputs = enumerate(self._node.inputs[self._first :])
        return {position: tensor for position, tensor in inputs if self._is_invariant(position)}

    def _is_invariant(self, position: int) -> bool:
        if self._node.op == "BatchFunction":  # Its first inputs are joined with other requests'.
            return position >= len(self._node.attr("Tin"))
        return not self._is_loop or self.bodies[1].passes_through(position)

    def pass_in(self, tensor: Tensor, reader: Body) -> Tensor:
        if tensor not in self._passed_in:
            self._passed_in[tensor], dtype = len(reader.arguments), self._graph.dtype(tensor)
            self._graph.connect(self._node, [*self._node.inputs, tensor])
            for body in self.bodies:
                body.add_argument("cached", dtype)
            if self._is_loop:
                self.bodies[1].add_result(self.bodies[1].arguments[-1].tensor, dtype)
                self._shapes += [None] if self._shapes else []
        return reader.arguments[self._passed_in[tensor]].tensor

    def unused(self, invariants: Iterable[int]) -> list[int]:
        def is_read(body: Body, position: int) -> bool:
            returned = self.bodies[1].results[position] if self._is_loop else None
            return any(u is not returned for u in body.graph.users(body.arguments[position].name))

        return [p for p in invariants if not any(is_read(body, p) for body in self.bodies)]

    def drop(self, invariants: list[int]) -> None:
        """The node no longer takes these arguments, and so no longer keeps their weights."""
        node = self._node
        if self._is_loop:
            kept = [position for position in range(len(node.inputs)) if position not in invariants]
            outputs = {Tensor(node.name, old): Tensor(node.name, n) for n, old in enumerate(kept)}
            outputs |= {Tensor(node.name, each): node.inputs[each] for each in invariants}
            self._graph.replace_uses(outputs)
        for position in sorted(invariants, reverse=True):
            at = self._first + position
            self._graph.connect(node, node.inputs[:at] + node.inputs[at + 1 :])
            for body in self.bodies:
                body.graph.anchors.remove(body.arguments.pop(position).name)
            if self._is_loop:
                loop, result = self.bodies[1], self.bodies[1].results.pop(position)
                loop.graph.connect(loop.done, controls=loop.done.controls + result.controls)
                loop.graph.anchors.remove(result.name)
                del self._shapes[position : position + 1]
        self._update_node(_function_names(node))

    def empty_bodies(self) -> None:
        """They keep their arguments. Their results wait to be connected."""
        for index, old in enumerate(self.bodies):
            graph = Graph(self._graph.functions)
            body = Body(old.definition, graph, [], [], graph.add("NoOp", [], "done"))
            graph.anchors.add(body.done.name)
            for argument in old.arguments:
                body.add_argument(argument.name, argument.attr("dtype"))
            for result in old.results:
                body.add_result(body.done.tensor, result.attr("T"))
            self.bodies[index] = body

    def save(self) -> None:
        """Makes the node run the edited bodies."""
        for body in self.bodies:
            body.graph.prune()
        self._update_node([body.save() for body in self.bodies])

    def _update_node(self, names: list[str]) -> None:
        node = self._node
        dtypes = [argument.attr("dtype") for argument in self.bodies[0].arguments]
        attrs: dict[str, object] = {"_read_only_resource_inputs": None}
        if self._is_loop:
            attrs |= {"cond": names[0], "body": names[1], "T": dtypes}
            attrs |= {"output_shapes": self._shapes, "_output_shapes": None}
            attrs["_num_original_outputs"] = None
        elif node.op == "BatchFunction":
            attrs |= {"f": names[0], "Tcaptured": dtypes[len(node.attr("Tin")) :]}
        elif node.op in CALL_OPS:
            attrs |= {"f": names[0], "Tin": dtypes}
        elif node.attr("branches"):
            attrs |= {"branches": names, "Tin": dtypes}
        else:
            attrs |= {"then_branch": names[0], "else_branch": names[1], "Tin": dtypes}
        node.set_attrs(**attrs)
        node.proto.ClearField("experimental_type")
