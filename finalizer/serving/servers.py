"""The servers that a check can start, behind one interface."""

from __future__ import annotations

import abc
import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import tensorflow as tf

from finalizer.base.arguments import Names, as_names
from finalizer.base.errors import CheckError, InputError, RequestError
from finalizer.base.progress import log
from finalizer.runtime.private import onednn_is_on
from finalizer.runtime.session import SessionModel, server_environment, without_grappler
from finalizer.serving.client import Client
from finalizer.serving.embedded.worker import Load, serving_here, worker
from finalizer.serving.launch import containers
from finalizer.serving.launch.process import (
    CHECK_TIMEOUT_SECONDS,
    ServerProcess,
    cause_in,
    free_port,
    scratch_folder,
    socket_parent,
)
from finalizer.storage.files import PathLike, as_path
from finalizer.storage.saved_model import Tags, parse_tags

BINARY = "tensorflow_model_server"
KINDS = ("auto", "container", "binary", "embedded")


class Server(abc.ABC):
    """Serves one model for the length of a check.

    What is inside an image or a binary shows only when it answers. Until then `is_tf_serving`
    is false and `description` claims nothing, so read both after `serve` has started.
    """

    kind: str
    description: str
    is_tf_serving = False
    session: SessionModel | None = None  # The loaded model, while it is served in this process.

    def serve(
        self,
        model_folder: PathLike,
        tags: Tags = None,
        *,
        xla: bool = False,
        onednn: bool | None = None,
        grappler: bool = True,
        apart: bool = False,
    ) -> AbstractContextManager[Client]:
        """Serves a local SavedModel until the block ends. Raises CheckError if it cannot.

        `onednn` turns oneDNN on or off. None leaves it to the server. With `apart`, the model runs
        in another process than this one, which it may then end.
        """
        folder = os.path.abspath(as_path(model_folder))
        if not os.path.isdir(folder):
            raise InputError(f"{model_folder} is not a local folder, so no server can load it.")
        load = Load(folder, ",".join(sorted(parse_tags(tags))), xla, grappler)
        return self._serve(load, onednn, apart)

    def prepare(self) -> None:  # noqa: B027
        """Gets ready, in the background, to serve in other processes."""

    @abc.abstractmethod
    def _serve(
        self, load: Load, onednn: bool | None, apart: bool
    ) -> AbstractContextManager[Client]: ...


def _check_client(address: str, name: str) -> Client:
    # A retry could run a signature that writes state twice.
    return Client(address, name, timeout=CHECK_TIMEOUT_SECONDS, retries=0)


class EmbeddedServer(Server):
    kind = "embedded"
    description = f"finalizer's embedded server (TensorFlow {tf.__version__})"

    def prepare(self) -> None:
        for onednn in (True, False):
            worker(onednn).start()

    @contextlib.contextmanager
    def _serve(self, load: Load, onednn: bool | None, apart: bool) -> Iterator[Client]:
        onednn = onednn_is_on() if onednn is None else onednn
        with contextlib.ExitStack() as stack:
            if onednn == onednn_is_on() and not apart:
                address, self.session = stack.enter_context(serving_here(load))
                stack.callback(setattr, self, "session", None)
            else:
                address = stack.enter_context(worker(onednn).serving(load))
            yield stack.enter_context(_check_client(address, "model"))


