"""`bench`: how fast a served model is, alone or against another."""

from __future__ import annotations

import contextlib
from typing import Any

from finalizer.base.arguments import as_names
from finalizer.base.errors import CheckError, InputError
from finalizer.base.options import takes
from finalizer.measure.speed import files
from finalizer.measure.speed.launching import Launcher
from finalizer.measure.speed.profile import profile_of
from finalizer.measure.speed.report import BenchReport
from finalizer.measure.speed.run import NO_TF_SERVING, bench_folders, bench_running
from finalizer.measure.speed.summary import cautions, sweep_verdict
from finalizer.measure.speed.sweep import Sweeper
from finalizer.measure.speed.workload import given_workload, workload_for
from finalizer.release.options.commands import BenchArguments
from finalizer.serving.client import Client
from finalizer.storage.files import local_copy
from finalizer.storage.saved_model import SavedModel, open_saved_model


@takes(BenchArguments)
def bench(given: BenchArguments) -> BenchReport:
    """Measures a model's latency, throughput, load time and memory on a server.

    Returns:
        The measurements, and with a reference their ratios with 95% intervals.

    Raises:
        InputError: An option, a model or the inputs cannot be used.
        CheckError: A server could not serve the model, or no setting met the sweep's limit.
        RequestError: A running server could not be reached.
    """
    page = None if given.html is None else files.page_path(given.html)
    folder = None if given.sweep_output is None else files.settings_path(given.sweep_output)
    report = _on_running(given) if given.is_running else _on_own_servers(given)
    report.notes += cautions(report)
    if report.sweep and not report.sweep.best:
        advice = "Raise --max-p99, or use fewer --clients or smaller requests."
        raise CheckError(f"{sweep_verdict(report.sweep)} {advice}", report=report)
    if report.sweep and report.sweep.best and folder:
        files.write_settings(report.sweep.best, folder)
        report.sweep.folder = folder
    if page:
        files.write_page(report, page)
        report.html = page
    return report


def _on_own_servers(options: BenchArguments) -> BenchReport:
    paths = {"reference": options.reference, "model": options.model}
    models = {
        side: open_saved_model(path, options.tags)
        for side, path in paths.items()
        if path is not None
    }
    launcher = Launcher(
        models["model"], options.server, options.image, as_names(options.imports, "imports")
    )
    if options.sweep and launcher.is_embedded:
        raise InputError(NO_TF_SERVING)
    with contextlib.ExitStack() as stack:
        local = {
            side: SavedModel(stack.enter_context(local_copy(each.folder)), each.meta_graph)
            for side, each in models.items()
        }
        workload = workload_for(local["model"], options.inputs, options)
        report = bench_folders(launcher, local, workload, options)
        for side, measured in report.sides.items():
            measured.name = models[side].folder
            if options.profile:
                measured.profile = profile_of(local[side], workload, options.seconds)
        if options.sweep:
            report.sweep = Sweeper(launcher, local["model"], workload, options).run()
    return report


def _on_running(options: BenchArguments) -> BenchReport:
    address, name, version = options.server, options.model_name or "", options.reference_version
    connection = {**options.connection, "retries": 0}  # A retry would hide a failure, and add load.
    with contextlib.ExitStack() as stack:
        clients = {}
        if version is not None:
            pinned: dict[str, Any] = {**connection, "version": version, "label": None}
            clients["reference"] = stack.enter_context(Client(address, name, **pinned))
            clients["reference"].metadata()  # Fails if that version is not there.
        clients["model"] = client = stack.enter_context(Client(address, name, **connection))
        metadata = client.metadata()
        # Pinned, so that a publish or a moved label cannot swap the model meanwhile.
        client.version, client.label = metadata.version, None
        return bench_running(
            clients, given_workload(metadata.signatures, options.inputs, options), options
        )
