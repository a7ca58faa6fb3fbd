"""Runs a region on the needed positions alone.

Ops that see one position at a time run on *tokens*: all needed positions, as a single row. The
others run on the *grid*: the batch without the columns that no row needs. A padded place in the
grid holds some token's values, which its gate ignores as it would the true ones.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.dimensions import Dim, product
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import slice_indices
from finalizer.rewrite.analysis.axes import BROADCASTING
from finalizer.rewrite.passes.rule import Attempt
from finalizer.rewrite.passes.skip.gates import Read
from finalizer.rewrite.passes.skip.links import is_shaped, operands, resized, spreads
from finalizer.rewrite.passes.skip.needed import gates_of
from finalizer.rewrite.passes.skip.region import Entries, Region
from finalizer.rewrite.passes.skip.sequences import Sequences


def on_tokens(sequences: Sequences, region: Region) -> set[Node]:
    """The members that can run on tokens."""
    shapes, rows = sequences.shapes, sequences.rows
    relied_on = {node for gated in gates_of(sequences, region) for node in gated.path}

    def is_sequence(tensor: Tensor) -> bool:
        is_apart = sequences.positions(tensor) == [1] and shapes[tensor][0] == rows
        return is_apart or sequences.is_flat(tensor)

    def can_follow(node: Node, operand: Tensor) -> bool:
        dims, positions, result = shapes[operand], sequences.positions(operand), shapes[node.tensor]
        if is_sequence(operand) or not (positions or rows in dims):
            return True
        if node.op not in ops.ELEMENTWISE and not spreads(node):
            return False
        if positions:  # The same for every row.
            return rows not in dims and positions == [len(dims) - len(result) + 1]
        return len(dims) == len(result) and dims[0] == rows

    return {
        node
        for node in region.members.values()
        if node not in relied_on
        and node not in sequences.gates
        and not node.attr("batch_dims")
        and all(map(is_sequence, sequences.links[node].results))
        and all(can_follow(node, each) for each in operands(node).values())
        and node.tensor not in sequences.penalised
    }


class Packing:
    def __init__(self, at: Attempt, sequences: Sequences, region: Region, needed: Tensor) -> None:
        self._build, self._sequences, self._region = at.build, sequences, region
        self._shapes, self._graph, self.entries = sequences.shapes, at.graph, Entries(at, region)
        self._grids: dict[Tensor, Tensor] = {}
        self._tokens: dict[Tensor, Tensor] = {}
        self._number(at, needed)
        packed = on_tokens(sequences, region)
        for node in region.members.values():
            copy = self._on_tokens(node) if node in packed else self._on_grid(node)
            made = {each: Tensor(copy.node, each.output) for each in at.graph.outputs(node)}
            (self._tokens if node in packed else self._grids).update(made)

    def _number(self, at: Attempt, needed: Tensor) -> None:
        """Finds the columns of the grid, the place of each token in it, and the way back."""
        build, sizes, length = self._build, self.entries.sizes, self._sequences.length
        rows, declared = self._sequences.rows, at.workspace.declared_shapes
        # Later rules price the quick side as if nothing were skipped.
        usual = [(declared.dims(tensor) or ())[axis] for tensor, axis in self._sequences.example()]
        self._is_used = build.op("Any", [needed, 0], "is_used")
        self._columns = self._where(self._is_used, [-1])
        declared.declare(self._columns, (usual[1],))
        self._width = build.op("Size", [self._columns], "width")
        is_token = build.reshape(build.op("GatherV2", [needed, self._columns, 1], "cut"), [-1])
        self._places = self._where(is_token, [1, -1])
        declared.declare(self._places, (1, product(usual)))
        self._token_rows = build.floor_div(self._places, self._width, "rows")
        self._token_positions = build.gather(self._columns, build.mod(self._places, self._width))
        starts = build.mul(self._token_rows, sizes.of(length), "places")
        self._source_places = build.add(starts, self._token_positions, "places")
        grid = sizes.vector([rows, self._width])
        self._token_at = build.op("Reshape", [self._counted(is_token), grid], "tokens")
        self._column_at = self._counted(self._is_used)

    def _where(self, flags: Tensor, shape: list[int]) -> Tensor:
        found = self._build.cast(self._build.op("Where", [flags], "places"), tf.int32)
        return self._build.reshape(found, shape, "places")

    def _counted(self, flags: Tensor) -> Tensor:
        """For each true flag its number among them, and for a false one that of some true one."""
        build = self._build
        counts = build.op("Cumsum", [build.cast(flags, tf.int32), 0], "count")
        return build.maximum(build.sub(counts, 1, "count"), 0, "count")

    def exit(self, tensor: Tensor) -> Tensor:
        """At its full size. If it has positions, the padded ones are 0."""
        build, result = self._build, self._grid(tensor)
        for axis in self._sequences.positions(tensor):
            shape = [-1, *[1] * (len(self._shapes[tensor]) - axis - 1)]
            full = build.op("GatherV2", [result, self._column_at, axis], "uncut")
            result = build.where(build.reshape(self._is_used, shape), full, 0, "uncut")
        return result

    def _grid(self, tensor: Tensor) -> Tensor:
        if tensor not in self._grids:
            build = self._build
            if tensor.node in self._region.members:
                rows = build.squeeze(self._tokens[tensor], [0], "tokens")
                self._grids[tensor] = build.gather(rows, self._token_at, "unpacked")
            else:
                cut = self.entries[tensor]
                for axis in self._sequences.positions(tensor):
                    cut = build.op("GatherV2", [cut, self._columns, axis], "cut")
                self._grids[tensor] = cut
        return self._grids[tensor]

    def _token(self, tensor: Tensor, rank: int) -> Tensor:
        """`rank` is that of the result that it is broadcast to."""
        dims, positions = self._shapes[tensor], self._sequences.positions(tensor)
        has_rows, is_member = self._sequences.rows in dims, tensor.node in self._region.members
        if not positions and not has_rows:
            return self.entries[tensor]
        if tensor not in self._tokens:
            if positions and has_rows:
                ids, rest = self._places if is_member else self._source_places, dims[2:]
            else:
                ids = self._token_rows if has_rows else self._token_positions
                rest = dims[len(dims) - rank + 2 :]
            whole = self._grids[tensor] if is_member else self.entries[tensor]
            flat = self._build.op("Reshape", [whole, self._vector([-1, *rest])], "flat")
            self._tokens[tensor] = self._build.gather(flat, ids, "packed")
        return self._tokens[tensor]

    def _vector(self, sizes: Sequence[Dim | Tensor]) -> Tensor:
        return self.entries.sizes.vector(sizes)

    def _on_tokens(self, node: Node) -> Tensor:
        dims = self._shapes[node.tensor]
        inputs = [self._token(each, len(dims)) for each in operands(node).values()]
        count = -1 if node.op == "Reshape" else self._count
        sizes = (
            [count, *dims[1:]] if self._sequences.is_flat(node.tensor) else [1, count, *dims[2:]]
        )
        shape = self._vector(sizes) if is_shaped(node) else None
        return resized(self._build, node, inputs, shape)

    @functools.cached_property
    def _count(self) -> Tensor:
        return self._build.op("Size", [self._places], "count")

    def _on_grid(self, node: Node) -> Tensor:
        build, sequences, dims = self._build, self._sequences, self._shapes[node.tensor]
        given = list(operands(node).values())
        if node.op in BROADCASTING & ops.ELEMENTWISE and dims in map(self._member_dims, given):
            is_entry = [each.node not in self._region.members for each in given]
            narrow = map(sequences.masks.narrowest, given)
            given = [n if e else g for g, n, e in zip(given, narrow, is_entry, strict=True)]
        inputs, gate = list(map(self._grid, given)), sequences.gates.get(node, (None,))[0]
        if isinstance(gate, Read):
            return self._read(node, gate, inputs)
        positions = sequences.positions(node.tensor)
        sizes = [self._width if axis in positions else dim for axis, dim in enumerate(dims)]
        copy = resized(build, node, inputs, self._vector(sizes) if is_shaped(node) else None)
        if gate and node.op == "Mean":  # It still divides by the whole length.
            lengths = (self._width, self.entries.sizes.of(sequences.length))
            share = build.div(*(build.cast(each, self._graph.dtype(copy)) for each in lengths))
            return build.mul(copy, share, "mean")
        return copy

    def _member_dims(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        return self._shapes[tensor] if tensor.node in self._region.members else None

    def _read(self, node: Node, read: Read, inputs: list[Tensor]) -> Tensor:
        """The first and the last position are those of the grid too."""
        build, source = self._build, node.inputs[0]
        if node.op == "GatherV2":
            inputs[1] = build.cast(build.gather(self._column_at, inputs[1]), node.attr("Tindices"))
        elif read.position not in (0, -1):
            indices = slice_indices(self._shapes, node, len(self._shapes[source])) or ()
            own = [each for each in indices if each is not None]
            axis = next(i for i in self._sequences.positions(source) if isinstance(own[i], int))
            inputs[0] = build.op("GatherV2", [inputs[0], self._column_at, axis], "uncut")
        return build.copy(node, inputs)
