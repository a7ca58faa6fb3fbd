"""An id space, and its members: tables, vocabularies, names and stored ids that have to agree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.shapes import Shapes
from finalizer.release.refresh.evaluation import Evaluator, is_table
from finalizer.release.refresh.id_spaces.axes import Axis, sizes_of
from finalizer.release.refresh.id_spaces.ids import Step, behind_casts, feeding, trail_of
from finalizer.rewrite.load import Model
from finalizer.runtime.meta_graph import VARIABLE_OPS, assets_of
from finalizer.runtime.session import Array

# "rows" has one for each id, "vocabulary" turns words into ids, "names" turns ids into words, and
# "ids" holds some of them.
Kind = Literal["rows", "vocabulary", "names", "ids"]
RESERVED_ROWS = 2  # What a table may have beyond its vocabulary, for padding and unknown words.


class Entries(NamedTuple):
    ids: Array
    values: Array


def fingerprints(values: Array) -> Array:
    """An integer for each row, equal for equal rows."""
    if values.dtype == object:
        keys = values if values.ndim == 1 else map(tuple, values.reshape(len(values), -1))
        return np.fromiter(map(hash, keys), np.int64, len(values))
    return np.fromiter((hash(row.tobytes()) for row in values), np.int64, len(values))


def shared_entries(first: Entries, second: Entries) -> tuple[Array, Array]:
    """The ids in both of each fingerprint that each has once, in the order of the first's."""
    unique = []
    for each in (first, second):
        keys, where, counts = np.unique(each.values, return_index=True, return_counts=True)
        unique.append((keys[counts == 1], each.ids[where[counts == 1]]))
    _, ours, theirs = np.intersect1d(unique[0][0], unique[1][0], True, return_indices=True)
    order = np.argsort(unique[0][1][ours], kind="stable")
    return unique[0][1][ours][order], unique[1][1][theirs][order]


def shown(word: Any) -> str:
    item = np.asarray(word, object).reshape(-1)[0]
    return repr(item.decode(errors="replace")[:60]) if isinstance(item, bytes) else str(item)


@dataclass(frozen=True, eq=False)
class Member:
    """`node` is a variable, a constant or a lookup table. `axis` is the one that ids run along.

    In a lookup table, the keys are axis 0 and the values axis 1. `sources` are the checkpoint keys
    and the assets that fill it. `words` and `numbers` are the constants that do, if a file can
    replace them.
    """

    kind: Kind
    name: str
    node: Node
    axis: int = 0
    sources: frozenset[str] = field(default_factory=frozenset)
    words: Node | None = None
    numbers: Node | None = None

    @property
    def anchor(self) -> Hashable:
        is_axis = self.kind != "ids" and not is_table(self.node)
        return Axis(self.node.tensor, self.axis) if is_axis else self.node

    @property
    def has_words(self) -> bool:
        return self.kind in ("vocabulary", "names")

    @property
    def how_to_replace(self) -> str:
        if not self.sources:
            return f"{self.name} is a constant in the graph, so export the model again."
        is_stored = self.node.op in VARIABLE_OPS or "Mutable" in self.node.op
        return f"Replace {self.name} too ({'--set' if is_stored else '--asset'})."

    def entries(self, evaluator: Evaluator) -> Entries:
        """In the order of the ids."""
        if is_table(self.node):
            both = evaluator.entries(self.node)
            ids, values = both[self.axis].reshape(-1), both[1 - self.axis]
            order = np.argsort(ids, kind="stable")
            return Entries(ids[order], values[order])
        content = evaluator.content(self.node)
        if self.kind == "ids":
            return Entries(*[np.unique(content.astype(np.int64))] * 2)
        return Entries(np.arange(content.shape[self.axis]), np.moveaxis(content, self.axis, 0))

    def end(self, evaluator: Evaluator) -> int:
        """One more than its last id."""
        node = evaluator.graph[self.node.name]
        if self.kind == "ids":
            return int(evaluator.content(node).astype(np.int64).max(initial=-1)) + 1
        if is_table(node):
            return int(evaluator.entries(node)[self.axis].max(initial=-1)) + 1
        shape = node.attr("value").tensor_shape if node.op == "Const" else node.attr("shape")
        return int(shape.dim[self.axis].size)


@dataclass(eq=False)
class Use:
    """`node` takes `ids` as positions in `target`, which is an axis or a lookup table."""

    node: Node
    target: Hashable
    ids: Tensor
    trail: dict[Tensor, Step]


@dataclass(eq=False)
class Space:
    """`places` says where each axis and other anchor starts, and `members` where each member does.

    `dependents` are laid out by something that is computed from the ids, such as a hash of them.
    `indirect` are the uses that do so. `rankings` are the tensors in which the model picks ids.
    """

    places: dict[Hashable, int]
    members: dict[Member, int]
    uses: list[Use]
    rankings: list[Tensor]
    indirect: list[Use] = field(default_factory=list)
    dependents: list[Member] = field(default_factory=list)

    @property
    def has_ids(self) -> bool:
        return bool(self.uses or self.rankings or any(each.has_words for each in self.members))


