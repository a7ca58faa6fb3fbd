"""Finds the TF Serving settings that answer the most requests within a latency limit."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from finalizer.base.errors import CheckError, RequestError
from finalizer.base.progress import log
from finalizer.check.compare.arrays import is_inexact, widened
from finalizer.check.reference.probing import batch_size
from finalizer.measure.speed import load
from finalizer.measure.speed.launching import CPUS, Launcher, needed_flags
from finalizer.measure.speed.options import LOAD_ROUNDS, BenchOptions
from finalizer.measure.speed.report import DEFAULTS, Latency, Sweep, Trial
from finalizer.measure.speed.workload import Workload, in_batches
from finalizer.runtime.meta_graph import signatures_of
from finalizer.runtime.session import Array
from finalizer.serving.client import Client
from finalizer.storage.saved_model import SavedModel

_CLIENTS = (1, 4, 16, 64)
_MIN_BATCH = 8  # A warmup request with more rows than a batch would fail the load.
_FINALISTS = 3
_TRIAL_SHARE = 0.25  # Of `seconds`: a trial only chooses the finalists.
_JOINED_REQUESTS = 4
_ROUNDING = 1e-4  # A kernel may add in another order for another batch size.


class Sweeper:
    """Tries thread counts, then batching with the best of them, then confirms the winner."""

    def __init__(
        self, launcher: Launcher, model: SavedModel, workload: Workload, options: BenchOptions
    ) -> None:
        self._launcher, self._model, self._workload = launcher, model, workload
        self._options, self._sweep = options, Sweep(options.max_p99_ms or 0)
        affordable = [each for each in _CLIENTS if each * LOAD_ROUNDS <= options.max_requests]
        self._clients = [options.clients] if options.clients else affordable
        self._default = Trial(DEFAULTS, needed_flags(model, self._clients[-1]), "")

    def run(self) -> Sweep:
        trials = self._sweep.trials
        for setting in [self._default, *self._thread_settings()]:
            trials += self._try(setting)
        for setting in self._batch_settings(min(trials, key=Trial.rank)):
            trials += self._try(setting)
        ranked = sorted(trials, key=Trial.rank)
        default = next(each for each in ranked if each.setting == DEFAULTS)
        for finalist in [each for each in ranked if each.meets_limit][:_FINALISTS]:
            self._confirm(finalist, default)
            if self._sweep.best:
                break
        return self._sweep

    def _thread_settings(self) -> Iterator[Trial]:
        half = max(CPUS // 2, 1)
        for intra, inter in dict.fromkeys([(1, CPUS), (half, 2), (CPUS, 1), (1, 1)]):
            flags = [
                *self._default.flags,
                f"--tensorflow_intra_op_parallelism={intra}",
                f"--tensorflow_inter_op_parallelism={inter}",
            ]
            yield Trial(f"intra {intra}, inter {inter}", flags, "")

    def _batch_settings(self, base: Trial) -> Iterator[Trial]:
        most = self._clients[-1]
        with self._sending(self._default) as sender:
            reason = why_not_batched(sender.client, self._workload)
        if reason := reason or ("one client never fills a batch" if most == 1 else ""):
            self._sweep.notes.append(f"Batching was not tried: {reason}.")
            return
        rows = max(batch_size(request) or 1 for request in self._workload.requests)
        sizes = {max(rows * min(requests, most), _MIN_BATCH) for requests in (8, 32)}
        longest_wait = min(round(100 * self._sweep.max_p99_ms), 5000)  # A tenth of the limit.
        for size in sorted(sizes):
            for wait, threads in ((0, 1), (longest_wait, CPUS)):
                name = f"{base.setting}, batch {size}, wait {wait / 1000:g} ms"
                yield Trial(name, base.flags, _batching_config(size, wait, threads, most))

    def _try(self, setting: Trial) -> list[Trial]:
        """With more and more clients, until even the median is over the limit."""
        log.info("Trying %s", setting.setting)
        found, bounds = [], (self._options.seconds * _TRIAL_SHARE, self._options.max_requests)
        try:
            with self._sending(setting) as sender:
                for clients in self._clients:
                    result = load.latency_of([load.burst(sender, clients, *bounds)], clients)
                    found.append(self._with_result(setting, result))
                    if result.p50_ms > self._sweep.max_p99_ms:
                        break
        except (CheckError, RequestError) as error:
            found.append(dataclasses.replace(setting, error=str(error)))
        return found

    def _confirm(self, finalist: Trial, default: Trial) -> None:
        """The best of many short trials is partly luck, so it is timed beside the defaults."""
        log.info("Confirming %s", finalist.setting)
        # They also get the finalist's load, in case their own trial of it was unlucky.
        counts = dict.fromkeys([_clients_of(default), _clients_of(finalist)])
        rivals = [(default, clients) for clients in counts]
        rivals += [] if finalist.setting == DEFAULTS else [(finalist, _clients_of(finalist))]
        with contextlib.ExitStack() as stack:
            settings = {each.setting: each for each, _ in rivals}
            senders = {name: stack.enter_context(self._sending(s)) for name, s in settings.items()}
            loads = [(senders[each.setting], clients) for each, clients in rivals]
            bursts = load.under_load(loads, self._options.seconds, self._options.max_requests)
        again = [
            self._with_result(each, load.latency_of(found, clients))
            for (each, clients), found in zip(rivals, bursts, strict=True)
        ]
        sweep, last = self._sweep, again[-1]
        sweep.default = min(again[: len(counts)], key=Trial.rank)
        sweep.best = sweep.default if sweep.default.meets_limit else None
        if last.setting != DEFAULTS and last.meets_limit:
            gain = load.throughput_gain(bursts[-1], over=bursts[again.index(sweep.default)])
            if sweep.best is None or gain.low > 1:
                sweep.best, sweep.gain = last, gain
                sweep.notes += self._batching_cautions() if last.batching_config else ()

    def _batching_cautions(self) -> Iterator[str]:
        signature = self._workload.signature
        if len(signatures_of(self._model.meta_graph)) > 1:
            yield "Batching applies to every signature. Check the others with `verify --batching`."
        if any(port.shape is None or None in port.shape[1:] for port in signature.inputs.values()):
            yield "With batching, requests must agree in all but their first dimension. Pad them."

    def _with_result(self, setting: Trial, result: Latency) -> Trial:
        meets = not result.failed and result.p99_ms <= self._sweep.max_p99_ms
        return dataclasses.replace(setting, result=result, meets_limit=meets)

    @contextlib.contextmanager
    def _sending(self, setting: Trial) -> Iterator[load.Sender]:
        with self._launcher.serve(self._model, setting.flags, setting.batching_config) as served:
            sender = load.Sender(self._model.folder, served.client, self._workload)
            sender.send(0)  # A first request optimises the graph.
            yield sender


def _clients_of(trial: Trial) -> int:
    return trial.result.clients if trial.result else 1


def why_not_batched(client: Client, workload: Workload) -> str:
    """A batching server joins requests and cuts the answer up, without asking if that is right."""
    requests, name = workload.requests, workload.signature.name
    if not all(map(batch_size, requests)):
        return "the inputs have no common batch dimension"
    if len({str(sorted((k, v.shape[1:]) for k, v in each.items())) for each in requests}) > 1:
        return "the requests differ in more than their first dimension"
    parts = (requests if len(requests) > 1 else in_batches(requests, 1))[:_JOINED_REQUESTS]
    if all(np.array_equal(part[key], parts[0][key]) for part in parts for key in part):
        return "--inputs needs two different rows, to check that rows do not affect each other"
    joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    try:
        together = client.predict(joined, name)
        apart = [client.predict(part, name) for part in parts]
    except RequestError:
        return "the model refuses other batch sizes"
    ends = np.cumsum([batch_size(part) or 0 for part in parts])
    for key, value in together.items():
        if value.shape[:1] != (ends[-1],):
            return f"the output {key!r} does not have one row for each input row"
        if not all(map(_is_same, np.split(value, ends[:-1]), (each[key] for each in apart))):
            return f"the output {key!r} changes when requests are batched together"
    return ""


def _batching_config(max_rows: int, wait_microseconds: int, threads: int, clients: int) -> str:
    return (
        "# The server refuses a request with more rows than max_batch_size.\n"
        f"max_batch_size {{ value: {max_rows} }}\n"
        f"batch_timeout_micros {{ value: {wait_microseconds} }}\n"
        f"num_batch_threads {{ value: {threads} }}\n"
        f"max_enqueued_batches {{ value: {2 * clients} }}\n"
    )


def _is_same(joined: Array, alone: Array) -> bool:
    if joined.shape != alone.shape or not is_inexact(alone):
        return np.array_equal(joined, alone)
    sizes = np.abs(widened(alone))
    typical = np.median(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else 0
    return np.allclose(widened(joined), widened(alone), _ROUNDING, _ROUNDING * typical, True)
