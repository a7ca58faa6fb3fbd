"""Runs each op's record against TensorFlow. `op_cases.py` has the inputs."""

import math

import numpy as np
import pytest
import tensorflow as tf

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.axis_maps import Along, unchanged
from finalizer.graph.ops.known import Site, answer
from finalizer.graph.ops.records import (
    OPAQUE,
    RECORDS,
    Change,
    Kind,
    Rounding,
    always,
    axes_of,
    handed_on,
    inputs,
    never,
)
from finalizer.runtime.session import plain_config
from tests.graph.op_cases import CASES, call, reference

v1 = tf.compat.v1
# These run only in a TF1 loop, or only under XLA, so they have tests of their own.
IN_A_LOOP, COMPILED = {"Enter", "RefEnter", "Exit", "NextIteration"}, {"ApproxTopK"}
BAD_VALUES = {
    "f": [0, -1, np.nan, np.inf, 1e30],
    "i": [0, -1, 2**31 - 1],
    "b": [False, True],
    "O": [b"", b"\xff?"],
}


class Run:
    """One op in a session. To the record's rules, it knows the real shapes and values."""

    def __init__(self, name, arguments, attrs):
        with tf.Graph().as_default() as graph:
            self.op = call(name, arguments, attrs)
        self.graph, self._session = Graph({}), v1.Session(graph=graph, config=plain_config())
        for each in graph.get_operations():
            self.graph.put(Node.from_proto(each.node_def))
        self.node, self.record = self.graph[self.op.name], ops.of(name)
        self.inputs = [self._content(each) for each in self.op.inputs]
        self.data = [i for i, t in enumerate(self.op.inputs) if "Placeholder" in t.op.type]
        # A Switch's other output is dead.
        self._fetched = self.op.outputs[: 1 if name.endswith("Switch") else None]
        self.outputs = self.on({})
        self._values = dict(zip(self.node.inputs, self.inputs, strict=True))
        self._values |= {Tensor(self.node.name, i): v for i, v in enumerate(self.outputs)}

    def _content(self, tensor):
        if hasattr(tensor, "content") or tensor.dtype == tf.resource:
            return getattr(tensor, "content", np.zeros(()))
        return np.asarray(self._session.run(tensor), tensor.dtype.as_numpy_dtype)

    def on(self, changed):
        with self.op.graph.as_default():
            fetches = [self._readable(each) for each in self._fetched]
        feeds = {self.op.inputs[position]: value for position, value in changed.items()}
        return [np.asarray(each) for each in self._session.run(fetches, feeds)]

    def _readable(self, tensor):
        if self.op.type == "TensorListFromTensor":
            stack = tf.raw_ops.TensorListStack
            return stack(input_handle=tensor, element_shape=-1, element_dtype=tf.float32)
        if self.op.type == "TensorArrayScatterV3":
            read = tf.raw_ops.TensorArrayReadV3
            return read(handle=self.op.inputs[0], index=0, flow_in=tensor, dtype=tf.float32)
        return tensor

    def filled(self, position, value):
        return np.full_like(self.inputs[position], value)

    def dims(self, tensor):
        is_table = "LookupTable" in self.node.op and tensor == self.node.inputs[0]
        return () if is_table else self._values[tensor].shape

    shape = dims

    def sizes_in(self, tensor):
        value = self._values.get(tensor, self.graph.constant_value(tensor))
        return tuple(value.ravel().tolist()) if value.dtype.kind == "i" and value.ndim < 2 else None

    def elements(self, tensor):
        return math.prod(self.dims(tensor))

    def bytes(self, tensor):
        return self._values[tensor].nbytes


def assert_same(found, expected, *, exactly):
    assert found.shape == expected.shape
    if exactly or found.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def check_shapes(run):
    for output, value in enumerate(run.outputs):
        dims = ops.dims_of(run, run.node, output)
        assert dims is not None or output or run.record.axes is OPAQUE.axes
        if dims is not None:
            pairs = zip(dims, value.shape, strict=True)
            assert all(dim in (None, size) for dim, size in pairs), (dims, value.shape)


def picked(run, along, picks):
    """The inputs, with these positions of the axis. One that broadcasts has none to pick."""
    changed = {}
    for position, axis in along.sources:
        value = changed.get(position, run.inputs[position])
        if not (along.broadcasts and value.shape[axis] == 1):
            changed[position] = value.take(picks, axis)
    return changed


