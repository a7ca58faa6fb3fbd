"""Following a value into and out of calls, branches and loops."""

import pytest
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.walk import walk
from finalizer.check.reference.ancestry import ancestries
from finalizer.graph.dataflow import Flow
from finalizer.graph.ir import Graph
from finalizer.runtime.meta_graph import signatures_of
from tests.rewrite.small_graphs import meta_graph_of

MARKS = {"Sin", "Cos", "Tanh", "Exp", "Sqrt"}


def call(body, *arguments):
    return tf.function(body, autograph=False)(*arguments)


def flow_of(build):
    return Flow(Graph.parse(meta_graph_of(build, x=[], z=[]).graph_def))


def behind(flow, name):
    return MARKS & {flow.node(each).op for each in walk([flow.value(name)], flow.computed_from)}


def ahead(flow, name):
    return MARKS & {use.node.op for use in flow.uses(flow.value(name))}


def test_each_result_of_a_nested_call_has_its_own_sources():
    def build(x, z):
        a, b = call(lambda p, q: call(lambda r, s: (tf.sin(r), s), p, q), x, tf.exp(z))
        return {"a": a, "b": tf.cos(b)}

    flow = flow_of(build)
    assert (behind(flow, "a"), behind(flow, "b")) == ({"Sin"}, {"Cos", "Exp"})
    assert (ahead(flow, "x"), ahead(flow, "Exp")) == ({"Sin"}, {"Cos"})


def test_a_function_that_is_called_twice_returns_to_its_own_caller():
    copy = tf.function(tf.identity, autograph=False)
    flow = flow_of(lambda x, z: {"a": tf.sin(copy(x)), "b": tf.cos(copy(z))})
    assert (ahead(flow, "x"), ahead(flow, "z")) == ({"Sin"}, {"Cos"})


def test_a_branch_depends_on_both_sides_and_its_selector():
    def build(x, z):
        a, b = tf.cond(tf.exp(z) > 2, lambda: (tf.sin(x), z), lambda: (tf.cos(x), tf.tanh(z)))
        return {"a": a, "b": tf.sqrt(b)}

    flow = flow_of(build)
    assert behind(flow, "a") == {"Sin", "Cos", "Exp"}
    assert ahead(flow, "z") == {"Exp", "Tanh", "Sqrt"}


def test_a_loop_is_followed_through_its_condition_and_its_iterations():
    def build(x, z):
        a, _, _ = tf.while_loop(
            lambda a, b, c: tf.exp(b) < 9, lambda a, b, c: (tf.sin(b), c, tf.cos(z)), [x, z, x]
        )
        return tf.sqrt(a)

    flow = flow_of(build)
    assert behind(flow, "y") == {"Sqrt", "Sin", "Cos", "Exp"}
    # As `c` it is the next iteration's `b`. As `a` it is the result, if the loop does not run.
    assert ahead(flow, "x") == {"Sin", "Exp", "Sqrt"}


def test_nodes_inside_are_found_at_any_depth():
    graph = flow_of(lambda x, z: call(lambda: tf.cond(x > z, lambda: tf.sin(x), lambda: z))).graph
    assert {"Greater", "Sin"} <= {node.op for node in graph.nodes_inside(*graph.nodes.values())}
    assert graph.nodes_inside(graph["x"]) == []


def test_a_random_op_counts_only_for_the_outputs_that_it_reaches():
    def build(x):
        a, b = tf.cond(x > 0, lambda: (tf.random.uniform([]), x), lambda: (x, -x))
        numbers = tf.data.Dataset.range(2).map(lambda _: tf.random.uniform([]))
        return {"branch": a, "steady": b, "dataset": numbers.reduce(x, tf.add)}

    meta_graph = meta_graph_of(build, x=[])
    found = ancestries(meta_graph.graph_def, signatures_of(meta_graph)["serving_default"])
    assert {key for key, each in found.items() if each.random_ops} == {"branch", "dataset"}


def test_an_edge_from_a_missing_node_is_refused():
    graph_def = meta_graph_of(tf.sin, x=[]).graph_def
    del graph_def.node[0]
    with pytest.raises(InputError, match="nodes that its graph lacks: x"):
        Graph.parse(graph_def)
