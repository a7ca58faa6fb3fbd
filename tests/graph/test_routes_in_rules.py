"""The rules that move work follow the records' routes, and stay right on odd requests."""

import numpy as np
import pytest
import tensorflow as tf

from finalizer.rewrite.passes.fold import id_tables
from finalizer.rewrite.passes.rates import once_per_request, only_read
from tests.rewrite.rates.graphs import after, dense, ids, ints
from tests.rewrite.small_graphs import weight
from tests.small_models import weights

D, WIDTH = 32, 512


def select(condition, x, y):
    return tf.raw_ops.Select(condition=condition, x=x, y=y)


# Each works along one axis of a tensor of rank 3, and leaves the others alone.
STEPS = {
    "Split": lambda x, axis: tf.split(x, 2, axis)[0],
    "SplitV": lambda x, axis: tf.split(x, [2, -1], axis)[0],
    "Unpack": lambda x, axis: tf.expand_dims(tf.unstack(x, x.shape[axis] or 2, axis)[0], axis),
    "Pad": lambda x, axis: tf.pad(x, [[int(i == axis), 0] for i in range(3)]),
    "Slice": lambda x, axis: tf.slice(x, [int(i == axis) for i in range(3)], [-1] * 3),
    "TopKV2": lambda x, axis: tf.math.top_k(x, 2).values,
    "Select": lambda x, axis: select(tf.math.is_nan(x), -x, x),
}
ALONG_ANY_AXIS = ["Split", "SplitV", "Unpack", "Pad", "Slice"]


def assert_alike(small, **fed):
    """The same answer, or a failure from both."""
    try:
        small._run(small.source.graph_def, fed)
    except tf.errors.InvalidArgumentError:
        small.assert_both_fail(**fed)
    else:
        small.assert_same(**fed)


def head(x):
    return tf.einsum("btd,dw->btw", x, weight(D, WIDTH))


def rows_of_einsum(small):
    (node,) = (each for each in small.usual_nodes if each.op == "Einsum")
    return small.workspace.requests[-1].shape(node.tensor)[:2]


@pytest.mark.parametrize("name", STEPS)
def test_a_slice_moves_up_through_an_op_on_another_axis(name):
    small = after([only_read.PASS], lambda x: STEPS[name](head(x), 2)[:, -1], x=[None, None, D])
    assert rows_of_einsum(small) == (256, 1)
    for batch, length in [(2, 5), (0, 3), (2, 0), (1, 1)]:
        assert_alike(small, x=weights(batch, length, D))


@pytest.mark.parametrize("name", ALONG_ANY_AXIS)
def test_a_slice_stays_behind_an_op_on_its_own_axis(name):
    small = after([only_read.PASS], lambda x: STEPS[name](head(x), 1)[:, -1], x=[None, None, D])
    assert not small.rules


def test_a_slice_stays_behind_an_op_whose_other_result_is_used():
    def build(x):
        first, second = tf.split(head(x), 2, 2)
        return {"y": first[:, -1], "z": second}

    assert not after([only_read.PASS], build, x=[None, None, D]).rules


@pytest.mark.parametrize("read", [lambda y: y[-1], lambda y: y[:, -1]], ids=["rows", "columns"])
def test_a_condition_for_each_row_stays_with_its_row(read):
    def build(keep, x, z):
        return read(select(keep, head(x), z))

    specs = {"keep": tf.TensorSpec([None], tf.bool), "x": [None, None, D], "z": [None, None, WIDTH]}
    small = after([only_read.PASS], build, **specs)
    assert 1 in rows_of_einsum(small)
    for flags, x, z in [
        (3, (3, 3), (3, 3)),
        (0, (0, 3), (0, 3)),
        (1, (3, 3), (3, 3)),  # Select does not broadcast.
        (2, (3, 2), (3, 2)),
        (3, (3, 3), (1, 3)),
        (3, (3, 3), (3, 1)),
    ]:
        keep = np.arange(flags) % 2 == 0
        assert_alike(small, keep=keep, x=weights(*x, D), z=weights(*z, WIDTH, seed=1))


def tiled(user, items):
    return tf.tile(user, [tf.shape(items)[0], 1, 1])


@pytest.mark.parametrize("name", STEPS)
def test_a_repeat_moves_down_through_an_op_on_another_axis(name):
    def build(user, items):
        return STEPS[name](head(tiled(user, items)), 2) * 2

    small = after([once_per_request.PASS], build, user=[1, 4, D], items=[None])
    assert small.live_ops[-1] == "Tile"
    for users, items in [(1, 3), (2, 3), (0, 3), (1, 0)]:
        assert_alike(small, user=weights(users, 4, D), items=weights(items))


def test_a_condition_that_differs_between_repeats_keeps_them():
    def build(user, items):
        x = tiled(user, items)
        return head(select(items > 0, x, tf.zeros_like(x)))

    small = after([once_per_request.PASS], build, user=[1, 4, D], items=[None])
    assert rows_of_einsum(small)[0] == 256
    for users, items in [(1, 4), (2, 4), (1, 0)]:
        assert_alike(small, user=weights(users, 4, D), items=weights(items))


@pytest.mark.parametrize("name", STEPS)
def test_work_on_looked_up_rows_goes_into_the_table(name):
    def build(i):
        return STEPS[name](tf.tanh(head(tf.gather(weight(9, D), i))), 2)

    small = after([id_tables.PASS], build, i=ints(None, None))
    # A table of top-k results would score every item for each id, so that op stays live.
    assert small.live_ops == (["GatherV2", name] if name == "TopKV2" else ["GatherV2"])
    for given in (ids([[1, 8], [0, 1]]), np.zeros((0, 2), "int32"), ids([[9]])):
        assert_alike(small, i=given)


def test_a_fixed_condition_for_each_row_stays_out_of_the_table():
    def build(i):
        rows = dense(tf.gather(weight(2, D), i), D)
        return select([True, False], rows, -rows)

    small = after([id_tables.PASS], build, i=ints(None))
    assert "Select" in small.live_ops
    for given in ([1, 0], [1, 1], [1], [0, 1, 0]):
        assert_alike(small, i=ids(given))
