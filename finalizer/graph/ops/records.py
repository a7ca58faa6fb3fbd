"""The record that says what an op does. Each default is the answer that assumes the least."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from finalizer.graph.dimensions import Dim, broadcast
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.axis_maps import Along, Axes
from finalizer.graph.ops.known import Dims, Known, Site, answer


class Kind(enum.Flag):
    """The groups by which rules ask for ops."""

    OTHER = 0
    IN_PLACE = enum.auto()  # Each element follows from those at its own place in the inputs.
    ELEMENTWISE = enum.auto()  # The plain arithmetic among those. It always broadcasts.
    BROADCASTING = enum.auto()  # A size of 1 in one input stands for any size in another.
    COMMUTATIVE = enum.auto()
    COPY = enum.auto()
    VIEW = enum.auto()  # Its output shares the input's memory.
    RELAY = enum.auto()  # It hands a whole tensor on, from a variable or through control flow.
    SELECT = enum.auto()
    COMPARISON = enum.auto()
    HASH = enum.auto()
    MATMUL = enum.auto()
    CONVOLUTION = enum.auto()
    BATCH_NORM = enum.auto()
    REDUCTION = enum.auto()
    REPEATER = enum.auto()  # It makes a large tensor out of little.
    SHAPE_READER = enum.auto()
    GATHER = enum.auto()
    ND_GATHER = enum.auto()
    SEGMENT_GATHER = enum.auto()  # It gathers rows, and combines those of each segment.
    TABLE_LOOKUP = enum.auto()
    SLICE = enum.auto()
    SPLIT = enum.auto()
    KEEPS_CHANNELS = enum.auto()  # A last axis that keeps its size holds the same features.


class Change(enum.Enum):
    """What happens to the values that an op hands on."""

    NONE = enum.auto()
    PADDED = enum.auto()  # Unchanged, among elements that come from no input.
    CONVERTED = enum.auto()  # Cast, rounded, clipped, respelled or put in a list. An id survives.
    SCALED = enum.auto()  # Shifted, multiplied or divided.


class Rounding(enum.Enum):
    """What a change in the last bit of a float input does to the result."""

    SMOOTH = enum.auto()
    STEP = enum.auto()  # It may jump.
    IGNORED = enum.auto()


class Encodes(NamedTuple):
    """The input `ids` holds positions along an `axis` of the result. The input `size` sizes it."""

    ids: int
    size: int
    axis: int = -1


class Sized(Protocol):
    """The sizes in one request. An unknown rank gives an empty shape."""

    def shape(self, tensor: Tensor) -> tuple[int, ...]: ...
    def elements(self, tensor: Tensor) -> int: ...
    def bytes(self, tensor: Tensor) -> int: ...


def always(_: object) -> bool:
    return True


def never(_: object) -> bool:
    return False


def no_work(request: Sized, node: Node) -> int:
    return 0


def all_inputs(request: Sized, node: Node) -> int:
    return sum(map(request.bytes, node.inputs))


def _one_per_element(request: Sized, node: Node) -> int:
    return max(map(request.elements, (node.tensor, *node.inputs)))


def inputs(*bounds: int | None, to: int | None = None) -> Callable[[Node, int], slice]:
    """A `hands_on`: this slice of the inputs goes to one output, or to each."""
    return lambda _, output: slice(*bounds) if to in (None, output) else slice(0)


@dataclass(frozen=True)
class Op:
    """What a rule says holds whenever the op succeeds. A rule may give None for anything."""

    kind: Kind = Kind.OTHER
    # Shapes and routes both follow from this one map.
    axes: Callable[[Site], Axes | None] = lambda _: None
    # The input axes that it pairs up and sums over.
    contracts: Callable[[Site], Sequence[Along]] = lambda _: ()
    # Whether a rewrite may run it on other positions of the axes that it does not mix.
    is_movable: Callable[[Node], bool] = never
    # The elements of an output of rank 0 or 1, if it is arithmetic on shapes.
    sizes: Callable[[Site], Dims] = lambda _: None

    reads_values: bool = True  # False if it looks only at its inputs' shapes.
    # The inputs whose values an output holds, after `change`.
    hands_on: Callable[[Node, int], slice] = lambda node, output: slice(0)
    change: Change = Change.NONE
    encodes: Encodes | None = None
    ranking: int | None = None  # The output that holds positions along an axis of the first input.
    # The op on two numbers, if its extremes lie where both operands have theirs.
    at_extremes: Callable[[float, float], float] | None = None

    # Whether one bad value, such as an id out of range, fails the whole request.
    can_fail: Callable[[Node], bool] = always
    # Whether finite inputs, whose squares do not overflow, give a finite result.
    keeps_finite: Callable[[Site], bool] = never
    rounding: Rounding = Rounding.SMOOTH
    is_exact: bool = False  # Whether its vectorised and scalar kernels give the same bits.

    flops: Callable[[Sized, Node], int] = _one_per_element
    bytes_read: Callable[[Sized, Node], int] = all_inputs

    def but(self, also: Kind = Kind.OTHER, **fields: Any) -> Op:
        return replace(self, kind=self.kind | also, **fields)


OPAQUE = Op()
# What most ops are like. `axes` remains to be said.
PLAIN = Op(is_movable=always, can_fail=never, keeps_finite=always)
MOVER = PLAIN.but(hands_on=inputs(1), is_exact=True)
RECORDS: dict[str, Op] = {}


def define(names: str, like: Op = OPAQUE, also: Kind = Kind.OTHER, **fields: Any) -> None:
    """Gives each of the ops in `names` a record: `like`, but for these kinds and fields."""
    for name in names.split():
        assert name not in RECORDS, f"{name} has two records"
        RECORDS[name] = like.but(also, **fields)


def of(op: str) -> Op:
    return RECORDS.get(op, OPAQUE)


def named(kinds: Kind) -> frozenset[str]:
    """The ops that are of any of these kinds."""
    return frozenset(name for name, record in RECORDS.items() if record.kind & kinds)


def axes_of(known: Known, node: Node, output: int = 0) -> Axes | None:
    return answer(of(node.op).axes, Site(known, node, output))


def dims_of(known: Known, node: Node, output: int) -> Dims:
    def size_of(axis: Along) -> Dim | None:
        shapes = ((known.dims(node.inputs[i]) or (), own) for i, own in axis.sources)
        sizes = [dims[own] for dims, own in shapes if own < len(dims)]
        return broadcast(sizes) if axis.broadcasts else next(iter(sizes), None)

    axes = axes_of(known, node, output)
    return None if axes is None else [size_of(a) if isinstance(a, Along) else a for a in axes]


def sizes_of(known: Known, node: Node, output: int) -> Dims:
    """The elements of an output of rank 0 or 1, if it is shape arithmetic."""
    return answer(of(node.op).sizes, Site(known, node, output))


def handed_on(node: Node, output: int, *changes: Change) -> range:
    """The positions of the inputs whose values the output holds, after one of these changes."""
    record = of(node.op)
    return range(len(node.inputs) if record.change in changes else 0)[record.hands_on(node, output)]
