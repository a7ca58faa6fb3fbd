"""Request latency, size, and load time of each variant of each workload."""

import contextlib
import functools
import tempfile
from pathlib import Path

import numpy as np

from finalizer.serving.servers import choose_servers
from finalizer.storage.files import folder_bytes
from finalizer.storage.saved_model import open_saved_model

from .exports import export_variants
from .timing import interleaved
from .workloads import WORKLOADS

SIGNATURE = "serving_default"


def measure(name: str, server: str, seconds: float) -> dict:
    workload = WORKLOADS[name]()
    with tempfile.TemporaryDirectory() as scratch:
        folders = export_variants(workload, Path(scratch))
        with contextlib.ExitStack() as stack:
            models = {
                v: stack.enter_context(open_saved_model(f).load()) for v, f in folders.items()
            }
            feeds = {
                variant: dict.fromkeys(model.signatures[SIGNATURE].inputs, workload.request)
                for variant, model in models.items()
            }
            calls = {v: functools.partial(m.run, SIGNATURE, feeds[v]) for v, m in models.items()}
            _require_equal_answers(calls)
            session = _with_more_rounds_for_the_fast(calls, seconds)
        with contextlib.ExitStack() as stack:
            servers = {variant: choose_servers(server)[0] for variant in folders}
            clients = {v: stack.enter_context(servers[v].serve(str(f))) for v, f in folders.items()}
            calls = {v: functools.partial(c.predict, feeds[v]) for v, c in clients.items()}
            _require_equal_answers(calls)
            grpc = _with_more_rounds_for_the_fast(calls, seconds)
        starts = {
            variant: functools.partial(load_and_run, folders[variant], feeds[variant])
            for variant in ("by hand", "finalized")
        }
        return {
            "server": servers["plain"].description,
            "session": session,
            "grpc": grpc,
            "bytes": {variant: folder_bytes(str(folder)) for variant, folder in folders.items()},
            "start": interleaved(starts, seconds / 3, warm=False),
        }


def load_and_run(folder: Path, feed: dict) -> None:
    with open_saved_model(folder, check=False).load() as model:
        model.run(SIGNATURE, feed)


def _with_more_rounds_for_the_fast(calls: dict, seconds: float) -> dict[str, float]:
    """A variant that is many times slower would use up the time that the close ones need."""
    times = interleaved(calls, seconds / 4)
    close = {name: call for name, call in calls.items() if times[name] < 4 * min(times.values())}
    return times | interleaved(close, seconds)


def _require_equal_answers(calls: dict) -> None:
    answers = [next(iter(call().values())) for call in calls.values()]
    for answer in answers[1:]:
        np.testing.assert_allclose(answer, answers[0], atol=1e-3 * np.abs(answers[0]).max())
