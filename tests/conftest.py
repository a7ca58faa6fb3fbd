import gc
import math
import os
import sys
from collections import defaultdict
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
import tensorflow as tf

from finalizer.base.errors import FinalizerError
from finalizer.rewrite.passes.base import Pass
from finalizer.serving.embedded import worker
from tests import small_models
from tests.graph.debugging import dump, validate

# Before anything starts the runtime: MirroredStrategy tests need two devices.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

# With the default of 700, a tenth of the time goes to looking for garbage.
gc.set_threshold(50_000)
worker._IDLE_SECONDS = 3600  # Or they would import TensorFlow again after each folder of tests.

HAS_ESTIMATOR = tf.__version__.startswith("2.15.")
QUICK_TESTS_PER_FILE = 2


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a cross-section of the tests")


def pytest_collection_modifyitems(config, items):
    """--quick takes what is marked `quick`, and a few tests from each file, but no `slow` one."""
    if not config.getoption("--quick"):
        return
    left_out = {"slow", "keras3" if HAS_ESTIMATOR else "estimator"}
    chosen, by_file = set(), defaultdict(list)
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if "quick" in markers:
            chosen.add(item)
        elif not markers & left_out:
            by_file[item.path].append(item)
    for tests in by_file.values():
        chosen.update(tests[:: math.ceil(len(tests) / QUICK_TESTS_PER_FILE)])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so no collection need look at it again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("estimator") and not HAS_ESTIMATOR:
        pytest.skip("tf.estimator ended with TensorFlow 2.15; the other line runs this")
    if item.get_closest_marker("keras3") and HAS_ESTIMATOR:
        pytest.skip("TensorFlow 2.15 comes with Keras 2; the other line runs this")
    if item.get_closest_marker("jax") and HAS_ESTIMATOR:
        pytest.skip("JAX needs a newer TensorFlow than 2.15; the other line runs this")


@pytest.fixture(autouse=True)
def forget_the_global_seed():
    """A seed that one test sets would make the random ops of every later one repeat."""
    yield
    tf.random.set_seed(None)


@pytest.fixture(autouse=True)
def forget_the_version_of_jax_exports():
    """A test sets it for the whole process."""
    yield
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_export_calling_convention_version", 10)


@pytest.fixture(autouse=True)
def validate_the_graph_after_each_pass(monkeypatch):
    apply = Pass.apply

    def validated(each, workspace):
        before = structure(workspace.graph)
        try:
            changed = apply(each, workspace)
            assert changed or structure(workspace.graph) == before, "It reports no change."
            if changed:
                validate(workspace.graph)
        except FinalizerError:
            raise
        except Exception as error:  # The pipeline would go on without the pass.
            pytest.fail(f"In the pass {each.name!r}: {error!r}\n{dump(workspace.graph)}")
        return changed

    def structure(graph):
        return {node.name: (node.op, node.inputs, node.controls) for node in graph.nodes.values()}

    monkeypatch.setattr(Pass, "apply", validated)


@pytest.fixture(scope="session")
def shared():
    """The folder of public models and recorded server behaviour, beside the checkout."""
    folder = Path(os.environ.get("FINALIZER_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("the folder ../shared (or $FINALIZER_SHARED) is absent")
    return folder


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """exported(name) is the folder of that small model, built once. Do not write in it."""
    root = tmp_path_factory.mktemp("small-models")

    def folder(name):
        if not (root / name).exists():
            small_models.MODELS[name].export(str(root / name))
        return root / name

    return folder


@pytest.fixture(params=list(small_models.MODELS))
def small_model(request, exported):
    """Each small model in turn: (its description, its folder)."""
    return small_models.MODELS[request.param], exported(request.param)


@pytest.fixture
def cli():
    """cli(*arguments) runs the command in this process: .exit_code, .stdout and .stderr."""
    from typer.testing import CliRunner

    from finalizer.cli.app import app

    return lambda *arguments: CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )
