"""Times each recommender inside a `tf.cond` against itself outside one, both finalized.

`python -m benchmarks.branches FOLDER...` measures with the process's own oneDNN setting.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

import finalizer
from finalizer.base.timing import interleaved, typical
from finalizer.storage.saved_model import open_saved_model

from . import presenting
from .workloads.workload import Workload

_PLACES = ("outside", "inside")
_LOADS, _SECONDS = 5, 0.4  # Two loads of one model can differ by several percent.


def build(workload: Callable[[Path], Workload], folder: Path) -> Path:
    """Keeps what an earlier run left in `folder`."""
    if not folder.exists():
        folder.mkdir(parents=True)
        built = workload(folder)
        np.savez(folder / "request.npz", **built.request(built.rows), is_wanted=True)
        for place in _PLACES:
            _export(built.plain, folder / f"{place}-source", in_a_branch=place == "inside")
    for place in (each for each in _PLACES if not (folder / each).exists()):
        finalizer.finalize(folder / f"{place}-source", folder / place, server="embedded")
    return folder


def _export(plain: Path, folder: Path, *, in_a_branch: bool) -> None:
    model = tf.saved_model.load(str(plain))
    signature = model.signatures["serving_default"]

    @tf.function(autograph=False)
    def serve(is_wanted, **inputs):
        if not in_a_branch:
            return signature(**inputs)
        nothing = {k: tf.zeros([0], v.dtype) for k, v in signature.structured_outputs.items()}
        return tf.cond(is_wanted, lambda: signature(**inputs), lambda: nothing)

    # A signature takes its keys from these names, and a loaded one has those of its placeholders.
    given = signature.structured_input_signature[1]
    specs = {key: tf.TensorSpec(each.shape, each.dtype, key) for key, each in given.items()}
    traced = serve.get_concrete_function(tf.TensorSpec([], tf.bool), **specs)
    tf.saved_model.save(model, str(folder), traced)


def _row(folder: Path) -> list[str]:
    request, loads = dict(np.load(folder / "request.npz", allow_pickle=True)), []
    for _ in range(_LOADS):
        with contextlib.ExitStack() as stack:
            calls = {}
            for name in (*_PLACES, "inside-source"):
                model = stack.enter_context(open_saved_model(folder / name).load())
                calls[name] = functools.partial(model.run, "serving_default", request)
                calls[name]()
            source = calls.pop("inside-source")
            loads.append(interleaved(calls, _SECONDS).typical())
            before = interleaved({"source": source}, _SECONDS / 2).typical()["source"]
    outside, inside = map(typical(loads).get, _PLACES)
    times = (f"{1000 * each:.3f}" for each in (before, inside, outside))
    return [folder.name, *times, f"{inside / outside:.2f}"]


if __name__ == "__main__":
    tf.get_logger().setLevel(logging.ERROR)
    titles = ["Workload", "Plain, inside", "Finalized, inside", "Finalized, outside", "Ratio"]
    print(presenting.table(titles, [_row(Path(each)) for each in sys.argv[1:]]))
