"""`--top-k approximate` against the exact search, faiss' IVF and ScaNN, on real word vectors.

The first run builds every model and index, and keeps them beside the vectors. `--rebuild` finalizes
them again. It measures with this process's oneDNN setting.
"""

import argparse
import bisect
import contextlib
import functools
import itertools
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faiss
import numpy as np
import tensorflow as tf

import finalizer
from finalizer.base.cpus import usable_cpus
from finalizer.base.timing import interleaved
from finalizer.runtime.session import SessionModel
from finalizer.storage.files import folder_bytes
from finalizer.storage.saved_model import open_saved_model

from .presenting import table
from .workloads.exports import export
from .workloads.weights_only import Served
from .workloads.word_vectors import FOLDER, word_vectors

_GIVEN, _UNSEEN, _K, _RECALL = 2000, 1000, 10, 0.95
_LISTS, _LARGE_BATCH = 2000, 128
Search = Callable[[np.ndarray], np.ndarray]  # The ids for one query.


def _kept(name: str, build: Callable[[Path], object]) -> Path:
    if not (path := FOLDER / name).exists():
        shutil.rmtree(partial := FOLDER / f"{name}.partial", ignore_errors=True)
        build(partial)
        partial.rename(path)
    return path


def _models(items: np.ndarray, given: np.ndarray) -> dict[str, Path]:
    def serve(m: Served, x: tf.Tensor) -> dict[str, tf.Tensor]:
        scores, ids = tf.math.top_k(tf.matmul(x, m.items, transpose_b=True), _K)
        return {"scores": scores, "ids": ids}

    plain = _kept("plain", lambda to: export(Served(serve, items=np.array(items)), given, to))
    finalize = functools.partial(finalizer.finalize, plain, inputs={"x": given})
    asked = {"top_k": "approximate", "within": {"min_overlap": _RECALL}}
    return {
        "plain": plain,
        "exact": _kept("exact", lambda to: finalize(to, inputs={"x": given[:1]}, verify=False)),
        "index": _kept("index", functools.partial(finalize, **asked)),
    }


def _peers(items: np.ndarray) -> Iterator[tuple[str, Path, Callable[[int], Search]]]:
    """Each searches as many partitions as it is told to."""
    sys.modules["tensorflow"] = None  # Or ScaNN loads its custom op, built for another version.
    from scann.scann_ops.py import scann_ops_pybind as scann

    sys.modules["tensorflow"] = tf

    def build_faiss(folder: Path) -> None:
        index = faiss.index_factory(items.shape[1], f"IVF{_LISTS},Flat", faiss.METRIC_INNER_PRODUCT)
        index.train(items[:100_000])
        index.add(items)
        folder.mkdir()
        faiss.write_index(index, str(folder / "index"))

    def build_scann(folder: Path) -> None:
        builder = scann.builder(np.array(items), _K, "dot_product").tree(_LISTS, 1, spherical=True)
        searcher = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100).build()
        folder.mkdir()
        searcher.serialize(str(folder), relative_path=True)

    ivf = faiss.read_index(str(_kept("faiss", build_faiss) / "index"))

    def with_faiss(count: int) -> Search:
        settings = faiss.SearchParametersIVF(nprobe=count)
        return lambda query: ivf.search(query[None], _K, params=settings)[1][0]

    def with_scann(count: int) -> Search:
        return lambda query: tree.search(query, leaves_to_search=count)[0]

    yield "faiss IVF, flat", FOLDER / "faiss", with_faiss
    tree = scann.load_searcher(str(_kept("scann", build_scann)))
    yield "ScaNN", FOLDER / "scann", with_scann


def _recall(search: Search, queries: np.ndarray, best: np.ndarray) -> float:
    return float(np.mean([np.isin(b, search(q)) for q, b in zip(queries, best, strict=True)]))


def _per_second(call: Callable[[], object], seconds: float) -> float:
    """With twice as many callers as there are cores."""
    end, callers = time.perf_counter() + seconds, 2 * usable_cpus()

    def count(_: int) -> int:
        return sum(1 for _ in iter(lambda: (call(), time.perf_counter() < end)[1], False))

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(count, range(callers))) / seconds


def _in_turn(search: Search, queries: np.ndarray) -> Callable[[], object]:
    turns = itertools.cycle(list(queries))
    return lambda: search(next(turns))


