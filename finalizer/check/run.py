"""Serves a model and compares its answers with the reference's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from finalizer.base.errors import CheckError, RequestError
from finalizer.check.compare.signatures import signature_differences
from finalizer.check.conclusion import conclude, raise_differences, warn
from finalizer.check.guards.sides import GuardCheck
from finalizer.check.job import Job
from finalizer.check.latency import add_latencies
from finalizer.check.options import CheckOptions
from finalizer.check.reference.probing import batch_size
from finalizer.check.reference.recording import Recording, record
from finalizer.check.reference.variants import unpinned
from finalizer.check.reference.variation import request_size
from finalizer.check.replay import Replay
from finalizer.check.report import Flag, VerifyReport
from finalizer.check.running import replay_on_running
from finalizer.check.server_limits import graph_flags, signature_flags
from finalizer.check.tolerances import checked_tolerances
from finalizer.check.unusual.trial import UnusualTrial
from finalizer.inputs.guard_requests import LoweredGuard
from finalizer.inputs.read import read_inputs
from finalizer.runtime.effects import writing_signatures
from finalizer.runtime.meta_graph import reduced_precision_of, signatures_of
from finalizer.runtime.session import Arrays
from finalizer.serving.client import Client
from finalizer.serving.servers import Server, choose_servers
from finalizer.storage.files import PathLike, as_path, is_local, local_copy
from finalizer.storage.saved_model import SavedModel, Tags, open_saved_model

_WARMUP_BATCH, _WARMUP_REQUESTS = 8, 4


@dataclass(frozen=True)
class Check:
    report: VerifyReport
    requests: list[tuple[str, Arrays]]  # Verified, and fit for warmup.


class Checker:
    """Checks models against one reference, which it runs once however many models follow.

    Without a reference, a model in a session is its own.
    """

    def __init__(
        self, reference: PathLike | None, options: CheckOptions, tags: Tags = None
    ) -> None:
        self._reference = None if reference is None else as_path(reference)
        self._options, self._tags = options, tags
        self._given: dict[str, list[Arrays]] | None = None
        self._recordings: dict[frozenset[str], Recording] = {}
        self._trial: UnusualTrial | None = None
        self._warned: set[str] = set()

    def check(
        self, model: PathLike, label: str | None = None, guards: Sequence[LoweredGuard] = ()
    ) -> Check:
        """Raises CheckError or MismatchError. `label` names a staged model in the report.

        Both sides of each of the model's `guards` must run.
        """
        reference, options, tags = self._reference, self._options, self._tags
        if reference is not None and _same_folder(as_path(model), reference):
            reference = None
        report = VerifyReport(label or as_path(model), reference)
        with contextlib.ExitStack() as stack:
            served = stack.enter_context(_opened(model, tags))
            source = served if reference is None else stack.enter_context(_opened(reference, tags))
            signatures = signatures_of(source.meta_graph)
            chosen = checked_tolerances(options.tolerances, signatures)
            if self._given is None:
                self._given = read_inputs(options.inputs, signatures)
            exported_by = served.meta_graph.meta_info_def.tensorflow_version
            servers = choose_servers(options.server, options.images, exported_by)
            report.differences = signature_differences(signatures_of(served.meta_graph), signatures)
            raise_differences(report)
            if has_changed := served.meta_graph.graph_def != source.meta_graph.graph_def:
                for server in servers:
                    server.prepare()
            source = unpinned(source)
            recording = self._recording(source, served, reference is None)
            report.flags = [*graph_flags(served.meta_graph), *_flags(recording, options)]
            job = Job(served, source, recording, chosen, report)
            with _failing_with(report):
                Replay(job, has_changed).on(servers)
            if has_changed and not job.has_failed:
                self._beyond_the_recording(job, servers, guards)
            report.reduced_precision = reduced_precision_of(served.meta_graph)
            is_lossy = report.reduced_precision != reduced_precision_of(source.meta_graph)
            conclude(report, recording, options.for_serving, is_lossy)
            if options.measure_latency:
                add_latencies(report.signatures, recording.probes, source, served)
        warn(report, self._warned)
        return Check(report, list(_warmup_requests(recording, report)))

    def _beyond_the_recording(
        self, job: Job, servers: list[Server], guards: Sequence[LoweredGuard]
    ) -> None:
        """The other sides of the guards, and the unusual requests."""
        changes = GuardCheck(job, guards).run() if guards else {}
        trial = self._trial = self._trial or UnusualTrial(job.recording.probes)
        with _failing_with(job.report):
            for server in () if job.has_failed else servers:
                trial.run(job, server, changes)

    def _recording(self, source: SavedModel, served: SavedModel, is_own: bool) -> Recording:
        # A model that writes state where its reference does not needs another order of calls.
        writers = writing_signatures(served.meta_graph) | writing_signatures(source.meta_graph)
        key = frozenset(writers)
        if key not in self._recordings or is_own:
            self._recordings[key] = record(source, self._given or {}, writers=writers)
        return self._recordings[key].for_model(served.meta_graph)


def check_running(
    client: Client, reference: PathLike, options: CheckOptions, tags: Tags
) -> VerifyReport:
    with _opened(reference, tags) as source:
        return _check_running(client, unpinned(source), as_path(reference), options)


def _check_running(
    client: Client, reference: SavedModel, reference_label: str, options: CheckOptions
) -> VerifyReport:
    signatures = signatures_of(reference.meta_graph)
    chosen = checked_tolerances(options.tolerances, signatures)
    given = read_inputs(options.inputs, signatures)
    report = VerifyReport(f"{client.model_name} at {client.address}", reference_label)
    with _failing_with(report):
        metadata = client.metadata()
        # Pinned, so that a publish or a moved label cannot swap the model during the check.
        client.version, client.label = metadata.version, None
        report.model += f", version {metadata.version}"
        report.on_tf_serving = not client.is_embedded()
    runtime = "TF Serving" if report.on_tf_serving else "finalizer's embedded server"
    report.runtimes = [f"{runtime} at {client.address}"]
    report.differences = signature_differences(metadata.signatures, signatures)
    raise_differences(report)
    recording = record(reference, given)
    report.flags = list(_flags(recording, options))
    with _failing_with(report):
        report.signatures = replay_on_running(
            client, report.runtimes[0], reference, recording, chosen
        )
    conclude(report, recording, for_serving=True)
    warn(report, set())
    return report


@contextlib.contextmanager
def _opened(path: PathLike, tags: Tags) -> Iterator[SavedModel]:
    model = open_saved_model(path, tags)
    with local_copy(model.folder) as folder:
        yield SavedModel(folder, model.meta_graph)


def _same_folder(one: str, other: str) -> bool:
    return one == other or (is_local(one) and os.path.realpath(one) == os.path.realpath(other))


@contextlib.contextmanager
def _failing_with(report: VerifyReport) -> Iterator[None]:
    try:
        yield
    except (CheckError, RequestError) as error:
        hints = "".join(f"\n{flag.message}" for flag in report.flags if flag.is_fatal)
        blamed = isinstance(error, CheckError) and error.blames_model
        message = f"{'' if blamed else 'The check could not be made. '}{error}{hints}"
        raise CheckError(message, report=report, blames_model=blamed) from error


def _flags(recording: Recording, options: CheckOptions) -> Iterator[Flag]:
    for probe in recording.probes.values():
        yield from signature_flags(probe, batching=options.batching)


def _warmup_requests(recording: Recording, report: VerifyReport) -> Iterator[tuple[str, Arrays]]:
    """Small ones, since a warmup request larger than the server's max_batch_size fails the load."""
    for name, probe in recording.probes.items():
        if probe.writes_state or probe.unservable or name in report.not_verified:
            continue
        sent = {
            id(c.inputs): c.inputs for c in recording.calls if c.signature == name and c.expected
        }
        requests = sorted(sent.values(), key=request_size)
        small = [each for each in requests if (batch_size(each) or 0) <= _WARMUP_BATCH]
        yield from ((name, each) for each in small[:_WARMUP_REQUESTS] or requests[:1])
