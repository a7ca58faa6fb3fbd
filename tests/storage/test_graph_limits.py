import os

import pytest
import tensorflow as tf

import finalizer
from finalizer import InputError
from finalizer.runtime.protos import saved_model_pb2
from finalizer.storage import graph_limits
from finalizer.storage.saved_model import open_saved_model

FLOAT = tf.float32.as_datatype_enum


def save_calls(folder, callees):
    """The graph calls f0, and function i negates what its callees[i] give, one after another."""
    proto = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta_graph = proto.meta_graphs.add(meta_info_def={"tags": ["serve"]})
    graph = meta_graph.graph_def
    graph.versions.producer = 1000

    def call(nodes, name, callee, source):
        node = nodes.add(name=name, op="PartitionedCall", input=[source])
        node.attr["f"].func.name = f"f{callee}"
        for key in ("Tin", "Tout"):
            node.attr[key].list.type.append(FLOAT)
        return f"{name}:output:0"

    for index, called in enumerate(callees):
        ports = {
            "input_arg": [{"name": "x", "type": FLOAT}],
            "output_arg": [{"name": "y", "type": FLOAT}],
        }
        function, last = graph.library.function.add(signature={"name": f"f{index}", **ports}), "x"
        for position, callee in enumerate(called):
            last = call(function.node_def, f"call{position}", callee, last)
        function.node_def.add(name="neg", op="Neg", input=[last]).attr["T"].type = FLOAT
        function.ret["y"] = "neg:y:0"
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = FLOAT
    call(graph.node, "y", 0, "x")
    signature = meta_graph.signature_def["serving_default"]
    for side, key in ((signature.inputs, "x"), (signature.outputs, "y")):
        side[key].name, side[key].dtype = f"{key}:0", FLOAT
        side[key].tensor_shape.dim.add(size=-1)
    folder.mkdir(exist_ok=True)
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString())
    return folder


def chain(depth, calls=1):
    return [[index + 1] * calls for index in range(depth - 1)] + [[]]


@pytest.mark.parametrize(
    ("callees", "message"),
    [
        (chain(101), "more than 100 deep"),
        (chain(5000), "more than 100 deep"),
        ([[60, 1], *chain(101)[1:]], "more than 100 deep"),
        (
            chain(40, calls=2),
            "nodes once its function calls are inlined, and the limit is 2,000,000",
        ),
        ([[0]], "'f0' .* is recursive"),
        ([[1], [2], [1]], "'f1' .* is recursive"),
    ],
)
def test_a_graph_past_a_limit_is_refused(tmp_path, callees, message):
    with pytest.raises(InputError, match=message):
        finalizer.inspect(save_calls(tmp_path, callees))


def test_the_deepest_graph_is_finalized_and_compared(tmp_path):
    source = save_calls(tmp_path / "source", chain(graph_limits.MAX_DEPTH))
    assert (
        finalizer.finalize(source, tmp_path / "out", server="embedded").check.verdict == "matches"
    )
    assert finalizer.compare(tmp_path / "out", source, max_drift=0).verdict == "passed"


def test_a_function_that_nothing_calls_may_be_recursive(tmp_path):
    assert open_saved_model(save_calls(tmp_path, [[], [1]])).meta_graph.graph_def.node


@pytest.mark.parametrize(
    ("name", "size"), [("saved_model.pb", 3 << 30), ("saved_model.pbtxt", 1 << 30)]
)
def test_a_file_past_the_limit_is_not_read(tmp_path, name, size):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, size)
    with pytest.raises(InputError, match="and the limit is"):
        open_saved_model(tmp_path)


def test_text_that_nests_without_end(tmp_path):
    nested = 'attr { key: "a" value { func { ' * 2000
    (tmp_path / "saved_model.pbtxt").write_text(f"meta_graphs {{ graph_def {{ node {{ {nested}")
    with pytest.raises(InputError, match=r"too deeply|damaged"):
        open_saved_model(tmp_path)
