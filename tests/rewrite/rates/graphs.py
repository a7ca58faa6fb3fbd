"""Small graphs for the passes that move work, and what their tests ask of them."""

import numpy as np
import tensorflow as tf

from tests.graph.debugging import validate
from tests.rewrite.small_graphs import SmallGraph, weight


def ints(*shape, dtype=tf.int32):
    return tf.TensorSpec(shape, dtype)


def ids(values):
    return np.array(values, "int32")


def dense(x, width, seed=0, inputs=None):
    kernel = weight(inputs or x.shape[-1], width, seed=seed)
    return tf.nn.bias_add(x @ kernel, weight(width, seed=seed))


def after(passes, build, **specs):
    small = SmallGraph(build, **specs).after(*passes)
    validate(small.workspace.graph)
    return small


def product_rows(small):
    """How many rows each usual product makes in the largest priced request, in order."""
    workspace = small.workspace
    products = (n for n in small.usual_nodes if n.op in ("MatMul", "BatchMatMulV2", "Einsum"))
    return [int(np.prod(workspace.requests[-1].shape(n.tensor)[:-1])) for n in products]
