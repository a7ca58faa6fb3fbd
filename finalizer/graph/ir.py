"""A graph that is cheap to edit. Nothing here recurses over nodes, so depth is no limit."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.walk import walk
from finalizer.graph import attributes
from finalizer.graph.node import Node, Origin, Tensor
from finalizer.runtime.meta_graph import callees, functions_of, nodes_of
from finalizer.runtime.session import Array

__all__ = ["Graph", "Node", "Origin", "Tensor"]


class Graph:
    """`anchors` are the nodes that outsiders name: they keep their names, and stay live.

    `fed` are the anchors whose output a caller may replace.
    """

    def __init__(self, functions: dict[str, Any]) -> None:
        self.functions = functions
        self.nodes: dict[str, Node] = {}
        self.anchors: set[str] = set()
        self.fed: set[str] = set()
        self._users: dict[str, dict[Node, int]] = defaultdict(dict)  # With the number of edges.
        self._suffixes: dict[str, int] = {}
        self._dtypes: dict[str, tuple[Any, list[tf.DType]]] = {}  # With the proto that gave them.
        self._callees: dict[str, tuple[Any, list[str]]] = {}  # With the FunctionDef that has them.
        self._order: list[Node] | None = None

    @classmethod
    def parse(cls, graph_def: Any, model: str = "The model") -> Graph:
        """`model` is what an error calls it."""
        graph = cls(functions_of(graph_def))
        for proto in graph_def.node:
            graph.put(Node.from_proto(proto))
        graph.require(graph._users, model)
        return graph

    def require(self, names: Iterable[str], model: str) -> None:
        if missing := sorted(set(names) - self.nodes.keys()):
            raise InputError(
                f"{model} refers to nodes that its graph lacks: {', '.join(missing[:5])}. "
                "Export the model again."
            )

    def __getitem__(self, key: str | Tensor) -> Node:
        return self.nodes[key if isinstance(key, str) else key.node]

    def clone(self) -> Graph:
        other = Graph(dict(self.functions))
        other.anchors, other.fed = set(self.anchors), set(self.fed)
        other._suffixes, other._callees = dict(self._suffixes), self._callees
        for node in self.nodes.values():
            other.put(replace(node))
        return other

    # Reading

    def users(self, key: str | Tensor) -> list[Node]:
        """The nodes that take this node as an input or a control input, once per edge."""
        counts = self._users.get(key if isinstance(key, str) else key.node, {})
        return [user for user, count in counts.items() for _ in range(count)]

    def uses(self, tensor: Tensor) -> list[tuple[Node, int]]:
        """Each node that reads this very output, with the position of that input."""
        users = self._users.get(tensor.node, ())
        return [(u, i) for u in users for i, each in enumerate(u.inputs) if each == tensor]

    def outputs(self, node: Node) -> list[Tensor]:
        return [Tensor(node.name, index) for index in range(len(self.dtypes(node)))]

    def dtypes(self, node: Node) -> list[tf.DType]:
        """The dtype of each output. Those of reference variables are reference dtypes."""
        proto, dtypes = self._dtypes.get(node.name, (None, []))
        if proto is not node.proto:
            dtypes = [dtype for _, dtype in attributes.outputs(node.proto, self.functions)]
            self._dtypes[node.name] = (node.proto, dtypes)
        return dtypes

    def dtype(self, tensor: Tensor) -> tf.DType:
        return self.dtypes(self[tensor])[tensor.output].base_dtype

    def is_reference(self, tensor: Tensor) -> bool:
        """An op that copies a reference variable fixes the moment of the read."""
        return bool(self.dtypes(self[tensor])[tensor.output] != self.dtype(tensor))

    def constant_value(self, tensor: Tensor) -> Array | None:
        node = self[tensor]
        is_constant = node.op == "Const" and node.name not in self.fed
        return tf.make_ndarray(node.attr("value")) if is_constant else None

    def ancestors(self, roots: Iterable[str], stop: Collection[str] = ()) -> set[str]:
        """`roots` and all that they need, not looking behind the nodes in `stop`."""
        return set(walk(roots, lambda name: () if name in stop else self.nodes[name].sources()))

    def descendants(self, roots: Iterable[str], within: Collection[str] | None = None) -> set[str]:
        """`roots` and all that needs them, not looking beyond the nodes `within`."""

        def users(name: str) -> list[str]:
            return [u.name for u in self._users.get(name, ()) if within is None or u.name in within]

        return set(walk((name for name in roots if within is None or name in within), users))

    def freed_by(
        self,
        roots: Iterable[Node],
        keep: Collection[str] = (),
        awaited: Callable[[Node], bool] = lambda _: False,
    ) -> list[Node]:
        """`roots`, and the nodes whose values only they need.

        What they only wait for stays, unless `awaited` holds for it.
        """
        lost = Counter[str]()

        def unused_without(node: Node) -> Iterator[Node]:
            waits = (name for name in node.controls if awaited(self.nodes[name]))
            for name in dict.fromkeys([*(tensor.node for tensor in node.inputs), *waits]):
                lost[name] += 1
                is_needed = name in self.anchors or name in keep
                if lost[name] == len(self._users[name]) and not is_needed:
                    yield self.nodes[name]

        return list(walk(roots, unused_without))

    def order(self) -> list[Node]:
        """Every node after its sources, leaving aside the back edges of TF1 loops."""
        if self._order is not None:
            return self._order
        back_edges = {n.name for n in self.nodes.values() if n.op.endswith("NextIteration")}
        waiting = {node: len(set(node.sources()) - back_edges) for node in self.nodes.values()}

        def ready_after(node: Node) -> Iterator[Node]:
            for user in () if node.name in back_edges else self._users.get(node.name, ()):
                waiting[user] -= 1
                if not waiting[user]:
                    yield user

        ordered = list(walk([node for node, count in waiting.items() if not count], ready_after))
        if len(ordered) < len(self.nodes):
            raise InputError("The graph has a cycle, so it cannot run. Export the model again.")
        self._order = ordered
        return ordered

    def functions_used(self, nodes: Iterable[Node]) -> list[Any]:
        """The FunctionDefs that `nodes` call, at any depth."""
        called = callees((node.proto for node in nodes), self.functions) if self.functions else ()
        return [self.functions[name] for name in walk(called, self._called_by)]

    def nodes_inside(self, *nodes: Node) -> list[Node]:
        """The nodes of the functions that `nodes` call, at any depth, without their edges."""
        return [each for function in self.functions_used(nodes) for each in Node.all_in(function)]

    def _called_by(self, name: str) -> list[str]:
        function, called = self._callees.get(name, (None, []))
        if function is not self.functions[name]:
            called = callees(nodes_of(self.functions[name]), self.functions)
            self._callees[name] = (self.functions[name], called)
        return called

    def to_graph_def(self, versions: Any, names: Collection[str] | None = None) -> Any:
        nodes = [node for node in self.nodes.values() if names is None or node.name in names]
        graph_def = tf.compat.v1.GraphDef(versions=versions)
        for node in nodes:
            node.write_to(graph_def.node.add())
        graph_def.library.function.extend(self.functions_used(nodes))
        return graph_def

    # Editing

    def fresh_name(self, wanted: str) -> str:
        """A name that no node has or had."""
        name = wanted
        while name in self.nodes or name in self._suffixes:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name

    def put(self, node: Node) -> Node:
        self._suffixes.setdefault(node.name, 0)
        self.nodes[node.name] = node
        self._count_edges(node, 1)
        return node

    def add(self, op: str, inputs: Iterable[Tensor], name: str, **attrs: Any) -> Node:
        name = self.fresh_name(name)
        return self.put(Node(name, op, tuple(inputs), (), attributes.build(op, attrs), ("", name)))

    def constant(self, value: Any, dtype: tf.DType, name: str) -> Tensor:
        proto = tf.make_tensor_proto(np.asarray(value, dtype.as_numpy_dtype), dtype)
        return self.add("Const", [], name, dtype=dtype, value=proto).tensor

    def copy(self, node: Node, inputs: Iterable[Tensor], name: str | None = None) -> Node:
        """The same op on other inputs, with no control inputs."""
        name = self.fresh_name(name or node.label)
        return self.put(replace(node, name=name, inputs=tuple(inputs), controls=()))

    def connect(
        self,
        node: Node,
        inputs: Iterable[Tensor] | None = None,
        controls: Iterable[str] | None = None,
    ) -> None:
        """Sets the node's inputs, its control inputs, or both."""
        new_inputs = node.inputs if inputs is None else tuple(inputs)
        new_controls = node.controls if controls is None else tuple(dict.fromkeys(controls))
        if (new_inputs, new_controls) != (node.inputs, node.controls):
            self._count_edges(node, -1)
            node.inputs, node.controls = new_inputs, new_controls
            self._count_edges(node, 1)

    def replace(self, node: Node, op: str, inputs: Iterable[Tensor], **attrs: Any) -> None:
        """Makes `node` another op, in place: its name, users and control inputs stay."""
        device = node.proto.device
        node.op, node.proto = op, attributes.build(op, attrs)
        node.proto.device = device
        self.connect(node, inputs)

    def replace_uses(
        self, tensors: Mapping[Tensor, Tensor], controls: Mapping[str, str] | None = None
    ) -> None:
        """Moves every user of a key over to its value. A value is not looked up again."""
        waits = controls or {}
        names = dict.fromkeys([*(tensor.node for tensor in tensors), *waits])
        for user in dict.fromkeys(u for name in names for u in self._users.get(name, ())):
            inputs = [tensors.get(tensor, tensor) for tensor in user.inputs]
            self.connect(user, inputs, [waits.get(name, name) for name in user.controls])

    def remove(self, nodes: Iterable[Node]) -> None:
        for node in list(nodes):
            self._count_edges(self.nodes.pop(node.name), -1)
            self._dtypes.pop(node.name, None)

    def prune(self) -> None:
        """Removes what no anchor needs."""
        needed = self.ancestors(self.anchors)
        self.remove(node for name, node in self.nodes.items() if name not in needed)

    def _count_edges(self, node: Node, change: int) -> None:
        self._order = None
        for name in node.sources():
            counts = self._users[name]
            counts[node] = counts.get(node, 0) + change
            if not counts[node]:
                del counts[node]