class ExternalServer(Server):
    """A server in another process. Set `flags` and `batching_config` before `serve`."""

    flags: Sequence[str] = ()
    batching_config = ""  # BatchingParameters as text. Any turns batching on.

    def __init__(self, place: str) -> None:
        self.description = self._place = place

    @abc.abstractmethod
    def _process(
        self, folder: str, base_path: str, name: str, flags: list[str], environment: dict[str, str]
    ) -> tuple[ServerProcess, str]:
        """Puts `folder` under `base_path` as version 1. Returns its server and the address."""

    def _scratch_parent(self) -> str | None:
        return None

    def _seen_as(self, base_path: str) -> str:
        return base_path

    def _config_flags(self, base_path: str, load: Load) -> list[str]:
        """The files lie beside the version, where a container sees them too."""
        texts = {
            "batching_parameters_file": self.batching_config,
            "tensorflow_session_config_file": "" if load.grappler else str(without_grappler()),
        }
        flags = ["--enable_batching=true"] if self.batching_config else []
        for flag in filter(texts.get, texts):
            (path := Path(base_path, f"{flag}.config")).write_text(texts[flag])
            path.chmod(0o644)
            flags.append(f"--{flag}={self._seen_as(base_path)}/{path.name}")
        return flags

    @contextlib.contextmanager
    def _serve(self, load: Load, onednn: bool | None, apart: bool) -> Iterator[Client]:
        # Under a name of its own, no other server that took the port can answer for this model.
        name = f"finalizer-{uuid.uuid4().hex[:12]}"
        flags = [
            "--max_num_load_retries=0",
            "--grpc_channel_arguments=grpc.so_reuseport=0",
            f"--saved_model_tags={load.tags}",
            *(["--xla_cpu_compilation_enabled=true"] if load.xla else []),
            *self.flags,
        ]
        with scratch_folder(self._scratch_parent()) as scratch:
            try:
                os.mkdir(base_path := os.path.join(scratch, name))
                os.chmod(base_path, 0o755)
                environment = server_environment(onednn)
                flags += self._config_flags(base_path, load)
                process, address = self._process(load.folder, base_path, name, flags, environment)
            except (OSError, tf.errors.OpError) as error:
                raise CheckError(f"Cannot stage {load.folder} for the server: {error}") from error
            with process, _check_client(address, name) as client:
                process.wait_for(client, f"The {self._place}")
                try:
                    self.is_tf_serving = not client.is_embedded()
                    runtime = "TF Serving" if self.is_tf_serving else "finalizer's embedded server"
                    self.description = f"{runtime}, from the {self._place}"
                    yield client
                except RequestError as error:
                    if error.code != "UNAVAILABLE":
                        raise
                    raise CheckError(
                        f"The {self._place} stopped. Its log says:\n{cause_in(process.log())}",
                        blames_model=True,
                    ) from error


class BinaryServer(ExternalServer):
    kind = "binary"

    def __init__(self, path: str, *arguments: str) -> None:
        super().__init__(f"binary {path}")
        self.path, self._command = path, [path, *arguments]

    def _scratch_parent(self) -> str:
        return socket_parent()

    def _process(
        self, folder: str, base_path: str, name: str, flags: list[str], environment: dict[str, str]
    ) -> tuple[ServerProcess, str]:
        os.symlink(folder, os.path.join(base_path, "1"))
        scratch = os.path.dirname(base_path)
        socket = os.path.join(scratch, "grpc")
        model = [f"--model_name={name}", f"--model_base_path={base_path}"]
        # A socket, since TF Serving opens any port on every interface.
        start = [*self._command, "--port=0", f"--grpc_socket_path={socket}", *model, *flags]
        return ServerProcess(start, scratch, environment=environment), f"unix:{socket}"


class ContainerServer(ExternalServer):
    kind = "container"

    def __init__(self, engine: str, image: str) -> None:
        super().__init__(f"container {image} ({os.path.basename(engine)})")
        self.engine, self.image = engine, image

    def _seen_as(self, base_path: str) -> str:
        return f"/models/{os.path.basename(base_path)}"

    def _process(
        self, folder: str, base_path: str, name: str, flags: list[str], environment: dict[str, str]
    ) -> tuple[ServerProcess, str]:
        containers.stage_readable(folder, os.path.join(base_path, "1"))
        port = free_port()
        start = containers.run_command(
            self.engine, self.image, name, port, base_path, flags, environment
        )
        remove = [self.engine, "rm", "--force", name]
        return ServerProcess(start, os.path.dirname(base_path), remove), f"127.0.0.1:{port}"


def check_server_choice(server: str, images: Names) -> None:
    if server not in KINDS:
        raise InputError(
            f"The server must be one of {', '.join(KINDS)}, not {server!r}. "
            "A running HOST:PORT cannot hold an unpublished model: only `verify` takes one."
        )
    names = as_names(images, "images")
    for name in names:
        containers.check_image_name(name)
    if names and server not in ("auto", "container"):
        raise InputError(f"--image needs --server container or auto, not {server}.")


def choose_servers(
    server: str = "auto", images: Names = None, exported_by: str = ""
) -> list[Server]:
    """One server, or one for each image. Only `auto` without images ever falls back.

    `exported_by` is the TensorFlow version that a model records, which decides the default image.
    """
    check_server_choice(server, names := as_names(images, "images"))
    is_version = re.match(r"\d+\.\d+(\.|$)", exported_by)
    default = containers.default_image(exported_by if is_version else tf.__version__)
    if names or server == "container":
        unique = dict.fromkeys(names or [default])
        return [ContainerServer(containers.engine_for(image), image) for image in unique]
    if server == "auto" and (present := containers.present_image(default)):
        return [ContainerServer(*present)]
    if server != "embedded" and (path := shutil.which(BINARY)):
        return [BinaryServer(path)]
    if server == "binary":
        raise CheckError(f"There is no {BINARY} on PATH. Install it, or choose another --server.")
    if server == "auto":
        log.info("Using the embedded server. %s", containers.how_to_get(default))
    return [EmbeddedServer()]
