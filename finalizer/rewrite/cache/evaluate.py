"""Computes fixed tensors in a session, reading only the weights that they need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import track
from finalizer.graph import ops
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.analysis.weights_only import is_stored
from finalizer.rewrite.load import Model
from finalizer.runtime.private import run_unchecked
from finalizer.runtime.session import Array, as_array, asset_paths, error_text, plain_config

_CHUNK_BYTES = 32 << 20
_BATCHES = 10  # Only so that a progress bar has something to count.


class ComputeError(Exception):
    """Fixed nodes fail when they run. They then stay live, to fail as they do in the source."""

    def __init__(self, causes: dict[Node, str]) -> None:
        super().__init__(next(iter(causes.values())))
        self.causes = causes


def evaluate_lazily(
    model: Model, tensors: Sequence[Tensor], shapes: Shapes
) -> Iterator[tuple[Tensor, Array]]:
    """Goes on past a failure, and raises one ComputeError at the end for all of them."""
    if not tensors:
        return
    graph, causes = model.graph, dict[Node, str]()
    chunked = {tensor: work for tensor in tensors if (work := _work_to_chunk(shapes, tensor))}
    others = [tensor for tensor in tensors if tensor not in chunked]
    batches = _batches(model, others) + [[table] for table in chunked]
    with _Evaluator(model, tensors) as evaluator:
        for batch in track(batches, "Computing cached tensors"):
            while batch:
                try:
                    if batch[0] in chunked:
                        yield batch[0], evaluator.run_in_chunks(batch[0], chunked[batch[0]], shapes)
                    else:
                        yield from evaluator.run(batch).items()
                    break
                except ComputeError as error:
                    causes |= error.causes
                    failing = graph.descendants(node.name for node in error.causes)
                    rest = [tensor for tensor in batch if tensor.node not in failing]
                    batch = rest if len(rest) < len(batch) else []
    if causes:
        raise ComputeError(causes)


def _work_to_chunk(shapes: Shapes, table: Tensor) -> set[str]:
    """The row-wise nodes of a per-id table, if one of them is too large to compute at once."""
    graph = shapes.graph
    if graph[table].role != "table":
        return set()
    behind = graph.ancestors([table.node])
    starts = {name for name in behind if graph[name].role == "rows"}
    behind = graph.ancestors([table.node], stop=starts)
    row_wise = graph.descendants(starts & behind, within=behind)
    largest = max(shapes.bytes(Tensor(name)) for name in row_wise)
    return row_wise if largest > _CHUNK_BYTES else set()


def _batches(model: Model, tensors: list[Tensor]) -> list[list[Tensor]]:
    """A few groups, where that repeats no work: tensors with shared work go in one run."""
    size = max(1, -(-len(tensors) // _BATCHES))
    batches = [tensors[start : start + size] for start in range(0, len(tensors), size)]
    graph, seen = model.graph, set[str]()
    for batch in batches:
        work = {n for n in graph.ancestors(t.node for t in batch) if not is_stored(graph[n])}
        if work & seen:
            return [tensors]
        seen |= work
    return batches


class _Evaluator:
    def __init__(self, model: Model, tensors: Sequence[Tensor]) -> None:
        self._model, graph = model, model.graph
        names = graph.ancestors(tensor.node for tensor in tensors)
        needs_tables = any(graph[name].op in ops.STATIC_TABLES for name in names)
        self._init_op = model.init_op if needs_tables else None
        if self._init_op:
            names |= graph.ancestors([self._init_op])
        self._names, self._graph = names, tf.Graph()
        with self._graph.as_default():
            tf.graph_util.import_graph_def(graph.to_graph_def(model.versions, names), name="")
        self._session = tf.compat.v1.Session(graph=self._graph, config=plain_config())

    def __enter__(self) -> _Evaluator:
        try:
            self._restore()
            self._fill_tables()
        except tf.errors.OpError as error:
            self._session.close()
            raise InputError(
                f"{self._model.source.folder} does not load: {error_text(error)} "
                "Copy the whole model folder, or export it again."
            ) from error
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def _restore(self) -> None:
        model = self._model
        variables = {name: model.variables[name] for name in self._names & model.variables.keys()}
        if not variables:
            return
        with self._graph.as_default():
            values = tf.raw_ops.RestoreV2(
                prefix=model.prefix,
                tensor_names=[stored.key for stored in variables.values()],
                shape_and_slices=[stored.part for stored in variables.values()],
                dtypes=[stored.dtype for stored in variables.values()],
            )
            assigns = []
            for name, value in zip(variables, values, strict=True):
                target = self._tensor(Tensor(name))
                if target.dtype == tf.resource:
                    assigns.append(tf.raw_ops.AssignVariableOp(resource=target, value=value))
                else:
                    assign = tf.raw_ops.Assign(ref=target, value=value, validate_shape=False)
                    assigns.append(assign.op)
        self._session.run(assigns)

    def _fill_tables(self) -> None:
        source = self._model.source
        if self._init_op:
            paths = {
                tensor: path
                for tensor, path in asset_paths(source.folder, source.meta_graph).items()
                if Tensor.parse(tensor).node in self._names
            }
            self._session.run(self._init_op, paths)

    def _tensor(self, tensor: Tensor) -> tf.Tensor:
        return self._graph.get_tensor_by_name(str(tensor))

    def run(
        self, tensors: Iterable[Tensor], feeds: dict[Tensor, Array] | None = None
    ) -> dict[Tensor, Array]:
        if not (wanted := list(tensors)):
            return {}
        fed = {self._tensor(tensor): value for tensor, value in (feeds or {}).items()}
        try:
            values = run_unchecked(self._session, fed, [self._tensor(each) for each in wanted])
        except tf.errors.OpError as error:
            blamed = self._blamed(wanted, str(error))
            raise ComputeError(dict.fromkeys(blamed, error_text(error))) from error
        return {tensor: as_array(value) for tensor, value in zip(wanted, values, strict=True)}

    def _blamed(self, tensors: list[Tensor], message: str) -> list[Node]:
        graph = self._model.graph
        name = message.partition("{{node ")[2].partition("}}")[0]
        while name and name not in self._names:
            name = name.rpartition("/")[0]  # A loop's or a branch's nodes run under its name.
        return [graph[name]] if name else [graph[tensor] for tensor in tensors]

    def run_in_chunks(self, table: Tensor, row_wise: set[str], shapes: Shapes) -> Array:
        """Feeds the table's rows a few at a time, so that no hidden layer is held whole."""
        graph = self._model.graph
        operands = {each for name in row_wise for each in graph[name].inputs}
        computed = self.run(
            each for each in operands if each.node not in row_wise and not is_stored(graph[each])
        )
        shape = shapes.full(table)
        assert shape is not None
        widest = max(shapes.bytes(Tensor(name)) for name in row_wise) // max(1, shape[0])
        step = max(1, _CHUNK_BYTES // max(1, widest))
        result = np.empty(shape, graph.dtype(table).as_numpy_dtype)
        with self._graph.as_default():
            begin = tf.compat.v1.placeholder(tf.int64, ())
            slices = {
                Tensor(name): self._tensor(graph[name].inputs[0])[begin : begin + step]
                for name in row_wise
                if graph[name].role == "rows"
            }
        fed = {self._tensor(tensor): value for tensor, value in computed.items()}
        for first in track(range(0, shape[0], step), "Computing a per-id table"):
            chunks = self._session.run(slices, {**fed, begin: first})
            for start, chunk in chunks.items():
                leading = (shapes.rank(start) or 0) - chunk.ndim
                chunks[start] = chunk.reshape((1,) * leading + chunk.shape)
            result[first : first + step] = self.run([table], computed | chunks)[table]
        return result
