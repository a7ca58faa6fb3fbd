"""Times the variants of workloads. It runs as a process of its own, since oneDNN is set at start.

`python -m benchmarks.latency SERVER SECONDS FOLDER...` prints one line of JSON for each folder.
"""

import contextlib
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from finalizer.base.timing import MIN_ROUNDS, interleaved, seconds_of, typical
from finalizer.check.server_limits import graph_flags
from finalizer.runtime.private import onednn_is_on
from finalizer.serving.servers import choose_servers
from finalizer.storage.saved_model import open_saved_model

from .variants import Variants

SIGNATURE = "serving_default"
_LOADS = 3
_SLOW_SECONDS = 0.01  # Above this, loads of one model differ too little to repeat them.
_PAUSE_SECONDS = 0.1  # Each runtime's threads spin for a while after a call.


def measure(variants: Variants, server: str, seconds: float) -> dict:
    with contextlib.ExitStack() as stack:
        runs = _load(stack, variants, list(variants.folders))
        first = time_equal_runs(runs, variants.request, seconds / 2)
        pair = {name: runs[name] for name in ("plain", "finalized")}
        others = list(variants.requests.items())[1:]
        by_rows = {rows: time_equal_runs(pair, request, seconds / 4) for rows, request in others}
        onnx = against_onnx(variants.onnx, variants.request, runs["finalized"], seconds / 2)
    # Two loads of one model can differ by several percent, so the close ones are loaded afresh.
    close = [name for name in first if first[name] < 2 * first["finalized"]]
    loads = [{name: first[name] for name in close}]
    for _ in range(_LOADS if len(close) > 1 and first["finalized"] < _SLOW_SECONDS else 0):
        with contextlib.ExitStack() as stack:
            loads.append(
                time_equal_runs(_load(stack, variants, close), variants.request, seconds / 4)
            )
    session = typical(loads)
    scale = session["finalized"] / first["finalized"]
    session = {name: session.get(name, first[name] * scale) for name in first}
    by_rows[next(iter(variants.requests))] = session
    description, served = _over_grpc(variants, server, seconds / 2)
    return {
        "session": session,
        "speedups": {rows: each["plain"] / each["finalized"] for rows, each in by_rows.items()},
        "onnx": onnx and onnx * session["finalized"],
        "served": served,
        "server": description,
    }


def _load(stack: contextlib.ExitStack, variants: Variants, names: Sequence[str]) -> dict:
    models = {name: open_saved_model(variants.folders[name]).load() for name in names}
    return {
        name: functools.partial(stack.enter_context(model).run, SIGNATURE)
        for name, model in models.items()
    }


def time_equal_runs(runs: dict[str, Callable], request: dict, seconds: float) -> dict[str, float]:
    first, *others = (run(request) for run in runs.values())
    for answer in others:
        _require_equal(first, answer)
    calls = {name: functools.partial(run, request) for name, run in runs.items()}
    return interleaved(calls, seconds).typical()


def _require_equal(expected: dict, actual: dict) -> None:
    for key, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], value, atol=1e-3 * np.abs(value).max())


def _over_grpc(variants: Variants, server: str, seconds: float) -> tuple[str, dict[str, float]]:
    runs = {}
    with contextlib.ExitStack() as stack:
        for name, folder in variants.folders.items():
            if name != "frozen":
                (each,) = choose_servers(server)
                flags = graph_flags(open_saved_model(folder).meta_graph)
                xla = any(flag.kind == "xla" for flag in flags)
                runs[name] = stack.enter_context(
                    each.serve(folder, xla=xla, onednn=onednn_is_on())
                ).predict
        return each.description, time_equal_runs(runs, variants.request, seconds)


def against_onnx(
    model: Path | None, request: dict, finalized: Callable, seconds: float
) -> float | None:
    """ONNX Runtime's time over the finalized model's. None unless it gives the same answers."""
    import onnxruntime

    if model is None or not model.exists():
        return None
    onnxruntime.set_default_logger_severity(4)
    as_text = {
        k: np.char.decode(v.astype(bytes)).astype(object) if v.dtype == object else v
        for k, v in request.items()
    }
    try:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        _require_equal(
            finalized(request), dict(zip(names, session.run(names, as_text), strict=True))
        )
    except Exception as error:  # It has an error class for each of its status codes.
        print(f"ONNX Runtime cannot run it: {str(error).strip()[:200]}", file=sys.stderr)
        return None

    def burst(call: Callable) -> float:
        time.sleep(_PAUSE_SECONDS)
        call()
        times = [seconds_of(call)]
        while sum(times) < seconds / (2 * MIN_ROUNDS):
            times.append(seconds_of(call))
        return statistics.median(times)

    ours, theirs = (
        functools.partial(finalized, request),
        functools.partial(session.run, names, as_text),
    )
    return statistics.median(burst(theirs) / burst(ours) for _ in range(MIN_ROUNDS))


if __name__ == "__main__":
    server, seconds, *folders = sys.argv[1:]
    for folder in map(Path, folders):
        print(f"Timing {folder.name}", file=sys.stderr)
        print(json.dumps(measure(Variants.load(folder), server, float(seconds))), flush=True)