def check_routes(run):
    for output, value in enumerate(run.outputs):
        for axis, along in enumerate(axes_of(run, run.node, output) or ()):
            if not isinstance(along, Along) or along.mixes:
                continue
            if any(hasattr(run.op.inputs[position], "content") for position, _ in along.sources):
                continue
            assert not along.broadcasts or Kind.BROADCASTING in run.record.kind
            size, is_data = value.shape[axis], all(i in run.data for i, _ in along.sources)
            choices = [np.roll(np.arange(size), 1)]
            if is_data and size > 1 and run.record.is_movable(run.node):
                choices += [[size - 1], [0, *range(size), 0]]
            for picks in choices:
                found = run.on(picked(run, along, picks))[output]
                assert_same(found, value.take(picks, axis), exactly=run.record.is_exact)


def check_contractions(run):
    for along in answer(run.record.contracts, Site(run, run.node)) or ():
        position, axis = along.sources[0]
        picks = np.roll(np.arange(run.inputs[position].shape[axis]), 1)
        assert_same(run.on(picked(run, along, picks))[0], run.outputs[0], exactly=False)


def check_sizes(run):
    for output, value in enumerate(run.outputs):
        if value.ndim < 2 and (sizes := answer(run.record.sizes, Site(run, run.node, output))):
            assert list(sizes) == value.ravel().tolist()


def other_values(value):
    if value.dtype == object:
        return np.full_like(value, b"4242")
    return ~value if value.dtype == bool else value * 3 + 5


def check_values_handed_on(run):
    for output, value in enumerate(run.outputs):
        sources = handed_on(run.node, output, *Change)
        if sources and run.record.change in (Change.NONE, Change.PADDED):
            padding = [0] * (run.record.change is Change.PADDED)
            held = np.concatenate([padding, *(run.inputs[each].ravel() for each in sources)])
            assert np.isin(value, held).all()
        elif sources:
            changed = {each: other_values(run.inputs[each]) for each in sources if each in run.data}
            assert not changed or not np.array_equal(run.on(changed)[output], value)
    if not run.record.reads_values:
        changed = {each: other_values(run.inputs[each]) for each in run.data}
        assert_same(run.on(changed)[0], run.outputs[0], exactly=True)


def check_failures(run):
    for position in () if run.record.can_fail(run.node) else run.data:
        for value in BAD_VALUES[run.inputs[position].dtype.kind]:
            run.on({position: run.filled(position, value)})


def check_finite(run):
    floats = [each for each in run.data if run.inputs[each].dtype.kind == "f"]
    if run.outputs[0].dtype.kind == "f" and run.record.keeps_finite(Site(run, run.node)):
        for value in (0, -1, 1e3, -1e3):
            assert np.isfinite(run.on({each: run.filled(each, value) for each in floats})[0]).all()


def check_rounding(run):
    floats = [each for each in run.data if run.inputs[each].dtype.kind == "f"]
    if not floats or Kind.IN_PLACE not in run.record.kind or run.node.op == "AsString":
        return
    jumps, is_step = [], run.record.rounding is Rounding.STEP
    for point in np.float32([0.5, 1, *[0] * is_step][: 2 if len(floats) > 1 else 3]):
        at = {each: run.filled(each, point) for each in floats}
        below, on, above = (
            run.on(at | {floats[0]: at[floats[0]] + step})[0].astype(float)
            for step in (-1e-6, 0, 1e-6)
        )
        jumps += [np.abs(each - on).max() > 0.1 for each in (below, above)]
    assert any(jumps) == is_step


def check_ids(run):
    if (port := run.record.ranking) is not None:
        assert run.outputs[port].dtype.kind == "i"
        assert run.outputs[port].max() < max(run.inputs[0].shape)
    if encodes := run.record.encodes:
        axis = run.node.attr("axis") if run.node.op == "OneHot" else encodes.axis
        first, second = (run.on({encodes.ids: run.filled(encodes.ids, i)})[0] for i in (0, 2))
        assert first.shape[axis] == run.inputs[encodes.size]
        assert_same(second, np.roll(first, 2, axis), exactly=True)


def check_algebra(run):
    record, result = run.record, run.outputs[0]
    if record.at_extremes:
        expected = np.vectorize(record.at_extremes)(*run.inputs)
        assert_same(result, expected.astype(result.dtype), exactly=False)
    if Kind.COMMUTATIVE in record.kind and len(run.data) == 2:
        assert_same(run.on({0: run.inputs[1], 1: run.inputs[0]})[0], result, exactly=True)
    if Kind.VIEW in record.kind:
        assert_same(result.ravel(), run.inputs[0].ravel(), exactly=True)
    assert ops.is_pure(run.node.op) or not record.is_movable(run.node)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def conform(name):
    runs = [Run(name, *each) for each in CASES[name]]
    for run in runs:
        for check in CHECKS:
            check(run)
    if ops.of(name).sizes is not OPAQUE.sizes and name not in ops.COPIES:
        assert any(answer(run.record.sizes, Site(run, run.node)) for run in runs)


