"""Measures one or two served models: on servers that it starts, or on one that the user named."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.base.timing import seconds_of
from finalizer.base.units import shapes_text
from finalizer.measure.speed import load
from finalizer.measure.speed.launching import Launcher, needed_flags
from finalizer.measure.speed.options import BenchOptions
from finalizer.measure.speed.report import BenchReport, ModelBench
from finalizer.measure.speed.workload import Workload
from finalizer.serving.client import Client
from finalizer.serving.rest.routes import is_rest
from finalizer.storage.files import folder_bytes
from finalizer.storage.saved_model import SavedModel

NO_TF_SERVING = (
    "--sweep tunes a real TF Serving, and this is finalizer's embedded server. "
    "Use --server container, or put tensorflow_model_server on PATH."
)


def bench_folders(
    launcher: Launcher, models: Mapping[str, SavedModel], workload: Workload, options: BenchOptions
) -> BenchReport:
    """`models` holds "model", and maybe "reference"."""
    with contextlib.ExitStack() as stack:
        served = {}
        for side, model in models.items():
            log.info("Starting a server for the %s", side)
            flags = needed_flags(model, options.clients or 1)
            served[side] = stack.enter_context(launcher.serve(model, flags))
        if options.sweep and served["model"].client.is_embedded():
            raise InputError(NO_TF_SERVING)
        senders = {
            side: load.Sender(models[side].folder, each.client, workload)
            for side, each in served.items()
        }
        report = _measure(senders, options, served["model"].description)
        for side, measured in report.sides.items():
            measured.ready_seconds = served[side].ready_seconds
            measured.memory_bytes = served[side].memory_bytes()
            measured.disk_bytes = folder_bytes(models[side].folder)
    return report


def bench_running(
    clients: Mapping[str, Client], workload: Workload, options: BenchOptions
) -> BenchReport:
    """Each client is pinned to a version."""
    senders = {
        side: load.Sender(f"{client.model_name}, version {client.version}", client, workload)
        for side, client in clients.items()
    }
    runtime = "finalizer's embedded server" if clients["model"].is_embedded() else "TF Serving"
    report = _measure(senders, options, f"{runtime} at {clients['model'].address}")
    if is_rest(clients["model"].address):
        report.notes.append("Over REST, each time includes the client's work on the JSON.")
    return report


def _measure(senders: Mapping[str, load.Sender], options: BenchOptions, server: str) -> BenchReport:
    first = {side: seconds_of(sender.send_next) for side, sender in senders.items()}
    timings = load.one_by_one(senders, options.seconds, options.max_requests - 1)
    sides = {}
    for side, sender in senders.items():
        alone = load.Burst(samples := timings.samples(side), seconds=sum(samples))
        sides[side] = ModelBench(sender.name, 1000 * first[side], load.latency_of([alone], 1))
    workload = senders["model"].workload
    report = BenchReport(
        server,
        not senders["model"].client.is_embedded(),
        workload.signature.name,
        workload.inputs,
        shapes_text(workload.requests[0]),
        len(workload.requests),
        sides["model"],
        sides.get("reference"),
    )
    if report.reference:
        report.speedup = timings.speedup("model", over="reference").across_loads()
    if clients := options.clients:
        loads = [(sender, clients) for sender in senders.values()]
        found = load.under_load(loads, options.seconds, options.max_requests)
        bursts = dict(zip(senders, found, strict=True))
        for side, measured in sides.items():
            measured.under_load = load.latency_of(bursts[side], clients)
        if report.reference:
            report.throughput_gain = load.throughput_gain(bursts["model"], bursts["reference"])
    return report
