"""Starts a server for each model, in a process of its own, so that each can be measured alone."""

from __future__ import annotations

import contextlib
import copy
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from finalizer.base.cpus import schedulable_cpus, usable_cpus
from finalizer.base.errors import InputError
from finalizer.check.server_limits import graph_flags
from finalizer.serving.client import Client
from finalizer.serving.servers import BinaryServer, EmbeddedServer, ExternalServer, choose_servers
from finalizer.storage.saved_model import SavedModel

CPUS = usable_cpus()
_GRPC_THREADS = 4 * schedulable_cpus()  # TF Serving's default. It refuses the requests beyond them.


@dataclass(frozen=True)
class Served:
    client: Client
    description: str
    ready_seconds: float

    def memory_bytes(self) -> int | None:
        """Resident memory. None if the server is not among this machine's processes, as in a VM."""
        flag = f"--model_name={self.client.model_name}"  # No other server has that name.
        found = (each.info for each in psutil.process_iter(["cmdline", "memory_info"]))
        ours = [each["memory_info"] for each in found if flag in (each["cmdline"] or ())]
        return max((memory.rss for memory in ours if memory), default=None)


class Launcher:
    """Starts servers of one kind. `imports` are packages with ops, for the embedded server."""

    def __init__(
        self, model: SavedModel, server: str, image: str | None, imports: Sequence[str]
    ) -> None:
        exported_by = model.meta_graph.meta_info_def.tensorflow_version
        [chosen] = choose_servers(server, image, exported_by)
        self.is_embedded = not isinstance(chosen, ExternalServer)
        if not isinstance(chosen, ExternalServer):
            # In this process it would share memory, and Python's lock, with the clients.
            arguments = ["serve", "--no-config", *(f"--import={each}" for each in imports)]
            chosen = BinaryServer(sys.executable, "-m", "finalizer", *arguments)
        self._server = chosen

    @contextlib.contextmanager
    def serve(
        self, model: SavedModel, flags: Sequence[str], batching_config: str = ""
    ) -> Iterator[Served]:
        server = copy.copy(self._server)
        server.flags, server.batching_config = flags, batching_config
        start = time.perf_counter()
        with server.serve(model.folder, list(model.meta_graph.meta_info_def.tags)) as client:
            description = EmbeddedServer.description if self.is_embedded else server.description
            yield Served(client, description, time.perf_counter() - start)


def needed_flags(model: SavedModel, clients: int) -> list[str]:
    """What a server needs to run this model for so many clients."""
    found = list(graph_flags(model.meta_graph))
    if unloadable := [flag.message for flag in found if flag.signature is None]:
        raise InputError(f"No server can load {model.folder}. {unloadable[0]}")
    flags = ["--xla_cpu_compilation_enabled=true"] if any(f.kind == "xla" for f in found) else []
    # A thread is still busy for a moment after its client has the answer, and others only poll.
    threads = 2 * clients + 4
    return [*flags, f"--grpc_max_threads={threads}"] if threads > _GRPC_THREADS else flags
