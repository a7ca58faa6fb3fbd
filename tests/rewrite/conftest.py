import itertools

import pytest
import tensorflow as tf

from tests.rewrite.outcome import Outcome
from tests.small_models import save_graph, save_module, spec


@pytest.fixture
def rewritten(tmp_path):
    """rewritten(variables, serve, request, **options) saves a module, and rewrites it.

    The first axis of each input is left open. `serve` may return one tensor, called y.
    """
    numbers = itertools.count()

    def run(variables, serve, request, *, others=None, compare=True, **options):
        def named(module, **fed):
            result = serve(module, **fed)
            return result if isinstance(result, dict) else {"y": result}

        specs = {
            key: spec(*[None][: value.ndim], *value.shape[1:], dtype=_dtype(value))
            for key, value in request.items()
        }
        source = tmp_path / f"source-{next(numbers)}"
        save_module(source, variables, named, specs, **(others or {}))
        return Outcome(source, request, compare=compare, **options)

    return run


@pytest.fixture
def rewritten_graph(tmp_path):
    """The same for a TF1 graph, whose build() returns (inputs, outputs)."""

    def run(build, request, **options):
        define = tf.compat.v1.saved_model.predict_signature_def
        save_graph(tmp_path / "graph", lambda: {"serving_default": define(*build())})
        return Outcome(tmp_path / "graph", request, **options)

    return run


def _dtype(value):
    return "string" if value.dtype == object else value.dtype


@pytest.fixture
def tf1_control_flow():
    """Loops and conditionals become Switch, Merge and Enter nodes, as in TensorFlow 1."""
    tf.compat.v1.disable_control_flow_v2()
    yield
    tf.compat.v1.enable_control_flow_v2()
