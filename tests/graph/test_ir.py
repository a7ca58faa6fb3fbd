import pytest
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.graph.ir import Tensor
from finalizer.graph.patterns import capture, constant, either, match, op
from tests.graph.debugging import dump, validate
from tests.rewrite.small_graphs import graph_of


def swish(x):
    gate = tf.sigmoid(x, name="gate")
    return tf.add(tf.multiply(gate, x, name="swish"), tf.constant(0.5, name="half"), name="sum")


@pytest.fixture
def graph():
    return graph_of(swish, x=[None, 2])[0]


def users(graph, name):
    return [user.name for user in graph.users(name)]


def test_every_edit_keeps_the_use_lists(graph):
    square = graph.add("Mul", [Tensor("x")] * 2, "square", T=tf.float32)
    assert users(graph, "x") == ["gate", "swish", "square", "square"]
    graph.replace_uses({Tensor("swish"): square.tensor})
    graph.connect(graph["sum"], controls=["gate"])
    assert [node.name for node in graph.freed_by([graph["swish"]])] == ["swish"]
    graph.prune()
    assert (users(graph, "gate"), graph.uses(square.tensor)) == (["sum"], [(graph["sum"], 0)])
    graph.replace(square, "Neg", [Tensor("gate")], T=tf.float32)
    assert [node.name for node in graph.order()][-3:] == ["square", "sum", "y"]
    validate(graph)


def test_a_clone_is_edited_on_its_own(graph):
    before, clone = dump(graph), graph.clone()
    clone.replace_uses({Tensor("swish"): Tensor("x")})
    clone.prune()
    assert (dump(graph), "gate" in clone.nodes) == (before, False)
    validate(graph)


def test_the_dump_is_a_line_a_node(graph):
    graph.connect(graph["y"], controls=["gate"])
    assert dump(graph).splitlines() == [
        "x = Placeholder()",
        "half = Const(0.5)",
        "gate = Sigmoid(x)",
        "swish = Mul(gate, x)",
        "sum = AddV2(swish, half)",
        "y = Identity(sum) after gate",
    ]


BREAKAGES = {
    "which is gone": lambda g: g.remove([g["gate"]]),
    "anchors": lambda g: g.remove([g["y"]]),
    "use list": lambda g: setattr(g["gate"], "inputs", (Tensor("half"),)),
    "does not exist": lambda g: g.connect(g["gate"], [Tensor("x", 1)]),
    "takes": lambda g: g.connect(g["gate"], [g.constant(1, tf.int32, "one")]),
    "cycle": lambda g: g.connect(g["gate"], [Tensor("sum")]),
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_validate_names_what_is_broken(graph, message):
    BREAKAGES[message](graph)
    with pytest.raises((ValueError, InputError), match=message):
        validate(graph)


SWISH = op("Mul", "x", op("Sigmoid", "x", sole_use=True))


def test_a_pattern_matches_in_either_order_and_names_its_parts(graph):
    pattern = op("AddV2", capture("shift", constant(0.5)), either(op("Relu", "x"), SWISH))
    found = match(graph, pattern, Tensor("sum"))
    assert (found["x"], found["shift"]) == (Tensor("x"), Tensor("half"))
    assert [node.name for node in found.nodes] == ["sum", "swish", "gate"]
    assert found.outside_user() is None


@pytest.mark.parametrize(
    "pattern",
    [
        op("AddV2", "x", "x"),
        op("AddV2", "x"),
        op("Sub", ...),
        op("AddV2", constant(0.501), "x"),
        op("AddV2", constant([0.5]), "x"),
        op("AddV2", ..., where=lambda node: node.controls),
    ],
)
def test_a_pattern_that_differs_does_not_match(graph, pattern):
    assert match(graph, pattern, Tensor("sum")) is None


def test_sole_use_counts_control_edges_too(graph):
    graph.connect(graph["y"], controls=["gate"])
    assert match(graph, SWISH, Tensor("swish")) is None
    shared = match(graph, op("Mul", "x", op("Sigmoid", "x")), Tensor("swish"))
    assert shared.outside_user().name == "y"
