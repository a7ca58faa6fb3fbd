"""One op of a graph, and the name of one of its outputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from finalizer.graph import attributes
from finalizer.runtime.meta_graph import nodes_of

Tag = TypeVar("Tag")


class Tensor(NamedTuple):
    node: str
    output: int = 0

    @classmethod
    def parse(cls, text: str) -> Tensor:
        node, _, output = text.partition(":")
        return cls(node, int(output or 0))

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


# The (function, name) that the source model has for a node. Unlike the node's name, it is the
# same in every copy of the node and in every attempt at a rewrite.
Origin = tuple[str, str]


@dataclass(slots=True, eq=False)
class Node:
    """`proto` supplies the attributes and device. Copies share it, so replace it to change it.

    Change the edges with `Graph.connect`, which keeps the use lists. `role` and `tags` are for
    whoever edits the graph: nodes of different roles never merge, and merged nodes pool their tags.
    """

    name: str
    op: str
    inputs: tuple[Tensor, ...]
    controls: tuple[str, ...]
    proto: Any
    origin: Origin
    tags: frozenset[Hashable] = frozenset()
    role: str = ""

    @classmethod
    def from_proto(cls, proto: Any) -> Node:
        texts = proto.input[:]
        inputs = tuple([Tensor.parse(text) for text in texts if text[0] != "^"])
        controls = tuple([text[1:] for text in texts if text[0] == "^"])
        return cls(proto.name, proto.op, inputs, controls, proto, ("", proto.name))

    @classmethod
    def all_in(cls, function: Any) -> list[Node]:
        """The nodes of a FunctionDef, without their edges. `Body.parse` connects them."""
        name = function.signature.name
        return [
            cls(each.name, each.op, (), (), each, (name, each.name)) for each in nodes_of(function)
        ]

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.name)

    @property
    def label(self) -> str:
        """The name that the model's author would know it by."""
        return self.origin[1]

    def attr(self, name: str) -> Any:
        return attributes.read(self.proto, name)

    def set_attrs(self, **attrs: Any) -> None:
        """None removes an attribute."""
        self.proto = attributes.changed(self.proto, attrs)

    def settings(self, ignored: str = "") -> Hashable:
        """Equal for two nodes of one op with the same attributes."""
        attrs = sorted((k, v) for k, v in self.proto.attr.items() if k[0] != "_" and k != ignored)
        return self.op, *((k, v.SerializeToString(deterministic=True)) for k, v in attrs)

    def tagged(self, kind: type[Tag]) -> list[Tag]:
        return [tag for tag in self.tags if isinstance(tag, kind)]

    def sources(self) -> list[str]:
        return [tensor.node for tensor in self.inputs] + list(self.controls)

    def write_to(self, proto: Any, inputs: Iterable[str] | None = None) -> None:
        proto.CopyFrom(self.proto)
        proto.name = self.name
        del proto.input[:]
        proto.input.extend(map(str, self.inputs) if inputs is None else inputs)
        proto.input.extend(f"^{name}" for name in dict.fromkeys(self.controls))
        if "_class" in proto.attr:  # Colocation names nodes that may be gone.
            del proto.attr["_class"]
        proto.ClearField("experimental_debug_info")
