import numpy as np
import pytest
import tensorflow as tf

from finalizer.runtime.effects import writing_signatures
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import FACTORS, ROWS, save_module, spec


def test_answers_come_from_the_saved_weights(exported):
    with open_saved_model(exported("product")).load() as model:
        answer = model.run("serving_default", ROWS, timeout=30)["y"]
        ops = [op for _, op, _ in model.profile("serving_default", ROWS)]
    np.testing.assert_allclose(answer, ROWS["x"] @ FACTORS["a"] @ FACTORS["b"], rtol=1e-4)
    assert sum("MatMul" in op for op in ops) == 2


def test_each_small_model_answers_and_says_whether_it_writes(small_model):
    description, folder = small_model
    saved = open_saved_model(folder)
    with saved.load() as model:
        answers = model.run("serving_default", description.request)
    assert {len(answer) for answer in answers.values()} == {2}
    expected = {"serving_default"} if description.writes_state else set()
    assert writing_signatures(saved.meta_graph) == expected


def test_feeds_are_not_cast(exported):
    with (
        open_saved_model(exported("product")).load() as model,
        pytest.raises(tf.errors.InvalidArgumentError, match="double"),
    ):
        model.run("serving_default", {"x": ROWS["x"].astype("float64")})


def test_a_scalar_string_keeps_its_trailing_nuls(tmp_path):
    save_module(tmp_path, {}, lambda _, x: {"y": x}, {"x": spec(dtype=tf.string)})
    with open_saved_model(tmp_path).load() as model:
        answer = model.run("serving_default", {"x": np.array(b"a\0\0", object)})["y"]
    assert answer.shape == ()
    assert answer.item() == b"a\0\0"


def test_an_error_that_quotes_undecodable_input_is_still_an_op_error(exported):
    with (
        open_saved_model(exported("tf1_examples")).load() as model,
        pytest.raises(tf.errors.InvalidArgumentError, match="parse"),
    ):
        model.run("serving_default", {"examples": np.array([b"\xff"], object)})