def table_behind(graph: Graph, handle: Tensor) -> Hashable:
    """Several nodes may stand for one table."""
    table = ops.behind_copies(graph, graph[handle])
    return ops.resource_key(table) if is_table(table) else table


def stored_members(model: Model, shapes: Shapes, evaluator: Evaluator) -> Iterator[Member]:
    """Each axis of each variable and constant, and the content of those of integers."""
    graph = model.graph
    outputs = [t for names in model.outputs.values() for n in names for t in graph[n].inputs]
    trails = (trail_of(graph, each) for each in outputs if graph.dtype(each).is_integer)
    returned = {t.node for trail in trails for t, step in trail.items() if step.shift == 0}
    served = model.served()
    for node in (each for each in graph.order() if each.name in served):
        stored = model.variables.get(node.name)
        if not stored and (node.op != "Const" or node.name in graph.fed):
            continue
        sizes, dtype = sizes_of(shapes, node.tensor), stored.dtype if stored else node.attr("dtype")
        name = model.variable_name(node.name) if stored else node.label
        member = Member("rows", name, node, 0, frozenset([stored.key] if stored else []))
        if dtype.is_integer and sizes:
            yield replace(member, kind="ids")
        is_list = bool(sizes) and sizes[0] != 1 and all(size == 1 for size in sizes[1:])
        may_name = dtype == tf.string or (dtype.is_integer and node.name in returned)
        if is_list and may_name and _are_names(evaluator.content(node)):
            yield replace(member, kind="names", words=None if stored else node)
        else:
            yield from (replace(member, axis=n) for n, size in enumerate(sizes) if size)


def table_members(model: Model, evaluator: Evaluator) -> dict[Hashable, Member]:
    """The lookup tables that have ids on one side, by `table_behind`."""
    graph, found = model.graph, dict[Hashable, Member]()
    tables, users = {}, defaultdict(list)
    for node in graph.order():
        if is_table(node):
            tables[ops.resource_key(node)] = node
        elif node.inputs and ("Table" in node.op):
            users[table_behind(graph, node.inputs[0])].append(node)
    for key, table in tables.items():
        if (axis := _side_of_ids(table, evaluator)) is None:
            continue
        fillers = [n for n in users[key] if n.op.startswith(("LookupTableImport", "Initialize"))]
        sources = sources_of(model, [each.name for each in fillers])
        is_float = table.attr("value_dtype").is_floating
        is_rows = not axis and (is_float or not _are_names(evaluator.entries(table)[1]))
        kind: Kind = "vocabulary" if axis else "rows" if is_rows else "names"
        name = min(sources, default="") or _layer_name(table, users[key])
        member = Member(kind, name, table, axis, sources)
        if not sources and len(fillers) == 1 and len(fillers[0].inputs) == 3 and not is_rows:
            numbers, words = (
                behind_casts(graph, fillers[0].inputs[1 + n]) for n in (axis, 1 - axis)
            )
            if words.op == "Const" and is_consecutive(member.entries(evaluator).ids):
                member = replace(member, words=words, numbers=numbers)
        found[key] = member
    return found


def _are_names(values: Array) -> bool:
    """Two items may share a title. What many share is an attribute, such as a category."""
    return len(np.unique(fingerprints(values))) >= 0.9 * len(values)


def is_consecutive(ids: Array) -> bool:
    return bool(ids.size and (np.diff(ids) == 1).all())


def _side_of_ids(table: Node, evaluator: Evaluator) -> int | None:
    sides = [n for n, side in ((1, "value"), (0, "key")) if table.attr(f"{side}_dtype").is_integer]
    if not sides:
        return None
    both = evaluator.entries(table)
    sides = [side for side in sides if both[side].size == both[0].size]  # Not rows of integers.
    counted = [side for side in sides if is_consecutive(np.sort(both[side].reshape(-1)))]
    # Of two runs of numbers, the rows start nearer to zero.
    return min(counted, key=lambda n: both[n].min() > 2, default=sides[0] if sides else None)


def _layer_name(table: Node, users: list[Node]) -> str:
    """`string_lookup`, for `model/string_lookup/None_Lookup/LookupTableFindV2`."""
    scopes = (user.label.split("/")[:-1] for user in users if user.op in ops.FINDS)
    names = [scope for scope in next(scopes, []) if not scope.endswith("_Lookup")]
    return "/".join(names[1:] or names) or table.label


def sources_of(model: Model, nodes: Collection[str]) -> frozenset[str]:
    """The assets and checkpoint keys that the nodes read."""
    graph, behind = model.graph, feeding(model.graph, nodes)
    # TensorFlow 2 passes an asset's path through a variable.
    paths = [n for n in behind if graph[n].op in VARIABLE_OPS and n not in model.variables]
    assigns = (u for name in paths for u in graph.users(name) if u.op.startswith("Assign"))
    behind |= feeding(graph, (each.name for each in assigns))
    names = {Tensor.parse(t).node: file for t, file in assets_of(model.source.meta_graph).items()}
    names |= {name: each.key for name, each in (model.variables | model.restored).items()}
    return frozenset(names[name] for name in behind if name in names)