def test_every_record_has_a_case():
    assert RECORDS.keys() == CASES.keys() | IN_A_LOOP | COMPILED


@pytest.mark.parametrize("name", sorted(CASES))
def test_tensorflow_does_what_the_record_says(name):
    if name == "BoostedTreesBucketize":  # Only older servers can run it.
        with pytest.raises(tf.errors.InvalidArgumentError, match="No OpKernel"):
            conform(name)
    else:
        conform(name)


def test_an_approximate_top_k_gives_positions():
    top = tf.function(lambda x: tf.raw_ops.ApproxTopK(input=x, k=1), jit_compile=True)
    assert top(np.float32([[5, 9, 7]]))[ops.of("ApproxTopK").ranking].numpy().tolist() == [[1]]


def test_a_loop_hands_its_values_on():
    value = np.float32([1, 2, 3])
    with tf.Graph().as_default() as graph, v1.Session(config=plain_config()) as session:
        count, *given = (
            tf.raw_ops.Enter(data=0, frame_name="loop"),
            tf.raw_ops.Enter(data=value, frame_name="loop"),
            tf.raw_ops.RefEnter(data=reference(value), frame_name="loop"),
        )
        merged = [tf.raw_ops.Merge(inputs=[tf.identity(t)] * 2)[0] for t in (count, *given)]
        with tf.control_dependencies(merged[:1]):
            goes_on, one = tf.raw_ops.LoopCond(input=merged[0] < 2), tf.constant(1)
        ways = [tf.raw_ops.Switch(data=each, pred=goes_on) for each in merged]
        steps = [ways[0][1] + one, *(way[1] for way in ways[1:])]
        for merge, step in zip(merged, steps, strict=True):
            merge.op._update_input(1, tf.raw_ops.NextIteration(data=step))
        results = session.run([tf.raw_ops.Exit(data=way[0]) for way in ways])
    np.testing.assert_array_equal(results[1:], [value, value])
    for name in IN_A_LOOP:
        node = next(
            Node.from_proto(op.node_def) for op in graph.get_operations() if op.type == name
        )
        assert list(handed_on(node, 0, Change.NONE)) == [0]


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("Softmax", {"axes": unchanged}),
        ("Transpose", {"axes": unchanged}),
        ("Select", {"axes": RECORDS["SelectV2"].axes}),
        ("EnsureShape", {"is_movable": always}),
        ("Pad", {"change": Change.NONE}),
        ("PadV2", {"hands_on": inputs(1)}),
        ("Neg", {"reads_values": False}),
        ("FloorDiv", {"can_fail": never}),
        ("GatherV2", {"can_fail": never}),
        ("Exp", {"keeps_finite": always}),
        ("Floor", {"rounding": Rounding.SMOOTH}),
        ("Sub", {"also": Kind.COMMUTATIVE}),
    ],
)
def test_a_wrong_record_is_caught(name, wrong, monkeypatch):
    monkeypatch.setitem(RECORDS, name, RECORDS[name].but(**wrong))
    with pytest.raises((AssertionError, tf.errors.InvalidArgumentError)):
        conform(name)


@pytest.mark.parametrize(
    ("name", "flops", "bytes_read"),
    [
        ("MatMul", 2 * 3 * 4 * 5, 4 * (12 + 20)),
        ("Einsum", 2 * 3 * 4 * 5 * 6, 4 * (72 + 30)),
        ("Conv2D", 2 * (3 * 4 * 4 * 4) * (3 * 2 * 2), 4 * (336 + 48)),
        ("DepthwiseConv2dNative", 2 * (3 * 4 * 4 * 8) * (3 * 2), 4 * (336 + 48)),
        ("GatherV2", 0, 4 * 3 * 10 * 6),
        ("SparseSegmentSum", 4 * 24, 4 * 4 * 24),
        ("Tile", 144, 4 * (72 + 3 + 144)),
        ("Reshape", 0, 0),
        ("Tanh", 72, 4 * 72),
    ],
)
def test_costs(name, flops, bytes_read):
    run = Run(name, *CASES[name][0])
    assert run.record.flops(run, run.node) == flops
    assert run.record.bytes_read(run, run.node) == bytes_read


def test_an_op_without_a_record_is_opaque():
    run = Run("Atan", *CASES["Tanh"][0])
    assert ops.dims_of(run, run.node, 0) is None
    assert not handed_on(run.node, 0, *Change)
    assert run.record.can_fail(run.node)
    assert not run.record.is_movable(run.node)
    assert not run.record.keeps_finite(Site(run, run.node))
