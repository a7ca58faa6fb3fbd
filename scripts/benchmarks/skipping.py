"""Times models on requests with padding or repeats, and on requests with nothing to skip.

`python -m benchmarks.skipping SERVER SECONDS FOLDER...` measures with the process's own oneDNN
setting.
"""

import contextlib
import functools
import logging
import pickle
import sys
from pathlib import Path

import tensorflow as tf

import finalizer
from finalizer.base.cpus import usable_cpus
from finalizer.rewrite.decisions import Decisions
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.skip import padding, repeated_rows
from finalizer.rewrite.pipeline import Rewriter
from finalizer.storage.saved_model import open_saved_model

from . import presenting
from .latency import SIGNATURE, against_onnx, time_equal_runs
from .variants import converted
from .workloads.traffic import TRAFFIC, Traffic

_EXPERT = 5  # That column's place in a row.


def build(name: str, folder: Path) -> Path:
    """Keeps what an earlier run left in `folder`. The expert's export is finalized too."""
    if not (record := folder / "traffic.pickle").exists():
        folder.mkdir(parents=True)
        traffic = TRAFFIC[name](folder)
        converted(traffic.plain, folder / "model.onnx")
        record.write_bytes(pickle.dumps(traffic))
    traffic = pickle.loads(record.read_bytes())
    if not (folder / "finalized").exists():
        report = finalizer.finalize(traffic.plain, folder / "finalized", server="embedded")
        if left_out := [note for note in report.notes if "left out" in note]:
            raise RuntimeError(left_out[0])
    neither = Decisions(disabled=dict.fromkeys([padding.RULE, repeated_rows.RULE], "benchmark"))
    for variant, source in {"whole": traffic.plain, "by-hand": traffic.expert}.items():
        if source and not (folder / variant).exists():
            Rewriter(open_saved_model(source), RewriteOptions()).run(neither, str(folder / variant))
    return folder


def _rows(folder: Path, server: str, seconds: float) -> list[list[str]]:
    traffic: Traffic = pickle.loads((folder / "traffic.pickle").read_bytes())
    paths = {"plain": traffic.plain, "finalized": folder / "finalized", "whole": folder / "whole"}
    paths |= {"expert": traffic.expert, "by-hand": folder / "by-hand"} if traffic.expert else {}
    rows = []
    with contextlib.ExitStack() as stack:
        models = {k: stack.enter_context(open_saved_model(v).load()) for k, v in paths.items()}
        runs = {name: functools.partial(model.run, SIGNATURE) for name, model in models.items()}

        def over(other: str, request: dict) -> tuple[float, float]:
            pair = {name: runs[name] for name in (other, "finalized")}
            times = time_equal_runs(pair, request, seconds)
            return times[other] / times["finalized"], times["finalized"]

        for index, (label, request) in enumerate(traffic.requests.items()):
            speedup, own = over("plain", request)
            onnx = against_onnx(folder / "model.onnx", request, runs["finalized"], seconds)
            row = [folder.name, label, f"{1000 * own:.1f}", f"{speedup:.2f}x"]
            row.append(f"{onnx:.2f}x" if onnx else "")
            experts = ("expert", "by-hand") if traffic.expert and not index else ()
            row.append(", ".join(f"{1 / over(each, request)[0]:.2f}" for each in experts))
            rows.append([*row, "" if index else f"{1 / over('whole', traffic.full)[0]:.3f}"])
    bench = functools.partial(finalizer.bench, paths["finalized"], server=server, seconds=seconds)
    for row, request in zip(rows, traffic.requests.values(), strict=True):
        served = bench(traffic.plain, [request], clients=2 * usable_cpus())
        if row[_EXPERT]:
            row[_EXPERT] += f"; served {1 / bench(traffic.expert, [request]).speedup.value:.2f}"
        rates = (each.under_load.per_second for each in (served.reference, served.model))
        row += [f"{served.speedup.value:.2f}x", "{:.1f} to {:.1f}".format(*rates)]
    return rows


if __name__ == "__main__":
    tf.get_logger().setLevel(logging.ERROR)
    titles = ["Model", "Request", "ms", "Over plain", "Over ONNX Runtime"]
    titles += ["Time / expert's, as exported and finalized", "Nothing to skip: time / without"]
    titles += ["Served, over plain", "Requests a second"]
    server, seconds, *folders = sys.argv[1:]
    found = [row for each in folders for row in _rows(Path(each), server, float(seconds))]
    print(presenting.table(titles, found))
