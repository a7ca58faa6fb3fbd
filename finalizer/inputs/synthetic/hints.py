"""What the ops downstream of an input say about the values that it should take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from finalizer.base.walk import walk
from finalizer.graph import attributes, ops
from finalizer.graph.dataflow import Dataflow, Use, Value
from finalizer.graph.ir import Node
from finalizer.graph.ops.records import OPAQUE, Change, handed_on
from finalizer.inputs.synthetic.vocabularies import Vocabularies, Vocabulary
from finalizer.storage.saved_model import SavedModel

_PARSERS = ("ParseExample", "ParseSingleExample", "ParseSequenceExample", "ParseSingleSequence")
_DECODERS = (
    *("DecodeJpeg", "DecodeAndCropJpeg", "ExtractJpegShape"),
    *("DecodePng", "DecodeImage", "DecodeWav"),
)
_LAYER_RANKS = {
    "MatMul": 2,
    "BatchMatMulV2": 2,
    "Conv2D": 4,
    "DepthwiseConv2dNative": 4,
    "Conv3D": 5,
}


@dataclass(frozen=True)
class Path:
    """What has been done to an input on the way to some op, which gets `scale * x + offset`."""

    scale: float = 1.0
    offset: float = 0.0
    limit: int | None = None  # For `b` in `a * limit + b`.
    is_whole: bool = True  # Whether it still has the input's shape.


class Ids(NamedTuple):
    rows: int
    path: Path = Path()


@dataclass(eq=False)
class Hints:
    ids: list[Ids] = field(default_factory=list)  # For each table that the values index.
    vocabularies: list[Vocabulary] = field(default_factory=list)
    hashers: list[Node] = field(default_factory=list)
    boundaries: list[float] = field(default_factory=list)
    columns: dict[int, Hints] = field(default_factory=dict)  # Where each goes its own way.
    lookups: set[Value] = field(default_factory=set)  # The outputs of the ops that it indexes.
    parsers: list[Use] = field(default_factory=list)  # Of tf.Example or tf.SequenceExample.
    decoders: list[Node] = field(default_factory=list)  # Of images or sound.
    csv: Use | None = None
    is_base64: bool = False
    is_sentence: bool = False
    is_number: bool = False
    rank: int | None = None  # Rank and last dimension that the first layer wants.
    width: int | None = None


class HintFinder:
    def __init__(self, model: SavedModel) -> None:
        self.flow = Dataflow(model.meta_graph)
        self.vocabularies = Vocabularies(model, self.flow)
        self._hints: dict[Value, Hints] = {}

    def hints(self, start: Value) -> Hints:
        if start not in self._hints:
            self._hints[start] = Hints()
            self._trace(self._hints[start], start, Path())
        return self._hints[start]

    def _trace(self, hints: Hints, start: Value, first_path: Path) -> None:
        paths = {start: first_path}

        def follow(value: Value) -> Iterator[Value]:
            path = paths[value]
            for use in self.flow.uses(value):
                self._note(hints, use, path)
                if not (outputs := _outputs_holding(use)):
                    continue
                if use.node.op == "DynamicPartition":
                    self._note_shards(hints, outputs)
                    continue
                onward = self._after(use, path)
                for column, output in self._columns(use, outputs) if path.is_whole else ():
                    self._trace(hints.columns.setdefault(column, Hints()), output, onward)
                paths.update((each, onward) for each in outputs if each not in paths)
                yield from outputs

        list(walk([start], follow))

    def _after(self, use: Use, path: Path) -> Path:
        op = use.node.op
        if op in ("FloorMod", "Mod"):  # Any run of ids that is long enough goes all the way round.
            return replace(path, scale=min(abs(path.scale), 1), offset=0)
        if ops.of(op).change is not Change.SCALED:
            return replace(path, is_whole=path.is_whole and op == "Cast")
        other = use.input(1 - use.position)
        if (number := self._scalar(other)) is None:
            return replace(path, limit=self._factor(other) or path.limit) if "Add" in op else path
        if op == "Sub" and use.position == 1:
            return replace(path, scale=-path.scale, offset=number - path.offset)
        if op in ("Add", "AddV2", "Sub"):
            return replace(path, offset=path.offset + (-number if op == "Sub" else number))
        factor = number if op == "Mul" else 1 / number
        return replace(path, scale=path.scale * factor, offset=path.offset * factor)

    def _scalar(self, value: Value) -> float | None:
        """The value of a constant that is one real number of an ordinary size."""
        origin = self.flow.origin(value)
        if self.flow.node(origin).op == "Cast":
            origin = Value(origin.stack, self.flow.node(origin).inputs[0])
        constant = None if self.flow.shape(origin) else self.flow.constant(origin)
        if constant is None or constant.dtype.kind not in "iuf":
            return None
        return float(constant) if 1e-12 < abs(float(constant)) < 1e18 else None

    def _factor(self, value: Value) -> int | None:
        """The n of a value that is `a * n`."""
        origin = self.flow.origin(value)
        node = self.flow.node(origin)
        numbers = [self._scalar(Value(origin.stack, t)) for t in node.inputs if node.op == "Mul"]
        return next((int(number) for number in numbers if number and number > 1), None)

    def _columns(self, use: Use, outputs: list[Value]) -> list[tuple[int, Value]]:
        """Which single columns of a matrix the op's outputs are."""
        node, flow = use.node, self.flow
        if node.op == "Unpack" and node.attr("axis") in (1, -1):
            return list(enumerate(outputs))
        if node.op == "Split" and flow.dimension(use.input(1), 1) == len(outputs):
            return list(enumerate(outputs)) if flow.constant(use.input(0)) in (1, -1) else []
        if node.op == "StridedSlice":
            begin, end = flow.constant(use.input(1)), flow.constant(use.input(2))
            if begin is not None and end is not None and len(begin) == 2:
                is_one = end[1] - begin[1] == 1 and not node.attr("end_mask") & 2
                return [(int(begin[1]), outputs[0])] if is_one else []
        return []

    def _note_shards(self, hints: Hints, parts: list[Value]) -> None:
        """The ids of a partitioned table run through all of its parts."""
        shards = [self.hints(part) for part in parts]
        if all(shard.ids for shard in shards):
            hints.ids.append(Ids(sum(shard.ids[0].rows for shard in shards)))
            hints.lookups.update(*(shard.lookups for shard in shards))

    def _note(self, hints: Hints, use: Use, path: Path) -> None:
        op, node = use.node.op, use.node
        if rows := self._rows_indexed(hints, use, path):
            hints.ids.append(Ids(min(rows, path.limit or rows), path))
            hints.lookups.add(use.output(0))
        elif use.position == 1 and op in ops.FINDS:
            if (found := self.vocabularies.of(use)) and found not in hints.vocabularies:
                hints.vocabularies.append(found)
            hints.lookups.add(use.output(0))
        elif use.position != 0:
            return
        elif op.startswith(_PARSERS):
            hints.parsers.append(use)
        elif op in _DECODERS:
            hints.decoders.append(node)
        elif op == "DecodeCSV":
            hints.csv = use
        elif op == "Bucketize":
            hints.boundaries += [(b - path.offset) / path.scale for b in node.attr("boundaries")]
        elif op in ops.HASHES:
            hints.hashers.append(node)
        elif op in _LAYER_RANKS and hints.rank is None:
            axis = -1 if node.attr("transpose_b") or node.attr("adj_y") else -2
            hints.rank, hints.width = _LAYER_RANKS[op], self.flow.dimension(use.input(1), axis)
        hints.is_base64 |= op == "DecodeBase64"
        hints.is_sentence |= op.startswith("StringSplit")
        hints.is_number |= op == "StringToNumber"

    def _rows_indexed(self, hints: Hints, use: Use, path: Path) -> int | None:
        op, flow = use.node.op, self.flow
        if (encodes := ops.of(op).encodes) and use.position == encodes.ids:
            return max(0, int(self._scalar(use.input(encodes.size)) or 0))
        if use.position != 1:
            return None
        if op in ops.ND_GATHERS:
            depth = flow.dimension(use.input(1), -1) or 1
            sizes = [flow.dimension(use.input(0), axis) or 0 for axis in range(depth)]
            for column, size in enumerate(sizes if path.is_whole and all(sizes) else ()):
                hints.columns.setdefault(column, Hints()).ids.append(Ids(size, path))
            hints.ids += [Ids(size, path) for size in sizes[1:] if size]
            return sizes[0]
        return indexed_axis(flow, use)[1] if op in ops.ROW_GATHERS else None


def indexed_axis(flow: Dataflow, use: Use) -> tuple[int, int | None]:
    """For one of `ops.ROW_GATHERS`: which axis of the table, and its size if that is known."""
    node = use.node
    axis = flow.constant(use.input(2)) if node.op == "GatherV2" else node.attr("batch_dims") or 0
    return (0, None) if axis is None else (int(axis), flow.dimension(use.input(0), int(axis)))


def _outputs_holding(use: Use) -> list[Value]:
    node = use.node
    ports = range(0 if ops.of(node.op) is OPAQUE else len(attributes.outputs(node.proto, {})))
    return [use.output(port) for port in ports if use.position in handed_on(node, port, *Change)]
