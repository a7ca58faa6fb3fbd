"""A FunctionDef as a Graph, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from finalizer.graph import attributes, ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.runtime.meta_graph import nodes_of
from finalizer.runtime.protos import function_pb2


@dataclass
class Body:
    """Arguments are placeholders, and results are identities. `done` runs the side effects."""

    definition: Any
    graph: Graph
    arguments: list[Node]
    results: list[Node]
    done: Node

    @classmethod
    def parse(cls, function: Any, functions: dict[str, Any]) -> Body:
        graph = Graph(functions)
        inner = [graph.put(node) for node in Node.all_in(function)]
        done = graph.add("NoOp", [], "done")
        graph.connect(done, [], sorted(function.control_ret.values()) or _effects(graph, inner))
        body = cls(function, graph, [], [], done)
        graph.anchors.add(done.name)
        arguments = {
            each.name: body.add_argument(each.name, tf.as_dtype(each.type))
            for each in function.signature.input_arg
        }

        def tensor(text: str) -> Tensor:
            """A function names a tensor "argument", or "node:output:position"."""
            name, _, suffix = text.partition(":")
            if not suffix:
                return arguments[name]
            return Tensor(name, attributes.output_index(graph[name].proto, functions, suffix))

        for node in inner:
            texts = node.proto.input[:]
            controls = [text[1:] for text in texts if text[0] == "^"]
            controls = [arguments[name].node if name in arguments else name for name in controls]
            graph.connect(node, [tensor(text) for text in texts if text[0] != "^"], controls)
        for result in function.signature.output_arg:
            body.add_result(tensor(function.ret[result.name]), tf.as_dtype(result.type))
        return body

    def add_argument(self, name: str, dtype: tf.DType) -> Tensor:
        self.arguments.append(self.graph.add("Placeholder", [], name, dtype=dtype))
        self.graph.anchors.add(self.arguments[-1].name)
        return self.arguments[-1].tensor

    def add_result(self, tensor: Tensor, dtype: tf.DType) -> None:
        self.results.append(self.graph.add("Identity", [tensor], "result", T=dtype))
        self.graph.anchors.add(self.results[-1].name)

    def passes_through(self, position: int) -> bool:
        """Whether this loop body returns that argument as it got it."""
        return ops.behind_copies(self.graph, self.results[position]) is self.arguments[position]

    def save(self) -> str:
        """Adds the body to the library as a new function, and returns its name."""
        functions, name = self.graph.functions, self.definition.signature.name
        while name in functions:
            name = f"{name.partition('_finalized')[0]}_finalized_{len(functions)}"
        function = functions[name] = function_pb2.FunctionDef()
        function.signature.name = name
        function.signature.is_stateful = self.definition.signature.is_stateful
        for key, value in self.definition.attr.items():
            if key != "_input_shapes":
                function.attr[key].CopyFrom(value)
        texts = self._write_arguments(function)
        inner = [node for node in self.graph.nodes.values() if node.tensor not in texts]
        for node in inner:
            for output, (suffix, _) in enumerate(attributes.outputs(node.proto, functions)):
                texts[Tensor(node.name, output)] = f"{node.name}:{suffix}"
        for node in inner:
            node.write_to(nodes_of(function).add(), [texts[tensor] for tensor in node.inputs])
        for result in self.results:
            key = self.graph.fresh_name("output")
            function.signature.output_arg.add(name=key, type=result.attr("T").as_datatype_enum)
            function.ret[key] = texts[result.tensor]
        if self.done.controls:
            function.signature.control_output.append(self.done.name)
            function.control_ret[self.done.name] = self.done.name
        return name

    def _write_arguments(self, function: Any) -> dict[Tensor, str]:
        originals = {each.name: each for each in self.definition.signature.input_arg}
        for node in self.arguments:
            argument = function.signature.input_arg.add()
            if node.name in originals:
                argument.CopyFrom(originals[node.name])
            argument.name, argument.type = node.name, node.attr("dtype").as_datatype_enum
        return {node.tensor: node.name for node in self.arguments}


def _effects(graph: Graph, nodes: list[Node]) -> list[str]:
    """Old functions list no control outputs, and run every op that has an effect."""
    if any(node.op in ops.TF1_CONTROL_FLOW for node in nodes):
        return []
    return [node.name for node in nodes if not ops.only_computes(graph, node)]


def is_plain(function: Any) -> bool:
    """Whether its body may be copied or edited: it is not generic, and has no TF1 control flow."""
    return not (
        function.signature.attr
        or "api_implements" in function.attr  # The runtime may swap it for a GPU version.
        or any(proto.op in ops.TF1_CONTROL_FLOW for proto in nodes_of(function))
    )