def _ids(session: SessionModel, queries: np.ndarray) -> np.ndarray:
    return session.run("serving_default", {"x": np.atleast_2d(queries)})["ids"].squeeze()


def _in_process(folders: dict[str, Path], vectors: np.ndarray, seconds: float) -> None:
    tuning, unseen = np.array(vectors[:300]), np.array(vectors[_GIVEN : _GIVEN + _UNSEEN])
    items = vectors[_GIVEN + _UNSEEN :]
    best_of = functools.partial(faiss.knn, xb=items, k=_K, metric=faiss.METRIC_INNER_PRODUCT)
    best, tuning_best = best_of(unseen)[1], best_of(tuning)[1]
    with contextlib.ExitStack() as stack:
        loaded = {n: stack.enter_context(open_saved_model(f).load()) for n, f in folders.items()}
        searches: dict[str, Search] = {n: functools.partial(_ids, s) for n, s in loaded.items()}
        wanted, paths = _recall(searches["index"], tuning, tuning_best), dict(folders)
        for name, path, with_count in _peers(items):
            counts = range(10, _LISTS // 4, 10)
            enough = bisect.bisect_left(
                counts[:-1], wanted, key=lambda n, f=with_count: _recall(f(n), tuning, tuning_best)
            )
            label = f"{name}, {counts[enough]} of {_LISTS} partitions"
            searches[label], paths[label] = with_count(counts[enough]), path
        calls = {name: _in_turn(search, unseen) for name, search in searches.items()}
        times, rows = interleaved(calls, 2 * seconds).typical(), []
        for name, search in searches.items():
            is_exact = name in ("plain", "exact")
            rows.append(
                [
                    name,
                    "" if is_exact else f"{_recall(search, unseen, best):.3f}",
                    f"{1000 * times[name]:.2f}",
                    f"{times['exact'] / times[name]:.1f}x",
                    f"{_per_second(calls[name], seconds / 2):.0f}",
                    f"{folder_bytes(str(paths[name])) / folder_bytes(str(paths['plain'])):.2f}x",
                ]
            )
        print(f"The top {_K} of {len(items):,} for one query, in this process:\n")
        header = [
            "Search",
            f"Recall on {_UNSEEN:,} unseen",
            "ms",
            "Against exact",
            "A second",
            "Size",
        ]
        print(table(header, rows))
        rows = []
        for size in (4, 16, 32, _LARGE_BATCH):
            calls = {n: functools.partial(searches[n], unseen[:size]) for n in ("exact", "index")}
            speedup = interleaved(calls, seconds / 2).speedup("index", over="exact")
            rows.append([str(size), speedup.as_speedup()])
        print(table(["Queries in a request", "With the index, against exact"], rows), flush=True)


def _served(folders: dict[str, Path], unseen: np.ndarray, server: str, seconds: float) -> None:
    requests, clients = [{"x": np.array(each[None])} for each in unseen], 2 * usable_cpus()
    report = finalizer.bench(
        folders["index"],
        folders["exact"],
        requests,
        server=server,
        clients=clients,
        seconds=seconds,
    )
    rows = [
        [name, f"{side.latency.p50_ms:.2f}", f"{side.under_load.per_second:.0f}"]
        for name, side in (("exact", report.reference), ("index", report.model))
    ]
    rows.append(["Gain", report.speedup.as_speedup(), report.throughput_gain.as_speedup()])
    print(f"One query, on {report.server}:\n")
    print(table(["Search", "ms", f"A second, with {clients} clients"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="auto", help="auto, container, binary or embedded")
    parser.add_argument("--seconds", type=float, default=3, help="scales each measurement")
    parser.add_argument("--rebuild", action="store_true", help="finalize the models again")
    given, vectors = parser.parse_args(), word_vectors()
    for name in ("exact", "index") if given.rebuild else ():
        shutil.rmtree(FOLDER / name, ignore_errors=True)
    folders = _models(vectors[_GIVEN + _UNSEEN :], np.array(vectors[:_GIVEN]))
    _in_process(folders, vectors, given.seconds)
    _served(folders, vectors[_GIVEN : _GIVEN + _UNSEEN], given.server, given.seconds)


if __name__ == "__main__":
    main()
